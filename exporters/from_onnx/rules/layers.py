"""Products, convolutions, pools and norms."""

from __future__ import annotations

import functools
import string

import torch

from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering import layers, linear, resizing, shapes, vision, windows
from stillgraph.exporters.lowering.common import Decline, broadcast, checked_index, expand_to, fixed, widened, with_size
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size

reads("MatMul")(lambda step: linear.product(step[0], step[1]))


@reads("Gemm")
def gemm(step: Operation) -> Node:
    a, b = (shapes.transpose(step[at]) if step.attr(f"trans{name}") else step[at] for at, name in enumerate("AB"))
    result, shift = ops.mul(linear.product(a, b), step.attr("alpha")), step.optional(2)
    if shift is None or not step.attr("beta"):
        return result
    return ops.add(*broadcast(result, ops.mul(shift, step.attr("beta"))))


def _labels(step: Operation) -> tuple[list[str], str]:
    """Those of each input and of the result, with letters of their own in the place of an ellipsis."""
    given, arrow, result = step.attr("equation").replace(" ", "").partition("->")
    spare, terms = "".join(c for c in string.ascii_letters if c not in given), given.split(",")
    widths = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, step.tensors, strict=True)]
    result = result if arrow else "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    inputs = [term.replace("...", spare[max(widths) - n : max(widths)]) for term, n in zip(terms, widths, strict=True)]
    return inputs, result.replace("...", spare[: max(widths)])


def _arranged(x: Node, labels: str, groups: list[str]) -> Node:
    """With one axis for each group of labels, and summed over the others."""
    x = ops.reduce(x, "sum", [at for at, label in enumerate(labels) if label not in "".join(groups)])
    labels = "".join(label for label in labels if label in "".join(groups))
    shape = [sizes.product(x.shape[labels.index(label)] for label in group) for group in groups]
    return ops.reshape(ops.permute(x, map(labels.index, "".join(groups))), shape)


@reads("Einsum")
def einsum(step: Operation) -> Node:
    terms, wanted = _labels(step)
    pairs = [pair for term, x in zip(terms, step.tensors, strict=True) for pair in zip(term, x.shape, strict=True)]
    extents = dict(sorted(pairs, key=lambda pair: pair[1] != 1))
    is_plain = all(x.is_static for x in step.tensors) and not step.reader.is_batched
    if is_plain or any(len(set(term)) < len(term) for term in terms):
        raise Decline
    (x, labels), *others = (
        (expand_to(x, [extents[c] for c in term]), term) for x, term in zip(step.tensors, terms, strict=True)
    )
    for place, (y, own) in enumerate(others, 2):
        later = wanted + "".join(terms[place:])
        shared, summed = ("".join(c for c in labels if c in own and (c in later) == stays) for stays in (True, False))
        left, right = ("".join(c for c in a if c not in b and c in later) for a, b in ((labels, own), (own, labels)))
        x = ops.matmul(_arranged(x, labels, [shared, left, summed]), _arranged(y, own, [shared, summed, right]))
        labels = shared + left + right
        x = ops.reshape(x, [extents[label] for label in labels])
    return _arranged(x, labels, list(wanted))


def _skipped(step: Operation, unread: Size) -> Size:
    """With a stride above the kernel, SAME's padding may be negative: onnxruntime then starts further in."""
    if step.op == "Conv":
        spared = 1 if step.attr("auto_pad") == "SAME_UPPER" else 2
        return sizes.floor_div(sizes.maximum(sizes.sub(unread, spared), 0), 2)
    if isinstance(unread, int) and unread:
        raise Decline
    require(
        sizes.equal(unread, 0), "this pooling's padding is negative, which releases of onnxruntime differ on", "range"
    )
    return 0


