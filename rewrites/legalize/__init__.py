"""Passes that a runtime or a target asks for."""
