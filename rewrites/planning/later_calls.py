"""Narrows a program with state to the calls after the first.

Before: `cache = project(x) if first else cache; past = cat([past, new])`, and both are outputs. After: `project` is
gone, `cache` is kept by the caller, and of `past` only `new` is an output.
"""

from __future__ import annotations

import dataclasses

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, as_size, make, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.ports import Axis, Carried, Ports


def without_first_call(program: Program, ports: Ports) -> tuple[Program, Ports]:
    """Every call leaves the integers of the state within some bounds, and that decides the first call's branches."""
    given = {}
    for carried, value in zip(ports.state, _following(program, ports), strict=True):
        if value.is_static and not value.is_float and value.bounds != carried.port.node.bounds and not carried.counts:
            given[carried.port.node] = _within(carried.port.node, *value.bounds)
    later = tuple(dataclasses.replace(carried, initial=None) for carried in ports.state)
    narrowed = dataclasses.replace(ports, state=later, calls="later")
    program = program.mapped(transform(program.roots, _decided, given))
    return dataclasses.replace(program, inputs=narrowed.inputs), narrowed


def giving_changes_only(program: Program, ports: Ports) -> tuple[Program, Ports]:
    """The caller holds the state, with zeros in its padding, and writes new entries into it."""
    state, outputs = [], program.outputs[: len(program.outputs) - len(ports.state)]
    for carried, value in zip(ports.state, _following(program, ports), strict=True):
        growing = [at for at, axis in enumerate(carried.port.shape) if isinstance(axis, Axis)]
        if _is_unchanged(carried, value):
            carried = dataclasses.replace(carried, is_kept=True)
        elif len(growing) == 1 and (added := _appended(value, carried.port.real, growing[0])) is not None:
            carried, value = dataclasses.replace(carried, appended_along=growing[0]), added
        state.append(carried)
        outputs.append(value)
    held = {x.port.node for x in ports.state}

    def with_zeros(node: Node) -> Node:
        is_held = node.op is prims.TRIM and node.inputs[0] in held
        return make(prims.TRIM, node.inputs, node.shape, node.dtype, has_zeros=True) if is_held else node

    program = dataclasses.replace(program, outputs=outputs).transformed(with_zeros)
    return program, dataclasses.replace(ports, state=tuple(state))


def _following(program: Program, ports: Ports) -> list[Node]:
    return program.outputs[len(program.outputs) - len(ports.state) :]


def _within(x: Node, low: int, high: int) -> Node:
    if low == high:
        return ops.full(x.shape, low, x.dtype)
    return ops.minimum(ops.maximum(x, low), high)


def _decided(node: Node) -> Node:
    """Without a choice whose condition is known, and with sizes in their normal form again."""
    if node.op in (prims.BRANCH, prims.WHERE) and (condition := node.inputs[0].bounds)[0] == condition[1]:
        return ops.expand(node.inputs[1 if condition[0] else 2], node.shape)
    if node.op is prims.POLYNOMIAL and not node.shape:
        terms = ((factor, *(as_size(node.inputs[at]) for at in atoms)) for factor, atoms in node.attrs["terms"])
        return sizes.node(sizes.total(map(sizes.product, terms)))
    return node


def _is_unchanged(carried: Carried, value: Node) -> bool:
    return value is (ops.reshape(carried.counts.size, [1]) if carried.counts else carried.port.real)


def _appended(value: Node, earlier: Node, axis: int) -> Node | None:
    """What follows `earlier` in `value`, on every path. None unless `value` starts with it."""
    if value is earlier:
        return ops.narrow(value, axis, 0, 0)
    if value.op is prims.CONCAT and value.attrs["axis"] == axis:
        first = _appended(value.inputs[0], earlier, axis)
        return None if first is None else ops.concat([first, *value.inputs[1:]], axis)
    if value.op is prims.BRANCH:
        a, b = (_appended(side, earlier, axis) for side in value.inputs[1:])
        return None if a is None or b is None else ops.branch(value.inputs[0], a, b)
    return None
