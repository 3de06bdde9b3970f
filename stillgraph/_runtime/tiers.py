"""Runs calls in the smallest of a file's graphs that holds them: the file, a tier, or a graph for later calls."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stillgraph._base.manifest import Array, HandedOver, Manifest, damaged
from stillgraph._onnx.common_work import find_cuts
from stillgraph._onnx.files import read_model
from stillgraph._runtime.beside import later_graphs, smaller_tiers
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.providers import Session, SharedSession, Tuning
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS


@dataclass
class Answered:
    manifest: Manifest  # of the tier that gave it
    raw: dict[str, Array]

    @property
    def is_exact(self) -> bool:
        return bool(self.raw[self.manifest.exact])


def _cuts_between(files: Sequence[Path], manifest: Manifest) -> dict[tuple[int, int], list[HandedOver]]:
    """By the places in `files`, which may lack some of the manifest's tiers."""
    if manifest.cuts is None:
        return {(cut.smaller, cut.larger): cut.tensors for cut in find_cuts(list(map(read_model, files)))}
    listed = [Path(tier.file).name for tier in manifest.tiers]
    place = {listed.index(file.name): at for at, file in enumerate(files[:-1])} | {len(listed): len(files) - 1}
    present = [cut for cut in manifest.cuts if cut.smaller in place and cut.larger in place]
    return {(place[cut.smaller], place[cut.larger]): cut.tensors for cut in present}


class Tiers:
    def __init__(self, path: Path, manifest: Manifest, provider: str, tuning: Tuning) -> None:
        files, for_later_calls = [*smaller_tiers(path, manifest), path], later_graphs(path, manifest)
        inputs = [read_model(file).graph.input for file in files] if len(files) > 1 else []
        # Where a tier takes the same inputs as the one before, a call reaches it only through that one.
        starts = [0, *(at for at in range(1, len(files)) if inputs[at] != inputs[at - 1])]
        cuts = {} if provider in TOOLCHAINS or len(files) == 1 else _cuts_between(files, manifest)
        self._handed = {
            (start, later): cuts.get((start, later), []) for start in starts for later in range(start + 1, len(files))
        }
        shared = SharedSession(tuning) if (len(files) > 1 or for_later_calls) and provider == "cpu" else None
        opened = functools.partial(Session, provider=provider, tuning=tuning, shared=shared, in_parts=True)
        self._first: dict[int, Session] = {}
        for start in starts:
            inner = [x.source for (own, _), tensors in self._handed.items() if own == start for x in tensors]
            self._first[start] = opened(files[start], inner=list(dict.fromkeys(inner)))
            if missing := set(inner) - set(self._first[start].output_names):
                raise damaged(path, f"its cuts name {min(missing)!r}, which {files[start].name} does not compute")
        self._later = {
            (start, later): (not tensors and self._first.get(later)) or opened(files[later], given=tensors)
            for (start, later), tensors in self._handed.items()
        }
        self.for_later_calls = list(map(opened, for_later_calls))
        if shared:
            shared.open(path)
        self.largest = self._first.get(len(files) - 1) or self._later[starts[-1], len(files) - 1]

    def run(self, feeds: Sequence[Feed]) -> list[Answered]:
        """The items of one batch. Each keeps the answer of the smallest tier that was exact for it."""
        if self.for_later_calls and self.largest.feeder.continues(feeds[0]):
            session = next(x for x in self.for_later_calls if _takes(x, feeds[0]))
            return _answers(session, session.run_batch(feeds), 1)
        fitting = (at for at, session in self._first.items() if all(map(session.feeder.fits, feeds)))
        start = next(fitting, max(self._first))
        whole = self._first[start].run_batch(feeds)
        answers = _answers(self._first[start], whole, len(feeds))
        above = [(session, self._handed[key]) for key, session in self._later.items() if key[0] == start]
        for session, tensors in above:
            if any(self._is_for(session, answer) for answer in answers):
                again = session.run_batch(feeds, given={x.name: whole[x.source] for x in tensors})
                pairs = zip(answers, _answers(session, again, len(feeds)), strict=True)
                answers = [first if first.is_exact else second for first, second in pairs]
        return answers

    def _is_for(self, session: Session, answer: Answered) -> bool:
        """Whether that tier is the one to try. The largest is tried whatever the cause."""
        if answer.is_exact or session is self.largest or session.path == self.largest.path:
            return not answer.is_exact
        assert session.manifest
        demands = answer.manifest.demands(answer.raw)
        return all(demands.get(x.site, 0) <= x.capacity for x in session.manifest.limits if x.origin == "user")


def _takes(session: Session, feed: Feed) -> bool:
    return all(session.accepts(name, feed[name]) for name in session.inputs) and session.feeder.fits(feed)


def _answers(session: Session, whole: Feed, items: int) -> list[Answered]:
    assert session.manifest
    return [Answered(session.manifest, session.feeder.item(whole, place)) for place in range(items)]
