"""Translations of matrix products, convolutions and other layers."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
import torch

from stillgraph.exporters.to_onnx.builder import (
    LAYERS,
    Builder,
    compute_dtype,
    empty_floats,
    translates,
    translates_layer,
)
from stillgraph.exporters.to_onnx.structural import reduced
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node


def _applied(g: Builder, node: Node, op_type: str, **attrs: object) -> ir.Value:
    dtype = compute_dtype(node.dtype)
    inputs = [g.typed(x, dtype) if x.dtype == node.dtype else g[x] for x in node.inputs]
    return g.cast(g.op(op_type, *inputs, **attrs), dtype, node.dtype)


@translates(prims.MATMUL)
def _matmul(g: Builder, node: Node) -> ir.Value:
    return _applied(g, node, "MatMul")


def _padding_read(node: Node, kernel: Sequence[int]) -> list[int]:
    """How far the last window reaches past the end of each axis."""
    a = node.attrs
    axes = zip(
        node.inputs[0].extents[2:], node.extents[2:], kernel, a["stride"], a["padding"], a["dilation"], strict=True
    )
    return [(made - 1) * s + d * (k - 1) + 1 - given - p for given, made, k, s, p, d in axes]


@translates(prims.CONV)
def _conv(g: Builder, node: Node) -> ir.Value:
    a = node.attrs
    window = {"strides": list(a["stride"]), "pads": list(a["padding"]) * 2, "dilations": list(a["dilation"])}
    window["kernel_shape"] = list(node.inputs[1].extents[2:])
    if a["transposed"]:
        return _applied(g, node, "ConvTranspose", group=a["groups"], output_padding=list(a["output_padding"]), **window)
    if g.target.needs_tight_padding:
        after = _padding_read(node, node.inputs[1].extents[2:])
        window["pads"] = [*a["padding"], *(max(width, 0) for width in after)]
    return _applied(g, node, "Conv", group=a["groups"], **window)


@translates(prims.POOL)
def _pool(g: Builder, node: Node) -> ir.Value:
    a = node.attrs
    window = {"kernel_shape": list(a["kernel"]), "strides": list(a["stride"])}
    if a["kind"] == "avg":
        return _applied(
            g,
            node,
            "AveragePool",
            pads=list(a["padding"]) * 2,
            count_include_pad=int(a["count_padding"]),
            **window,
        )
    # Runtimes and opsets disagree on `ceil_mode`, and on nothing about explicit pads.
    after = map(max, _padding_read(node, a["kernel"]), a["padding"])
    return _applied(g, node, "MaxPool", pads=[*a["padding"], *after], dilations=list(a["dilation"]), **window)


@translates(prims.GRID_SAMPLE)
def _grid_sample(g: Builder, node: Node) -> ir.Value:
    g.require_opset(16, "GridSample")
    mode = ("linear", "nearest", "cubic")[node.attrs["mode"]]
    mode = f"bi{mode}" if g.opset < 20 and mode != "nearest" else mode
    padding = ("zeros", "border", "reflection")[node.attrs["padding"]]
    return _applied(
        g, node, "GridSample", mode=mode, padding_mode=padding, align_corners=int(node.attrs["align_corners"])
    )


@translates(prims.RECURRENT)
def _recurrent(g: Builder, node: Node) -> ir.Value:
    (x, lengths, *rest), a = node.inputs, node.attrs
    counts = None if lengths.bounds[0] >= x.extents[0] else g.typed(lengths, torch.int32)
    states = [g[state] for state in rest[3:]]
    options = {"direction": a["direction"], "hidden_size": node.extents[-1]}
    options |= {"linear_before_reset": int(a["resets_product"])} if a["kind"] == "GRU" else {}
    inputs = [g[x], *(g[weight] for weight in rest[:3]), counts, *states]
    return g.multi(a["kind"], inputs, 1 + len(states), **options)[int(a["result"])]


@translates(prims.LAYER)
def _layer(g: Builder, node: Node) -> ir.Value:
    return LAYERS[node.attrs["name"]](g, node)


@translates_layer("layer_norm")
def _layer_norm(g: Builder, node: Node) -> ir.Value:
    first, eps = node.attrs["free_axes"], node.attrs["eps"]
    if g.opset >= 17:
        return _applied(g, node, "LayerNormalization", axis=first, epsilon=float(eps))
    dtype, axes = torch.promote_types(node.dtype, torch.float32), list(range(first, node.rank))
    x, scale, shift = (g.typed(value, dtype) for value in node.inputs)
    centred = g.op("Sub", x, reduced(g, "mean", x, axes, True))
    centred = g.op("Sub", centred, reduced(g, "mean", centred, axes, True))  # what the first sum has lost
    spread = g.op(
        "Sqrt",
        g.op("Add", reduced(g, "mean", g.op("Mul", centred, centred), axes, True), g.literal(eps, dtype)),
    )
    return g.cast(g.op("Add", g.op("Mul", g.op("Div", centred, spread), scale), shift), dtype, node.dtype)


@translates_layer("instance_norm")
def _instance_norm(g: Builder, node: Node) -> ir.Value:
    ones, zeros = (g.literal([value] * node.extents[1], node.dtype) for value in (1.0, 0.0))
    return g.op("InstanceNormalization", g[node.inputs[0]], ones, zeros, epsilon=float(node.attrs["eps"]))


@translates_layer("integer_product")
def _integer_product(g: Builder, node: Node) -> ir.Value:
    return g.op("MatMulInteger", *(g[x] for x in node.inputs))


@translates_layer("resize")
def _resize(g: Builder, node: Node) -> ir.Value:
    if node.attrs["mode"] == "nearest":
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        corners = "align_corners" if node.attrs["align_corners"] else "half_pixel"
        how = {"mode": "linear", "coordinate_transformation_mode": corners}
    unused = empty_floats(g) if g.opset < 13 else None
    x = node.inputs[0]
    if node.is_static:
        return g.op("Resize", g[x], unused, unused, g.ints(node.dims), **how)
    factors = [made / given for made, given in zip(node.extents, x.extents, strict=True)]
    if set(factors) <= {1, 2, 4, 8}:
        return g.op("Resize", g[x], unused, g.literal(factors, torch.float32), **how)
    g.require_opset(18, "Resize of a batch of any size")
    return g.op("Resize", g[x], unused, unused, g.ints(node.extents[2:]), axes=[2, 3], **how)


@translates(prims.ROI_ALIGN)
def _roi_align(g: Builder, node: Node) -> ir.Value:
    a = node.attrs
    if a["aligned"]:
        g.require_opset(16, "RoiAlign with aligned=True")
    how = {"coordinate_transformation_mode": "half_pixel" if a["aligned"] else "output_half_pixel"}
    size = {"output_height": node.extents[2], "output_width": node.extents[3], "sampling_ratio": a["ratio"]}
    return _applied(
        g,
        node,
        "RoiAlign",
        mode="avg",
        spatial_scale=float(a["scale"]),
        **size,
        **(how if g.opset >= 16 else {}),
    )
