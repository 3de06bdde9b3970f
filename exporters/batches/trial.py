"""Compares eager on a batch with eager on its items.

The graph of a batch shows which items an output rests on, and this shows that it is the output of that item alone.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import Array
from stillgraph._base.refusals import Refused
from stillgraph._sources.cases import Case
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call
from stillgraph._sources.variation import mirrored
from stillgraph._verification.compare.comparison import compare
from stillgraph._verification.references.schedule import cases_for
from stillgraph.exporters.diagnosis.recording import Recorder, array_of, differ
from stillgraph.exporters.jobs.job import Job

_MOST_SAMPLES = 2
_OTHER_KERNELS = 0.02  # a batch may get kernels that round otherwise, and a network may amplify that
_LEAST_ALIKE = 0.95
_LARGE_BATCH, _MOST_MACS, _MOST_ENTRIES = 131, 20 * 10**9, 1 << 21


def two_items(job: Job) -> tuple[Call, Call]:
    other, example, *_ = _items(job)
    return example, other


def takes_batch(job: Job, item: Call) -> bool:
    """A model that takes none has nothing to differ from."""
    cases = cases_for(job.source, [("", job.variation.batch_of([item, item]), False)], job.variation)
    return any(not case.raised for case in cases)


def require_equal_answers(job: Job, suspect: SourceLine | None) -> None:
    alone = [(call, case) for call in _items(job) if not (case := _last_case(job, job.source, call)).raised]
    if len(alone) < 2:
        return
    calls, cases = [call for call, _ in alone], [case for _, case in alone]
    batch, tolerance = job.variation.batch_of(calls), job.criteria.tolerance
    together = _last_case(job, job.source, batch)
    splits = [] if together.raised else list(_splits(together.outputs, cases))
    if together.raised or any(_are_answers(cases, parts, tolerance) for parts in splits):
        return
    blank = [place for place, call in enumerate(calls) if not any(x.any() for x in call.tensors)]
    if close := [parts for parts in splits if _are_answers(cases, parts, _OTHER_KERNELS, blank)]:
        among_copies = [_among_copies(job, call, case, place, len(calls)) for place, (call, case) in enumerate(alone)]
        if any(_are_answers(among_copies, parts, tolerance) for parts in close):
            return
    lines = (_first_departure(job, batch, call, place) for place, call in enumerate(calls))
    raise refusal(next(filter(None, lines), suspect))


def require_equal_in_a_large_batch(job: Job, macs: int, suspect: SourceLine | None) -> None:
    """For a model that counts or cuts its items, so that the graph of two does not show all that it does."""
    item = job.inputs[0].load()
    entries = sum(x.numel() for x in item.tensors)
    items = min(_LARGE_BATCH, _MOST_MACS // max(macs, 1), _MOST_ENTRIES // max(entries, 1))
    if items < 4:
        return
    batch, alone = job.variation.batch_of([item] * items), _last_case(job, job.source, item)
    together = _last_case(job, job.source, batch)
    if not together.raised and not any(
        _are_answers([alone] * items, parts, _OTHER_KERNELS) for parts in _splits(together.outputs, [alone] * items)
    ):
        raise refusal(_first_departure(job, batch, item, items - 1) or suspect)


def refusal(line: SourceLine | None, how: str = "together they can give other results than each alone") -> Refused:
    return Refused(
        f"The items of a batch affect each other: {how}.",
        "Leave out dynamic_batch, or keep this step within one item. If that axis is no batch, name it in "
        "dynamic_axes, and give it a capacity.",
        line,
    )


def _among_copies(job: Job, call: Call, alone: Case, place: int, items: int) -> Case:
    """The item's answer with the rounding of a batch, and no other item beside it."""
    outputs = _last_case(job, job.source, job.variation.batch_of([call] * items)).outputs
    parts = next(_splits(outputs, [alone] * items), None)
    return dataclasses.replace(alone, outputs=parts[place], replays=list) if parts else alone


def _items(job: Job) -> list[Call]:
    """Of one size, and far enough apart to move a mean, a maximum and a minimum."""
    example = job.inputs[0].load()
    sizes = job.variation.sizes(example)
    samples = [job.variation.resized(given.load(), sizes) for given in job.inputs[1 : 1 + _MOST_SAMPLES]]
    halved = [x * 0.5 if x.is_floating_point() else x.flip(-1) for x in mirrored(example).tensors]
    blank = list(map(torch.zeros_like, example.tensors))
    items = [example.replaced(halved), example, example.replaced(blank), *samples]
    return [_sharing(job, example, item) for item in items]


def _sharing(job: Job, example: Call, item: Call) -> Call:
    pairs = enumerate(zip(example.tensors, item.tensors, strict=True))
    return item.replaced([common if place in job.variation.shared else own for place, (common, own) in pairs])


