"""Finds the stage and the line at which a file that failed its check went wrong."""
