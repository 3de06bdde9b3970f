"""onnxruntime's own operators, written out in standard ones."""

from stillgraph.exporters.from_onnx.rules.ort import (  # noqa: F401  (they register)
    attention,
    blocks,
    dynamic_quantisation,
    early,
    fused,
    qlinear,
)
