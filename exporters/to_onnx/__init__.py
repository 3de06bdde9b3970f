"""A static graph as an ONNX model: translation, simplification and saving."""
