"""Whose each entry is, in a graph that computes on a batch of two items.

An entry's owners are bits. Values never excuse an entry: a maximum belongs to all that it is taken over, and a
choice to both of its sides. Only the places to which entries move are computed, as they are for one batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stillgraph._base.manifest import Array
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.primitives.record import Primitive, Trait

FIRST, SECOND = 1, 2  # it depends on that item's values
DATA = FIRST | SECOND
COUNTS = DATA << 2  # it depends on how many entries that item has, as an offset into the rows of all items does
PLACE = 16  # it depends on the size of the batch, or on a place in it
OFFSET = 32  # an item's value has met such a number. That is harmless in an index, and nowhere else
MIXED = 64

Owners = Array  # uint8, of the node's rank. An axis along which they do not vary has one entry


def union(owners: Owners, axes: Iterable[int] | None = None) -> Owners:
    axes = tuple(range(owners.ndim) if axes is None else axes)
    return np.asarray(np.bitwise_or.reduce(owners, axes, keepdims=True, initial=0))


def bits_of(owners: Owners) -> int:
    return int(union(owners).item())


def are_mixed(owners: Any) -> Any:
    return (owners & MIXED > 0) | (owners & DATA == DATA)


def are_shared(owners: Any) -> Any:
    """Whether more than one item has a part in it, if only by its count."""
    return (owners & MIXED > 0) | ((owners | owners >> 2) & DATA == DATA)


def as_counts(owners: Any) -> Any:
    return np.where(are_mixed(owners), owners | MIXED, owners & ~np.uint8(DATA) | (owners & DATA) << 2).astype(np.uint8)


def compact(owners: Owners) -> Owners:
    for axis in range(owners.ndim):
        first = owners[(slice(None),) * axis + (slice(1),)]
        if owners.shape[axis] > 1 and (
            not owners.strides[axis] or np.array_equal(owners, np.broadcast_to(first, owners.shape))
        ):
            owners = first
    return np.array(owners, np.uint8)


@dataclass
class Known:
    """Of the nodes so far."""

    owners: dict[Node, Owners]
    shapes: dict[Node, tuple[int, ...]]
    steering: dict[Node, torch.Tensor]  # the values that may say where entries go


class Operands:
    """One node, with what is known of all that it needs."""

    def __init__(self, node: Node, known: Known) -> None:
        self.node, self._owners, self._shapes, self._steering = node, known.owners, known.shapes, known.steering
        self.shape, self.axis = known.shapes[node], node.attrs.get("axis", 0)
        self.given = [known.owners[x] for x in node.inputs]

    @property
    def places(self) -> Array:
        """The node's own value."""
        return np.asarray(self._steering[self.node].numpy())

    def whole(self, place: int) -> Owners:
        return np.broadcast_to(self.given[place], self._shapes[self.node.inputs[place]])

    def index(self, place: int, length: int) -> Array:
        return np.asarray(self._steering[self.node.inputs[place]].numpy().clip(0, max(length - 1, 0)))

    def truth(self, place: int) -> Array:
        return np.asarray(self._steering[self.node.inputs[place]].numpy())

    def is_kept(self, place: int) -> Array:
        """A filtered index leads anywhere for the entries that the filter drops, and its reader masks those."""
        index = self.node.inputs[place]
        if index.op is not prims.FILTERED_INDEX:
            return np.ones((1,) * index.rank, bool)
        mask, places = (self._steering[x].numpy() for x in index.inputs)
        return np.asarray(mask[places])

    def of_size(self, x: Node, axis: int) -> int:
        size = x.shape[axis]
        return bits_of(self._owners[size]) if isinstance(size, Node) else 0

    def of_length(self, axis: int) -> int:
        """What the length of the result tells of its entries. The length of all items' rows tells nothing."""
        bits = self.of_size(self.node, axis)
        return 0 if are_shared(bits) else bits & COUNTS

    def across(self, place: int, axes: Iterable[int]) -> Owners:
        """Of what reads an input along these axes."""
        x, axes = self.node.inputs[place], list(axes)
        lengths = functools.reduce(int.__or__, (self.of_size(x, axis) for axis in axes), 0)
        is_empty = 0 in self._shapes[x]
        return union(self.given[place], axes) | np.uint8(lengths & (MIXED | COUNTS if is_empty else MIXED))

    def spans_items(self, place: int, axis: int) -> bool:
        length = self.of_size(self.node.inputs[place], axis)
        return self.given[place].shape[axis] > 1 or bool(length & PLACE or are_shared(length))