def _last_case(job: Job, source: Source, call: Call) -> Case:
    """Through the state, an item may reach the others in the next call."""
    *_, last = cases_for(source, [("", call, True)] * (2 if job.variation.is_stateful else 1), job.variation)
    return last


def _splits(outputs: Sequence[Array], cases: Sequence[Case]) -> Iterator[list[list[Array]]]:
    """The ways in which a batch's outputs may hold those of each item."""
    items, each = len(cases), len(cases[0].outputs)
    if len({len(case.outputs) for case in cases}) > 1:  # some items give None
        ends = list(itertools.accumulate((len(case.outputs) for case in cases), initial=0))
        yield from [[list(outputs[a:b]) for a, b in itertools.pairwise(ends)]] if ends[-1] == len(outputs) else []
        return
    if len(outputs) == each:
        columns = [_pieces(x, [case.outputs[at] for case in cases]) for at, x in enumerate(outputs)]
        yield [list(row) for row in zip(*columns, strict=True)]
        yield [list(outputs)]  # of a model that reads the first item only
    elif len(outputs) == each * items:
        yield [list(outputs[at * each : (at + 1) * each]) for at in range(items)]
    yield from _by_output(outputs, cases)


def _by_output(outputs: Sequence[Array], cases: Sequence[Case]) -> Iterator[list[list[Array]]]:
    """Each output is one tensor for all items, or a list with one for each."""
    rest, columns = list(outputs), []
    for at in range(len(cases[0].outputs) if len(outputs) > len(cases[0].outputs) else 0):
        alone = [case.outputs[at] for case in cases]
        is_listed = [x.shape for x in rest[: len(cases)]] == [x.shape for x in alone]
        if not rest:
            return
        columns.append(rest[: len(cases)] if is_listed else _pieces(rest[0], alone))
        rest = rest[len(cases) if is_listed else 1 :]
    if columns and not rest:
        yield [list(row) for row in zip(*columns, strict=True)]


def _pieces(whole: Array, alone: Sequence[Array]) -> list[Array]:
    """Along the axis on which the items stand, end to end or stacked. Shorter items may have been padded."""
    for axis, size in enumerate(whole.shape):
        if whole.ndim == alone[0].ndim and size == sum(x.shape[axis] for x in alone):
            parts = np.split(whole, np.cumsum([x.shape[axis] for x in alone])[:-1], axis)
            return [part[tuple(map(slice, x.shape))] for part, x in zip(parts, alone, strict=True)]
        if whole.ndim > alone[0].ndim and size == len(alone):
            parts = [np.asarray(part) for part in np.moveaxis(whole, axis, 0)]
            return [
                part.reshape(x.shape) if part.size == x.size else part for part, x in zip(parts, alone, strict=True)
            ]
    return [whole] * len(alone)


def _without_place(got: Array, alone: Array, place: int) -> Array:
    """A column may tell which item a row belongs to. Alone, every item is the first."""
    if got.shape != alone.shape or not got.ndim or got.dtype == bool:
        return got
    return np.where(((got == place) & (alone == 0)).all(0), alone, got)


def _has_like_values(got: Array, alone: Array) -> bool:
    if got.shape != alone.shape or not got.size:
        return got.shape == alone.shape
    alike = np.isclose(np.sort(got, None), np.sort(alone, None), rtol=_OTHER_KERNELS, equal_nan=True)
    return bool(alike.mean() >= _LEAST_ALIKE)


def _are_answers(
    cases: Sequence[Case], parts: Sequence[Sequence[Array]], tolerance: float | None, blank: Sequence[int] = ()
) -> bool:
    """On `blank` items scores tie throughout, so other kernels may keep a few other rows, in another order."""
    for place, (case, got) in enumerate(zip(cases, parts, strict=False)):
        plain = [_without_place(x, alone, place) for x, alone in zip(got, case.outputs, strict=True)]
        if place in blank and all(map(_has_like_values, plain, case.outputs)):
            continue
        if compare(case, plain, tolerance).status == "fail":
            return False
    return True


def _first_departure(job: Job, batch: Call, item: Call, place: int) -> SourceLine | None:
    """The first line whose result for the item alone is not among its results for the batch."""
    together, alone, items = Recorder(), Recorder(), job.variation.item_count(batch)
    _last_case(job, together.around(job.source), batch)
    _last_case(job, alone.around(job.source), item)
    at_line = defaultdict(list)
    for (line, name, _), value in together.results.items():
        at_line[line, name].append(array_of(value))
    for (line, name, _), value in alone.results.items():
        want = array_of(value)
        found = [_pieces(x, [want] * items)[place] for x in at_line[line, name]]
        comparable = [_without_place(x, want, place) for x in found if x.shape == want.shape]
        if "empty" not in name and len(comparable) == len(found) and all(differ(want, x) for x in comparable):
            return line
    return None
