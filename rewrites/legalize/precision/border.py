"""Draws the border between the network and the decisions.

A *layer* is a convolution, a product or a lookup with learned weights. The *decisions* are all that leads to a result,
to an integer, to a truth value or to a coordinate without passing a layer. The rest, behind a layer, is the *network*.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.analysis.network import after_the_first_layers
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt, users
from stillgraph.rewrites.ir.probes import is_probe
from stillgraph.rewrites.ir.program import Program

_FEWEST_VALUES = 32  # a matrix that converts boxes, resizes or counts has few distinct entries, however large it is
_LOOKED_AT = 1 << 16
_NARROWEST_TABLE = 16  # anchors and coordinates have fewer columns
_COORDINATES = {prims.ROI_ALIGN: 1, prims.GRID_SAMPLE: 1}  # the place of that input
_AFTER_LOGITS = (prims.RESHAPE, prims.SLICE, prims.GATHER, prims.SOFTMAX, prims.SIGMOID, prims.REDUCE, prims.CAST)


@dataclass(frozen=True)
class Layer:
    """All uses of one tensor of weights."""

    weights: Node
    calls: tuple[Node, ...]

    @property
    def macs(self) -> int:
        return sum(map(macs_of, self.calls))

    @property
    def size(self) -> int:
        return self.weights.value.numel()


class Border:
    def __init__(self, program: Program) -> None:
        program = _without_fine_points(program)
        self.program, self.users = program, users(program.roots)
        is_learned = functools.cache(_is_learned)
        calls: dict[Node, list[Node]] = {}
        for node in self.users:
            if (weights := _stored_operand(node)) and is_learned(weights):
                calls.setdefault(weights, []).append(node)
        self.layers = [Layer(weights, tuple(found)) for weights, found in calls.items()]
        self.layer_of = {call: layer for layer in self.layers for call in layer.calls}
        self.decisions = self._up_to_layers([*program.roots, *filter(None, map(_deciding_part, self.users))])
        self.network: dict[Node, None] = {}
        for node in self.users:
            if node in self.layer_of or (node not in self.decisions and any(x in self.network for x in node.inputs)):
                self.network[node] = None

    def _up_to_layers(self, roots: Iterable[Node]) -> set[Node]:
        return set(order(roots, self.layer_of))

    def is_read_by_decisions(self, node: Node) -> bool:
        return node in self._roots or any(
            user in self.decisions or _deciding_part(user) is node for user in self.users[node]
        )

    @functools.cached_property
    def _roots(self) -> set[Node]:
        return set(self.program.roots)

    @property
    def network_values(self) -> list[Node]:
        """What the decisions are made on."""
        return [call for call in self.layer_of if self.is_read_by_decisions(call)]

    def gives_logits(self, output: Node) -> bool:
        """Whether it is a table of a last layer's scores, with the classes along its last axis."""
        node = output
        while node.op in _AFTER_LOGITS or (node.op is prims.ADD and node.inputs[1].is_constant):
            node = node.inputs[0]
        if node.op not in (prims.MATMUL, prims.CONV) or node not in self.layer_of or output.rank not in (2, 3):
            return False
        return output.dims[-1] == node.dims[1 if node.op is prims.CONV else -1] > 1


def _without_fine_points(program: Program) -> Program:
    """An approximate network follows neither eager's NaN nor its rounding. Their tests would count as decisions."""
    behind, new = after_the_first_layers(program.roots), dict[Node, Node]()
    for node in order(program.roots):
        is_dropped = node in behind and (is_probe(node) or node.op is prims.ROUNDING_ERROR)
        with at(node.line):
            new[node] = ops.full(node.shape, 0, node.dtype) if is_dropped else rebuilt(node, new)
    return program.mapped(new)


def _stored_operand(node: Node) -> Node | None:
    if node.dtype != torch.float32 or node.op not in (prims.CONV, prims.MATMUL, prims.GATHER):
        return None
    first, second = node.inputs[:2]
    if node.op is prims.GATHER:
        is_table = first.rank == 2 and node.attrs["axis"] == 0 and first.dims[1] >= _NARROWEST_TABLE
        return first if first.is_constant and is_table else None
    return second if second.is_constant else first if first.is_constant and node.op is prims.MATMUL else None


def _is_learned(weights: Node) -> bool:
    values = weights.value.flatten()
    some = values[:: len(values) // _LOOKED_AT + 1]
    return len(some.unique()) >= _FEWEST_VALUES and bool(values.isfinite().all())


def _deciding_part(node: Node) -> Node | None:
    if node.op in _COORDINATES:
        return node.inputs[_COORDINATES[node.op]]
    return None if node.is_float else node