Rule = Callable[[Operands], Owners]
RULES: dict[Primitive, Rule] = {}


def _rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def owners_of(step: Operands) -> Owners:
    found = np.asarray(RULES.get(step.node.op, _of_all)(step), np.uint8)
    if step.node.op not in (prims.PAD, prims.EXPAND, prims.RESHAPE):  # padding to the longest item changes no entry
        inherited = {size for x in step.node.inputs for size in x.shape}
        lengths = (step.of_size(step.node, axis) for axis, size in enumerate(step.node.shape) if size not in inherited)
        found = found | np.uint8(MIXED if any(bits & MIXED for bits in lengths) else 0)
    return compact(found.reshape((1,) * (step.node.rank - found.ndim) + found.shape))


def _of_all(step: Operands) -> Owners:
    parts = (step.across(place, range(x.rank)).reshape(()) for place, x in enumerate(step.node.inputs))
    return functools.reduce(np.bitwise_or, parts, np.zeros((), np.uint8))


def _as_index(owners: Owners) -> Owners:
    """It has led to an entry, whose owners tell whether it was the item's own."""
    return np.asarray(owners & (DATA | MIXED))


@_rule(*(op for op in prims.ALL if Trait.POINTWISE in op.traits), prims.POLYNOMIAL)
def _pointwise(step: Operands) -> Owners:
    op, found = step.node.op, functools.reduce(np.bitwise_or, step.given)
    if op is prims.WHERE and _is_by_position(bits_of(step.given[0])):
        return np.where(step.truth(0), *step.given[1:])
    if op in (prims.MOD, prims.FMOD) and not step.node.is_float:  # the place within an item
        return np.asarray(found & ~np.uint8(PLACE | OFFSET))
    places = functools.reduce(np.bitwise_or, (x & PLACE * (x & DATA == 0) for x in step.given))
    found = found | np.where((places > 0) & (found & DATA > 0), OFFSET, 0).astype(np.uint8)
    return found | MIXED if not step.shape and _cuts_across_items(step) else found


def _is_by_position(bits: int) -> bool:
    return not bits & (DATA | MIXED) and bool(bits & PLACE or not bits & COUNTS)


def _cuts_across_items(step: Operands) -> bool:
    """As the longest item does, and the first 100 rows of all items."""
    bits = [bits_of(x) for x in step.given]
    if step.node.op not in (prims.MINIMUM, prims.MAXIMUM, prims.DIV) or not are_shared(bits[0] | bits[1]):
        return False
    is_limited = step.node.op is not prims.MAXIMUM and not all(x & COUNTS for x in bits)
    return bool(is_limited or not any(map(are_shared, bits)))


@_rule(prims.SIZE, prims.COUNT, prims.NMS_COUNT)
def _count(step: Operands) -> Owners:
    if step.node.op is prims.NMS_COUNT or step.node.inputs[0].rank == 0:
        return np.asarray(as_counts(_of_all(step)))
    return np.asarray(_total(step, [0]) & (COUNTS | MIXED)).reshape(())


def _total(step: Operands, axes: Iterable[int]) -> Owners:
    return np.asarray(union(as_counts(step.given[0]), axes) | step.across(0, axes) & (MIXED | COUNTS))


@_rule(prims.REDUCE)
def _reduce(step: Operands) -> Owners:
    kind, axes = step.node.attrs["kind"], step.node.attrs["axes"]
    found = step.across(0, axes)
    if kind == "sum" and not step.node.is_float:
        found = np.where(are_shared(found), _total(step, axes), found)
    else:
        found = np.where(are_shared(found), found | MIXED, found)
    return np.asarray(found if step.node.attrs["keep"] else found.squeeze(axes))


@_rule(prims.ARGMAX, prims.SOFTMAX, prims.CUMSUM)
def _along_an_axis(step: Operands) -> Owners:
    found = step.across(0, [step.axis])
    is_offsets = step.node.op is prims.CUMSUM and not step.node.is_float
    return np.where(are_shared(found), _total(step, [step.axis]) if is_offsets else found | MIXED, found)


@_rule(prims.TOPK)
def _topk(step: Operands) -> Owners:
    """A sort only moves rows. Whether they find their way back shows later."""
    x, found = step.node.inputs[0], step.across(0, [step.axis])
    if step.node.shape != x.shape or are_mixed(step.given[0]).any() or not are_shared(found).any():
        return np.where(are_shared(found), found | MIXED, found | step.of_length(step.axis))
    return np.asarray(np.take_along_axis(step.whole(0), step.places, step.axis) | found & MIXED)


