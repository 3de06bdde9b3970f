"""Checks that a program is well formed, and is what its stage promises."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.targets import ANY_RUNTIME, Target
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.ir.primitives.shapes import Misfit, agree, known_shape
from stillgraph.rewrites.ir.printer import Printer, dtype_name
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage


class IllFormed(Exception):
    """A fault of stillgraph's own, and not of the model."""


def verify(program: Program, stage: Stage, target: Target = ANY_RUNTIME, made_by: str = "the graph's maker") -> None:
    for node, problem in _faults(program, stage, target):
        printer = Printer(program)
        shown = [x for x in dict.fromkeys((*node.inputs, node)) if x.shape or not x.is_constant or x is node]
        rows = "".join(f"\n    {printer.definition(x)}" for x in shown)
        source = "" if node.line == NOWHERE else f"\nIt comes from\n{node.line.show()}"
        raise IllFormed(f"After {made_by}, {printer.name(node)} {problem}:{rows}{source}")


def _faults(program: Program, stage: Stage, target: Target) -> Iterator[tuple[Node, str]]:
    for node in order(program.roots):
        if node.op is prims.INPUT and node not in program.inputs:
            yield node, "is no input of the program"
        if problem := _in_types(node) or _in_shape(node) or _in_stage(node, stage, target):
            yield node, problem
    yield from _in_results(program, stage)


def _is_scalar(node: Node, dtype: torch.dtype) -> bool:
    return node.dtype == dtype and not node.shape


def _in_types(node: Node) -> str | None:
    if missing := [name for name in node.op.attrs if name not in node.attrs]:
        return f"lacks the attribute {missing[0]}"
    if not node.op.types.accept([x.dtype for x in node.inputs], node.dtype):
        given = ", ".join(dtype_name(x.dtype) for x in node.inputs)
        return f"is ill-typed, since {node.op} is {node.op.types}, and not {given} → {dtype_name(node.dtype)}"
    return None


def _in_shape(node: Node) -> str | None:
    if not all(_is_scalar(size, torch.int64) if isinstance(size, Node) else size >= 0 for size in node.shape):
        return "is ill-shaped, since a size is negative or no int64 scalar"
    try:
        expected = node.op.shape(node)
    except Misfit as misfit:
        return f"is ill-shaped, since {misfit}"
    if not agree(expected, known_shape(node)):
        return f"is ill-shaped, since its inputs give [{', '.join('?' if n is None else str(n) for n in expected)}]"
    return None


def _in_stage(node: Node, stage: Stage, target: Target) -> str | None:
    if stage > node.op.last_stage:
        return f"is {node.op}, which cannot be in a graph that is {stage}"
    if stage >= Stage.STATIC and not node.is_static:
        return "is not static, since a size depends on the data"
    if stage >= Stage.STATIC and node.op is prims.TOPK and len(node.inputs) > 1:
        return "is not static, since it ranks among a mask"
    if stage is Stage.LEGAL and node.op is prims.TOPK and not target.takes_topk(node.dims[node.attrs["axis"]]):
        return f"is not legal for {target.name}, whose largest k is {target.max_topk}"
    return None


def _in_results(program: Program, stage: Stage) -> Iterator[tuple[Node, str]]:
    wanted = [(failed, torch.bool, 0, "a failure") for failed in program.failures.values()]
    wanted += [(needed, torch.int64, 0, "a demand") for _, needed in program.demands]
    if status := program.status:
        width = torch.int32 if status.needed.dtype == torch.int32 else torch.int64  # a target may narrow them all
        wanted += [(count, width, 1, "a count") for count in status.counts]
        wanted += [(status.exact, torch.bool, 0, "exact"), (status.needed, width, 1, "needed")]
    elif stage >= Stage.STATIC:
        yield program.outputs[0], "is not static, since its program has no counts, exact and needed"
    for node, dtype, rank, role in wanted:
        if (node.dtype, node.rank) != (dtype, rank):
            yield node, f"is {role}, which must be {dtype_name(dtype)} of rank {rank}"
