"""What the checks of a runtime share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt, scalar
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner

_PROBE, _ROUNDED = 8195, 8192  # what float16 and bfloat16 make of it


def with_check(program: Program, planner: Planner, limit: PlannedLimit, failed: Node) -> Program:
    """`limit` has a new site, which comes last in `needed`. Where the scalar `failed` is true, `exact` is false."""
    status = program.status
    assert status is not None and limit.site not in planner.limits
    planner.limits[limit.site] = limit
    demand = ops.reshape(ops.cast(ops.cast(failed, torch.int32), status.needed.dtype), [1])
    exact, needed = ops.both(status.exact, ops.invert(failed)), ops.concat([status.needed, demand], 0)
    return dataclasses.replace(program, status=dataclasses.replace(status, exact=exact, needed=needed))


def with_failures(program: Program, added: Mapping[Reason, Node]) -> Program:
    """For a program that is not static yet."""
    joined = {reason: ops.either(program.failures[reason], added[reason]) for reason in added.keys() & program.failures}
    return dataclasses.replace(program, failures={**program.failures, **added, **joined})


def replaced_with_check(program: Program, replace: Callable[[Node], tuple[Node, Node] | None], message: str) -> Program:
    """`replace` may give a node's new form, and the condition under which that is wrong. Not for a static program."""
    guards, new, found = find_guards(program.roots), dict[Node, Node](), dict[Node, Node]()
    for node in order(program.roots):
        with at(node.line):
            new[node] = rebuilt(node, new)
            if made := replace(new[node]):
                new[node], found[node] = made
    failures: dict[Reason, Node] = {}
    for node, failed in found.items():
        with at(node.line):
            reason = Reason(LimitKind.RANGE, node.line, message)
            failed = guarded(failed, [(new[condition], side) for condition, side in guards[node]])
            failures[reason] = ops.either(failures[reason], failed) if reason in failures else failed
    return with_failures(program.mapped(new), failures)


def reaches(x: Node, limit: float) -> Node:
    """Whether any entry is that large, or NaN.

    On QNN a value that has overflowed compares as NaN does, and `not (a < b)` becomes `a >= b`, which NaN fails too.
    """
    return ops.any_of(ops.invert(ops.both(ops.lt(-limit, x), ops.lt(x, limit))))


def any_holds(conditions: Sequence[Node]) -> Node:
    """Stacked, so that the checks of a loop's turns can be batched as its work is."""
    return ops.any_of(ops.stack(conditions, 0))


def rounds_to_float16(bit: Node) -> Node:
    """Whether `int(8195.0 + bit)` is below 8195. With a bit from the data, no compiler can work that out ahead."""
    total = ops.cast(ops.add(ops.cast(bit, torch.float32), _PROBE), torch.int32)
    return ops.lt(ops.sub(total, _ROUNDED), _PROBE - _ROUNDED)  # small numbers, which any runtime compares right


def bit_from_data(nodes: list[Node]) -> Node | None:
    """A boolean scalar that no compiler knows ahead."""
    source = _smallest_from_data(nodes)
    return source and _bit_of(source)


def _smallest_from_data(nodes: list[Node]) -> Node | None:
    from_data: dict[Node, None] = {}
    for node in nodes:
        if node.op in (prims.INPUT, prims.NOISE) or any(x in from_data for x in node.inputs):
            from_data[node] = None
    varying = [x for x in from_data if math.prod(x.dims) and (x.is_float or x.bounds[0] < x.bounds[1])]
    return min(varying, key=lambda x: (math.prod(x.dims), x.dtype != torch.bool), default=None)


def _bit_of(source: Node) -> Node:
    first = ops.gather(ops.flatten(source), scalar(0, torch.int64), 0) if source.shape else source
    if first.dtype == torch.bool:
        return first
    return ops.lt(0 if source.is_float else min(max(0, source.bounds[0]), source.bounds[1] - 1), first)
