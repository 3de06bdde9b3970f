"""Translations of the primitives that move, choose or reduce entries."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir
import torch

from stillgraph._base.targets import ANY_RUNTIME
from stillgraph.exporters.to_onnx.builder import Builder, compute_dtype, named_alike, translates
from stillgraph.rewrites.analysis.magnitudes import magnitude
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import exact_in_float
from stillgraph.rewrites.ir.graph import SMALL, Node
from stillgraph.rewrites.ir.probes import is_probe

_COLOURS = 4  # the most channels of an image that no convolution has made


@translates(prims.CONSTANT)
def _constant(g: Builder, node: Node) -> ir.Value:
    if node.dtype == torch.bfloat16:
        g.require_opset(13, "bfloat16")
    return g.tensor(node.value) if node.shape else g.literal(node.value.item(), node.dtype)


@translates(prims.IOTA)
def _iota(g: Builder, node: Node) -> ir.Value:
    if not node.is_static:  # shape inference does not follow a batch through Range
        dtype = node.dtype if g.takes("CumSum", node.dtype) else torch.float32
        ones = g.op("Expand", g.literal(1, dtype), g.shape(node.shape))
        return g.cast(g.op("CumSum", ones, g.literal(0), exclusive=1), dtype, node.dtype)
    length = node.dims[0]
    if length <= SMALL:
        return g.tensor(torch.arange(length, dtype=node.dtype))
    return g.op("Range", *(g.literal(value, node.dtype) for value in (0, length, 1)))


@translates(prims.EXPAND)
def _expand(g: Builder, node: Node) -> ir.Value:
    dtype = compute_dtype(node.dtype) if node.is_float else node.dtype
    x = node.inputs[0]
    shape = [1 if isinstance(size, Node) and size in x.shape else size for size in node.shape]
    return g.cast(g.op("Expand", g.typed(x, dtype), g.shape(shape)), dtype, node.dtype)


def _is_mask_of_keys(reshape: Node) -> bool:
    """`mask[:, None, None]`, by whose two steps onnxruntime's optimiser for transformers knows an attention's mask."""
    x = reshape.inputs[0]
    return x.op is prims.INPUT and not x.is_float and x.rank == 2 and reshape.shape == (x.shape[0], 1, 1, x.shape[1])


@translates(prims.RESHAPE)
def _reshape(g: Builder, node: Node) -> ir.Value:
    x = node.inputs[0]
    if _is_mask_of_keys(node) and g.target is ANY_RUNTIME and g.opset >= 13:
        return g.op("Unsqueeze", g.op("Unsqueeze", g[x], g.ints([1])), g.ints([2]))
    if (x.shape and node.shape) or g.target.reshapes_scalars:
        keeps_batch = not x.is_static and x.shape[0] is node.shape[0]  # then runtimes still know it by its name
        return g.op(
            "Reshape", g[x], g.ints([0, *node.extents[1:]] if keeps_batch and node.extents[0] < 0 else node.extents)
        )
    # onnx-tool takes a scalar for empty, and so refuses to reshape it.
    op_type, axes = "Squeeze" if x.shape else "Unsqueeze", list(range(x.rank + node.rank))
    return g.op(op_type, g[x], g.ints(axes)) if g.opset >= 13 else g.op(op_type, g[x], axes=axes)


@translates(prims.PERMUTE)
def _permute(g: Builder, node: Node) -> ir.Value:
    return g.op("Transpose", g[node.inputs[0]], perm=list(node.attrs["axes"]))


def _moved(g: Builder, op_type: str, node: Node, *places: ir.Value, **attrs: int) -> ir.Value:
    """Entries of the node's first input, by way of float32 where the target lacks the kernel."""
    x = node.inputs[0]
    dtype = x.dtype if g.takes(op_type, x.dtype) else _carrier(g, x, node)
    return g.cast(g.op(op_type, g.typed(x, dtype), *places, **attrs), dtype, x.dtype)


@translates(prims.SLICE)
def _slice(g: Builder, node: Node) -> ir.Value:
    axis, start, step = node.attrs["axis"], node.attrs["start"], node.attrs["step"]
    end = start + (node.extents[axis] - 1) * step + 1
    return _moved(g, "Slice", node, *(g.ints([value]) for value in (start, end, axis, step)))


