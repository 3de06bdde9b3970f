"""One rule for each ONNX operator that can meet a size that depends on the data."""

from stillgraph.exporters.from_onnx.rules import (  # noqa: F401  (they register)
    control,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    resizing,
    selecting,
    sequences,
    shapes,
)
