"""Chooses how many slots each data-dependent size gets, and names the sites."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from stillgraph._errors import UsageError
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._bounds import UNBOUNDED
from stillgraph.rewrites._deep import Memo
from stillgraph.rewrites._evaluate import Evaluator
from stillgraph.rewrites._graph import Node, Size, order
from stillgraph.rewrites._sites import Site, Unsupported

CHEAP_SLOTS = 4096
_CHEAP_ELEMENTS = 1 << 22
_CHEAP_MACS = 2 * 10**9
_HEADROOM = 4
_FLOOR, _BLIND_FLOOR = 1024, 2048
EVERY_SITE = "*"


@dataclass
class Limit:
    name: str
    kind: str  # nms, rounds, kept, mask, size, check or branch
    site: Site
    capacity: int = 0
    origin: str = "proven"  # or "user", "samples", "floor", "default"
    message: str = ""
    macs: int = 0  # of the operators that run on its slots


@dataclass(frozen=True)
class Slots:
    name: str
    capacity: int
    bound: int  # no tensor can use more of this size than that
    most_needed: int  # what it may report; where it cannot overflow, no more than its site's capacity

    def reported(self, needed: Node) -> Node:
        return ops.minimum(needed, self.most_needed) if needed.bounds[1] > self.most_needed else needed


@dataclass
class Planner:
    """`samples` are real inputs; without any, capacities come from bounds and floors alone."""

    requested: Mapping[str, int]
    samples: Sequence[Callable[[], Evaluator]]
    limits: dict[str, Limit] = field(default_factory=dict)
    _names: dict[tuple[str, Site], str] = field(default_factory=dict)

    def name(self, kind: str, site: Site) -> str:
        """One name a line of source: `mask`, `mask2`, and so on."""
        earlier = sum(other == kind for other, _ in self._names)
        return self._names.setdefault((kind, site), f"{kind}{earlier + 1 if earlier else ''}")

    def record(self, name: str, kind: str, site: Site, capacity: int, origin: str) -> int:
        """A line may run many times. Those of its runs that can overflow set its capacity, if there are any."""
        limit = self.limits.setdefault(name, Limit(name, kind, site))
        if origin != "proven":
            limit.capacity = capacity if limit.origin == "proven" else max(limit.capacity, capacity)
            limit.origin = origin
        elif limit.origin == "proven":
            limit.capacity = max(limit.capacity, capacity)
        return capacity

    def settled(self, name: str, chosen: int, bound: int) -> Slots:
        """Once all runs of a line are recorded: each that can overflow gets the capacity that `exact` tests."""
        capacity = self.limits[name].capacity
        slots = min(max(chosen, capacity), bound)
        return Slots(name, slots, bound, bound if slots < bound else min(bound, capacity))

    def choose(
        self, name: str, kind: str, site: Site, bound: int, cheap: bool, seen: Callable[[Evaluator], int]
    ) -> int:
        wanted, origin = self.requested.get(name, self.requested.get(EVERY_SITE)), "user"
        if wanted is None and bound >= UNBOUNDED:
            raise Unsupported(
                "This size depends on the data and has no upper bound.",
                f"Give it one: capacity={{'{name}': N}}, or --capacity {name}=N.",
                site,
            )
        if wanted is None and cheap:
            wanted = bound
        elif wanted is None and self.samples:
            wanted, origin = (
                max(_FLOOR, _HEADROOM * max(seen(sample()) for sample in self.samples)),
                "samples",
            )
        elif wanted is None:
            wanted, origin = _BLIND_FLOOR, "floor"
        return self.record(name, kind, site, min(wanted, bound), origin if wanted < bound else "proven")

    def check_requests(self) -> None:
        if unknown := sorted(set(self.requested) - set(self.limits) - {EVERY_SITE}):
            known = ", ".join(self.limits) or "none"
            raise UsageError(f"No capacity is named {unknown[0]!r}. This model's sites: {known}.")


def plan_sizes(roots: Sequence[Node], planner: Planner, captured: Mapping[Node, Node]) -> dict[Node, Slots]:
    """Slots for each size that a tensor's shape rests on. `captured` leads back to nodes that samples can run."""
    bounds: dict[Node, int] = {}
    tensors: dict[Node, list[Node]] = {}
    found = Memo()
    for node in order(roots):
        for size in node.shape:
            for source, bound in _sources(size, found).items():
                bounds[source] = max(bounds.get(source, 0), bound)
                tensors.setdefault(source, []).append(node)

    chosen = {}
    for source, bound in bounds.items():
        name = source.attrs.get("name")
        kind = "kept" if name else "mask" if source.op == "count" else "size"
        name = name or planner.name(kind, source.site)
        cheap = bound <= CHEAP_SLOTS or source not in captured or _is_cheap(tensors[source])

        def seen(sample: Evaluator, source: Node = source) -> int:
            value = sample(captured[source])[0]
            return 0 if value is None else int(value)

        chosen[source] = name, planner.choose(name, kind, source.site, bound, cheap, seen), bound
    return {source: planner.settled(*choice) for source, choice in chosen.items()}


def sources_of(node: Node) -> set[Node]:
    return {source for size in node.shape for source in _sources(size, Memo())}


def _sources(size: Size, found: Memo) -> dict[Node, int]:
    """The counts that `size` is made of, each with the largest value that matters to it."""
    return {} if isinstance(size, int) else found.get(size, lambda: _find_sources(size, found))


def _find_sources(size: Node, found: Memo) -> dict[Node, int]:
    if size.op in ("count", "size"):
        return {size: sizes.high(size)}
    result: dict[Node, int] = {}
    if not size.shape and all(not x.shape for x in size.inputs):
        for x in size.inputs[1:] if size.op in ("select", "where") else size.inputs:
            for source, bound in _sources(x, found).items():
                capped = min(bound, sizes.high(size)) if size.op == "minimum" and x is source else bound
                result[source] = max(result.get(source, 0), capped)
    return result


def macs_of(node: Node, extent: Callable[[Size], int] = sizes.high) -> int:
    if node.op == "matmul":
        return math.prod(map(extent, (*node.shape, node.inputs[0].shape[-1])))
    if node.op == "conv":
        places = node.inputs[0] if node.attrs["transposed"] else node
        return math.prod(map(extent, (*places.shape, *node.inputs[1].shape[1:])))
    return 0


def _is_cheap(tensors: list[Node]) -> bool:
    largest = max(math.prod(map(sizes.high, node.shape)) for node in tensors)
    return largest <= _CHEAP_ELEMENTS and sum(map(macs_of, tensors)) <= _CHEAP_MACS
