"""Writes the table of the `cuda` target from an unpacked onnxruntime-gpu wheel. `make cuda-table` runs it.

The provider lists its kernels only on a GPU. But each is a C++ class, whose mangled name stands in the library.
"""

import collections
import re
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

TYPES = {"NS_9MLFloat16E": "float16", "f": "float32", "d": "float64", "b": "bool"}
TYPES |= {"a": "int8", "h": "uint8", "s": "int16", "i": "int32", "l": "int64"}
# The classes that are not named as their operators are.
_SERVED_BY = {
    "And": "BitwiseAnd",
    "Or": "BitwiseOr",
    "BatchNorm": "BatchNormalization",
    "InstanceNorm": "InstanceNormalization",
    "LayerNorm": "LayerNormalization",
    "LpNorm": "LpNormalization",
    "RMSNorm": "RMSNormalization",
    "IdentityOp": "Identity",
    "OneHotOp": "OneHot",
    "ReverseSequenceOp": "ReverseSequence",
    "Pool": "AveragePool GlobalAveragePool GlobalMaxPool MaxPool",
    "ScatterElements": "Scatter",
    "ScatterNDWithAtomicReduction": "ScatterND",
    "Softmax": "LogSoftmax",
    "SplitKernel": "Split",
    "VariadicElementwiseOp": "Max Min Sum",
}
CLASSES = {operator: name for name, operators in _SERVED_BY.items() for operator in operators.split()}
CONTRIBUTED = {"GridSample"}  # a standard operator whose class stands among onnxruntime's own
# Their template's argument is not the type of their first input.
OTHERWISE_TYPED = {"And", "Or", "Cast", "GatherND"}
NEED_NO_KERNEL = {"Constant", "Shape", "Size"}  # the last two use the CPU's classes, on the GPU


def kernels(library):
    """The types of each class that is a template over one type; an empty set for other classes."""
    found = collections.defaultdict(set)
    text = library.read_bytes().decode("latin-1")
    for contributed, length, rest in re.findall(r"\0N11onnxruntime(7contrib)?4cuda(\d+)(\w+)(?=\0)", text):
        name, argument = rest[: int(length)], rest[int(length) :].removeprefix("I").removesuffix("EE")
        if not contributed or name in CONTRIBUTED:
            found[name] |= {TYPES[argument]} if argument in TYPES else set()
    return dict(found)


def allowed_types(schema):
    constraints = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    data = schema.inputs[1 if schema.name == "Where" else 0].type_str
    spelled = {"float32": "float", "float64": "double"}
    return [dtype for dtype in TYPES.values() if f"tensor({spelled.get(dtype, dtype)})" in constraints.get(data, ())]


def _row(dtypes, operators):
    lines = textwrap.wrap(" ".join(operators), 100, drop_whitespace=False)
    return f'    "{dtypes}": ' + "\n    ".join(f'"{line}"' for line in lines) + ",\n"


def table(folder):
    found = kernels(folder / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so")
    gaps = collections.defaultdict(list)
    on_cpu = {kernel.op_name for kernel in get_all_opkernel_def() if not kernel.domain}  # others are written out
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        present = found.get(CLASSES.get(schema.name, schema.name))
        if present is None and not schema.domain and schema.name in on_cpu - NEED_NO_KERNEL:
            gaps[""].append(schema.name)
        elif present and not schema.domain and schema.name not in OTHERWISE_TYPED:
            lacking = [dtype for dtype in allowed_types(schema) if dtype not in present]
            if lacking:
                gaps[" ".join(lacking)].append(schema.name)
    (wheel,) = metadata.distributions(name="onnxruntime-gpu", path=[str(folder)])
    rows = "".join(_row(dtypes, operators) for dtypes, operators in gaps.items())
    return (
        '"""The operators with no CUDA kernel, by the types that lack one. `make cuda-table` writes this."""\n\n'
        f'SOURCE = "the library of onnxruntime-gpu {wheel.version}"\nMISSING = {{\n{rows}}}\n'
    )


if __name__ == "__main__":
    print(table(Path(sys.argv[1])), end="")
