"""Reads and runs ONNX files. Imports no torch."""
