"""Operators that stay whole: named layers, and what torch's own ONNX exporter is asked to translate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.functions import BoundFunction
from stillgraph._torch.private import Operator, pytree
from stillgraph.exporters.lowering.common import Decline
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, make


def layer(
    name: str,
    called: tuple[BoundFunction, list[Node]],
    shape: Sequence[Size],
    dtype: torch.dtype | None = None,
    *,
    free_axes: int = 1,
    carriers: tuple[int, ...] = (0,),
    reads_positions: bool = False,
    **settings: Any,
) -> Node:
    """An operator that treats each entry of the first `free_axes` axes of its `carriers` by itself.

    Only those axes may depend on the data. One that `reads_positions` gets zeros in its padding.
    """
    call, inputs = called
    for place, x in enumerate(inputs):
        if not all(isinstance(size, int) for size in x.shape[free_axes if place in carriers else 0 :]):
            raise Decline
    layout = {"free_axes": free_axes, "carriers": carriers, "reads_positions": reads_positions}
    return make(prims.LAYER, inputs, shape, dtype or inputs[0].dtype, name=name, call=call, **layout, **settings)


def foreign(func: Operator, args: Sequence[Any], kwargs: dict[str, Any], rows: tuple[int, ...] = ()) -> Any:
    """`func` for torch's exporter to translate. The tensors at `rows` may have a data-dependent first axis."""
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
        raise Decline
    if "as_strided" in func.name():  # it reads memory, and a graph has only values
        raise Decline
    call, inputs = BoundFunction.of(func, *args, **kwargs)
    try:
        shapes = [[size if isinstance(size, int) else 2 for size in x.shape] for x in inputs]
        result = call.whole_result(
            *(torch.empty(s, dtype=x.dtype, device="meta") for s, x in zip(shapes, inputs, strict=True))
        )
    except (RuntimeError, NotImplementedError) as error:
        raise Decline from error
    leaves, spec = pytree.tree_flatten(result)
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise Decline
    if any(leaf.is_complex() for leaf in leaves):
        raise Unsupported(f"The operator {func.name()} has no rule, and gives complex numbers.")
    nodes = []
    for output, leaf in enumerate(leaves):
        shape = (inputs[rows[0]].shape[0], *leaf.shape[1:]) if rows else leaf.shape
        part = BoundFunction(func, call.leaves, call.spec, output)
        nodes.append(layer("foreign", (part, inputs), shape, leaf.dtype, carriers=rows, reads_positions=True))
    return pytree.tree_unflatten(nodes, spec)