class _Window:
    def __init__(self, step: Operation, kernel: tuple[int, ...]) -> None:
        axes, mode = len(kernel), step.attr("auto_pad")
        self.kernel, self.stride, self.dilation = (
            kernel,
            *(step.attr(n) or [1] * axes for n in ("strides", "dilations")),
        )
        pads = step.attr("pads") if mode == "NOTSET" and step.attr("pads") else [0] * 2 * axes
        self.sides: list[tuple[Size, Size]] = list(zip(pads[:axes], pads[axes:], strict=True))
        for axis, size in enumerate(step[0].shape[2:] if mode.startswith("SAME") else ()):
            if self.dilation[axis] != 1 and step.op != "ConvTranspose":
                raise Decline
            covered = sizes.add(sizes.mod(sizes.sub(size, 1), self.stride[axis]), 1)
            if step.op == "ConvTranspose":  # its result is as many times longer as the stride says, if it can be
                added = (step.attr("output_padding") or [0] * axes)[axis]
                spare = (self.dilation[axis] - 1) * (kernel[axis] - 1) + added
                covered = min(self.stride[axis] - spare, kernel[axis])
            total, unread = (sizes.maximum(sizes.mul(sizes.sub(kernel[axis], covered), sign), 0) for sign in (1, -1))
            half = sizes.floor_div(total, 2)
            before, after = (half, sizes.sub(total, half))[:: 1 if mode == "SAME_UPPER" else -1]
            self.sides[axis] = sizes.sub(before, _skipped(step, unread)), after

    @property
    def is_even(self) -> bool:
        return all(isinstance(left, int) and left == right for left, right in self.sides)

    @property
    def padding(self) -> tuple[int, ...]:
        return fixed(left for left, _ in self.sides)

    def padded(self, x: Node, fill: float) -> Node:
        return shapes.constant_pad(x, [side for pair in reversed(self.sides) for side in pair], fill)


@reads("Conv")
def conv(step: Operation) -> Node:
    window = _Window(step, fixed(step[1].shape[2:]))
    x, padding = (step[0], window.padding) if window.is_even else (window.padded(step[0], 0), (0,))
    return windows.convolution(
        x, step[1], step.optional(2), window.stride, padding, window.dilation, step.attr("group")
    )


@reads("ConvTranspose")
def transposed_conv(step: Operation) -> Node:
    window = _Window(step, fixed(step[1].shape[2:]))
    if step.attr("output_shape"):
        raise Decline
    settings = window.dilation, step.attr("group"), True, step.attr("output_padding") or 0
    padding = window.padding if window.is_even else 0
    whole = windows.convolution(step[0], step[1], step.optional(2), window.stride, padding, *settings)
    cuts = [sizes.mul(side, -1) for pair in reversed(window.sides) for side in pair]
    return whole if window.is_even else shapes.constant_pad(whole, cuts)


@reads("MaxPool AveragePool")
def pool(step: Operation) -> Node:
    x = step[0]
    if x.is_float or x.is_static:
        return _pooled(step, x)
    return ops.cast(ops.maximum(_pooled(step, ops.cast(x, torch.float32)), torch.iinfo(x.dtype).min), x.dtype)


def _pooled(step: Operation, x: Node) -> Node:
    window, rounds_up = _Window(step, tuple(step.attr("kernel_shape"))), bool(step.attr("ceil_mode"))
    is_as_in_torch = window.is_even and all(2 * p <= k for p, k in zip(window.padding, window.kernel, strict=True))
    is_max, counts_padding = step.op == "MaxPool", bool(step.attr("count_include_pad"))
    is_plain = x.is_static and not step.reader.is_batched
    if step.wants(1) or not x.is_float or x.rank > 5 or (not is_max and set(window.dilation) != {1}):
        raise Decline
    if (is_plain and (rounds_up or not is_as_in_torch)) or (rounds_up and not is_as_in_torch):
        raise Decline
    given, padding = x, window.padding if is_as_in_torch else 0
    x = x if is_as_in_torch else window.padded(x, -torch.inf if is_max else 0)
    if is_max:
        return windows.max_pool(x.rank - 2, x, window.kernel, window.stride, padding, window.dilation, rounds_up)
    mean = functools.partial(windows.avg_pool, x.rank - 2)
    settings = window.kernel, window.stride, padding, rounds_up, counts_padding
    if is_as_in_torch or counts_padding:
        return mean(x, *settings)
    return ops.div(
        mean(x, *settings), mean(window.padded(ops.full((1, 1, *given.shape[2:]), 1, x.dtype), 0), *settings)
    )