def padded_by_concat(g: Builder, node: Node) -> ir.Value:
    (x, fill), value, extents = node.inputs, g[node.inputs[0]], list(node.inputs[0].shape)
    for axis, start in enumerate(node.attrs["before"]):
        widths = (start, node.extents[axis] - start - x.extents[axis])
        blocks = [
            [g.op("Expand", g[fill], g.shape([*extents[:axis], n, *extents[axis + 1 :]]))] if n else [] for n in widths
        ]
        value = g.op("Concat", *blocks[0], value, *blocks[1], axis=axis) if any(widths) else value
        extents[axis] = node.shape[axis]
    return value


@translates(prims.PAD)
def _pad(g: Builder, node: Node) -> ir.Value:
    (x, fill), before, dtype = node.inputs, node.attrs["before"], compute_dtype(node.dtype)
    after = [extent - start - own for extent, start, own in zip(node.extents, before, x.extents, strict=True)]
    if not g.takes("Pad", dtype):
        return padded_by_concat(g, node)
    return g.cast(g.op("Pad", g.typed(x, dtype), g.ints([*before, *after]), g.typed(fill, dtype)), dtype, node.dtype)


@translates(prims.CONCAT)
def _concat(g: Builder, node: Node) -> ir.Value:
    return g.op("Concat", *(g[x] for x in node.inputs), axis=node.attrs["axis"])


@translates(prims.GATHER, prims.GATHER_ELEMENTS)
def _gather(g: Builder, node: Node) -> ir.Value:
    (x, index), axis = node.inputs, node.attrs["axis"]
    along_axis = node.op is prims.GATHER_ELEMENTS or x.rank == 1
    if index.op is prims.TOPK and index.inputs == (x,) and index.attrs["axis"] == axis and along_axis and x.is_float:
        return g.cast(_values_and_indices(g, index)[0], _carrier(g, x, index), x.dtype)
    return _moved(g, named_alike(node), node, g[index], axis=axis)


@translates(prims.SCATTER)
def _scatter(g: Builder, node: Node) -> ir.Value:
    (x, index, updates), axis, kind = node.inputs, node.attrs["axis"], node.attrs["kind"]
    if kind == "set" and (node.dtype != torch.bool or g.takes("ScatterElements", node.dtype)):
        return g.op("ScatterElements", g[x], g[index], g[updates], axis=axis)
    reduction = {"sum": "add", "prod": "mul"}.get(kind, kind)
    g.require_opset({"set": 11, "max": 18, "min": 18}.get(kind, 16), f"ScatterElements with the reduction {reduction}")
    dtype = torch.float32 if node.dtype == torch.float16 else compute_dtype(node.dtype)
    result = g.op(
        "ScatterElements",
        g.typed(x, dtype),
        g[index],
        g.typed(updates, dtype),
        axis=axis,
        **({} if kind == "set" else {"reduction": reduction}),
    )
    return g.cast(result, dtype, node.dtype)


def reduced(g: Builder, kind: str, x: ir.Value, axes: list[int], keep: bool) -> ir.Value:
    op_type = f"Reduce{kind.capitalize()}"
    if g.opset >= (13 if kind == "sum" else 18):
        return g.op(op_type, x, g.ints(axes), keepdims=int(keep))
    return g.op(op_type, x, axes=axes, keepdims=int(keep))


def _carrier(g: Builder, x: Node, result: Node) -> torch.dtype:
    """Small integers are reduced as float32: it is exact, and every provider has that kernel."""
    fits = not x.is_float and max(map(abs, (*x.bounds, *result.bounds))) <= exact_in_float(g.target)
    return torch.float32 if fits else compute_dtype(x.dtype)


def _uncast(x: Node) -> Node:
    return x.inputs[0] if x.op is prims.CAST and x.inputs[0].dtype == torch.bool else x


@translates(prims.REDUCE)
def _reduce(g: Builder, node: Node) -> ir.Value:
    dtype = _carrier(g, node.inputs[0], node)
    x = g.typed(_uncast(node.inputs[0]), dtype)
    kind = node.attrs["kind"].removeprefix("plain_")
    if is_probe(node) and g.target.computes_in_float16:  # where a sum of ordinary values would overflow
        kind = "mean"
    elif is_probe(node):
        kind, x = "sum", _to_probe(g, node, x)
    elif kind in ("max", "min") and g.opset >= 18 and g.target is ANY_RUNTIME:
        # onnxruntime's Python tools infer no shape for these with their axes as an input.
        if len(node.attrs["axes"]) == node.inputs[0].rank:
            return g.cast(g.op(f"Reduce{kind.capitalize()}", x, keepdims=int(node.attrs["keep"])), dtype, node.dtype)
        kind = "sum" if (kind, node.dtype) == ("max", torch.bool) else kind
    return g.cast(reduced(g, kind, x, list(node.attrs["axes"]), node.attrs["keep"]), dtype, node.dtype)


