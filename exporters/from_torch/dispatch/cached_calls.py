"""Calls a cached function anew where its arguments depend on the data, and makes sure that no caller could tell."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._heap import differences, parts
from stillgraph._heap.watch import Watcher, unwatched
from stillgraph._python.editing import with_inner
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order


class NeededCaches(set[Any]):
    """The code of cached functions whose second call may give another result. They take a path for each key."""


def call(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [x for x in _leaves((*args, *kwargs.values())) if numbers.is_symbolic(numbers.settled(x))]
    code = getattr(cache.__wrapped__, "__code__", None)
    if not given or code is None or (code.co_filename, code.co_firstlineno) in scoped.get(NeededCaches):
        is_lone_int = len(args) == 1 and not kwargs and type(args[0]) is numbers.DataInt
        return cache(operator.index(args[0])) if is_lone_int else cache(*args, **kwargs)  # it files that apart
    before = _effects()
    result = cache.__wrapped__(*args, **kwargs)
    with unwatched():
        is_repeatable = _effects() == before and not _reads_changed(code, before) and _rests_on(result, given)
    if not is_repeatable:
        scoped.get(NeededCaches).add((code.co_filename, code.co_firstlineno))
        raise Restart(Topic.CODE, f"the cache of {code.co_qualname} decides what it gives", code.co_qualname)
    return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _effects() -> tuple[int, tuple[tuple[str, int], ...]]:
    watcher = scoped.get(Watcher)
    with unwatched():
        changed = differences.changes(watcher.heap).items()
        sizes = [(path, len(x) if type(x) in (list, dict, set) else id(x)) for path, x in changed]
    return watcher.unseen_changes, tuple(sizes)


def _reads_changed(code: Any, effects: tuple[int, tuple[tuple[str, int], ...]]) -> bool:
    """A cached result would then be from before that change."""
    names = {name for part in with_inner(code) for name in (*part.co_names, *part.co_freevars)}
    return any(not names.isdisjoint(re.findall(r"\w+", path)[-1:]) for path, _ in effects[1])


def _rests_on(result: Any, given: list[Any]) -> bool:
    """Whether it is made of those numbers alone. Its tensors then refuse writes, which a cache would keep."""
    real, nodes = scoped.get(Tracer).real, list[Node]()
    with oracle.building():
        for leaf in _leaves(result):
            if isinstance(leaf, torch.Tensor):
                (view := real.lift(leaf).stands_for).memory.is_overlapped = True
                nodes.append(view.node)
            elif numbers.is_symbolic(leaf):
                nodes.append(numbers.value_of(leaf))
            elif not parts.is_value(leaf):
                return False
    known = set(order(list(map(numbers.value_of, given))))
    return not any(node.op in (prims.INPUT, prims.NOISE) for node in order(nodes, known) if node not in known)
