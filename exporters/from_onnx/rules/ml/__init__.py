"""The classical models of `ai.onnx.ml`, written out in standard operators as onnxruntime computes them."""

from stillgraph.exporters.from_onnx.rules.ml import (  # noqa: F401  (they register)
    features,
    linear_models,
    support_vectors,
    trees,
)
