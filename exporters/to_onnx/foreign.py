"""Translates an operator that we have no rule for: torch's own exporter does, or it stays as its ONNX file has it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from stillgraph._base.refusals import Unsupported
from stillgraph._onnx.files import works_on_sequences
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.to_onnx.builder import Builder, translates_layer
from stillgraph.exporters.to_onnx.verbatim import Verbatim
from stillgraph.rewrites.ir.graph import Node

_EXPORTER_OPSET = 18  # the lowest that it writes


class _Single(torch.nn.Module):
    def __init__(self, call: BoundFunction) -> None:
        super().__init__()
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call.whole_result(*tensors)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _exported(node: Node, opset: int) -> ir.Model:
    from onnxscript import optimizer

    call: BoundFunction = node.attrs["call"]
    args = tuple(torch.zeros(x.dims, dtype=x.dtype) for x in node.inputs)
    try:
        with _quietly():
            # The default optimiser deletes small constants, such as `+ 1e-8`.
            program = torch.onnx.export(
                _Single(call).eval(), args, opset_version=opset, dynamo=True, optimize=False, verbose=False
            )
            assert program is not None
            optimizer.inline(program.model)
            optimizer.fold_constants(program.model)
            if any(step.op_type == "Shape" for step in program.model.graph):  # of a result, as after an LSTM
                optimizer.fold_constants(program.model, onnx_shape_inference=True)
            optimizer.remove_unused_nodes(program.model)
            # Older releases of the simplifier fail on a Constant that holds a list.
            LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model)
    except Exception as error:
        raise Unsupported(f"The operator {call.function} has no ONNX form.", line=node.line) from error
    return program.model


def _first_opset(op_type: str, written_for: int) -> int:
    """The exporter writes operators of later opsets too, without a word."""
    versions = [s.since_version for s in onnx.defs.get_all_schemas_with_history() if s.name == op_type and not s.domain]
    return max((version for version in versions if version <= written_for), default=min(versions))


def _spliced(g: Builder, node: Node) -> list[ir.Value]:
    call, opset = node.attrs["call"], max(g.opset, _EXPORTER_OPSET)
    if isinstance(call, Verbatim):
        model, opset = call.in_opset([x.extents for x in node.inputs], g.opset)
        if _first_opset(call.function, g.opset) > opset:
            way_out = f"Export with opset {max(opset, _first_opset(call.function, g.opset) - 1)}."
            raise Unsupported(f"This {call.function} cannot be written in opset {g.opset}.", way_out, node.line)
    graph = (model if isinstance(call, Verbatim) else _exported(node, opset)).graph
    values = dict(zip(graph.inputs, (g[x] for x in node.inputs), strict=True))
    values |= {
        value: g.initializer(value.const_value)
        for value in graph.initializers.values()
        if value.const_value is not None
    }
    for step in graph:
        if (
            step.domain
            or works_on_sequences(step.op_type)
            or any(attr.type == ir.AttributeType.GRAPH for attr in step.attributes.values())
        ):
            raise Unsupported(f"The ONNX form of {node.attrs['call'].function} is not static.", line=node.line)
        g.require_opset(_first_opset(step.op_type, opset), f"This form of {step.op_type}")
        inputs = [None if value is None else values[value] for value in step.inputs]
        name = g.name(step.op_type)
        outputs = [ir.Value(name=f"{name}:{at}" if given.name else "") for at, given in enumerate(step.outputs)]
        g.nodes.append(ir.Node("", step.op_type, inputs, step.attributes.values(), outputs=outputs, name=name))
        values |= dict(zip(step.outputs, outputs, strict=True))
    return [values[value] for value in graph.outputs]


@translates_layer("foreign")
def _foreign(g: Builder, node: Node) -> ir.Value:
    call: BoundFunction = node.attrs["call"]
    outputs: list[ir.Value] = g.once((dataclasses.replace(call, output=0), node.inputs), lambda: _spliced(g, node))
    return outputs[call.output]
