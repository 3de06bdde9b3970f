"""What runtimes take, as tables. A restriction names what a runtime refuses, or leaves to the CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from stillgraph._base import cuda_kernels
from stillgraph._base.errors import UsageError

_TENSORRT = "onnx-tensorrt, docs/operators.md, for TensorRT 10.15"
_TENSORRT_GUIDE = "TensorRT's documentation"
_RTX = "building engines with TensorRT for RTX 1.7"
_QNN = "node placement by onnxruntime-qnn 2.7"
_TRACT = "running files in tract 0.23"
_LITERT = "converting files with onnx2tf 2.6"
_IREE = "compiling files with IREE 3.14"
_CUDA = cuda_kernels.SOURCE
_CUDA_LIST = "onnxruntime, docs/OperatorKernels.md"
_WEBGPU = "node placement by onnxruntime-ep-webgpu"
_OPENVINO = "running files in OpenVINO 2026.5"

_INTEGERS = "int8 uint8 int16 int32 int64"
_TOPK_LIMIT = 3839
EXACT_IN_FLOAT16 = 2048  # it holds every integer up to this
LARGEST_FLOAT16 = 65504


class OnnxNode(Protocol):
    """What a restriction may ask of a node in a file."""

    @property
    def rank(self) -> int | None: ...

    @property
    def output_count(self) -> int: ...

    @property
    def only_converts_boundary(self) -> bool:
        """Whether it is a `Cast` or an `Identity` of an input of the graph."""

    def attribute(self, name: str) -> object: ...

    def constant(self, place: int) -> list[float] | None:
        """The entries of that input, if it is a constant; none of them if they are in another file."""


@dataclass(frozen=True)
class Restriction:
    """Operators (all, if none is named) are not taken on `dtypes` (any, if none is named), `when` that holds."""

    operators: str
    problem: str
    source: str
    dtypes: str = ""
    when: Callable[[OnnxNode], bool] | None = None

    def covers(self, operator: str, dtype: str) -> bool:
        return operator in (self.operators.split() or [operator]) and dtype in (self.dtypes.split() or [dtype])


@dataclass(frozen=True)
class Int8Form:
    """Where a runtime wants `QuantizeLinear` and `DequantizeLinear`, to fuse them with a layer."""

    is_symmetric: bool = False  # int8 about zero with a float bias; else uint8 with an int32 bias
    largest_weight: int = 63  # with 127, x86 processors without VNNI saturate their sums
    quantises_after: tuple[str, ...] = ("conv",)  # as well as before
    may_give_floats: bool = True  # from a cheap last layer
    activation_bits: int = 8


_TENSORRT_INT8 = Int8Form(is_symmetric=True, largest_weight=127, quantises_after=())
_NPU_INT8 = Int8Form(largest_weight=127, quantises_after=("conv", "matmul"), may_give_floats=False)
# Its toolkit fails on a convolution whose input also goes into a sum of floats.
_RKNN_INT8 = replace(_NPU_INT8, quantises_after=("conv", "matmul", "add"))


@dataclass(frozen=True)
class Target:
    name: str
    restrictions: tuple[Restriction, ...]
    passes: tuple[str, ...] = ()  # added to the pipeline, and named as there
    max_topk: int | None = None
    keeps_ties_up_to: int = 0  # entries of a top-k's axis; `break_ties` leaves such a one alone
    newest_opset: int | None = None
    needs_softmax_rows: bool = False
    needs_tight_padding: bool = False  # none that no window of a convolution reads
    reshapes_scalars: bool = False  # where others get Squeeze and Unsqueeze
    takes_sequence_lengths: bool = False  # in an LSTM or a GRU; else one on a varying length is unrolled
    int8: Int8Form = Int8Form()
    computes_in_int64: bool = True  # whether a file may rely on that; its inputs are another matter
    has_float64: bool = True
    computes_in_float16: bool = False  # whatever type the file says

    def takes(self, operator: str, dtype: str) -> bool:
        return not any(entry.covers(operator, dtype) and entry.when is None for entry in self.restrictions)

    def takes_topk(self, k: int) -> bool:
        return self.max_topk is None or k <= self.max_topk


def _k_is_too_large(at: OnnxNode) -> bool:
    k = at.constant(1)
    return k is None or max(k, default=0) > _TOPK_LIMIT


def _is_dilated(at: OnnxNode) -> bool:
    dilations = at.attribute("dilations")
    return isinstance(dilations, list) and set(dilations) != {1}


_TENSORRT_RULES = (
    Restriction(
        "AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im "
        "Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear MatMulInteger MaxRoiPool "
        "MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss QLinearConv QLinearMatMul "
        "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap "
        "SoftmaxCrossEntropyLoss Unique",
        "not supported",
        _TENSORRT,
    ),
    Restriction("Einsum Gemm MatMul", "floats only", _TENSORRT, _INTEGERS),
    Restriction(
        "", "uint8 only as an input or an output", _RTX, "uint8", when=lambda at: not at.only_converts_boundary
    ),
    Restriction("", "no int16", _RTX, "int16"),
    Restriction("MaxPool", "no indices", _RTX, when=lambda at: at.output_count > 1),
    Restriction("AveragePool MaxPool", "no dilation", _TENSORRT, when=_is_dilated),
    Restriction("Resize", "no antialiasing", _TENSORRT, when=lambda at: bool(at.attribute("antialias"))),
    Restriction("GridSample", "4-D only", _TENSORRT, when=lambda at: at.rank not in (None, 4)),
    Restriction(
        "ScatterND",
        "no reduction",
        _TENSORRT,
        when=lambda at: at.attribute("reduction") not in (None, b"none"),
    ),
    Restriction(
        "ScatterElements",
        "no reduction",
        _TENSORRT_GUIDE,
        when=lambda at: at.attribute("reduction") not in (None, b"none"),
    ),
    Restriction("TopK", f"K must be a constant below {_TOPK_LIMIT + 1}", _TENSORRT_GUIDE, when=_k_is_too_large),
    Restriction(
        "QuantizeLinear DequantizeLinear",
        "the zero point must be 0",
        _TENSORRT,
        when=lambda at: any(at.constant(2) or ()),
    ),
    Restriction("", "float64 is computed as float32", _TENSORRT, "float64"),
)
# TensorRT for RTX builds these, which TensorRT's own list rules out.
_LISTED_TENSORRT_RULES = (
    Restriction("Clip CumSum", "floats only", _TENSORRT, _INTEGERS),
    Restriction("Equal Pad Scatter ScatterElements ScatterND", "no booleans", _TENSORRT, "bool"),
    Restriction("AveragePool MaxPool", "2-D or 3-D only", _TENSORRT, when=lambda at: at.rank == 3),
    Restriction("Resize", "no cubic mode", _TENSORRT, when=lambda at: at.attribute("mode") == b"cubic"),
)
_ADAPTIVE_ROIS = "give roi_align a sampling_ratio above 0, and export makes it gathers"

_CUDA_BLOCK = 256  # on a longer axis, its TopK takes tied entries thread by thread

ANY_RUNTIME = Target(
    "any", (), passes=("legalize.break_ties",), keeps_ties_up_to=_CUDA_BLOCK, takes_sequence_lengths=True
)
_TABLES = (
    Target(
        "tensorrt",
        (*_TENSORRT_RULES, *_LISTED_TENSORRT_RULES),
        passes=("legalize.limit_topk", "legalize.widen_integers"),
        max_topk=_TOPK_LIMIT,
        newest_opset=24,
        int8=_TENSORRT_INT8,
        has_float64=False,
    ),
    Target(
        "tensorrt-rtx",
        (
            *_TENSORRT_RULES,
            Restriction("RoiAlign", f"needs a plugin; {_ADAPTIVE_ROIS}", _RTX),
            Restriction("LogSoftmax Softmax", "not on a vector", _RTX, when=lambda at: at.rank == 1),
        ),
        passes=("legalize.gather_rois", "legalize.reduce_scatters", "legalize.limit_topk", "legalize.widen_integers"),
        max_topk=_TOPK_LIMIT,
        newest_opset=24,
        int8=_TENSORRT_INT8,
        needs_softmax_rows=True,
        has_float64=False,
    ),
    Target(
        "tract",
        (
            Restriction("RoiAlign", f"not supported; {_ADAPTIVE_ROIS}", _TRACT),
            Restriction("CumSum TopK", "fails on int64 that comes from a cast", _TRACT, "int64"),
        ),
        passes=(
            "legalize.gather_rois",
            "legalize.divide_exactly",
            "legalize.hold_in_int32",
            "legalize.narrow_outputs",
            "legalize.use_int32",
        ),
        computes_in_int64=False,
    ),
    Target(
        "qnn",
        (
            Restriction(
                "ScatterElements",
                "runs on the CPU with a reduction",
                _QNN,
                when=lambda at: at.attribute("reduction") not in (None, b"none"),
            ),
        ),
        passes=(
            "legalize.group_shifted_boxes",
            "legalize.soften_masks",
            "legalize.scale_areas",
            "legalize.checks.check_float_range",
            "legalize.checks.check_ranked_values",
            "legalize.break_ties",
            "legalize.reduce_scatters",
            "legalize.divide_for_remainders",
            "legalize.swish_by_tanh",
            "legalize.use_int32",
        ),
        int8=_NPU_INT8,
        computes_in_int64=False,
        has_float64=False,
        computes_in_float16=True,
    ),
    Target(
        "rknn",
        (),
        passes=(
            "legalize.group_shifted_boxes",
            "legalize.soften_masks",
            "legalize.scale_areas",
            "legalize.checks.check_float_range",
            "legalize.checks.check_ranked_values",
            "legalize.break_ties",
            "legalize.gather_rois",
            "legalize.reduce_scatters",
            "legalize.divide_for_remainders",
        ),
        newest_opset=19,
        int8=_RKNN_INT8,
        computes_in_int64=False,
        has_float64=False,
        computes_in_float16=True,
    ),
    Target(
        "litert",
        (Restriction("RoiAlign", f"not supported; {_ADAPTIVE_ROIS}", _LITERT),),
        passes=("legalize.gather_rois", "legalize.reduce_scatters", "legalize.expand_choices"),
        reshapes_scalars=True,
        has_float64=False,
    ),
    Target(
        "iree",
        (Restriction("RoiAlign", f"not supported; {_ADAPTIVE_ROIS}", _IREE),),
        passes=("legalize.gather_rois", "legalize.reduce_scatters"),
        needs_tight_padding=True,
        has_float64=False,
    ),
    Target(
        "cuda",
        (
            *(
                Restriction(operators, f"no kernel for {dtypes}" if dtypes else "no kernel", _CUDA, dtypes)
                for dtypes, operators in cuda_kernels.MISSING.items()
            ),
            Restriction("Einsum", "no kernel for integers", _CUDA_LIST, _INTEGERS),
            Restriction("Clip GatherND", "no kernel for int32", _CUDA_LIST, "int32"),
        ),
        passes=("legalize.break_ties",),
        keeps_ties_up_to=_CUDA_BLOCK,
        takes_sequence_lengths=True,
    ),
    Target(
        "webgpu",
        (
            Restriction("RoiAlign Round", "runs on the CPU", _WEBGPU),
            Restriction("Less LessOrEqual Min Where", "runs on the CPU for int64", _WEBGPU, "int64"),
            Restriction("GatherElements", "runs on the CPU for integers", _WEBGPU, _INTEGERS),
            Restriction("Slice", "runs on the CPU for booleans and int32", _WEBGPU, "bool int32"),
        ),
        passes=("legalize.use_int32",),
        has_float64=False,
    ),
    Target(
        "openvino",
        (Restriction("", "float64 is computed as float32", _OPENVINO, "float64"),),
        passes=("legalize.break_ties",),
        computes_in_int64=False,
        has_float64=False,
    ),
)
TARGETS = {target.name: target for target in _TABLES}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"There is no target {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]
