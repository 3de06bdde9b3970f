"""What `inspect` and `diff` tell of any ONNX file. Imports no torch."""
