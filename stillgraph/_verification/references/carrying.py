"""Tells by experiment whether a model's next call depends on this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from stillgraph._base.manifest import Array
from stillgraph._heap import differences
from stillgraph._heap.heap import Heap
from stillgraph._heap.records import variable_of
from stillgraph._sources.trees import Call
from stillgraph._verification.compare import tolerance
from stillgraph._verification.reports.report import Report

Run = Callable[[Call], list[Array]]


class CarriedState:
    """Of one model. A cache, or a value that each call writes before it reads it, does not count."""

    def __init__(self) -> None:
        self._examined: set[str] = set()
        self.shown: dict[str, None] = {}  # where an earlier call changed the answer to the same input
        self.suspected: dict[str, None] = {}  # what is read, and changes anew with each call
        self.iterators: dict[str, type] = {}

    def examine(self, heap: Heap, run: Run, call: Call, result: list[Array]) -> None:
        """`heap` is as `run(call)` has left it."""
        self.iterators |= {record.path: type(record.value) for record in reversed(heap.advanced_iterators())}
        heap.restore_arguments()
        first = differences.changes(heap)
        if self._examined.issuperset(first) or self.iterators:
            return
        self._examined.update(first)
        read = [path for path in first if variable_of(path) in heap.read]
        is_steady = _gives(run, call, result)
        second = differences.changes(heap)
        self.suspected |= {path: None for path in read if not differences.are_equal(first[path], second.get(path))}
        for other in _other_inputs(call):
            heap.restore()
            is_steady = is_steady and (not _runs(run, other) or _gives(run, call, result))
        if not is_steady:
            self.shown |= dict.fromkeys(read or first)

    def judge(self, report: Report) -> None:
        """For a file without state, which was checked on first calls."""
        way_out = "Export it again, or pass stateful=False (--no-stateful) to check first calls alone"
        if (paths := self.shown or self.iterators) and report.verdict != "fail":
            report.verdict = "fail"
            report.summary = f"the model's answer depends on what earlier calls left in {differences.listed(paths)}, "
            report.summary += f"and the file has no state. {way_out}"
        elif self.suspected:
            report.warnings.append(
                f"each call changes {differences.listed(self.suspected)}, and the file has no state. "
                "No answer depended on that in these checks"
            )


def _runs(run: Run, call: Call) -> bool:
    try:
        run(call)
    except Exception:
        return False
    return True


def _gives(run: Run, call: Call, result: list[Array]) -> bool:
    try:
        again = run(call)
    except Exception:
        return False
    pairs = zip(result, again, strict=False)
    return len(again) == len(result) and all(tolerance.agree(a, b, tolerance.default_for([a])) for a, b in pairs)


def _other_inputs(call: Call) -> Iterator[Call]:
    """Larger and smaller ones, which move a running maximum and a running minimum."""
    for factor in (2, -2):
        yield call.replaced([_changed(tensor, factor) for tensor in call.tensors])


def _changed(tensor: torch.Tensor, factor: int) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor * factor + factor
    if tensor.dtype == torch.bool:
        return ~tensor
    return tensor // 2 if factor < 0 else tensor.flatten().roll(1).view(tensor.shape)
