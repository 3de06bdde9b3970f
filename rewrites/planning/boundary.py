"""Fits a captured program to the inputs of one file.

After: each varying axis has that file's capacity, and is a limit. `reset` chooses the state at export, and the next
state has the shape of the input that takes it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.lines import NOWHERE
from stillgraph._base.manifest import Calls
from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, constant, order, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit
from stillgraph.rewrites.planning.ports import LOST, RESET, Axis, Carried, Port, Ports

STREAM_SITE = "stream"
_LOST = "an earlier call of this stream was not exact, so the state is not eager's. Reset it"


def without_unread_state(program: Program, ports: Ports) -> tuple[Program, Ports]:
    """What no output rests on, in this call or a later one, need not be carried."""
    own = len(program.outputs) - len(ports.state)
    following = dict(zip(ports.state, program.outputs[own:], strict=True))
    reached: set[Node] = set()
    todo = dataclasses.replace(program, outputs=program.outputs[:own]).roots
    while todo:
        reached.update(order(todo, reached))
        todo = [value for x, value in following.items() if x.port.node in reached and value not in reached]
    read = dataclasses.replace(ports, state=tuple(x for x in ports.state if x.port.node in reached))
    outputs = [*program.outputs[:own], *(following[x] for x in read.state)]
    return dataclasses.replace(program, inputs=read.inputs, outputs=outputs), read


def fitted(
    program: Program, old: Ports, new: Ports, zeroed: Callable[[torch.dtype], bool]
) -> tuple[Program, list[PlannedLimit]]:
    """What was captured for larger capacities holds for smaller ones too. A `zeroed` input loses its padding."""
    if not new.axes and not new.is_stream:
        return program, []
    given = {before.size: after.size for before, after in zip(old.axes, new.axes, strict=True)}
    for before, after in zip(old.tensors, new.tensors, strict=True):
        given[before.node] = _zeroed(after) if zeroed(after.dtype) else after.node
    for earlier, later in zip(old.state, new.state, strict=True):
        given[earlier.port.node] = value = _unless_reset(later)
        if earlier.counts and later.counts:
            given[earlier.counts.size] = later.counts.size_for(value)
    program = program.mapped(transform(program.roots, given=given))

    own = len(program.outputs) - len(new.state)
    following = dict(zip(new.state, program.outputs[own:], strict=True))
    limits = [(_limit(axis, LimitKind.AXIS), _asked_of(axis)) for axis in new.axes]
    limits += [
        (_limit(x.counts, LimitKind.STATE, x.source), ops.reshape(n, ())) for x, n in following.items() if x.counts
    ]
    if new.is_stream and new.calls != "first":
        is_lost = ops.reshape(ops.both(LOST.node, ops.invert(RESET.node)) if new.calls == "all" else LOST.node, ())
        limits.append(
            (PlannedLimit(STREAM_SITE, LimitKind.RANGE, NOWHERE, message=_LOST), ops.cast(is_lost, torch.int64))
        )
    outputs = [*program.outputs[:own], *(_stored(x, value, new.calls) for x, value in following.items())]
    demands = [*program.demands, *((limit.site, asked) for limit, asked in limits)]
    failures = program.failures | _ints_out_of_range(following)
    return Program(new.inputs, outputs, failures, demands), [limit for limit, _ in limits]


def _ints_out_of_range(following: Mapping[Carried, Node]) -> dict[Reason, Node]:
    failures = {}
    for carried, value in following.items():
        if carried.bounds:
            is_outside = ops.either(ops.lt(value, carried.bounds[0]), ops.lt(carried.bounds[1], value))
            failures[Reason(LimitKind.RANGE, NOWHERE, f"{carried.source} is beyond 2**62")] = is_outside
    return failures


def _limit(axis: Axis, kind: LimitKind, message: str = "") -> PlannedLimit:
    return PlannedLimit(axis.name, kind, NOWHERE, axis.capacity, "user", message)


def _asked_of(axis: Axis) -> Node:
    count = ops.reshape(axis.count.node, ())
    return ops.where(ops.lt(count, axis.least), axis.capacity + 1, count)


def _zeroed(port: Port) -> Node:
    varying = [(axis, size) for axis, size in enumerate(port.shape) if isinstance(size, Axis)]
    real = [ops.lt(ops.positions(port.node, axis), size.size) for axis, size in varying]
    return ops.where(functools.reduce(ops.both, real), port.node, 0) if real else port.node


def _unless_reset(carried: Carried) -> Node:
    port, initial = carried.port, carried.initial
    if initial is None or not math.prod(initial.shape):
        return port.node
    if carried.counts and int(initial) > carried.counts.capacity:
        raise UsageError(f"{carried.source} has {int(initial)} entries at export, above capacity[{carried.name!r}].")
    return ops.where(ops.reshape(RESET.node, ()), constant(port.padded(initial)), port.node)


def _stored(carried: Carried, value: Node, calls: Calls) -> Node:
    """What is added to the state, or starts it, has no more slots than it can fill."""
    if carried.counts:
        return ops.minimum(value, carried.counts.capacity)
    if carried.is_kept:
        return carried.port.node
    for axis, extent in enumerate(carried.port.dims):
        value = ops.narrow(value, axis, 0, sizes.minimum(value.shape[axis], extent))
    extents = [
        max(sizes.high(size), 1) if calls == "first" or axis == carried.appended_along else extent
        for axis, (size, extent) in enumerate(zip(value.shape, carried.port.dims, strict=True))
    ]
    return ops.pad(value, [0] * value.rank, extents, 0)
