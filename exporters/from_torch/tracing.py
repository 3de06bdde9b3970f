"""The run of a model that is being captured.

Torch's functions, the stand-ins' methods and hooks are called by the model, so no argument can lead them to it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stillgraph._base import scoped

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.capture.arguments import Arguments
    from stillgraph.exporters.from_torch.capture.clock import Clock
    from stillgraph.exporters.from_torch.capture.entries import Entries
    from stillgraph.exporters.from_torch.capture.loops import Loops
    from stillgraph.exporters.from_torch.capture.redirect import Redirector
    from stillgraph.exporters.from_torch.capture.resuming.resumer import Resumer
    from stillgraph.exporters.from_torch.capture.tracer import Tracer
    from stillgraph.exporters.from_torch.oracle import Oracle
    from stillgraph.rewrites.ir.graph import Node


@dataclass
class Tracing:
    oracle: Oracle
    entries: Entries
    tracer: Tracer
    redirector: Redirector
    loops: Loops
    resumer: Resumer
    clock: Clock
    arguments: Arguments
    has_replacements: bool  # some plain objects may have given way to stand-ins, so that paths can join
    unjoinable: Container[Node] = ()  # values that equal only themselves at a join
    is_batched: bool = False  # the graph will be mapped over a batch
    is_building: bool = False  # our own code runs, and not the model's
    hook_notes: dict[str, Any] = field(default_factory=dict)  # from a hook, for those that fire inside it


_ACTIVE: ContextVar[Tracing | None] = ContextVar("stillgraph tracing", default=None)
active = _ACTIVE.get


def activated(tracing: Tracing | None) -> contextlib.AbstractContextManager[Tracing | None]:
    return scoped.value(_ACTIVE, tracing)


def required() -> Tracing:
    tracing = active()
    if tracing is None:
        raise RuntimeError("This value was made during an export, and has no data outside it or in another thread.")
    return tracing
