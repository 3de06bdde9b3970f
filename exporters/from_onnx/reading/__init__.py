"""Walks a file's graph, and gives each rule its node."""
