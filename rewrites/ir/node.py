"""The node. Only `graph.py` makes them, and others take the name from there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from stillgraph._base.lines import SourceLine
from stillgraph.rewrites.ir.primitives.leaves import CONSTANT
from stillgraph.rewrites.ir.primitives.record import Primitive, Trait

Size: TypeAlias = "int | Node"
Shape: TypeAlias = "tuple[Size, ...]"


class Node:
    """A primitive with its inputs, attributes, dtype and shape. It never changes."""

    __slots__ = ("attrs", "bounds", "dtype", "inputs", "line", "needs", "op", "serial", "shape", "value")

    op: Primitive
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    dtype: torch.dtype
    shape: Shape
    needs: tuple[Node, ...]  # its inputs, then those of its sizes that are nodes
    line: SourceLine
    serial: int
    value: torch.Tensor  # of constants only
    bounds: tuple[int, int]  # of integers and booleans only: no entry lies outside

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return len(self.needs) == len(self.inputs)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_constant(self) -> bool:
        return self.op is CONSTANT

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a node that is known to be static."""
        assert self.is_static, self
        return self.shape  # type: ignore[return-value]

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, with -1 for a size that is a node."""
        return tuple(size if isinstance(size, int) else -1 for size in self.shape)

    @property
    def row_inputs(self) -> list[int] | None:
        """Which inputs have the node's rows, if it works on each row by itself."""
        return self.op.rows(self)

    def has(self, trait: Trait) -> bool:
        return trait in self.op.traits

    def __repr__(self) -> str:
        sizes = ", ".join(str(s) if isinstance(s, int) else f"%{s.serial}" for s in self.shape)
        return f"%{self.serial} = {self.op}({', '.join(f'%{i.serial}' for i in self.inputs)}) [{sizes}]"