def _to_probe(g: Builder, node: Node, x: ir.Value) -> ir.Value:
    if node.attrs["kind"] == "probe_squares":
        return g.op("Mul", x, x)
    # onnxruntime keeps a convolution's result in a layout of its own. Only a pooling reads that without a copy.
    is_map = node.inputs[0].rank == 4 and {2, 3} <= set(node.attrs["axes"]) and node.inputs[0].extents[1] > _COLOURS
    return g.op("GlobalAveragePool", x) if is_map and node.dtype == torch.float32 else x


@translates(prims.COUNT)
def _count(g: Builder, node: Node) -> ir.Value:
    dtype = _carrier(g, node.inputs[0], node)
    return g.cast(reduced(g, "sum", g.typed(node.inputs[0], dtype), [0], False), dtype, node.dtype)


@translates(prims.CUMSUM)
def _cumsum(g: Builder, node: Node) -> ir.Value:
    dtype = _carrier(g, node.inputs[0], node)
    return g.cast(
        g.op("CumSum", g.typed(_uncast(node.inputs[0]), dtype), g.literal(node.attrs["axis"])),
        dtype,
        node.dtype,
    )


@translates(prims.ARGMAX)
def _argmax(g: Builder, node: Node) -> ir.Value:
    x = node.inputs[0]
    return g.op(
        "ArgMax" if node.attrs["largest"] else "ArgMin",
        g.typed(x, _carrier(g, x, node)),
        axis=node.attrs["axis"],
        keepdims=1,
    )


def _values_and_indices(g: Builder, node: Node) -> Sequence[ir.Value]:
    x, axis = node.inputs[0], node.attrs["axis"]
    inputs = g.typed(x, _carrier(g, x, node)), g.ints([node.extents[axis]])
    return g.multi("TopK", inputs, 2, axis=axis, largest=int(node.attrs["largest"]), sorted=1)


@translates(prims.TOPK)
def _topk(g: Builder, node: Node) -> ir.Value:
    return _values_and_indices(g, node)[1]


def _scores_as_runtimes_know_them(g: Builder, scores: Node) -> ir.Value | None:
    """`q @ k / sqrt(d)`, where that cannot overflow. onnxruntime's optimiser for transformers looks for this form."""
    if scores.op is not prims.MATMUL or scores.dtype != torch.float32 or g.target.computes_in_float16:
        return None
    (scaled, keys), root = scores.inputs, math.sqrt(scores.inputs[0].dims[-1]) if scores.is_static else 0
    if scaled.op is not prims.MUL or not (factor := scaled.inputs[1]).is_constant or factor.shape:
        return None
    if not math.isclose(factor.value.item() * root, 1, rel_tol=1e-6) or not magnitude(scores).is_moderate:
        return None
    return g.op("Div", g.op("MatMul", g[scaled.inputs[0]], g[keys]), g.literal(root, torch.float32))


@translates(prims.SOFTMAX)
def _softmax(g: Builder, node: Node) -> ir.Value:
    op_type, axis, dtype = (
        "LogSoftmax" if node.attrs["log"] else "Softmax",
        node.attrs["axis"],
        compute_dtype(node.dtype),
    )
    x = _scores_as_runtimes_know_them(g, node.inputs[0]) or g.typed(node.inputs[0], dtype)
    if node.extents[axis] == 1:  # the simplifier would make a constant of this, also where x is not finite
        zero = g.op("Sub", x, x)
        return g.cast(zero if node.attrs["log"] else g.op("Exp", zero), dtype, node.dtype)
    if node.rank == 1 and g.target.needs_softmax_rows:
        row = g.op(op_type, g.op("Reshape", x, g.ints([1, *node.extents])), axis=1)
        return g.cast(g.op("Reshape", row, g.ints(node.extents)), dtype, node.dtype)
    if g.opset >= 13 or math.prod(node.extents[axis + 1 :]) == 1:
        return g.cast(g.op(op_type, x, axis=axis), dtype, node.dtype)
    swap = list(range(node.rank))  # before opset 13, it runs over all axes from `axis` on
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return g.op("Transpose", g.op(op_type, g.op("Transpose", x, perm=swap), axis=node.rank - 1), perm=swap)
