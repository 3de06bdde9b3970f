"""Which calls a file is checked on, and in which order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from stillgraph._sources.cases import Case
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call
from stillgraph._sources.variation import Variation
from stillgraph._verification.references.carrying import CarriedState
from stillgraph._verification.references.eager import derived_calls, eager_case, stream_cases

LONGEST_STREAM = 64  # eager's outputs for a stream are all held at once

Planned = tuple[str, Call, bool]  # with its name, and whether it is no real input


def made_from(name: str, call: Call, variation: Variation, derive: bool = False) -> list[Planned]:
    """Further calls from one sample: those that vary what may vary, and with `derive` those with other values."""
    others = [*variation.other_calls(name, call), *(derived_calls(name, call) if derive else ())]
    return [(own, other, True) for own, other in others]


def cases_for(
    source: Source, calls: Iterable[Planned], variation: Variation, state: CarriedState | None = None
) -> Iterator[Case]:
    """One at a time, so that memory does not grow with the samples. With state, the calls are one stream."""
    if not source.takes_empty_inputs:
        calls = (planned for planned in calls if not planned[2] or all(x.numel() for x in planned[1].tensors))
    calls = ((name, variation.applied_to(call), derived) for name, call, derived in calls)
    if not variation.is_stateful:
        yield from (eager_case(source, *planned, state) for planned in calls)
        return
    while waiting := list(itertools.islice(calls, LONGEST_STREAM)):
        while waiting:
            cases = stream_cases(source, waiting)
            waiting = waiting[len(cases) :]
            yield from cases


def all_cases(
    source: Source, samples: Iterable[tuple[str, Call]], variation: Variation, derive: bool, state: CarriedState | None
) -> Iterator[Case]:
    """The samples' items, then after a reset what is made from the first."""
    first: list[Planned] = []

    def items() -> Iterator[Planned]:
        for name, call in samples:
            variation.require_fit(call, name)
            for place, own in enumerate(variation.item_names(name, call)):
                planned = own, variation.item(call, place), False
                first.extend([] if first else [planned])
                yield planned

    yield from cases_for(source, items(), variation, state)
    for name, call, _ in first if derive else ():
        yield from cases_for(source, made_from(name, call, variation, derive), variation, state)
