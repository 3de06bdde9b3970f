"""A stand-in that has the value of another tensor, but not its identity or its memory."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_torch.capture import entries, views
from stillgraph.exporters.from_torch.capture.stack import Frame
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.exporters.from_torch.capture.views import Layout, Storage
from stillgraph.rewrites.ir.graph import Node


def refuse_identity(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("The model asks which object this is, or changes it, and paths that differ in that have joined.")


class Copied(Traced):
    """On some path two of these may be one tensor, so whatever would show that is refused."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "stands_for":
            refuse_identity()
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> Any:
        """`in` and `index` take an object for equal to itself."""
        return refuse_identity() if type(other) is Copied and _is_searched_for() else super().__eq__(other)

    become = __hash__ = __deepcopy__ = entries.entry(refuse_identity)


def _is_searched_for() -> bool:
    """Unless the model itself compares these two tensors."""
    frame = Frame.of(sys._getframe(2))
    return frame is None or frame.step.opname != "COMPARE_OP" or any(type(x) is not Copied for x in frame.operands())


Copied.__module__, Copied.__qualname__ = Traced.__module__, Traced.__qualname__


def copied(value: Node, device: torch.device, layout: Layout, is_read_only: bool) -> Traced:
    memory = Storage(value, layout)
    memory.is_read_only = is_read_only
    return Traced.over(memory, views.hole(memory), device, Copied)


def give_value(tensor: Traced, value: Node) -> None:
    memory = tensor.stands_for.memory
    Traced.become(tensor, copied(value, tensor.device, memory.layout, memory.is_read_only))


def protect_if(tensor: Traced, is_shared: Node) -> None:
    tensor.stands_for.memory.is_read_only = bool(is_shared.bounds[1])


def forget_layout_if(tensor: Traced, is_unknown: Node) -> None:
    if is_unknown.bounds[1]:
        tensor.stands_for.memory.layout = "unknown"
