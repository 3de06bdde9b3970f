"""What eager's kernels check of their arguments' values, where torch's decompositions and exporter do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stillgraph._torch.private import Operator, schema
from stillgraph.exporters.lowering.common import checked_index
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node

Argument = Callable[..., Any]  # by its place


def _require_all(holds: Node, failure: str) -> None:
    require(ops.invert(ops.any_of(ops.invert(holds))), failure)


def _probabilities(argument: Argument) -> None:
    for x in (argument(0), argument(1)):
        _require_all(ops.both(ops.le(0, x), ops.le(x, 1)), "a probability is not between 0 and 1")


def _unpooled_places(argument: Argument) -> None:
    checked_index(argument(1), sizes.product(argument(2, is_size=True)), wraps=False)


def _labels(argument: Argument) -> None:
    """Also those after the -1 that ends them."""
    scores, labels = argument(0), argument(1)
    classes = sizes.node(scores.shape[-1] if scores.shape else 1)
    _require_all(ops.both(ops.le(-1, labels), ops.lt(labels, classes)), "a label is out of range")


_CHECKS: dict[str, Callable[[Argument], None]] = {
    "aten::binary_cross_entropy": _probabilities,
    "aten::max_unpool2d": _unpooled_places,
    "aten::max_unpool3d": _unpooled_places,
    "aten::multilabel_margin_loss_forward": _labels,
}


def add_domain_checks(func: Operator, argument: Argument) -> None:
    if check := _CHECKS.get(schema(func).name):
        check(argument)
