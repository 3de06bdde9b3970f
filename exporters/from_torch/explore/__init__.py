"""Runs the model along each of its paths, joins those whose states are equal, and folds them into one graph."""
