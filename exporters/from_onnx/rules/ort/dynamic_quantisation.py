"""Operators with 8-bit weights, whose inputs are quantised to their own range on each call."""

from __future__ import annotations

import functools
import itertools

import torch

from stillgraph._onnx.domains import ONNXRUNTIME
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ort.attention import HIDDEN, UNROTATED, self_attention
from stillgraph.exporters.from_onnx.rules.ort.fused import embedded, plus
from stillgraph.exporters.lowering.common import expand_to
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, current
from stillgraph.rewrites.ir.ops.recurrent_layers import lstm_step


@writes_out(ONNXRUNTIME, "MatMulIntegerToFloat")
def scaled_product(
    step: Operation,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums = ops.cast(step.standard("MatMulInteger", a, b, a_zero, b_zero), a_scale.dtype)
    return plus(step.standard("Mul", sums, step.standard("Mul", a_scale, b_scale)), bias)


@writes_out(ONNXRUNTIME, "DynamicQuantizeMatMul")
def product(step: Operation, x: Node, b: Node, scale: Node, zero: Node | None = None, bias: Node | None = None) -> Node:
    levels, own_scale, own_zero = step.standard_results("DynamicQuantizeLinear", [x], 3)
    return scaled_product(step, levels, b, own_scale, scale, own_zero, zero, bias)


@writes_out(ONNXRUNTIME, "QAttention", **UNROTATED)
def attention(
    step: Operation,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = HIDDEN,
) -> list[Node | None]:
    return self_attention(
        scaled_product(step, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias),
        mask,
        past,
        None,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


@writes_out(ONNXRUNTIME, "QEmbedLayerNormalization")
def embedding_norm(
    step: Operation, ids: Node, segments: Node | None, *inputs: Node, epsilon: float = 1e-12
) -> list[Node]:
    """`inputs` are three tables and the norm's two vectors, the mask, their five scales, and their five zeros."""
    indices, found = (ids, ops.iota(ids.shape[1]), segments), list[Node]()
    for at, levels in enumerate(inputs[:5]):
        rows = levels if at > 2 else levels and step.standard("Gather", levels, indices[at])
        found.append(rows and step.standard("DequantizeLinear", rows, inputs[6 + at], inputs[11 + at]))
    return embedded(step, found[:3], found[3], found[4], inputs[5], epsilon)[:2]


@writes_out(ONNXRUNTIME, "DynamicQuantizeLSTM", input_forget=0)
def lstm(
    step: Operation,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None,
    lengths: Node | None,
    hidden: Node | None,
    memory: Node | None,
    peepholes: Node | None,
    *grids: Node,
    hidden_size: int,
    direction: str = "forward",
) -> list[Node]:
    """It rounds its state in each step, so it is unrolled, as a loop is."""
    if peepholes:
        raise not_followed(step, "peepholes")
    steps, backward = sizes.node(x.shape[0]), prims.RUNS_BACKWARD[direction]
    if lengths:  # else what lies past them would count toward the range of the input
        is_short = ops.any_of(ops.invert(ops.eq(ops.cast(lengths, torch.int64), steps)))
        require(ops.invert(is_short), "a sequence of this quantised LSTM is padded", "range")
    require(sizes.less(0, steps), "this LSTM takes no step", "range")
    shape = (len(backward), x.shape[1], hidden_size)
    starts = [expand_to(start or ops.full((), 0, x.dtype), shape) for start in (hidden, memory)]
    bias = bias or ops.full((len(backward), 8 * hidden_size), 0, x.dtype)
    matrices = [weights, *grids[:2]], [recurrence, *grids[2:]]
    found, turns = [], _turns_for(step, x.shape[0])
    for at, is_backward in enumerate(backward):
        enter, recur = (functools.partial(_times, step, _side(x, at)) for x in matrices)
        shift = ops.reduce(ops.reshape(ops.pick(bias, 0, at), (2, 4 * hidden_size)), "sum", [0])
        state = [ops.pick(start, 0, at) for start in starts]
        found.append(_unrolled(enter(x), recur, shift, state, turns, is_backward))
    return [ops.stack(parts, int(not place)) for place, parts in enumerate(zip(*found, strict=True))]


def _side(parts: list[Node], direction: int) -> list[Node]:
    return [ops.pick(x, 0, direction) for x in parts]


def _times(step: Operation, matrix: list[Node], x: Node) -> Node:
    return product(step, x, matrix[0], matrix[1], matrix[2])


def _turns_for(step: Operation, length: Size) -> int:
    reader, line, most = step.reader, current().line, sizes.high(length)
    for done in itertools.count():
        if done >= most or not reader.turns.admits(line, done, most, [*reader.conditions, sizes.less(done, length)]):
            break
    if not isinstance(length, int) or done < length:
        reader.turns.note(line, sizes.node(sizes.minimum(length, done + 1)), reader.conditions)
    return done


def _unrolled(
    given: Node, recur: functools.partial[Node], shift: Node, state: list[Node], turns: int, is_backward: bool
) -> list[Node]:
    """The turns past the sequence's end repeat its last entry, and nothing reads them."""
    last = sizes.node(sizes.sub(given.shape[0], 1))

    def order(count: Size) -> Node:
        places = ops.minimum(ops.iota(count), last)
        return ops.maximum(ops.sub(last, places) if is_backward else places, 0)

    entries, states = ops.gather(given, order(turns), 0), []
    for at in range(turns):
        state = lstm_step(ops.add(ops.add(ops.pick(entries, 0, at), recur(state[0])), shift), state[1])
        states.append(state)
    hidden, memory = (ops.stack(column, 0) for column in zip(*states, strict=True))
    end = ops.maximum(ops.minimum(last, turns - 1), 0)
    outputs = ops.gather(hidden, ops.minimum(order(given.shape[0]), turns - 1), 0)
    return [outputs, ops.gather(hidden, end, 0), ops.gather(memory, end, 0)]
