"""Finds the further lines that need a hook, once the capture has been refused at one.

Each function that needs a hook gets one that gives what it gave in eager, as if that were an input. The example's path
is then captured again, up to the next refusal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.errors import StillgraphError
from stillgraph._base.progress import OutOfTime
from stillgraph._base.refusals import Unsupported
from stillgraph._heap.watch import unwatched
from stillgraph._sources.trees import Call
from stillgraph._verification.references.eager import eager_case
from stillgraph.exporters.from_torch.capture import Entered
from stillgraph.exporters.from_torch.control.entries import Entries
from stillgraph.exporters.from_torch.hooks import patching
from stillgraph.exporters.from_torch.hooks.registry import Hook
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.jobs.session import CaptureSession
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.captured import Sample
from stillgraph.exporters.refusal import hook_target
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, make

_MOST_OBSTACLES = 10


def further_obstacles(session: CaptureSession, first: Unsupported, entered: Entered) -> list[Unsupported]:
    found, replay = [first], _Replay(session)
    session.job.progress.tell_of("look for other lines that need a hook")
    session.job = dataclasses.replace(session.job, dump=None)  # it keeps the runs that were refused
    with contextlib.suppress(OutOfTime, StillgraphError):
        while len(found) < _MOST_OBSTACLES and replay.add(hook_target(found[-1])):
            try:
                replay.capture(entered)
                break
            except OutOfTime:
                raise
            except Unsupported as refusal:
                if replay.has_strayed or hook_target(refusal) in (None, *replay.results):
                    break
                found.append(refusal)
    return found[1:]


class _Replay:
    """The results of some functions on the example, call by call."""

    def __init__(self, session: CaptureSession) -> None:
        self._session = session
        self.results: dict[str, list[Call]] = defaultdict(list)
        self.has_strayed = False  # the capture has made a call that eager did not
        self._values: dict[Node, torch.Tensor] = {}
        self._run: Entries | None = None
        self._calls = Counter[str]()

    def add(self, target: str | None) -> bool:
        """Tells whether eager calls that function."""
        if target is None:
            return False

        def record(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with unwatched():
                call = Call.of((result,))
                self.results[target].append(call.replaced([x.detach().clone() for x in call.tensors]))
            return result

        with patching.applied([Hook(target, record)], lambda: True):
            case = eager_case(self._session.job.source, "the example", self._session.example)
        return not case.raised and target in self.results

    def capture(self, entered: Entered) -> None:
        session = self._session
        hooks = [Hook(target, functools.partial(self._replayed, target)) for target in self.results]
        values = session.ports.values(session.example.tensors)
        sample = Sample(lambda: Evaluator(session.ports.inputs, values, later_inputs=self._values), lambda: True)
        with patching.applied(hooks, oracle.is_capturing):
            session.capture_of(session.subject(session.ports, None), [sample], 0, entered, session.job.capacity)

    def _replayed(self, target: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with oracle.building():
            if self._run is not scoped.get(Entries):
                self._run, self._calls = scoped.get(Entries), Counter()
            number, self._calls[target] = self._calls[target], self._calls[target] + 1
            if number >= len(self.results[target]):
                self.has_strayed = True
                raise Unsupported("The capture calls this function more often than eager.")
            call, stand_ins = self.results[target][number], []
            for place, x in enumerate(call.tensors):
                node = make(prims.INPUT, [], x.shape, x.dtype, place=f"{target} {number} {place}")
                self._values[node] = x
                stand_ins.append(Traced.holding(node, x.device))
            return call.with_tensors(stand_ins, scoped.get(NumPy).array_over)[0][0]
