"""What runtimes take, as tables of rules. A rule names what a runtime refuses, or leaves to the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from stillgraph._errors import UsageError
from stillgraph._onnx_files import Fault, all_nodes, fixed_shape, inferred

_TENSORRT = "onnx-tensorrt, docs/operators.md, for TensorRT 10.15"
_TENSORRT_GUIDE = "TensorRT's documentation"
_CUDA = "onnxruntime, docs/OperatorKernels.md"
_WEBGPU = "node placement by onnxruntime-ep-webgpu"
_OPENVINO = "running files in OpenVINO 2026.5"

_INTEGERS = "int8 uint8 int16 int32 int64"
_TOPK_LIMIT = 3839


@dataclass(frozen=True)
class _Context:
    node: onnx.NodeProto
    constants: Mapping[str, onnx.TensorProto]
    rank: int | None

    def attribute(self, name: str) -> object:
        return next((onnx.helper.get_attribute_value(a) for a in self.node.attribute if a.name == name), None)


@dataclass(frozen=True)
class Rule:
    """Operators (all, if none is named) are not taken on `dtypes` (any, if none is named), `when` that holds."""

    operators: str
    problem: str
    source: str
    dtypes: str = ""
    when: Callable[[_Context], bool] | None = None

    def covers(self, operator: str, dtype: str) -> bool:
        return operator in (self.operators.split() or [operator]) and dtype in (self.dtypes.split() or [dtype])


@dataclass(frozen=True)
class Target:
    name: str
    rules: tuple[Rule, ...]
    max_topk: int | None = None
    newest_opset: int | None = None
    narrow_integers: bool = False  # do index arithmetic in int32

    def takes(self, operator: str, dtype: str) -> bool:
        return not any(rule.covers(operator, dtype) and rule.when is None for rule in self.rules)

    def faults(self, model: onnx.ModelProto) -> list[Fault]:
        types, nodes = inferred(model), list(all_nodes(model.graph))
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        constants |= {
            n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute if a.name == "value"
        }
        opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        is_too_new = self.newest_opset is not None and opset > self.newest_opset
        found = [Fault(str(opset), "opset", f"the newest that it reads is {self.newest_opset}")] * is_too_new
        for node in nodes:
            data = types.get(next(iter(node.input[node.op_type == "Where" :]), ""), onnx.ValueInfoProto())
            kind, shape = data.type.tensor_type.elem_type, fixed_shape(data)
            dtype = str(onnx.helper.tensor_dtype_to_np_dtype(kind)) if kind else "?"
            context = _Context(node, constants, None if shape is None else len(shape))
            for rule in self.rules:
                if rule.covers(node.op_type, dtype) and (rule.when is None or rule.when(context)):
                    found.append(Fault(node.name or node.output[0], node.op_type, f"{rule.problem} ({rule.source})"))
                    break
        return found


def _k_is_too_large(at: _Context) -> bool:
    k = at.constants.get(at.node.input[1]) if len(at.node.input) > 1 else None
    return k is None or (k.data_location != k.EXTERNAL and int(numpy_helper.to_array(k).max()) > _TOPK_LIMIT)


def _is_dilated_or_flat(at: _Context) -> bool:
    dilations = at.attribute("dilations")
    return at.rank == 3 or (isinstance(dilations, list) and set(dilations) != {1})


ANY_RUNTIME = Target("any", ())
TARGETS = {
    "tensorrt": Target(
        "tensorrt",
        (
            Rule(
                "AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im "
                "Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear MatMulInteger MaxRoiPool "
                "MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss QLinearConv QLinearMatMul "
                "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap "
                "SoftmaxCrossEntropyLoss Unique",
                "not supported",
                _TENSORRT,
            ),
            Rule("Clip CumSum Einsum Gemm MatMul", "floats only", _TENSORRT, _INTEGERS),
            Rule("Equal Pad Scatter ScatterElements ScatterND", "no booleans", _TENSORRT, "bool"),
            Rule(
                "AveragePool MaxPool",
                "2-D or 3-D only, without dilation",
                _TENSORRT,
                when=_is_dilated_or_flat,
            ),
            Rule("Resize", "no cubic mode", _TENSORRT, when=lambda at: at.attribute("mode") == b"cubic"),
            Rule("Resize", "no antialiasing", _TENSORRT, when=lambda at: bool(at.attribute("antialias"))),
            Rule("GridSample", "4-D only", _TENSORRT, when=lambda at: at.rank not in (None, 4)),
            Rule(
                "ScatterND",
                "no reduction",
                _TENSORRT,
                when=lambda at: at.attribute("reduction") not in (None, b"none"),
            ),
            Rule(
                "ScatterElements",
                "no reduction",
                _TENSORRT_GUIDE,
                when=lambda at: at.attribute("reduction") not in (None, b"none"),
            ),
            Rule("TopK", f"K must be a constant below {_TOPK_LIMIT + 1}", _TENSORRT_GUIDE, when=_k_is_too_large),
            Rule("", "float64 is computed as float32", _TENSORRT, "float64"),
        ),
        max_topk=_TOPK_LIMIT,
        newest_opset=24,
    ),
    "cuda": Target(
        "cuda",
        (
            Rule("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cosh HardSwish Sinh", "no kernel", _CUDA),
            Rule("Einsum Gemm MatMul Pad Relu", "no kernel for integers", _CUDA, _INTEGERS),
            Rule("Clip GatherND", "no kernel for int32", _CUDA, "int32"),
            Rule("ReduceMean ReduceProd", "no kernel for int64", _CUDA, "int64"),
            Rule("GridSample RoiAlign", "no kernel for float16", _CUDA, "float16"),
        ),
    ),
    "webgpu": Target(
        "webgpu",
        (
            Rule("RoiAlign Round", "runs on the CPU", _WEBGPU),
            Rule("Less LessOrEqual Min Where", "runs on the CPU for int64", _WEBGPU, "int64"),
            Rule("GatherElements", "runs on the CPU for integers", _WEBGPU, _INTEGERS),
            Rule("Slice", "runs on the CPU for booleans", _WEBGPU, "bool"),
        ),
        narrow_integers=True,
    ),
    "openvino": Target("openvino", (Rule("", "float64 is computed as float32", _OPENVINO, "float64"),)),
}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"There is no target {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]
