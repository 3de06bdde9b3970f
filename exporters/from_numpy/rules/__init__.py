"""A rule for each of NumPy's functions that is followed. Rules are written in torch's operators."""

from stillgraph.exporters.from_numpy.rules import (  # noqa: F401 (they register)
    creation,
    elementwise,
    joining,
    linear_algebra,
    ordering,
    reductions,
    shapes,
    subscripts,
    ufuncs,
)
from stillgraph.exporters.from_numpy.rules.registry import RULES

__all__ = ["RULES"]
