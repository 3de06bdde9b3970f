"""The recurrent layer, with the weights and the results of ONNX's `LSTM` and `GRU`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph.rewrites.ir.primitives.record import Dims, Primitive
from stillgraph.rewrites.ir.primitives.shapes import KnownShape, agree, expect, expect_ranks, known_shape
from stillgraph.rewrites.ir.primitives.types import FLOAT, INT64, Types

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node

RUNS_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _recurrent_shape(node: Node) -> KnownShape:
    expect_ranks(node, 3, 1, 3, 3, 2, 3, 3)
    (steps, batch, _), lengths, _, (directions, _, width), *_ = map(known_shape, node.inputs)
    expect(agree(lengths, (batch,)), "there is not one length for each sequence")
    return (directions, batch, width) if node.attrs["result"] else (steps, directions, batch, width)


def _next_state(given: Tensor, state: list[Tensor], weight: Tensor, bias: Tensor, resets_product: bool) -> list[Tensor]:
    recurred = F.linear(state[0], weight, bias)
    if len(state) == 2:
        enter, leave, forget, new = (given + recurred).chunk(4, -1)
        memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return [leave.sigmoid() * memory.tanh(), memory]
    keep, reset, _ = (given + recurred).sigmoid().chunk(3, -1)
    past = recurred * reset.repeat(1, 3) if resets_product else F.linear(reset * state[0], weight, bias)
    return [(1 - keep) * (given + past).chunk(3, -1)[2].tanh() + keep * state[0]]


def _recurrent(
    shape: Dims, x: Tensor, lengths: Tensor, *rest: Tensor, kind: str, direction: str, resets_product: bool, result: int
) -> Tensor:
    (weights, recurrence, biases), found = rest[:3], []
    for place, is_backward in enumerate(RUNS_BACKWARD[direction]):
        state, (first, second) = [start[place] for start in rest[3:]], biases[place].chunk(2)
        given, outputs = F.linear(x, weights[place], first), x.new_zeros(len(x), *state[0].shape)
        for step in reversed(range(len(x))) if is_backward else range(len(x)):
            is_running = (step < lengths)[:, None]
            following = _next_state(given[step], state, recurrence[place], second, resets_product)
            outputs[step] = following[0].where(is_running, 0)
            state = [new.where(is_running, old) for new, old in zip(following, state, strict=True)]
        found.append([outputs, *state][result])
    return torch.stack(found, int(not result))


RECURRENT = Primitive(
    "recurrent",
    "An LSTM or a GRU over sequences of given lengths: its outputs, or one of its last states",
    Types((FLOAT, INT64, FLOAT, FLOAT, FLOAT, FLOAT), FLOAT, optional=FLOAT),
    _recurrent_shape,
    _recurrent,
    ("kind", "direction", "resets_product", "result"),
)