@_rule(prims.NONZERO)
def _nonzero(step: Operands) -> Owners:
    is_mixed = are_mixed(step.given[0]).any() or step.of_size(step.node.inputs[0], 0) & MIXED
    return np.asarray(step.whole(0)[step.places] & (DATA | COUNTS) | (MIXED if is_mixed else 0))


@_rule(prims.FILTERED_INDEX)
def _filtered_index(step: Operands) -> Owners:
    return np.asarray(step.whole(0)[step.index(1, len(step.whole(0)))] | _as_index(step.given[1]))


@_rule(prims.IOTA)
def _iota(step: Operands) -> Owners:
    length = step.of_size(step.node, 0)
    return np.array([step.of_length(0) | (PLACE if length & PLACE or are_shared(length) else 0)])


@_rule(prims.NOISE)
def _noise(step: Operands) -> Owners:
    """Each item has its own."""
    for axis, size in enumerate(step.shape):
        if size == 2 and step.of_size(step.node, axis) == PLACE:
            return of_items(axis, step.node.rank)
    return np.zeros((), np.uint8)


def of_items(axis: int, rank: int) -> Owners:
    return np.array([FIRST, SECOND], np.uint8).reshape([2 if at == axis else 1 for at in range(rank)])


@_rule(prims.EXPAND)
def _expand(step: Operands) -> Owners:
    return step.given[0]


