"""The graph: its primitives and builders, and how it is printed, verified and run."""
