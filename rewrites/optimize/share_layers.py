"""Computes a layer once where the sides of a branch each call it, whether or not their paths ever join.

Before: `a @ w` on one side and `b @ w` on the other, wherever those lead. After: both read `select(c, a, b) @ w`.
What follows on both sides is then one node again, up to the next step in which they differ.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from stillgraph.rewrites.analysis.guards import Guard, find_guards
from stillgraph.rewrites.analysis.network import is_weighted
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, at, order, rebuilt, remake, transform, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_COSTLY = (prims.MATMUL, prims.CONV, prims.SOFTMAX, prims.RECURRENT)


@dataclass(frozen=True, eq=False)
class _Choice:
    """Calls of which no input needs two: a condition, and those on each of its sides."""

    condition: Node
    if_true: Node | _Choice
    if_false: Node | _Choice
    calls: tuple[Node, ...]


def _calls_in(family: Node | _Choice) -> tuple[Node, ...]:
    return (family,) if isinstance(family, Node) else family.calls


@graph_pass(requires=Stage.CAPTURED)
def share_layers(program: Program, context: Context) -> Program:
    if sum(node.op in _COSTLY for node in order(program.roots)) < 2:
        return program
    guards, calls = find_guards(program.roots, with_parts=True), defaultdict[Hashable, list[Node]](list)
    while unused := [x for x, guard in guards.items() if x.op in _COSTLY and _is_impossible(guard)]:
        program = program.mapped(transform(program.roots, given={x: ops.full(x.shape, 0, x.dtype) for x in unused}))
        guards = find_guards(program.roots, with_parts=True)
    for node, guard in guards.items():
        if guard and node.op in _COSTLY and node.is_float:
            calls[_layer_of(node)].append(node)
    rivals = {call: layer for layer, each in calls.items() if _dividing(each, guards) for call in each}
    return program.mapped(_Sharing(program.roots, guards, rivals).run()) if rivals else program


def _is_impossible(guard: Guard) -> bool:
    return any((condition, not side) in guard for condition, side in guard)


def _layer_of(call: Node) -> Hashable:
    """What calls have in common that can be one. With weights, their sizes may differ; without, their line may not."""
    has_weights = call.op in (prims.MATMUL, prims.CONV) and all(x.is_constant for x in call.inputs[1:])
    free = call.rank if has_weights and (call.op is prims.CONV or call.inputs[1].rank == 2) else 0
    slots = sizes.high if call.op in (prims.MATMUL, prims.SOFTMAX) else lambda size: size
    inputs = (x if x.is_constant else (x.dtype, *((n == 1, slots(n)) for n in x.shape[free:])) for x in call.inputs)
    return call.op, tuple(call.attrs.items()), call.rank, *inputs, None if has_weights else call.line


def _dividing(calls: Sequence[Node], guards: Mapping[Node, Guard]) -> Node | None:
    """The condition that has the most of these calls on its two sides, and some on each."""
    sides = Counter(literal for call in calls for literal in guards[call])
    both = [condition for condition, side in sides if side and (condition, False) in sides]
    return max(both, key=lambda x: (sides[x, True] + sides[x, False], -x.serial), default=None)


class _Sharing:
    """Rebuilds the graph in an order in which each call waits for its rivals, unless they wait for it."""

    def __init__(self, roots: Sequence[Node], guards: Mapping[Node, Guard], rivals: Mapping[Node, Hashable]) -> None:
        self._guards, self._layers, self._users = guards, rivals, users(roots)
        self._lines = {x.inputs[0]: x.line for x in order(roots) if x.op is prims.BRANCH}
        self._missing = {node: len(node.needs) for node in self._users}
        for call in rivals:  # it may become a choice by any of these
            for condition, _ in guards[call]:
                self._users[condition].append(call)
                self._missing[call] += 1
        self._ready = [node for node in reversed(self._users) if not self._missing[node]]
        self._held: dict[Hashable, list[Node]] = {}
        self._to_come = Counter((layer, *literal) for call, layer in rivals.items() for literal in guards[call])
        self._new: dict[Node, Node] = {}
        memo = Memo()
        self._families, self._inputs = memo.remembering(self._in_families), memo.remembering(self._inputs_of)

    def run(self) -> dict[Node, Node]:
        while self._ready or self._held:
            while self._ready:
                self._visit(self._ready.pop())
            for layer in self._next_layers():
                for family in self._families(tuple(sorted(self._held.pop(layer), key=lambda call: call.serial))):
                    self._share(family)
        return self._new

    def _visit(self, node: Node) -> None:
        if (layer := self._layers.get(node)) is None:
            with at(node.line):
                made = rebuilt(node, self._new)
                is_one = made.op is prims.BRANCH and made.inputs[1] is made.inputs[2]
                self._finish(node, made.inputs[1] if is_one and made.shape == made.inputs[1].shape else made)
        else:
            self._held.setdefault(layer, []).append(node)
            self._to_come.subtract((layer, *literal) for literal in self._guards[node])

    def _finish(self, node: Node, made: Node) -> None:
        self._new[node] = made
        for user in self._users[node]:
            self._missing[user] -= 1
            if not self._missing[user]:
                self._ready.append(user)

    def _next_layers(self) -> list[Hashable]:
        """The layers with weights keep the sides in step, so all others go first."""

        def is_complete(layer: Hashable) -> bool:
            literals = (literal for call in self._held[layer] for literal in self._guards[call])
            return not any(self._to_come[layer, condition, not side] for condition, side in literals)

        plain = [layer for layer, calls in self._held.items() if not is_weighted(calls[0])]
        most_called = sorted(self._held, key=lambda layer: -len(self._held[layer]))[:1]
        return plain or list(filter(is_complete, self._held)) or most_called

    def _in_families(self, calls: tuple[Node, ...]) -> list[Node | _Choice]:
        if (condition := _dividing(calls, self._guards)) is None:
            return list(calls)
        first, second = (tuple(x for x in calls if (condition, side) in self._guards[x]) for side in (True, False))
        others = tuple(call for call in calls if call not in first and call not in second)
        a, b = self._families(first), self._families(second)
        pairs = [_Choice(condition, x, y, _calls_in(x) + _calls_in(y)) for x, y in zip(a, b, strict=False)]
        return [*pairs, *a[len(pairs) :], *b[len(pairs) :], *self._families(others)]

    def _inputs_of(self, family: Node | _Choice) -> list[Node]:
        if isinstance(family, Node):
            x, *others = (self._new[given] for given in family.inputs)
            has_fixed_depth = family.op is prims.MATMUL and isinstance(depth := others[0].shape[-2], int)
            return [ops.narrow(x, x.rank - 1, 0, depth) if has_fixed_depth else x, *others]
        pairs = list(zip(self._inputs(family.if_true), self._inputs(family.if_false), strict=True))
        with at(self._lines.get(family.condition, family.condition.line)):
            return [ops.branch(self._new[family.condition], a, b) for a, b in pairs]

    def _share(self, family: Node | _Choice) -> None:
        calls, inputs = _calls_in(family), self._inputs(family)
        with at(calls[0].line):
            for call in calls:
                own = [self._new[size] if isinstance(size, Node) else size for size in call.shape]
                made = _called_on(calls[0], inputs, own)
                for axis, size in enumerate(own):
                    made = ops.narrow(made, axis, 0, size)
                self._finish(call, made)


def _called_on(call: Node, inputs: Sequence[Node], shape: Sequence[Size]) -> Node:
    if call.op is prims.MATMUL:
        return ops.matmul(*inputs)
    if call.op is prims.CONV:
        return ops.conv(*inputs, **call.attrs)
    return remake(call, inputs, inputs[0].shape if call.op is prims.SOFTMAX else shape)
