"""A program as text. The same program always gives the same text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.text import printable
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import UNBOUNDED, of_dtype
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.ir.program import Program

_SHOWN_ENTRIES = 8  # of a constant


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _values(tensor: torch.Tensor) -> str:
    if tensor.dim():
        return f"[{', '.join(map(_values, tensor))}]"
    return str(tensor.numpy() if tensor.dtype != torch.bfloat16 else tensor.float().numpy()).lower()


def _attribute(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Printer:
    """Numbers the nodes in the order of their use. Constant scalars stand where they are used."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._nodes = [x for x in order([*program.inputs, *program.roots]) if x.shape or not x.is_constant]
        self._names = {node: f"%{number}" for number, node in enumerate(self._nodes)}

    def name(self, node: Node | int) -> str:
        if isinstance(node, int):
            return str(node)
        return self._names[node] if node in self._names else _values(node.value)

    def type_of(self, node: Node) -> str:
        return f"{dtype_name(node.dtype)}[{', '.join(map(self.name, node.shape))}]"

    def definition(self, node: Node) -> str:
        return f"{self.name(node)}: {self.type_of(node)}{self._range(node)} = {self._expression(node)}"

    def _range(self, node: Node) -> str:
        if node.is_float or node.dtype == torch.bool or node.is_constant or node.bounds == of_dtype(node.dtype):
            return ""
        low, high = ("" if abs(bound) >= UNBOUNDED else bound for bound in node.bounds)
        return f" in {low}..{high}"

    def _expression(self, node: Node) -> str:
        if node.is_constant:
            return (
                _values(node.value) if node.value.numel() <= _SHOWN_ENTRIES and 0 not in node.shape[:-1] else "constant"
            )
        names = [self.name(x) for x in node.inputs]
        if node.op is prims.POLYNOMIAL:
            products = (
                [names[place] for place in factors] if c == 1 and factors else [str(c), *(names[i] for i in factors)]
                for c, factors in node.attrs["terms"]
            )
            return " + ".join(" * ".join(product) for product in products)
        settings = [f"{name}={_attribute(value)}" for name, value in node.attrs.items()]
        return f"{node.op}({', '.join([*names, *settings])})"

    def _body(self) -> Iterator[str]:
        shown = NOWHERE
        for node in self._nodes:
            # Constants and inputs are shared by many lines.
            if node.line != shown and node.inputs:
                shown = node.line
                yield "# added by the export" if shown == NOWHERE else f"# {shown.short}: {shown.code}".rstrip()
            yield self.definition(node)

    def _results(self) -> Iterator[str]:
        program, status = self._program, self._program.status
        for place, output in enumerate(program.outputs):
            counts = [(axis, n) for axis, n in enumerate(status.axes[place]) if n is not None] if status else []
            real = "".join(f", count of axis {axis}: {self.name(status.counts[n])}" for axis, n in counts if status)
            yield f"output {self.name(output)}{real}"
        for reason, failed in program.failures.items():
            yield f"inexact if {self.name(failed)}  # {reason.line.short}: {reason.message}"
        for site, needed in program.demands:
            yield f"{site} needs {self.name(needed)}"
        if status:
            yield f"exact {self.name(status.exact)}"
            yield f"needed {self.name(status.needed)}"
            if status.sides_taken:
                yield f"sides taken {self.name(status.sides_taken)}"

    def text(self) -> str:
        return printable("".join(f"{row}\n" for row in (*self._body(), *self._results())))


def as_text(program: Program) -> str:
    return Printer(program).text()