@reads("BatchNormalization")
def batch_norm(step: Operation) -> Node:
    if step.attr("training_mode") or step.wants(1) or not step.attr("spatial", 1):
        raise Decline
    x, scale, shift, mean, variance = step.tensors
    return layers.batch_norm(x, scale, shift, mean, variance, False, step.attr("epsilon"))


@reads("InstanceNormalization")
def instance_norm(step: Operation) -> Node:
    """With onnxruntime's plain sums, since it is the reference."""
    x, eps = step[0], step.attr("epsilon")
    require(sizes.less(0, sizes.product(x.shape[2:])), "there is nothing to normalise")
    wide, scale, shift = (ops.cast(given, widened(x.dtype)) for given in step.tensors)
    if layers.has_norm_layer(x):
        normed = ops.reshape(
            layers.norm_layer(ops.reshape(x, (*x.shape[:2], sizes.product(x.shape[2:]))), eps), x.shape
        )
    else:
        mean = functools.partial(ops.reduce, kind="mean", axes=range(2, x.rank), keep=True)
        centred = ops.sub(wide, mean(wide))
        normed = ops.div(centred, ops.pointwise(prims.SQRT, ops.add(mean(ops.mul(centred, centred)), eps)))
    return ops.cast(ops.add(ops.mul(normed, ops.along(scale, 1, x.rank)), ops.along(shift, 1, x.rank)), x.dtype)


@reads("LayerNormalization")
def layer_norm(step: Operation) -> list[Value]:
    x, scale, shift = step[0], step[1], step.optional(2)
    shape = x.shape[step.axis() :]
    require(sizes.less(0, sizes.product(shape)), "there is nothing to normalise")
    if not (step.wants(1) or step.wants(2) or any(given and given.shape != shape for given in (scale, shift))):
        return [layers.layer_norm(x, shape, scale, shift, step.attr("epsilon"))]
    if x.is_static:
        raise Decline
    normed, *statistics = layers.native_layer_norm(x, shape, None, None, step.attr("epsilon"))
    scaled = ops.mul(normed, expand_to(scale, x.shape))
    return [
        ops.add(scaled, expand_to(shift, x.shape)) if shift else scaled,
        *(ops.cast(y, torch.float32) for y in statistics),
    ]


@reads("RoiAlign")
def roi_align(step: Operation) -> Node:
    x, boxes, images = step.tensors
    if step.attr("mode") != "avg":
        raise Decline
    images = checked_index(with_size(images, 0, boxes.shape[0], "sizes do not match"), x.shape[0], wraps=False)
    images = ops.full(images.shape, 0, torch.int64) if x.shape[0] == 1 else images
    is_aligned = step.attr("coordinate_transformation_mode") == "half_pixel"
    bins = step.attr("output_height"), step.attr("output_width")
    return vision.pooled_boxes(
        x, boxes, images, bins, step.attr("spatial_scale"), step.attr("sampling_ratio"), is_aligned
    )


@reads("GridSample")
def grid_sample(step: Operation) -> Node:
    if step[0].is_static and step[1].is_static and not step.reader.is_batched:
        raise Decline
    mode = ["linear", "nearest", "cubic"].index(step.attr("mode").removeprefix("bi"))
    padding = ["zeros", "border", "reflection"].index(step.attr("padding_mode"))
    return resizing.grid_sample(step[0], step[1], mode, padding, bool(step.attr("align_corners")))
