"""Operators that stay whole: named layers, and what torch's own ONNX exporter is asked to translate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph.exporters._lowering.common import Decline
from stillgraph.exporters._torch_private import Operator, pytree, schema
from stillgraph.rewrites._graph import Node, Size, make
from stillgraph.rewrites._sites import Unsupported

_NATIVE = {"aten::lstm", "aten::gru", "aten::stft", "torchvision::deform_conv2d"}


@dataclass(frozen=True)
class _Slot:
    place: int


@dataclass(frozen=True)
class Call:
    """A torch function with all but its tensor arguments filled in."""

    function: Callable[..., Any]
    leaves: tuple[Any, ...]
    spec: Any
    output: int = 0

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Call, list[Node]]:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]
        places = iter(range(len(nodes)))
        return cls(function, tuple(_Slot(next(places)) if isinstance(x, Node) else x for x in leaves), spec), nodes

    def __hash__(self) -> int:
        return hash((self.function, self.leaves, self.output))

    def whole_result(self, *tensors: torch.Tensor) -> Any:
        leaves = [tensors[leaf.place] if isinstance(leaf, _Slot) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.function(*args, **kwargs)

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = pytree.tree_leaves(self.whole_result(*tensors))[self.output]
        return result


def layer(
    name: str,
    called: tuple[Call, list[Node]],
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
    return make("layer", inputs, shape, dtype or inputs[0].dtype, name=name, call=call, **layout, **settings)


def has_native_form(func: Operator) -> bool:
    """Whether ONNX has an operator for it, which beats torch's decomposition."""
    return schema(func).name in _NATIVE


def foreign(func: Operator, args: Sequence[Any], kwargs: dict[str, Any], rows: tuple[int, ...] = ()) -> Any:
    """`func` for torch's exporter to translate. The tensors at `rows` may have a data-dependent first axis."""
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
        raise Decline
    call, inputs = Call.of(func, *args, **kwargs)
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
        raise Unsupported(f"{func.name()} gives complex numbers, which cannot be part of the graph.")
    nodes = []
    for output, leaf in enumerate(leaves):
        shape = (inputs[rows[0]].shape[0], *leaf.shape[1:]) if rows else leaf.shape
        part = Call(func, call.leaves, call.spec, output)
        nodes.append(layer("foreign", (part, inputs), shape, leaf.dtype, carriers=rows, reads_positions=True))
    return pytree.tree_unflatten(nodes, spec)
