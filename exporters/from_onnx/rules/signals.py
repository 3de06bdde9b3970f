"""`STFT` and `DFT`. They stay, since the phase of a faint bin rests on the kernel's own rounding."""

from __future__ import annotations

from stillgraph.exporters.from_onnx.reading import fallback
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering.common import Decline, axis_of
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node


@reads("STFT")
def short_time_transform(step: Operation) -> Node:
    """Of a signal whose length varies, each frame is transformed as a signal of its own."""
    signal, onesided = step[0], step.attr("onesided")
    if signal.rank == 2:  # onnxruntime takes a real signal without the last axis
        return step.standard("STFT", ops.unsqueeze(signal, 2), *step.inputs[1:], onesided=onesided)
    (batch, length, parts), window = signal.shape, step.optional(2)
    (hop,), (width,) = step.ints(1) or (), step.ints(3) or step[2].dims
    if isinstance(length, int):
        raise Decline
    require(sizes.less_equal(width, length), "the signal is shorter than a frame", "range")
    frames = sizes.add(sizes.floor_div(sizes.maximum(sizes.sub(length, width), 0), hop), 1)
    places = ops.add(ops.unsqueeze(ops.mul(ops.iota(frames), hop), 1), ops.iota(width))
    rows = ops.reshape(ops.gather(signal, places, 1), (sizes.mul(batch, frames), width, parts))
    spectra = step.standard("STFT", rows, step[1], window, step.optional(3), onesided=onesided)
    return ops.reshape(spectra, (batch, frames, *spectra.shape[2:]))


@reads("DFT")
def transform(step: Operation) -> list[Value] | None:
    x, (axis,) = step[0], step.ints(2, "axis") or (-2,)
    if not all(isinstance(size, int) for size in x.shape[axis_of(axis, x.rank) :]):
        raise Decline
    if not (found := fallback.verbatim(step, axis_of(axis, x.rank))):
        raise Decline
    return found
