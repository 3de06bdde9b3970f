"""Tells whether the items of a batch affect each other."""
