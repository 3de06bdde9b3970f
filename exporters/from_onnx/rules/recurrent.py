"""`RNN`, `GRU` and `LSTM`, step by step where the operator cannot stay as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering import linear
from stillgraph.exporters.lowering.common import Decline, expand_to
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.turns import MAX_TURNS
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_sigmoid, _tanh = (functools.partial(ops.pointwise, op) for op in (prims.SIGMOID, prims.TANH))


def _gates(x: Node, count: int) -> list[Node]:
    width = sizes.floor_div(x.shape[1], count)
    return [ops.narrow(x, 1, sizes.mul(width, gate), width) for gate in range(count)]


def _next_state(step: Operation, given: Node, state: list[Node], recur: Callable[[Node], Node]) -> list[Node]:
    hidden = state[0]
    if step.op == "RNN":
        return [_tanh(ops.add(given, recur(hidden)))]
    if step.op == "LSTM":
        enter, leave, forget, new = _gates(ops.add(given, recur(hidden)), 4)
        cell = ops.add(ops.mul(_sigmoid(forget), state[1]), ops.mul(_sigmoid(enter), _tanh(new)))
        return [ops.mul(_sigmoid(leave), _tanh(cell)), cell]
    inputs, earlier = _gates(given, 3), _gates(recur(hidden), 3)
    keep, reset = (_sigmoid(ops.add(inputs[gate], earlier[gate])) for gate in (0, 1))
    past = (
        ops.mul(reset, earlier[2]) if step.attr("linear_before_reset") else _gates(recur(ops.mul(reset, hidden)), 3)[2]
    )
    return [ops.add(ops.mul(ops.sub(1, keep), _tanh(ops.add(inputs[2], past))), ops.mul(keep, hidden))]


def _one_direction(step: Operation, place: int, is_backward: bool, lengths: Node) -> list[Node]:
    """The outputs of all steps, and then the last state."""
    x, weights, recurrent, bias = step[0], ops.pick(step[1], 0, place), ops.pick(step[2], 0, place), step.optional(3)
    shifts = [ops.squeeze(half, 0) for half in _gates(ops.narrow(bias, 0, place, 1), 2)] if bias else [None, None]
    shape, starts = (
        (x.shape[1], recurrent.shape[1]),
        [step.optional(at) for at in ((5, 6) if step.op == "LSTM" else (5,))],
    )
    state = [expand_to(ops.pick(start, 0, place), shape) if start else ops.full(shape, 0, x.dtype) for start in starts]
    given, outputs = linear.linear(x, weights, shifts[0]), []
    for turn in range(sizes.high(x.shape[0]))[:: -1 if is_backward else 1]:
        following = _next_state(step, ops.pick(given, 0, turn), state, lambda h: linear.linear(h, recurrent, shifts[1]))
        is_running = ops.lt(turn, lengths)
        outputs.append(ops.where(is_running, following[0], 0))
        state = [ops.where(is_running, new, old) for new, old in zip(following, state, strict=True)]
    return [ops.narrow(ops.stack(outputs[:: -1 if is_backward else 1], 0), 0, 0, x.shape[0]), *state]


@reads("RNN GRU LSTM")
def recurrent_layer(step: Operation) -> list[Value]:
    x, lengths = step[0], step.optional(4)
    is_plain = x.is_static and not step.reader.is_batched and not (step.reader.conditions and lengths)
    activations = list(step.attr("activations") or _USUAL[step.op])
    is_usual = activations in (_USUAL[step.op], _USUAL[step.op] * 2) and not step.optional(7)
    if is_plain or not is_usual or any(step.attr(name) for name in ("clip", "input_forget", "layout")):
        raise Decline
    if sizes.high(x.shape[0]) > MAX_TURNS:
        raise Unsupported(f"This {step.op} may take more than {MAX_TURNS:,} steps, and the data decides how many.")
    steps = sizes.node(x.shape[0])
    lengths = ops.unsqueeze(ops.cast(lengths, torch.int64), 1) if lengths else steps
    require(
        ops.invert(ops.any_of(ops.either(ops.lt(lengths, 1), ops.lt(steps, lengths)))),
        "a length is out of range",
        "range",
    )
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[step.attr("direction")]
    outputs, *states = zip(*(_one_direction(step, *each, lengths) for each in enumerate(directions)), strict=True)
    return [ops.stack(outputs, 1), *(ops.stack(state, 0) for state in states)]
