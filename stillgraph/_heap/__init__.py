"""The Python state that a model can reach: what it is, how a run changed it, and how to put it back."""
