"""One rule for each ONNX operator that can meet a size that depends on the data."""

from stillgraph.exporters.from_onnx.rules import (  # noqa: F401  (they register)
    control,
    draws,
    elementwise,
    indexing,
    layers,
    ml,
    ort,
    quantised,
    recurrent,
    reductions,
    resizing,
    selecting,
    sequences,
    shapes,
    signals,
)
