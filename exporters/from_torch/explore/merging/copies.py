"""A stand-in that has the value of another tensor, but not its identity or its memory."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._python.frames import Frame
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.values import views
from stillgraph.exporters.from_torch.values.stand_ins import StateBuilder
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Layout, Storage
from stillgraph.rewrites.ir.graph import Node, scalar


def refuse_identity(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("The model asks which object this is, or changes it, and paths that differ in that have joined.")


class Copied(Traced):
    """A tensor's copy for one holder. On some path two may be one tensor, so whatever would show that is refused."""

    __slots__ = ()

    def describe_alone_in(self, state: StateBuilder) -> bool:
        """It may be written to only if it may on every path. Likewise, it is known to be contiguous only then."""
        memory = self.stands_for.memory
        state.add_key("copy", None if memory.layout == "unknown" else memory.layout)
        state.add_value(self.stands_for.node, functools.partial(_give_value, self), has_any_size=True)
        state.add_value(scalar(memory.is_read_only, torch.bool), functools.partial(_protect_if, self))
        state.add_value(scalar(memory.layout == "unknown", torch.bool), functools.partial(_forget_layout_if, self))
        return True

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
    return frame is None or not frame.is_comparing or any(type(x) is not Copied for x in frame.operands())


Copied.__module__, Copied.__qualname__ = Traced.__module__, Traced.__qualname__


def copied(value: Node, device: torch.device, layout: Layout, is_read_only: bool) -> Traced:
    memory = Storage(value, layout)
    memory.is_read_only = is_read_only
    return Traced.over(memory, views.hole(memory), device, Copied)


def _give_value(tensor: Traced, value: Node) -> None:
    memory = tensor.stands_for.memory
    Traced.become(tensor, copied(value, tensor.device, memory.layout, memory.is_read_only))


def _protect_if(tensor: Traced, is_shared: Node) -> None:
    tensor.stands_for.memory.is_read_only = bool(is_shared.bounds[1])


def _forget_layout_if(tensor: Traced, is_unknown: Node) -> None:
    if is_unknown.bounds[1]:
        tensor.stands_for.memory.layout = "unknown"
