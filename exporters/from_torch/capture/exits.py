"""Tells where a truth test leads, and whether that leaves a loop.

What follows such a side does not depend on the turn, so the ways out of all turns can join, and need no run each.
"""

from __future__ import annotations

import functools
import gc
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any

from stillgraph._torch.frames import is_looping_builtin, owner
from stillgraph.exporters.from_torch.capture.flow import Flow, flow_of, while_loops


@dataclass(frozen=True)
class Onward:
    """Where a frame goes on, and the loops that it leaves on the way."""

    place: int
    iterators: tuple[int, ...] = ()  # the places on the stack of those that it will not step again
    whiles: tuple[int, ...] = ()  # the numbers of the lines of the `while` loops
    last: int = 0  # the last place of all those loops

    @property
    def is_exit(self) -> bool:
        return bool(self.iterators or self.whiles)


@functools.lru_cache(maxsize=4096)
def side_of_test(code: CodeType, place: int, truth: bool) -> Onward | None:
    """None where the step is no plain truth test."""
    flow = flow_of(code)
    if flow.steps[place].opname == "TO_BOOL":
        place = flow.place_at(flow.steps[place + 1].offset)
    name = flow.steps[place].opname
    if not name.startswith("POP_JUMP_") or not name.endswith(("_TRUE", "_FALSE")):
        return None
    target = next(after for after, jumps in flow.following(place) if jumps == (truth == name.endswith("_TRUE")))
    while flow.steps[target].opname in ("NOP", "NOT_TAKEN", "JUMP_FORWARD"):
        target = flow.following(target)[0][0]

    def leaves(first: int, head: int) -> bool:
        return _reaches(flow, place, head, first) and not _reaches(flow, target, head, first)

    heads = [at for at, step in enumerate(flow.steps[:place]) if step.opname == "FOR_ITER" and at in flow.depths]
    fors = [head for head in heads if leaves(head, head)]
    whiles = [loop for loop in while_loops(code) if loop.first <= place and leaves(loop.first, loop.body)]
    last = max([*(flow.following(head)[0][0] - 1 for head in fors), *(loop.last for loop in whiles)], default=0)
    return Onward(target, tuple(flow.depths[head] - 1 for head in fors), tuple(loop.number for loop in whiles), last)


def _reaches(flow: Flow, start: int, head: int, first: int) -> bool:
    """Without entering the loop anew, by way of the step before its `first`."""
    seen, todo = {first - 1}, [start]
    while todo:
        if (place := todo.pop()) not in seen:
            seen.add(place)
            todo += [after for after, _ in (*flow.following(place), *flow.handlers(place))]
    return head in seen


def ends_quietly(iterator: Any) -> bool:
    """A generator of the model's runs its `finally` when it is dropped."""
    kind = type(iterator)
    if kind is GeneratorType and not is_looping_builtin(iterator.gi_code.co_filename):
        return owner(iterator.gi_code.co_filename) == "ours"
    held = [
        part
        for own in gc.get_referents(iterator)
        for part in (own if issubclass(kind, zip) and type(own) is tuple else [own])
    ]
    inner = [part for part in held if hasattr(type(part), "__next__")]
    return kind.__module__ == "builtins" and all(map(ends_quietly, inner))
