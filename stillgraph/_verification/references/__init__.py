"""Gives the cases that a file must answer: by running a source, or from a saved reference."""
