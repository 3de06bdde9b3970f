"""Follows a model's data through NumPy.

An array that depends on the data is a stand-in over a traced tensor. Each of NumPy's functions has a rule that is
written in torch's operators, so it reaches the same lowerings. What does not depend on the data runs for real.
"""
