"""Holds uint8 and int16 as int32 between the inputs and the outputs, for toolchains that have neither inside a graph.

Before: `x[8:] + 200` on uint8. After: `uint8((int32(x)[8:] + 200) % 256)`.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import bounds, ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, make, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_NARROW = (torch.uint8, torch.int16)
_STORED = (prims.INPUT, prims.CONSTANT)


@graph_pass(requires=Stage.STATIC)
def widen_integers(program: Program, context: Context) -> Program:
    wide: dict[Node, Node] = {}
    for node in order(program.roots):
        with at(node.line):
            wide[node] = _widened(node, [wide[x] for x in node.inputs])
    return program.mapped({node: ops.cast(new, node.dtype) for node, new in wide.items()})


def _widened(node: Node, inputs: list[Node]) -> Node:
    dtype = torch.int32 if node.dtype in _NARROW else node.dtype
    if node.op in _STORED:
        return ops.cast(node, dtype)
    if node.op is prims.LAYER:  # a torch function, whose result may depend on the dtypes that it gets
        inputs = [ops.cast(x, old.dtype) for x, old in zip(inputs, node.inputs, strict=True)]
        return ops.cast(make(node.op, inputs, node.shape, node.dtype, **node.attrs), dtype)
    if node.op is prims.CAST:
        result = ops.cast(inputs[0], dtype)
    else:
        result = make(node.op, inputs, node.shape, dtype, **node.attrs)
    return _wrapped(result, node.dtype) if node.dtype in _NARROW else result


def _wrapped(x: Node, dtype: torch.dtype) -> Node:
    low, high = bounds.of_dtype(dtype)
    if low <= x.bounds[0] and x.bounds[1] <= high:
        return x
    return ops.add(ops.mod(ops.sub(x, low), high - low + 1), low)
