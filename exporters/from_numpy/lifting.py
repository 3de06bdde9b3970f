"""Real arrays that the data reaches, as `out = np.zeros(4)` is by `out[i] = x`.

NumPy tells nobody of what it does with a real array. So before data is written to one, all that hold it or a view of
its memory get stand-ins in its place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._heap.places import places_holding
from stillgraph._heap.watch import unwatched
from stillgraph._python.callers import HiddenState
from stillgraph._python.origins import owner
from stillgraph.exporters.from_numpy import converting
from stillgraph.exporters.from_numpy.array import CPU, Array
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore.survey import Survey
from stillgraph.exporters.from_torch.values import views
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.sharing import root_of
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Storage
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node, constant

Real: TypeAlias = np.ndarray[Any, Any]


def _refusal(why: str) -> Unsupported:
    return Unsupported(
        f"Data is written to an array that did not depend on it so far, and {why}.",
        "Make the array from the data, as with np.zeros_like(x), or assign a new one.",
    )


def lifted(array: Real) -> Array:
    """The stand-in that has taken its place everywhere."""
    tracer, root = scoped.get(Tracer), root_of(array)
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    with oracle.building():
        survey = _survey(tracer)
        sharers: dict[int, Any] = {id(x): x for x in (array, *survey.sharing_with(array))}
        sharers |= {id(x): x for x in tracer.heap.arrays if root_of(x) is root}
        puts = {key: _setters(x, survey, tracer) for key, x in sharers.items() if isinstance(x, np.ndarray)}
        if root.base is not None and not (isinstance(root.base, torch.Tensor) and tracer.real.is_born(root.base)):
            raise _refusal("another object owns its memory")
        reals = {key: x if key in puts else _as_real(x, tracer) for key, x in sharers.items()}
        memory = converting.copy_of(root).tensor.stands_for.memory
        made = {key: _view_of(real, root, memory) for key, real in reals.items()}
        for key, sharer in sharers.items():
            for put in puts.get(key, ()):
                put(made[key])
            if key not in puts:
                tracer.real.rebind(sharer, made[key].tensor)
        tracer.writes += 1
        return made[id(array)]


def _survey(tracer: Tracer) -> Survey:
    """Without the operands of the instruction in progress, which get the stand-in from its caller."""
    current = entries.current()
    assert current
    try:
        frames = current.frame_states(None)
    except HiddenState as hidden:
        scoped.get(NumPy).divert()
        raise _refusal(str(hidden)) from None
    while owner(frames[0].frame.frame.f_code.co_filename) == "ours":
        del frames[0]
    frames[0] = dataclasses.replace(frames[0], operands=[])
    try:
        return Survey(frames, (), tracer, ())
    except HiddenState as hidden:
        raise _refusal(str(hidden)) from None


def _setters(array: Real, survey: Survey, tracer: Tracer) -> list[Callable[[Any], object]]:
    found = survey.holders(array) if any(array is x for x in survey.arrays) else []
    places = places_holding(tracer.heap, array) if array in tracer.heap and tracer.heap.holders_of(array) else []
    if places is None or not all(holder.put for holder in found):
        raise _refusal("a tuple or another object holds it whose contents cannot be replaced")
    return [*(holder.put for holder in found if holder.put), *(place.put for place in places)]


def _as_real(tensor: torch.Tensor, tracer: Tracer) -> Real:
    """For one that `from_numpy` has made, or whose `numpy` was called."""
    if tracer.real.is_traced(tensor) or not tracer.real.is_born(tensor):
        raise _refusal("a tensor shares its memory")
    return tensor.numpy()


def _view_of(array: Real, root: Real, memory: Storage) -> Array:
    offset = array.ctypes.data - root.ctypes.data
    if array.dtype != root.dtype or (array.strides != root.strides and not root.flags.c_contiguous):
        raise _refusal("another array reads its memory in another dtype or order")
    chain: Node = views.hole(memory)
    if array.size == root.size and (array.flags.c_contiguous or array.strides == root.strides) and not offset:
        chain = ops.reshape(chain, array.shape)
    else:
        places = offset + sum(along * step for along, step in zip(np.indices(array.shape), array.strides, strict=True))
        if np.size(places) and not 0 <= np.min(places) <= np.max(places) < root.nbytes:
            raise _refusal("a tensor shares its memory")
        chain = ops.gather(ops.flatten(chain), constant(torch.tensor(places // array.itemsize)), 0)
    reversed_axes = frozenset(axis for axis, step in enumerate(array.strides) if step < 0)
    return Array(Traced.over(memory, chain, CPU), array.dtype, reversed_axes, not array.flags.writeable)


class Tables:
    """The real arrays that a run indexes by data, or views. Each is copied, for as long as nothing writes to it."""

    def __init__(self) -> None:
        self._written: set[int] = set()  # the ids of arrays from before the runs
        self._copied: list[tuple[Real, bytes]] = []

    def begin_run(self) -> None:
        self._copied = []

    def stand_in_for(self, array: Real) -> Array:
        root = root_of(array)
        if root not in scoped.get(Tracer).heap or id(root) in self._written:
            try:
                with entries.forgiving():
                    return lifted(array)
            except (Unsupported, ValueError):
                pass  # a copy serves, unless it or the array is written to
        copy = converting.copy_of(array)
        memory = copy.tensor.stands_for.memory
        memory.before_write = lambda: self._on_write(root)
        if not any(root is known for known, _ in self._copied):
            self._copied.append((root, root.tobytes()))
        return copy

    def check(self) -> None:
        with unwatched():
            for root in (root for root, before in self._copied if root.tobytes() != before):
                self._on_write(root)

    def _on_write(self, root: Real) -> NoReturn:
        if root not in scoped.get(Tracer).heap or id(root) in self._written:
            raise _refusal("an object holds it whose contents cannot be replaced")
        self._written.add(id(root))
        raise Restart(Topic.NUMPY, "an array that the data indexes is written to")
