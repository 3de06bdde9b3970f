"""torch's recurrent layers, on padded and on packed sequences."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering.common import widened, with_size
from stillgraph.exporters.lowering.extremes import require_no_overflow
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size

_KINDS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RELU"}
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # torch's, in ONNX's order
_UNROLLED = f"Unrolled, for up to {ops.MOST_UNROLLED_STEPS:,} steps."


def has_operator(kind: str, x: Node, weights: Sequence[Node]) -> bool:
    """Whether runtimes have a kernel for this layer."""
    is_fixed = isinstance(x.shape[2], int) and all(weight.is_static for weight in weights)
    return kind in _GATES and x.dtype == torch.float32 and len(weights) == 3 and is_fixed


def _in_gate_order(kind: str, weight: Node) -> Node:
    gates = _GATES.get(kind, (0,))
    width = sizes.floor_div(weight.shape[0], len(gates))
    return ops.concat([ops.narrow(weight, 0, sizes.mul(width, gate), width) for gate in gates], 0)


def _weights_of(kind: str, own: Sequence[Node], has_biases: bool) -> list[Node]:
    """Of one direction of one layer."""
    matrices = [_in_gate_order(kind, x) for x in own[:2]]
    biases = (
        [_in_gate_order(kind, x) for x in own[2:4]] if has_biases else [ops.full(own[0].shape[:1], 0, own[0].dtype)] * 2
    )
    return [*matrices, ops.concat(biases, 0), *own[4 if has_biases else 2 :]]


def _layers(
    kind: str, x: Node, lengths: Node, starts: Sequence[Node], params: Sequence[Node], has_biases: bool, directions: int
) -> list[Node]:
    """`x` is [steps, batch, features]. Gives the last layer's outputs, and the last states of all."""
    each, lasts = len(params) // starts[0].extents[0], []
    direction = "forward" if directions == 1 else "bidirectional"
    for first in range(0, starts[0].extents[0], directions):
        own = [_weights_of(kind, params[at * each :][:each], has_biases) for at in range(first, first + directions)]
        weights = [ops.stack(parts, 0) for parts in zip(*own, strict=True)]
        states = [ops.narrow(start, 0, first, directions) for start in starts]
        x = with_size(x, 2, weights[0].shape[2], "a recurrent layer gets another number of features")
        is_whole = has_operator(kind, x, weights)
        for given in (*([] if first else [x]), *weights, *states) if is_whole else ():
            require_no_overflow(given, "a value that a recurrent layer gets")  # runtimes make a number of NaN
        layer = ops.recurrent if is_whole else ops.unrolled_recurrent
        outputs, *last = layer(x, lengths, weights, states, kind=kind, direction=direction, resets_product=True)
        x = ops.reshape(ops.move_axis(outputs, 1, 2), (*x.shape[:2], sizes.mul(outputs.shape[3], directions)))
        lasts.append(last)
    return [x, *(ops.concat(parts, 0) for parts in zip(*lasts, strict=True))]


def _unpacked(data: Node, batch_sizes: Node, batch: Size) -> tuple[Node, Node]:
    """[all steps, batch, features], and which of those steps are real. The others repeat their sequence's first."""
    counts = ops.pad(batch_sizes, [0], [sizes.high(batch_sizes.shape[0])], 0)
    is_real = ops.lt(ops.iota(batch), ops.unsqueeze(counts, 1))
    starts = ops.where(is_real, ops.unsqueeze(ops.sub(ops.cumsum(counts, 0), counts), 1), 0)
    return ops.gather(data, ops.add(starts, ops.iota(batch)), 0), is_real


def _recurrent(
    kind: str,
    hx: Any,
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    x: Node | None = None,
    batch_first: bool = False,
    data: Node | None = None,
    batch_sizes: Node | None = None,
) -> tuple[Node, ...]:
    if train and dropout and num_layers > 1:
        raise Unsupported("This recurrent layer has dropout on, although the model is in eval mode.")
    starts, dtype, is_real = [hx] if isinstance(hx, Node) else hx, params[0].dtype, None
    if data and batch_sizes:
        x, is_real = _unpacked(data, batch_sizes, starts[0].shape[1])
        lengths = ops.reduce(ops.cast(is_real, torch.int64), "sum", [0])
    else:
        assert x is not None
        x = ops.move_axis(x, 1, 0) if batch_first else x
        require(sizes.less(0, x.shape[0]), "a recurrent layer gets no steps")
        lengths = ops.expand(sizes.node(x.shape[0]), x.shape[1:2])
    starts = [with_size(start, 1, x.shape[1], "a recurrent layer's state is for another batch") for start in starts]
    starts = [
        with_size(y, 0, num_layers * (1 + bidirectional), "a recurrent layer's state is for other layers")
        for y in starts
    ]
    (x,), starts, params = ([ops.cast(y, widened(dtype)) for y in each] for each in ([x], starts, params))
    output, *last = _layers(kind, x, lengths, starts, params, has_biases, 1 + bidirectional)
    if is_real:
        rows = ops.reshape(output, (sizes.product(output.shape[:2]), output.shape[2]))
        output = ops.gather(rows, ops.nonzero(ops.flatten(is_real)), 0)
    return tuple(ops.cast(y, dtype) for y in (ops.move_axis(output, 1, 0) if batch_first else output, *last))


for _name, _kind in _KINDS.items():
    _limit = "With a projection or in float64: " + _UNROLLED.lower() if _kind in _GATES else _UNROLLED
    lowers(_name, limit=_limit)(functools.partial(_recurrent, _kind))
