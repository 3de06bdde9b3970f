"""Tells where a truth test leads, and whether that leaves a loop.

What follows such a side does not depend on the turn, so the ways out of all turns can join, and need no run each.
"""

from __future__ import annotations

import functools
import gc
from dataclasses import dataclass
from types import CodeType, FrameType, GeneratorType
from typing import Any

from stillgraph._python.flow import Flow, flow_of, while_loops
from stillgraph._python.origins import is_looping_builtin, owner
from stillgraph._python.versions import PYTHON


@dataclass(frozen=True)
class Continuation:
    """Where a frame goes on, and the loops that it leaves on the way."""

    index: int
    iterators: tuple[int, ...] = ()  # the slots on the stack of those that it will not step again
    whiles: tuple[int, ...] = ()  # the numbers of the lines of the `while` loops
    last: int = 0  # the last index of all those loops

    @property
    def is_exit(self) -> bool:
        return bool(self.iterators or self.whiles)


@functools.lru_cache(maxsize=4096)
def side_of_test(code: CodeType, index: int, truth: bool) -> Continuation | None:
    """None where the instruction is no plain truth test."""
    flow = flow_of(code)
    if flow.instructions[index].opname == "TO_BOOL":
        index = flow.index_at(flow.instructions[index + 1].offset)
    name = flow.instructions[index].opname
    if not name.startswith("POP_JUMP_") or not name.endswith(("_TRUE", "_FALSE")):
        return None
    target = next(after for after, jumps in flow.following(index) if jumps == (truth == name.endswith("_TRUE")))
    while flow.instructions[target].opname in ("NOP", "NOT_TAKEN", "JUMP_FORWARD"):
        target = flow.following(target)[0][0]

    def leaves(first: int, head: int) -> bool:
        return _reaches(flow, index, head, first) and not _reaches(flow, target, head, first)

    heads = [
        at
        for at, instruction in enumerate(flow.instructions[:index])
        if instruction.opname == "FOR_ITER" and at in flow.depths
    ]
    fors = [head for head in heads if leaves(head, head)]
    whiles = [loop for loop in while_loops(code) if loop.first <= index and leaves(loop.first, loop.body)]
    last = max([*(flow.following(head)[0][0] - 1 for head in fors), *(loop.last for loop in whiles)], default=0)
    slots = tuple(flow.depths[head] - 1 - slot for head in fors for slot in range(PYTHON.iterator_slots))
    return Continuation(target, slots, tuple(loop.number for loop in whiles), last)


def side_taken(frame: FrameType, truth: bool) -> Continuation | None:
    """Where the frame goes on if the test that it waits in has that answer."""
    return side_of_test(frame.f_code, flow_of(frame.f_code).index_at(frame.f_lasti), truth)


def leads_to_raise(frame: FrameType, truth: bool) -> bool:
    """Whether all ways from that answer to its test end in a `raise`, also by way of `return False`."""
    return _leads_to_raise(frame, flow_of(frame.f_code).index_at(frame.f_lasti), truth)


def _leads_to_raise(frame: FrameType, test: int, truth: bool) -> bool:
    side, caller = side_of_test(frame.f_code, test, truth), frame.f_back
    if side is None or (ends := _ends(frame.f_code, side.index)) == {"raise"}:
        return side is not None
    if ends not in ({"True"}, {"False"}) or caller is None:
        return False
    return _leads_to_raise(caller, flow_of(caller.f_code).index_at(caller.f_lasti) + 1, ends == {"True"})


@functools.lru_cache(maxsize=4096)
def _ends(code: CodeType, start: int) -> set[str]:
    """How the ways from there end: in "raise", in a "loop", or in the text of the constant that they return."""
    flow, reached, found = flow_of(code), {start}, set[str]()
    for index, instruction in enumerate(flow.instructions[start:], start):
        following = [after for after, _ in flow.following(index)] if index in reached else None
        if following:
            reached.update(following)
            found |= {"loop"} if min(following) <= index else set()
        elif following is not None and instruction.opname.startswith("RETURN_"):
            value = instruction if instruction.opname == "RETURN_CONST" else flow.instructions[index - 1]
            found.add(value.argrepr if "CONST" in value.opname else "a value")
        elif following is not None:
            found.add("raise")
    return found


def is_at_branch(frame: FrameType) -> bool:
    return flow_of(frame.f_code).is_stop(frame.f_lasti) or side_taken(frame, True) is not None


def calls_in_a_loop(frame: FrameType) -> bool:
    """Whether it could make its present call again. An iterator's item cannot be asked for again."""
    flow = flow_of(frame.f_code)
    index = flow.index_at(frame.f_lasti)
    return flow.instructions[index].opname not in ("FOR_ITER", "SEND") and flow.is_in_loop(index)


def _reaches(flow: Flow, start: int, head: int, first: int) -> bool:
    """Without entering the loop anew, by way of the instruction before its `first`."""
    seen, todo = {first - 1}, [start]
    while todo:
        if (index := todo.pop()) not in seen:
            seen.add(index)
            todo += [after for after, _ in (*flow.following(index), *flow.handlers(index))]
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
