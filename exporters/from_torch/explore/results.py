"""One list of outputs for all paths, also where their results differ in form.

Before: one path returns `[None]`, and another `[boxes]`. After: both give `boxes` and a flag that tells whether it is
present. The first gives zeros for it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.refusals import LimitKind, Reason
from stillgraph._sources.trees import Outline
from stillgraph.exporters.from_torch.explore.choices import Outcome, failure
from stillgraph.exporters.from_torch.explore.points import End
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at
from stillgraph.rewrites.planning.ports import Returned


class _Key(NamedTuple):
    """Tensors of different paths are one output if they agree in this."""

    path: tuple[str, ...]
    rank: int
    repetition: int  # two keys of a dict may print alike


class _Result:
    """What one path returns."""

    def __init__(self, end: End) -> None:
        assert end.outline and end.outcome.outputs is not None
        self.outline: Outline = end.outline
        self.tensors: dict[_Key, Node] = {}
        seen = Counter[tuple[str, ...]]()
        for path, node in zip(end.outline.tensor_paths, end.outcome.outputs, strict=False):
            self.tensors[_Key(path, node.rank, seen[path])] = node
            seen[path] += 1
        self.carried = end.outcome.outputs[len(self.tensors) :]  # the written arguments and the state


class Results:
    """The outputs that the paths' ends have between them. An end that does not fit among those before it is flagged."""

    def __init__(self, ends: Sequence[End], line_of: Callable[[End], SourceLine]) -> None:
        """The example's end comes first. `line_of` gives the branch that leads to an end."""
        self._line_of, self._example = line_of, _Result(ends[0])
        self._fitting: dict[End, _Result] = {}
        self._misfits: dict[End, str] = {}
        self._orders: dict[tuple[_Key, ...], None] = {}
        for end in ends:
            result = _Result(end)
            if problem := self._misfit(result):
                self._misfits[end] = problem
            else:
                self._fitting[end], self._orders[tuple(result.tensors)] = result, None
        self._sides = {
            key: [x.tensors[key] for x in self._fitting.values() if key in x.tensors]
            for key in _in_one_order(self._orders) or ()
        }
        self._dtypes = {key: _common_dtype(sides) for key, sides in self._sides.items()}
        self._holders = {key: tuple(key in order for order in self._orders) for key in self._sides}
        self._flags = {holders: key for key, holders in self._holders.items() if not all(holders)}

    def _misfit(self, result: _Result) -> str | None:
        if [(x.dtype, x.rank) for x in result.carried] != [(x.dtype, x.rank) for x in self._example.carried]:
            return "this path leaves tensors of another dtype or rank in the arguments than the example's"
        if (order := tuple(result.tensors)) in self._orders:
            return None
        for other in self._fitting.values():
            if place := result.outline.value_in_place_of(other.outline) or other.outline.value_in_place_of(
                result.outline
            ):
                return f"{place} on one path and holds a tensor on another. Return a tensor or None there"
        if _in_one_order([*self._orders, order]) is None:
            return "this path returns its tensors in another order than the others"
        return None

    @property
    def names(self) -> list[str]:
        known = {key: x for y in self._fitting.values() for key, x in zip(y.tensors, y.outline.names, strict=True)}
        return [known[key] for key in self._sides]

    @property
    def described(self) -> list[Returned]:
        flags = list(self._flags)
        return [
            Returned(
                "".join(key.path),
                flags.index(self._holders[key]) if self._holders[key] in flags else None,
                tuple(dict.fromkeys(x.dtype for x in sides if x.dtype != self._dtypes[key])),
                key in self._example.tensors,
            )
            for key, sides in self._sides.items()
        ]

    @property
    def warnings(self) -> list[str]:
        outlines, found = [result.outline for result in self._fitting.values()], []
        if any(outline.has_data_numbers for outline in outlines):
            found.append("the model returns Python numbers that depend on the data; only tensors become outputs")
        for difference in filter(None, map(self._example.outline.other_difference, outlines)):
            found.append(f"{difference}, as a branch decides; only tensors become outputs, so the file does not tell")
        return list(dict.fromkeys(found))

    def outcome_at(self, end: End) -> Outcome:
        """Its outputs are the results, their flags, and then all else that the path gives."""
        if end in self._misfits:
            return failure(Reason(LimitKind.BRANCH, self._line_of(end), self._misfits[end]))
        result, failures = self._fitting[end], dict(end.outcome.failures)
        with at(NOWHERE):
            outputs = [self._output(key, result) for key in self._sides]
            flags = [ops.full([1], key in result.tensors, torch.bool) for key in self._flags.values()]
            for key, node in result.tensors.items():
                if is_rounded := _is_rounded(node, self._dtypes[key]):
                    problem = f"result{''.join(key.path)} is a float on other paths, and too large an integer for that"
                    failures[Reason(LimitKind.RANGE, self._line_of(end), problem)] = is_rounded
        return Outcome([*outputs, *flags, *result.carried], failures)

    def _output(self, key: _Key, result: _Result) -> Node:
        if key in result.tensors:
            return ops.cast(result.tensors[key], self._dtypes[key])
        axes = zip(*(side.shape for side in self._sides[key]), strict=True)
        shape = [sizes[0] if isinstance(sizes[0], int) and len(set(sizes)) == 1 else 0 for sizes in axes]
        return ops.full(shape, 0, self._dtypes[key])


def _common_dtype(sides: Sequence[Node]) -> torch.dtype:
    """A tensor without entries has no say, as the `torch.empty(0)` of an early return."""
    dtype, *others = [x.dtype for x in sides if 0 not in x.shape] or [x.dtype for x in sides]
    for other in others:
        dtype = torch.promote_types(dtype, other)
    return dtype


def _is_rounded(x: Node, dtype: torch.dtype) -> Node | None:
    if x.is_float or not dtype.is_floating_point or 0 in x.shape:
        return None
    largest = round(2 / torch.finfo(dtype).eps)
    if max(map(abs, x.bounds)) <= largest:
        return None
    return ops.any_of(ops.lt(largest, ops.pointwise(prims.ABS, ops.cast(x, torch.int64))))


def _in_one_order(orders: Iterable[Sequence[_Key]]) -> list[_Key] | None:
    """All keys, so that each order is kept, and else as they first appear. None if the orders contradict each other."""
    orders = list(orders)
    keys = list(dict.fromkeys(itertools.chain(*orders)))
    number = {key: place for place, key in enumerate(keys)}
    later: list[set[int]] = [set() for _ in keys]
    for first, second in itertools.chain(*map(itertools.pairwise, orders)):
        later[number[first]].add(number[second])
    waiting = Counter(itertools.chain(*later))
    ready, found = [place for place in range(len(keys)) if not waiting[place]], []
    while ready:
        found.append(place := heapq.heappop(ready))
        for other in later[place]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, other)
    return [keys[place] for place in found] if len(found) == len(keys) else None
