"""Padding rules, one file a family. Importing this package registers them."""

from stillgraph.rewrites._rules import positional, producing, reducing, rowwise, scattering

__all__ = ["positional", "producing", "reducing", "rowwise", "scattering"]
