"""What a rule that is composed of torch's operators needs besides them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import Number
from stillgraph.rewrites.ir import sizes


@dataclass(frozen=True)
class TensorReader:
    """How the front end that runs a composed rule gets from its tensors to nodes."""

    argument: Callable[[Any, bool], Any]  # of a value, and whether it is a size
    depends_on_data: Callable[[Any], bool]


class TooLarge(Unsupported):
    """Beyond what a rule unrolls. No other way is tried."""


def is_fixed(*extents: Any) -> bool:
    return all(type(extent) is int for extent in extents)  # a stand-in passes `isinstance`


def most(extent: Any) -> int:
    """The proven bound of a size."""
    with oracle.building():
        return sizes.high(scoped.get(TensorReader).argument(extent, True))


def require_all(holds: Any, failure: str, kind: Literal["check", "range"] = "check") -> None:
    """`oracle.require` for a tensor, or for a comparison of sizes."""
    whole = holds.all() if isinstance(holds, Tensor) else torch.tensor(holds) if type(holds) is bool else holds
    with oracle.building():
        found = scoped.get(TensorReader).argument(whole, False)
        node = sizes.less(0, int(found)) if type(found) is bool else found.node if isinstance(found, Number) else found
        oracle.require(node, failure, kind)


def require_finite(x: Tensor, failure: str) -> None:
    """Where eager spreads NaN and infinities in a way of its own."""
    require_all(x.isfinite(), failure, "range")


def unrolled(extent: Any, limit: int, what: str) -> int:
    """A size for each step of which the graph has nodes."""
    if not is_fixed(extent) or extent > limit:
        raise TooLarge(f"{what} must be fixed, and at most {limit}.")
    return int(extent)


def places(extent: Any, like: Tensor) -> Tensor:
    return torch.arange(extent, device=like.device)
