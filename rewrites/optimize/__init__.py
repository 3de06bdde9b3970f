"""Passes that only save time."""
