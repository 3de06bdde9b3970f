"""Checks any ONNX file against eager PyTorch. Knows nothing of how the file was made."""