@_rule(prims.RESHAPE)
def _reshape(step: Operands) -> Owners:
    (given,), shape = step.given, step.whole(0).shape
    if given.size == 1:
        return given.reshape(())
    varied = max((axis + 1 for axis, size in enumerate(given.shape) if size > 1), default=0)
    for kept in range(len(step.shape) + 1):  # the last axes stay at one entry, if they hold no more than before
        inner = math.prod(step.shape[kept:])
        if inner and not math.prod(shape[varied:]) % inner:
            rows = np.broadcast_to(given, (*shape[:varied], *given.shape[varied:])).reshape(-1)
            rest = (1,) * (len(step.shape) - kept)
            return rows.repeat(math.prod(shape[varied:]) // inner).reshape(step.shape[:kept] + rest)
    return step.whole(0).reshape(step.shape)


@_rule(prims.PERMUTE)
def _permute(step: Operands) -> Owners:
    return step.given[0].transpose(step.node.attrs["axes"])


@_rule(prims.SLICE, prims.TRIM)
def _slice(step: Operands) -> Owners:
    found, attrs = step.given[0], step.node.attrs
    for axis in [step.axis] if step.node.op is prims.SLICE else range(step.node.rank):
        if found.shape[axis] > 1:
            found = found.take(attrs.get("start", 0) + np.arange(step.shape[axis]) * attrs.get("step", 1), axis)
        found = found | np.uint8(step.of_length(axis))
    return found


@_rule(prims.PAD)
def _pad(step: Operands) -> Owners:
    inside, before = step.whole(0), step.node.attrs["before"]
    kept = [inside.shape[axis] == size and step.given[0].shape[axis] == 1 for axis, size in enumerate(step.shape)]
    found = np.full([1 if is_kept else size for is_kept, size in zip(kept, step.shape, strict=True)], step.given[1])
    found[tuple(slice(start, start + size) for start, size in zip(before, inside.shape, strict=True))] = step.given[0]
    return found


@_rule(prims.CONCAT)
def _concat(step: Operands) -> Owners:
    pieces = [(x, step.whole(place).shape[step.axis]) for place, x in enumerate(step.given)]
    sizes = np.broadcast_shapes(*(x.shape[: step.axis] + x.shape[step.axis + 1 :] for x, _ in pieces))
    return np.concatenate(
        [np.broadcast_to(x, (*sizes[: step.axis], length, *sizes[step.axis :])) for x, length in pieces], step.axis
    )


def _of_index(step: Operands) -> Owners:
    if not step.spans_items(0, step.axis):  # a single entry is broadcast, whatever the place
        return _as_index(step.given[1]) if step.whole(0).shape[step.axis] == 1 else step.given[1]
    is_blind = are_shared(step.of_size(step.node.inputs[0], step.axis)) and step.node.inputs[1].is_constant
    return _as_index(step.given[1]) | np.uint8(MIXED if is_blind else 0)  # whose the n-th row is, the data decides


@_rule(prims.GATHER)
def _gather(step: Operands) -> Owners:
    x, axis, index = step.given[0], step.axis, _of_index(step)

    def along(array: Array) -> Array:
        return array.reshape((1,) * axis + array.shape + (1,) * (x.ndim - axis - 1))

    if x.shape[axis] > 1:
        taken = x.take(step.index(1, x.shape[axis]), axis)
    else:
        taken = union(x, [axis]).reshape(x.shape[:axis] + (1,) * step.given[1].ndim + x.shape[axis + 1 :])
    return np.asarray(taken * along(step.is_kept(1)) | along(index))


@_rule(prims.GATHER_ELEMENTS)
def _gather_elements(step: Operands) -> Owners:
    x = step.given[0][tuple(slice(None if at == step.axis else size) for at, size in enumerate(step.shape))]
    taken = np.take_along_axis(x, step.index(1, x.shape[step.axis]), step.axis) if x.shape[step.axis] > 1 else x
    return np.asarray(taken | _of_index(step))


@_rule(prims.SCATTER)
def _scatter(step: Operands) -> Owners:
    index = step.index(1, step.shape[step.axis])
    updates = step.whole(2)[tuple(map(slice, index.shape))] | _as_index(step.whole(1))
    is_counting = step.node.attrs["kind"] == "sum" and not step.node.is_float
    found, (base, places) = np.zeros(step.shape, np.uint8), (step.whole(0), torch.from_numpy(index))
    for bit in (1 << shift for shift in range(7) if bits_of(updates) >> shift & 1):
        has_bit = torch.from_numpy(updates & bit)
        found |= torch.zeros(step.shape, dtype=torch.uint8).scatter_reduce(step.axis, places, has_bit, "amax").numpy()
    if is_counting and not are_mixed(updates).any():
        found = np.where(are_mixed(found), found & ~np.uint8(DATA) | COUNTS, found)
    is_hit = torch.zeros(step.shape, dtype=torch.bool).scatter(step.axis, places, True).numpy()
    is_certain = step.node.attrs["kind"] == "set" and not bits_of(step.given[1]) & DATA
    return np.where(is_hit, found if is_certain else found | base & ~np.uint8(PLACE), base)


@_rule(prims.MATMUL)
def _matmul(step: Operands) -> Owners:
    a, b = step.node.inputs
    return _having_met(step.across(0, [a.rank - 1]) | step.across(1, [b.rank - 2]))


def _having_met(owners: Owners) -> Owners:
    return np.where(are_shared(owners) | (owners & PLACE > 0), owners | MIXED, owners)


@_rule(prims.CONV, prims.POOL)
def _on_windows(step: Operands) -> Owners:
    rank, found = step.node.rank, step.across(0, range(2, step.node.rank))
    if step.node.op is prims.POOL:
        return _having_met(found)
    groups = step.node.attrs["groups"] if found.shape[1] > 1 else 1  # a batch may be folded into the groups
    by_group = union(found.reshape(len(found), groups, -1), [2]).reshape(len(found), groups, *[1] * (rank - 2))
    weights = functools.reduce(int.__or__, map(bits_of, step.given[1:]))
    return _having_met(by_group.repeat(step.shape[1] // groups if groups > 1 else 1, 1) | np.uint8(weights))


@_rule(prims.GRID_SAMPLE)
def _grid_sample(step: Operands) -> Owners:
    return _having_met(step.across(0, [2, 3]) | step.across(1, [3]).transpose(0, 3, 1, 2))


@_rule(prims.ROI_ALIGN)
def _roi_align(step: Operands) -> Owners:
    images = step.across(0, [1, 2, 3])
    taken = images.take(step.index(2, len(images)), 0) if len(images) > 1 else images
    return _having_met(taken | (step.across(1, [1]).reshape(-1) | _as_index(step.given[2])).reshape(-1, 1, 1, 1))


@_rule(prims.RECURRENT)
def _recurrent(step: Operands) -> Owners:
    sequences = (step.across(place, [0, 2]) for place in (0, *range(5, len(step.given))))
    weights = functools.reduce(int.__or__, map(bits_of, step.given[2:5]))
    lengths = _as_index(step.given[1]).reshape(-1, 1)
    return _having_met(functools.reduce(np.bitwise_or, sequences) | lengths | np.uint8(weights))


@_rule(prims.LAYER)
def _layer(step: Operands) -> Owners:
    found = np.zeros((), np.uint8)
    for place, x in enumerate(step.node.inputs):
        free = step.node.attrs["free_axes"] if place in step.node.attrs["carriers"] else 0
        own = step.across(place, range(free, x.rank))
        found = found | own.reshape(own.shape[:free] + (1,) * (step.node.rank - free))
    return _having_met(found)
