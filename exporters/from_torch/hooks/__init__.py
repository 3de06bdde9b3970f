"""Replacements for functions during a capture."""
