"""Runs ONNX files: `load`, providers, tiers and photos. Imports no torch."""
