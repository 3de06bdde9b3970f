"""Reads an ONNX file into a captured program. Its rules are written in the lowerings of torch's operators."""
