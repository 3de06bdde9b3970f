"""A PyTorch model as a graph: lowering, capture and hooks."""
