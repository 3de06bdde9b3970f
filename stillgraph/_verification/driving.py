"""Runs cases through a file as a service would: in a stream, among other items, and with junk in all padding."""

from __future__ import annotations

import time
from collections import deque

from stillgraph._base.manifest import Array
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.providers import Session
from stillgraph._runtime.timing import LONG_RUN, fastest

_NEIGHBOURS = 2


class Driver:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.state: Feed | None = None
        self._calls = 0
        self._first: tuple[Feed, float] | None = None  # with the seconds that it took
        self._earlier: deque[Feed] = deque(maxlen=_NEIGHBOURS if session.manifest and session.manifest.batch else 0)

    def can_run(self, feed: Feed, continues: bool) -> bool:
        """A small tier leaves a stream at the first call that it cannot hold."""
        if not self.session.feeder.fits(feed):
            self.state = None
            return False
        return self.state is not None or not continues

    def fed(self, feed: Feed, continues: bool) -> Feed:
        return {**feed, **(self.state or {})} if continues else feed

    def seconds(self) -> float | None:
        """Of the first call."""
        if self._first is None:
            return None
        feed, cold = self._first
        return cold if cold >= LONG_RUN else fastest(lambda: self.session.run(feed))

    def run(self, feed: Feed) -> dict[str, Array]:
        """In a batch, the earlier cases are its neighbours, and its place among them moves."""
        items, self._calls = list(self._earlier), self._calls + 1
        items.insert(place := (self._calls + 1) % (len(items) + 1), feed)
        started = time.perf_counter()
        raw = self.session.feeder.item(self.session.run_batch(items, with_junk=True), place)
        self._first = self._first or (feed, time.perf_counter() - started)
        self._earlier.append(feed)
        self.state = self.session.manifest.state_after(raw) if self.session.manifest else {}
        return raw
