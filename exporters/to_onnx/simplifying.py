"""Runs onnx-simplifier on a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

_LARGE_ENTRIES = 4096  # a larger tensor is no shape, and no rewrite depends on its values unless constants are folded
_SKIPPED = [
    # These change results for some inputs.
    "fuse_pad_into_pool",
    "eliminate_nop_monotone_argmax",
    "fuse_consecutive_log_softmax",
    "fuse_consecutive_reduce",
    "fuse_consecutive_slices",  # leaves shapes open unless constants are folded
    # These hide attention from onnxruntime's optimiser for transformers.
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_consecutive_unsqueezes",
    # These write operators of onnxruntime's own domain.
    "fuse_attention",
    "fuse_gqa",
]


def simplified(model: ir.Model, fold: bool) -> ir.Model:
    """Only what torch's exporter translated needs to `fold` constants; ours that remain would bloat the file."""
    import onnxsim

    large = [] if fold else [x for x in model.graph.initializers.values() if _is_large(x)]
    with _as_inputs(model.graph, large):
        light = ir.to_proto(model)
    proto, _ = onnxsim.simplify(light, skip_constant_folding=not fold, skipped_optimizers=_SKIPPED)
    result: ir.Model = ir.from_proto(proto)
    _store(result.graph, {x.name: x.const_value for x in large})
    _copy_stored_outputs(result.graph)
    return result


def _is_large(weight: ir.Value) -> bool:
    return weight.const_value is not None and weight.const_value.size > _LARGE_ENTRIES


@contextlib.contextmanager
def _as_inputs(graph: ir.Graph, weights: list[ir.Value]) -> Iterator[None]:
    """Copying weights to the simplifier and back would take most of its time."""
    own_inputs = len(graph.inputs)
    for weight in weights:
        assert weight.name and weight.const_value is not None
        weight.shape, weight.dtype = ir.Shape(weight.const_value.shape.numpy()), weight.const_value.dtype
        graph.inputs.append(graph.initializers.pop(weight.name))
    try:
        yield
    finally:
        while len(graph.inputs) > own_inputs:
            graph.register_initializer(graph.inputs.pop())


def _store(graph: ir.Graph, weights: dict[str | None, ir.TensorProtocol | None]) -> None:
    for value in [x for x in graph.inputs if x.name in weights]:
        graph.inputs.remove(value)
        value.const_value = weights[value.name]
        if value.uses() or value.is_graph_output():
            graph.register_initializer(value)


def _copy_stored_outputs(graph: ir.Graph) -> None:
    """Shape inference loses the shape of an output that the simplifier has made an initializer."""
    for place, value in enumerate(list(graph.outputs)):
        if value.is_initializer():
            output = ir.Value(name=value.name, shape=value.shape, type=value.type)
            value.name = f"/stored_{place}"
            graph.append(ir.node("Identity", [value], outputs=[output], name=f"/output_{place}"))
            graph.outputs[place] = output
