"""Padding rules, one file a family. Importing this package registers them."""

from stillgraph.rewrites.padding.rules import positional, producing, reducing, rowwise, scattering

__all__ = ["positional", "producing", "reducing", "rowwise", "scattering"]
