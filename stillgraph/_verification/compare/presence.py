"""Lines eager's result up with the outputs of a file whose paths give results of different forms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from stillgraph._base.manifest import Array, Output
from stillgraph._sources.cases import Case, Replay


@dataclasses.dataclass
class LinedUp:
    """The outputs that either side has. What one lacks is a table without rows there."""

    case: Case
    got: list[Array]
    outputs: list[Output]
    problem: str | None = None  # that no comparison of entries would show


def lined_up(case: Case, got: Sequence[Array | None], outputs: Sequence[Output]) -> LinedUp:
    """`got` has None for an output that is not present. Eager's tensors get the file's dtypes."""
    in_file = [at for at, array in enumerate(got) if array is not None]
    in_eager = _places_in_file(case, outputs) or in_file
    present = {at: array for at, array in enumerate(got) if array is not None}
    if (len(in_eager) != len(case.outputs) and case.outputs) or not any(x.present or x.dtypes for x in outputs):
        return LinedUp(case, list(present.values()), [outputs[at] for at in in_file])
    wanted = dict(zip(in_eager, case.outputs, strict=False))
    like = {at: (wanted | present)[at] for at in sorted(wanted | present)}
    disputed = wanted.keys() ^ present.keys()

    def spread(arrays: Sequence[Array]) -> list[Array]:
        own = dict(zip(wanted if len(arrays) == len(wanted) else present, arrays, strict=True))
        return filled(own)

    def filled(own: dict[int, Array]) -> list[Array]:
        arrays = {at: own.get(at, np.zeros((0, *x.shape[1:]), x.dtype)) for at, x in like.items()}
        cast = {at: x.astype(like[at].dtype) if x.dtype.name in outputs[at].dtypes else x for at, x in arrays.items()}
        return [np.atleast_1d(x) if at in disputed else x for at, x in cast.items()]

    def spreading(replays: Callable[[], Iterable[Replay]]) -> Callable[[], Iterator[Replay]]:
        sizes = len(wanted), len(present)
        return lambda: (dataclasses.replace(x, outputs=spread(x.outputs)) for x in replays() if len(x.outputs) in sizes)

    names, tables = dict(zip(wanted, case.output_names, strict=True)), dict(zip(wanted, case.tables, strict=True))
    changed = dataclasses.replace(
        case,
        outputs=filled(wanted),
        output_names=[names.get(at, outputs[at].name) for at in like],
        tables=[tables.get(at, -1) for at in like],
        replays=spreading(case.replays),
        probes=spreading(case.probes),
        float16_replays=case.float16_replays and spreading(case.float16_replays),
    )
    problems = (
        f"{outputs[at].name}: {'eager' if at in wanted else 'the file'} gives an empty tensor, and the other none"
        for at in sorted(disputed)
        if all(not like[other].size for other in disputed)
    )
    return LinedUp(changed, filled(present), [outputs[at] for at in like], next(problems, None))


def _places_in_file(case: Case, outputs: Sequence[Output]) -> list[int] | None:
    """None if the reference's result has another form than the exported model's."""
    known = {(output.place, len(output.counts)): at for at, output in enumerate(outputs) if output.place is not None}
    found = [known.get((place, array.ndim), -1) for place, array in zip(case.places, case.outputs, strict=False)]
    written = [at for at, output in enumerate(outputs) if output.place is None]
    found += written[: len(case.outputs) - len(found)]
    return found if -1 not in found and len(set(found)) == len(case.outputs) else None
