"""What is known of the states in which a call may begin. It only grows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import torch

from stillgraph.exporters.from_torch.stateful.outlines import LeafKey, NotCarriable, StateOutline
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.bounds import UNBOUNDED, Range, union
from stillgraph.rewrites.ir.graph import Node, Size

_MOST_ENTRIES = 1 << 20  # a higher bound of an axis says nothing of what a call needs
_EXACT_WIDENINGS = 3  # of a number's range, so that `(i + 1) % 4` stays an index. Then it has no bound


@dataclass(frozen=True)
class Left:
    """One tensor or number, as a run has left it."""

    node: Node
    device: torch.device | None = None  # None for a number
    is_shared: bool = False  # so a write to it would have to reach another tensor too
    is_in_order: bool = True  # in memory
    is_of_sizes: bool = False  # it may be a cache whose key is a size of the inputs
    real: torch.Tensor | None = field(default=None, compare=False)  # if it does not depend on the data


@dataclass(eq=False)
class Growing:
    """Axes whose sizes vary, and have been equal in every state."""

    most: int = 0  # that any path gives them
    after_one_call: int = 0  # the most that follows from the sizes of one call's inputs


@dataclass
class Slot:
    """A tensor or number that differs from call to call."""

    shape: list[int | Growing]
    device: torch.device | None
    is_shared: bool = False
    is_in_order: bool = True
    bounds: Range | None = None  # of an int
    widenings: int = 0


@dataclass
class Phase:
    """All states of one outline, such as those before and after `self.cache = None` gets its tensor."""

    outlines: tuple[StateOutline, ...]
    leaves: list[LeafKey]
    constants: dict[LeafKey, Left] = field(default_factory=dict)  # the same in all of them


class StatePlan:
    """The phases and slots that describe every state found so far."""

    def __init__(self, is_of_sizes: Callable[[Node], bool]) -> None:
        self._is_of_sizes = is_of_sizes
        self.phases: dict[tuple[StateOutline, ...], Phase] = {}
        self.slots: dict[LeafKey, Slot] = {}

    @property
    def growing(self) -> list[Growing]:
        return list({size: None for slot in self.slots.values() for size in slot.shape if isinstance(size, Growing)})

    @property
    def has_size_caches(self) -> bool:
        return any(held.is_of_sizes for phase in self.phases.values() for held in phase.constants.values())

    def widen(self, outlines: tuple[StateOutline, ...], leaves: Mapping[LeafKey, Left]) -> bool:
        """Makes it hold that state, and tells whether it did not before."""
        is_new = outlines not in self.phases
        if is_new:
            constants = {key: held for key, held in leaves.items() if held.is_of_sizes or _is_known(held.node)}
            self.phases[outlines] = Phase(outlines, list(leaves), constants)
        phase = self.phases[outlines]
        earlier = dict(phase.constants)
        phase.constants = {key: held for key, held in earlier.items() if leaves[key] == held}
        has_grown = self._hold({key: held for key, held in earlier.items() if key not in phase.constants})
        has_grown |= self._hold({key: held for key, held in leaves.items() if key not in phase.constants})
        return is_new or has_grown or len(earlier) > len(phase.constants)

    def _hold(self, leaves: Mapping[LeafKey, Left]) -> bool:
        before = self._summary()
        regrouped: dict[tuple[object, Size], Growing] = {}
        for key, held in leaves.items():
            node = held.node
            first = [size if isinstance(size, int) else -1 for size in node.shape]
            slot = self.slots.setdefault(key, Slot(list(first), held.device))
            if slot.device != held.device:
                raise NotCarriable(key[0], "moves it to another device", way_out="Create it where the inputs are.")
            slot.shape = [_joined(known, size, regrouped) for known, size in zip(slot.shape, node.shape, strict=True)]
            for axis, size in zip(slot.shape, node.shape, strict=True):
                if isinstance(axis, Growing) and isinstance(size, Node) and self._is_of_sizes(size):
                    axis.after_one_call = max(
                        axis.after_one_call, sizes.high(size) * (sizes.high(size) <= _MOST_ENTRIES)
                    )
            slot.is_shared |= held.is_shared
            slot.is_in_order &= held.is_in_order
            if held.device is None and node.dtype == torch.int64:
                _widen_range(slot, node.bounds)
        return self._summary() != before

    def _summary(self) -> Hashable:
        indices = {axis: index for index, axis in enumerate(self.growing)}
        shapes = [[n if isinstance(n, int) else str(indices[n]) for n in slot.shape] for slot in self.slots.values()]
        return repr((shapes, [(slot.is_shared, slot.is_in_order, slot.bounds) for slot in self.slots.values()]))


def _is_known(node: Node) -> bool:
    """A large tensor of one value is held as an expansion."""
    return node.is_constant or (node.is_static and len(node.inputs) == 1 and node.inputs[0].is_constant)


def _joined(known: int | Growing, size: Size, regrouped: dict[tuple[object, Size], Growing]) -> int | Growing:
    """Axes stay together while they were together, and have one size now."""
    if known == size:
        return known
    if (known, size) not in regrouped:
        is_free = isinstance(known, Growing) and known not in regrouped.values()
        regrouped[known, size] = known if isinstance(known, Growing) and is_free else Growing(_most(known))
    axis = regrouped[known, size]
    axis.most = max(axis.most, sizes.high(size))
    return axis


def _most(known: int | Growing) -> int:
    return known if isinstance(known, int) else known.most


def _widen_range(slot: Slot, bounds: Range) -> None:
    low, high = union(slot.bounds or bounds, bounds)
    low, high = max(low, -UNBOUNDED), min(high, UNBOUNDED)
    if slot.bounds and (low, high) != slot.bounds:
        slot.widenings += 1
        if slot.widenings > _EXACT_WIDENINGS:
            low, high = low if low == slot.bounds[0] else -UNBOUNDED, high if high == slot.bounds[1] else UNBOUNDED
    slot.bounds = low, high
