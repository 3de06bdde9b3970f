"""The record that declares a primitive, and the parts that many records share."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.primitives.shapes import ShapeRule
from stillgraph.rewrites.ir.primitives.types import Types
from stillgraph.rewrites.ir.stages import Stage

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node

Kernel = Callable[..., torch.Tensor]  # gets the result's shape, then the node's inputs and attributes
Dims = list[int]
BoundsRule = Callable[["Node"], Range | None]
RowsRule = Callable[["Node"], list[int] | None]


class Trait(enum.Flag):
    POINTWISE = enum.auto()  # each entry comes from the entries at its own place
    REDUCING = enum.auto()  # reads across an axis, so padding there must be filled first
    MOVING = enum.auto()  # each entry is one of the first input's
    POSITIONAL = enum.auto()  # gives places along an axis of the first input
    DISTINCT = enum.auto()  # no place is given twice
    COMMUTATIVE = enum.auto()
    MONOTONIC = enum.auto()  # larger inputs give no smaller result
    ANY_WIDTH = enum.auto()  # works on int32 as on int64


def unknown(node: Node) -> None:
    return None


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """Each default is the cautious answer: it may cost speed, and is never wrong."""

    name: str
    summary: str
    types: Types
    shape: ShapeRule
    kernel: Kernel | None  # None where a node gets its value from outside
    attrs: tuple[str, ...] = ()  # those that each node has
    traits: Trait = field(default_factory=lambda: Trait(0))
    bounds: BoundsRule = unknown  # of a result that is no float
    rows: RowsRule = unknown  # which inputs have the node's rows, if it works on each row by itself
    batched: Callable[[Node], dict[str, object]] | None = None  # the attributes, once all inputs have a new first axis
    index_input: int | None = None
    neutral: float | None = None  # a last operand that changes nothing
    is_foldable: bool = True
    last_stage: Stage = Stage.LEGAL

    def __repr__(self) -> str:
        return self.name


def without_shape(function: Kernel) -> Kernel:
    return lambda shape, *inputs, **attrs: function(*inputs, **attrs)


def from_inputs(rule: Callable[..., Range | None]) -> BoundsRule:
    """A rule that gets the bounds of the inputs. Floats have none."""
    return lambda node: None if any(x.is_float for x in node.inputs) else rule(*(x.bounds for x in node.inputs))


same_entries = from_inputs(lambda first, *others: first)


def places_in_first_input(node: Node) -> Range:
    return 0, max(bounds.of(node.inputs[0].shape[node.attrs.get("axis", 0)])[1] - 1, 0)


def broadcast_rows(node: Node) -> list[int]:
    return [place for place, x in enumerate(node.inputs) if x.rank == node.rank and x.shape[0] != 1]


def rows_unless_on_axis(node: Node) -> list[int] | None:
    return [0] if node.attrs["axis"] != 0 else None


def on_next_axis(node: Node) -> dict[str, object]:
    return {"axis": node.attrs["axis"] + 1}
