"""Random operators, which read inputs of noise."""

from __future__ import annotations

import torch

from stillgraph._onnx.draws import LIFTED, distribution_of, scale_and_shift
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import dtype_of
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make


@reads(" ".join(LIFTED))
def draw(step: Operation) -> Node:
    """Each turn of a loop has a row of its own."""
    like, turns = step.optional(0), step.scope.turns
    shape = (*(turn + 1 for turn in turns), *(like.shape if like else step.attr("shape")))
    noise = make(
        prims.NOISE, [], shape, torch.float32, draw=int(step.attr("seed")), distribution=distribution_of(step.op)
    )
    for turn in turns:
        noise = ops.pick(noise, 0, turn)
    if like and step.op == "Bernoulli":
        value = ops.lt(noise, ops.cast(like, noise.dtype))
    else:
        scale, shift = scale_and_shift(step.op, {name: x.value for name, x in step.attributes.items()})
        value = ops.add(ops.mul(noise, scale), shift)
    return ops.cast(value, like.dtype if like and "dtype" not in step.attributes else dtype_of(step.attr("dtype")))
