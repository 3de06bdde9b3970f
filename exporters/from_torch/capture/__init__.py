"""Runs a model on stand-in tensors, once for each path through it, and records one graph."""
