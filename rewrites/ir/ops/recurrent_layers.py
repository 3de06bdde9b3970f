"""Builders of recurrent layers, as one primitive or step by step.

As in ONNX, `x` is [steps, batch, features], `weights` are those of the input, those of the state and both biases, and
each of these and of the `states` has the directions first. The results are the outputs, zero past each length, and then
the last states.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from stillgraph._base.refusals import Unsupported
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.graph import Node, current, make
from stillgraph.rewrites.ir.ops.elementwise import add, lt, mul, pointwise, sub, where
from stillgraph.rewrites.ir.ops.moving import narrow, permute, pick, stack, unsqueeze
from stillgraph.rewrites.ir.ops.network import matmul

MOST_UNROLLED_STEPS = 1024
_sigmoid, _tanh = (functools.partial(pointwise, op) for op in (prims.SIGMOID, prims.TANH))


def recurrent(x: Node, lengths: Node, weights: Sequence[Node], states: Sequence[Node], **cell: Any) -> list[Node]:
    """`cell` has the `kind`, LSTM or GRU, the `direction`, and `resets_product`: ONNX's `linear_before_reset`."""
    directions, _, width = weights[1].shape
    shapes = [(x.shape[0], directions, x.shape[1], width), *[(directions, x.shape[1], width)] * len(states)]
    inputs = [x, lengths, *weights, *states]
    return [make(prims.RECURRENT, inputs, shape, x.dtype, **cell, result=place) for place, shape in enumerate(shapes)]


def _parts(x: Node, count: int) -> list[Node]:
    width = sizes.floor_div(x.shape[-1], count)
    return [narrow(x, x.rank - 1, sizes.mul(width, part), width) for part in range(count)]


def _times(weights: Node, place: int, bias: Node | None = None) -> Callable[[Node], Node]:
    matrix = permute(pick(weights, 0, place), (1, 0))
    return lambda x: add(matmul(x, matrix), bias or 0)


def lstm_step(gates: Node, memory: Node) -> list[Node]:
    enter, leave, forget, new = _parts(gates, 4)
    memory = add(mul(_sigmoid(forget), memory), mul(_sigmoid(enter), _tanh(new)))
    return [mul(_sigmoid(leave), _tanh(memory)), memory]


def _next_state(
    kind: str, resets_product: bool, given: Node, state: Sequence[Node], recur: Callable[[Node], Node]
) -> list[Node]:
    hidden = state[0]
    if kind in ("RNN", "RELU"):
        return [pointwise(prims.TANH if kind == "RNN" else prims.RELU, add(given, recur(hidden)))]
    if kind == "LSTM":
        return lstm_step(add(given, recur(hidden)), state[1])
    inputs, earlier = _parts(given, 3), _parts(recur(hidden), 3)
    keep, reset = (_sigmoid(add(inputs[gate], earlier[gate])) for gate in (0, 1))
    candidate = _tanh(
        add(inputs[2], mul(reset, earlier[2]) if resets_product else _parts(recur(mul(reset, hidden)), 3)[2])
    )
    return [add(mul(sub(hidden, candidate), keep), candidate)]


def unrolled_recurrent(
    x: Node,
    lengths: Node,
    weights: Sequence[Node],
    states: Sequence[Node],
    kind: str,
    direction: str,
    resets_product: bool,
) -> list[Node]:
    """Also takes the kinds RNN and RELU, and as a fourth of the `weights` an LSTM's projection."""
    if sizes.high(x.shape[0]) > MOST_UNROLLED_STEPS:
        raise Unsupported(
            f"This recurrent layer is unrolled, and its sequence may have more than {MOST_UNROLLED_STEPS:,} steps.",
            "Cut the sequence to a bound first, as in x[:200].",
            current().line,
        )
    found, lengths = [], unsqueeze(lengths, 1)
    for place, is_backward in enumerate(prims.RUNS_BACKWARD[direction]):
        first, second = _parts(pick(weights[2], 0, place), 2)
        given, recur = _times(weights[0], place, first)(x), _times(weights[1], place, second)
        state, outputs = [pick(start, 0, place) for start in states], []
        for step in range(sizes.high(x.shape[0]))[:: -1 if is_backward else 1]:
            following = _next_state(kind, resets_product, pick(given, 0, step), state, recur)
            following[0] = _times(weights[3], place)(following[0]) if weights[3:] else following[0]
            outputs.append(where(is_running := lt(step, lengths), following[0], 0))
            state = [where(is_running, new, old) for new, old in zip(following, state, strict=True)]
        found.append([narrow(stack(outputs[:: -1 if is_backward else 1], 0), 0, 0, x.shape[0]), *state])
    return [stack(parts, int(not place)) for place, parts in enumerate(zip(*found, strict=True))]
