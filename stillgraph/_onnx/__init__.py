"""ONNX files as data: reading them, their external weights, and what a target takes. Imports no torch."""
