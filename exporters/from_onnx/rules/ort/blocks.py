"""Weights in blocks of a few bits, which stay as small."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from stillgraph._base.manifest import Array
from stillgraph._base.options import OPSET_WITH_4_AND_16_BITS
from stillgraph._onnx.domains import ONNXRUNTIME
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.reading.values import Stored, Value, stored
from stillgraph.exporters.from_onnx.rules.ort.fused import plus
from stillgraph.exporters.lowering import linear
from stillgraph.exporters.lowering.common import Decline, axis_of
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, constant, order


def _array(x: Value) -> Array:
    if isinstance(x, Stored):
        return x.tensor.numpy().astype(np.int8)
    if not isinstance(x, Node) or any(node.op in (prims.INPUT, prims.NOISE) for node in order([x])):
        raise Decline
    (value,) = Evaluator([], [])(x)
    return np.asarray(value)


def _unpacked(packed: Array, bits: int) -> Array:
    """The lowest bits of a byte come first."""
    levels = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return np.reshape(levels, (*packed.shape[:-1], -1))


def _in_bits(levels: Array, bits: int) -> Value:
    dtype = ir.DataType.UINT8 if bits == 8 else ir.DataType.UINT4
    return Stored(ir.tensor(np.ascontiguousarray(levels).astype(dtype.numpy())))


@writes_out(ONNXRUNTIME, "MatMulNBits", weight_prepacked=0)
def product(
    step: Operation,
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it lets a kernel round, and is no part of the meaning
) -> Node:
    if groups or bits not in (2, 4, 8) or (zeros and zeros.is_float):
        raise not_followed(step, "an index of groups" if groups else f"{bits} bits, or zeros that are floats")
    blocks = -(-K // block_size)
    levels = _unpacked(_array(packed).reshape(N, -1), bits)[:, :K]
    middles = (
        _unpacked(_array(zeros).reshape(N, -1), bits)[:, :blocks] if zeros else np.full((N, blocks), 2 ** (bits - 1))
    )
    steps = Stored(ir.tensor(np.ascontiguousarray(_array(scales).reshape(N, blocks).T)))
    parts = _in_bits(levels.T, bits), steps, _in_bits(middles.T, bits)
    weights = step.standard("DequantizeLinear", *parts, opset=OPSET_WITH_4_AND_16_BITS, axis=0, block_size=block_size)
    return plus(linear.product(x, weights), bias)


@writes_out(ONNXRUNTIME, "GatherBlockQuantized", gather_axis=0)
def embedding(
    step: Operation,
    table: Node | Stored,
    index: Node,
    scales: Node,
    zeros: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    quantize_axis: int = 1,
) -> Node:
    """The table is kept as bytes, of which only the rows that are read are taken apart."""
    if scales.rank != 2 or axis_of(quantize_axis, 2) != 1:
        raise Decline
    if isinstance(table, Stored):  # in a type of 4 bits, which may be signed
        bits, lowest = 4, -8 * (table.tensor.dtype == ir.DataType.INT4)
        levels, middles = _array(table) - lowest, (_array(zeros) if zeros else 0) - lowest
    else:
        levels = _unpacked(_array(table), bits)
        middles = _unpacked(_array(zeros), bits)[:, : scales.dims[1]] if zeros else 2 ** (bits - 1)
    width, factors = levels.shape[1], 2 ** np.arange(0, 8, bits)
    padded = np.pad(levels.astype(np.uint8), [(0, 0), (0, scales.dims[1] * block_size - width)])
    packed = padded.reshape(len(levels), -1, len(factors)) @ factors.astype(np.uint8)
    rows = ops.cast(step.standard("Gather", stored(ir.tensor(packed)), index), torch.int32)
    shifted = ops.div(ops.unsqueeze(rows, rows.rank), constant(torch.tensor(factors, dtype=torch.int32)))
    found = ops.cast(ops.pointwise(prims.MOD, shifted, 2**bits), scales.dtype)
    in_blocks = ops.reshape(found, (*index.shape, scales.dims[1], block_size))
    each = stored(ir.tensor(np.array(np.broadcast_to(middles, scales.dims), np.uint8)))
    zero, scale = (ops.unsqueeze(step.standard("Gather", x, index), index.rank + 1) for x in (each, scales))
    values = ops.mul(ops.sub(in_blocks, ops.cast(zero, scales.dtype)), scale)
    return ops.narrow(ops.reshape(values, (*index.shape, scales.dims[1] * block_size)), index.rank, 0, width)
