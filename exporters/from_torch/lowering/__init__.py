"""torch's operators in terms of the graph's primitives, one file a family.

A lowering serves fixed and data-dependent sizes alike. It adds a check wherever eager would raise.
"""

from stillgraph.exporters.from_torch.lowering import (
    creation,
    indexing,
    layers,
    linear,
    ordering,
    pointwise,
    reductions,
    resizing,
    shapes,
    vision,
    windows,
)
from stillgraph.exporters.from_torch.lowering.foreign import has_native_form
from stillgraph.exporters.from_torch.lowering.registry import rules_for

__all__ = [
    "creation",
    "has_native_form",
    "indexing",
    "layers",
    "linear",
    "ordering",
    "pointwise",
    "reductions",
    "resizing",
    "rules_for",
    "shapes",
    "vision",
    "windows",
]
