"""Turns what the model calls into nodes: torch's operators, Python's built-ins, clocks and draws."""
