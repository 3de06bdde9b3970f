"""`RNN`, `GRU` and `LSTM`, where the operator cannot stay as it is."""

from __future__ import annotations

import torch

from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering.common import Decline, expand_to
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.recurrent import has_operator
from stillgraph.rewrites.ir import ops, sizes

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@reads("RNN GRU LSTM")
def recurrent_layer(step: Operation) -> list[Value]:
    x, lengths = step[0], step.optional(4)
    is_plain = x.is_static and not step.reader.is_batched and not (step.reader.conditions and lengths)
    activations = list(step.attr("activations") or _USUAL[step.op])
    is_usual = activations in (_USUAL[step.op], _USUAL[step.op] * 2) and not step.optional(7)
    if is_plain or not is_usual or any(step.attr(name) for name in ("clip", "input_forget", "layout")):
        raise Decline
    steps, (directions, _, width) = sizes.node(x.shape[0]), step[2].shape
    lengths = ops.cast(lengths, torch.int64) if lengths else ops.expand(steps, x.shape[1:2])
    is_outside = ops.either(ops.lt(lengths, 1), ops.lt(steps, lengths))
    require(ops.invert(ops.any_of(is_outside)), "a length is out of range", "range")
    bias = step.optional(3) or ops.full((directions, sizes.mul(step[1].shape[1], 2)), 0, x.dtype)
    starts = (step.optional(place) or ops.full((), 0, x.dtype) for place in ((5, 6) if step.op == "LSTM" else (5,)))
    states = [expand_to(start, (directions, x.shape[1], width)) for start in starts]
    cell = {
        "kind": step.op,
        "direction": step.attr("direction"),
        "resets_product": bool(step.attr("linear_before_reset")),
    }
    build = ops.recurrent if has_operator(step.op, x, [step[1], step[2], bias]) else ops.unrolled_recurrent
    return list(build(x, lengths, [step[1], step[2], bias], states, **cell))
