"""Compares a file's outputs with the reference's."""
