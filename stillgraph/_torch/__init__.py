"""PyTorch models from outside: their arguments, frames and state, and torch's private interfaces."""
