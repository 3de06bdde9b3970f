"""For an operator without a rule: it stays as it is, or ONNX's own definition of it is read in its place."""

from __future__ import annotations

from collections import ChainMap

import onnx
import onnx_ir as ir

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.reading.values import ONNX_TYPES, Listed, Stored, Value, dtype_of
from stillgraph.exporters.to_onnx.verbatim import Verbatim
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make

_MOST_IN_PLACE = 64  # entries of a constant that may decide a shape
# These treat each entry of their first input's first axis by itself, and have no other input of that length.
_ROW_BY_ROW = set(
    """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalLpPool LRN LpPool MaxPool QLinearConv STFT
    SpaceToDepth""".split()
)


def results(step: Operation) -> list[Value]:
    tensors = [x for x in step.inputs if isinstance(x, Node)]
    is_static = all(x.is_static for x in tensors)
    if not any(isinstance(x, Listed) for x in step.inputs):
        if (not is_static or step.reader.is_batched) and (found := _by_definition(step)) is not None:
            return found
        has_rows = step.op in _ROW_BY_ROW and not step.wants(1) and all(x.is_static for x in tensors[1:])
        if is_static or (has_rows and all(isinstance(size, int) for size in tensors[0].shape[1:])):
            if (found := verbatim(step, int(has_rows)) or _by_definition(step)) is not None:
                return found
            raise Unsupported(f"The shape that this {step.op} gives depends on the data, and there is no rule for it.")
    raise Unsupported(f"This form of {step.op} has no rule on a sequence, or on an axis that depends on the data.")


def _bare_node(step: Operation) -> onnx.NodeProto:
    inputs = ["" if x is None else f"in_{place}" for place, x in enumerate(step.inputs)]
    outputs = [f"out_{place}" if value.name else "" for place, value in enumerate(step.node.outputs)]
    node = onnx.helper.make_node(step.op, inputs, outputs)
    node.attribute.extend(map(ir.serde.serialize_attribute, step.attributes.values()))
    return node


def verbatim(step: Operation, free_axes: int, fills_padding: bool = False) -> list[Value] | None:
    """The operator treats each entry of the first `free_axes` of its first input by itself, as the results show them.

    None if the shape of a result rests on values.
    """
    fixed, fed = {}, {}
    is_weight = step.op == "DequantizeLinear" and all(not isinstance(x, Node) or x.is_constant for x in step.inputs)
    for place, x in enumerate(step.inputs):
        x = step.reader.folded(x) if isinstance(x, Node) and x.is_static and x.rank < 2 else x
        if isinstance(x, Stored):
            fixed[f"in_{place}"] = ir.serde.serialize_tensor(x.tensor)
        elif isinstance(x, Node) and x.is_constant and (is_weight or (place and x.value.numel() <= _MOST_IN_PLACE)):
            fixed[f"in_{place}"] = ir.serde.serialize_tensor(ir.tensor(x.value))  # so it is not folded
        elif isinstance(x, Node):
            fed[f"in_{place}"] = x
    if step.reader.conditions and not all(x.is_float or x.is_constant or x.dtype.itemsize == 1 for x in fed.values()):
        raise Unsupported(f"This {step.op} would also run where its side is not taken, and might fault there.")
    call, inputs = Verbatim.of(_bare_node(step), step.scope.opset, fixed, fed), list(fed.values())
    found: list[Value] = [None] * len(step.node.outputs)
    named = [place for place, value in enumerate(step.node.outputs) if value.name]
    for at, (kind, shape) in enumerate(call.inferred([x.extents for x in inputs])):
        if not step.wants(named[at]):
            continue
        if shape is None:
            return None
        rows = inputs[0].shape[:free_axes] if shape and free_axes else ()
        layout = {"free_axes": len(rows), "carriers": (0,) if rows else (), "reads_positions": fills_padding}
        shape_here, part = (*rows, *shape[len(rows) :]), call.giving(at)
        found[named[at]] = make(prims.LAYER, inputs, shape_here, dtype_of(kind), name="foreign", call=part, **layout)
    return found


def _type_of(x: Value) -> bytes:
    if not isinstance(x, Node):
        return b""
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return bytes(onnx.helper.make_tensor_type_proto(ONNX_TYPES[x.dtype], shape).SerializeToString())


def _by_definition(step: Operation) -> list[Value] | None:
    schema, opset = step.schema, step.scope.opset
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        version = min(schema.context_dependent_function_opset_versions, key=lambda own: abs(own - opset))  # type: ignore[attr-defined]
        node, types = _bare_node(step).SerializeToString(), list(map(_type_of, step.inputs))
        text = schema.get_context_dependent_function_with_opset_version(version, node, types)  # type: ignore[attr-defined]
    elif schema.has_function:  # type: ignore[attr-defined]
        version = min(schema.function_opset_versions, key=lambda own: abs(own - opset))  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        return None
    if not (function := onnx.FunctionProto.FromString(text)).node:
        return None
    made = [name for node in function.node for name in node.output]
    function.output[:] = [name if name in made else made[-1] for name in function.output]  # those are not asked for
    body = ir.serde.deserialize_function(function)
    declared = (attribute.default_value for attribute in schema.attributes.values())
    defaults = {given.name: ir.serde.deserialize_attribute(given) for given in declared if given.type}
    scope = type(step.scope)(body.opset_imports.get("", version), ChainMap(), defaults | dict(step.attributes))
    return step.reader.run(body, step.inputs, scope)
