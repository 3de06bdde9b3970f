"""torch's operators in terms of the graph's primitives, one file a family.

A lowering serves fixed and data-dependent sizes alike. It adds a check wherever eager would raise.
"""

from stillgraph.exporters.lowering import (
    backward,
    complex_numbers,
    creation,
    grouped,
    indexing,
    layers,
    linear,
    losses,
    matrices,
    ordering,
    pointwise,
    quantised_layers,
    quantising,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
    sparse,
    vision,
    windows,
)
from stillgraph.exporters.lowering.registry import rules_for

__all__ = [
    "backward",
    "complex_numbers",
    "creation",
    "grouped",
    "indexing",
    "layers",
    "linear",
    "losses",
    "matrices",
    "ordering",
    "pointwise",
    "quantised_layers",
    "quantising",
    "recurrent",
    "reductions",
    "resizing",
    "rules_for",
    "sampling",
    "sequences",
    "shapes",
    "signals",
    "sparse",
    "vision",
    "windows",
]
