"""PyTorch to ONNX: hooks, capture, branches, translation and saving. All private."""

__all__: list[str] = []
