"""Greedy suppression of ranked boxes, in a fixed number of steps.

The boxes are cut into tiles. The survivors so far suppress a tile, and inside it
`keep = alive and not (keep @ overlaps)` is repeated; its fixed point is greedy NMS (Cluster-NMS, Zheng et al.).
Where only K survivors are used, K are carried from tile to tile, so the work is linear in the boxes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node, constant

_LARGEST_TILE = 256
_VECTOR = 16  # floats that the widest CPU kernels take at once


def tile_size(length: int) -> int:
    """Equal tiles have fewer pairs than full ones and a rest."""
    tiles = -(-length // _LARGEST_TILE)
    return min(-(-length // (tiles * _VECTOR)) * _VECTOR, length)


def pairs_compared(length: int, wanted: int | None) -> int:
    tile = tile_size(length)
    return sum(tile * (tile + min(start, wanted or start)) for start in range(0, length, tile))


@dataclass(frozen=True)
class Suppressor:
    corners: Node  # [4, boxes]
    group: Node | None  # boxes of different groups never overlap
    threshold: float | Node  # a node is never negative
    rounds: int
    wanted: int | None  # what follows this many survivors may be wrong
    exact_in_float: int = EXACT_IN_FLOAT

    def run(self, members: Node, alive: Node) -> tuple[Node, Node]:
        """Whether each member survives, and whether it changed in each round, as 0 or 1.

        `members` are places in `corners`, best first, as [1, n]; or as [lanes, 1, n] for lists that never meet.
        """
        axis, length = members.rank - 1, members.dims[-1]
        columns, step = self._columns(), tile_size(length)
        of_members = [ops.gather(x, members, 0) for x in columns]
        earlier = kept = None
        survivors, histories = [], []
        for start in range(0, length, step):
            size = min(step, length - start)
            tile, tile_alive = (ops.narrow(x, axis, start, size) for x in (members, alive))
            if earlier and kept and self.wanted and start > self.wanted:
                best = ops.topk(kept, self.wanted, axis, plain=True)
                earlier, kept = (ops.gather_elements(x, best, axis) for x in (earlier, kept))
                earlier = ops.concat([earlier, tile], axis)
            else:
                earlier = ops.narrow(members, axis, 0, start + size)
            rows = ops.reshape(earlier, (*members.shape[:-2], earlier.shape[-1], 1))
            of_tile = [ops.narrow(x, axis, start, size) for x in of_members]
            overlaps = self._overlaps([ops.gather(x, rows, 0) for x in columns], of_tile)
            carried = kept.dims[-1] if kept else 0
            if kept:
                hits = ops.matmul(kept, ops.cast(ops.narrow(overlaps, axis - 1, 0, carried), kept.dtype))
                tile_alive = ops.pointwise(prims.RELU, ops.sub(tile_alive, hits))
            history = self._iterate(tile_alive, ops.narrow(overlaps, axis - 1, carried, size))
            kept = ops.concat([kept, history[-1]], axis) if kept else history[-1]
            survivors.append(history[-1])
            histories.append(ops.concat(history, axis - 1))
        states = ops.concat(histories, axis)
        after, before = (ops.narrow(states, axis - 1, start, self.rounds) for start in (1, 0))
        return ops.concat(survivors, axis), ops.pointwise(prims.ABS, ops.sub(after, before))

    def _iterate(self, alive: Node, overlaps: Node) -> list[Node]:
        # With the sign in the matrix, a round is a plain Gemm, for which runtimes have their fastest kernel.
        is_later = constant(torch.ones(overlaps.dims[-2:], dtype=torch.bool).triu(1))
        against_later = ops.pointwise(prims.NEG, ops.cast(ops.both(overlaps, is_later), alive.dtype))
        history = [alive]
        for _ in range(self.rounds):
            history.append(ops.pointwise(prims.RELU, ops.add(ops.matmul(history[-1], against_later), alive)))
        return history

    @property
    def _needs_overlap(self) -> bool:
        return isinstance(self.threshold, Node) or self.threshold >= 0

    def _columns(self) -> list[Node]:
        """The four corners, the area, and the group if there is one."""
        columns = [ops.pick(self.corners, 0, place) for place in range(4)]
        area = ops.mul(ops.sub(columns[2], columns[0]), ops.sub(columns[3], columns[1]))
        columns.append(ops.pointwise(prims.RELU, area) if self._needs_overlap else area)
        if group := self.group:
            is_small = not group.is_float and max(map(abs, group.bounds)) <= self.exact_in_float
            columns.append(ops.cast(group, torch.float32) if is_small else group)  # floats compare faster
        return columns

    def _overlaps(self, rows: list[Node], columns: list[Node]) -> Node:
        """Whether a pair is in one group and overlaps, with the arithmetic of torchvision's CPU kernel."""

        def extent(low: int, high: int) -> Node:
            return ops.sub(ops.minimum(rows[high], columns[high]), ops.maximum(rows[low], columns[low]))

        # With no area below 0, a negative height gives a ratio of at most 0, so it needs no clamp.
        height = extent(1, 3) if self._needs_overlap else ops.pointwise(prims.RELU, extent(1, 3))
        shared = ops.mul(ops.pointwise(prims.RELU, extent(0, 2)), height)
        ratio = ops.div(shared, ops.sub(ops.add(rows[4], columns[4]), shared))
        least = self.threshold
        hit = ops.lt(least if isinstance(least, Node) or ratio.dtype == torch.float64 else _rounded_down(least), ratio)
        return ops.both(hit, ops.eq(rows[5], columns[5])) if self.group else hit


def _rounded_down(threshold: float) -> float:
    """The float32 that a float32 exceeds exactly when it exceeds the double `threshold`."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest)
