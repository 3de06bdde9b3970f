"""Writes the table of the `cuda` target from an unpacked onnxruntime-gpu wheel. `make cuda-table` runs it.

The provider lists its kernels only on a GPU. But each is a C++ class, whose mangled name stands in the library.
"""

import collections
import re
import sys
from importlib import metadata
from pathlib import Path

import onnx

TYPES = {"NS_9MLFloat16E": "float16", "f": "float32", "d": "float64", "b": "bool"}
TYPES |= {"a": "int8", "h": "uint8", "s": "int16", "i": "int32", "l": "int64"}
CLASSES = {"BitwiseAnd": "And", "BitwiseOr": "Or", "InstanceNormalization": "InstanceNorm"}
# Their template's argument is not the type of their first input.
OTHERWISE_TYPED = {"And", "Or", "Cast", "GatherND"}
POINTWISE = "Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Erf HardSwish Mish Round Sin Sinh Tan Tanh".split()


def kernels(library):
    """The types of each class that is a template over one type; an empty set for other classes."""
    found = collections.defaultdict(set)
    for length, rest in re.findall(r"\0N11onnxruntime4cuda(\d+)(\w+)(?=\0)", library.read_bytes().decode("latin-1")):
        name, argument = rest[: int(length)], rest[int(length) :].removeprefix("I").removesuffix("EE")
        found[name] |= {TYPES[argument]} if argument in TYPES else set()
    return dict(found)


def allowed_types(schema):
    constraints = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    data = schema.inputs[1 if schema.name == "Where" else 0].type_str
    spelled = {"float32": "float", "float64": "double"}
    return [dtype for dtype in TYPES.values() if f"tensor({spelled.get(dtype, dtype)})" in constraints.get(data, ())]


def table(folder):
    found = kernels(folder / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so")
    gaps = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        present = found.get(CLASSES.get(schema.name, schema.name))
        if present is None and schema.name in POINTWISE:
            gaps[""].append(schema.name)
        elif present and not schema.domain and schema.name not in OTHERWISE_TYPED:
            lacking = [dtype for dtype in allowed_types(schema) if dtype not in present]
            if lacking:
                gaps[" ".join(lacking)].append(schema.name)
    (wheel,) = metadata.distributions(name="onnxruntime-gpu", path=[str(folder)])
    rows = "".join(f'    "{dtypes}": "{" ".join(operators)}",\n' for dtypes, operators in gaps.items())
    return (
        '"""The operators with no CUDA kernel, by the types that lack one. `make cuda-table` writes this."""\n\n'
        f'SOURCE = "the library of onnxruntime-gpu {wheel.version}"\nMISSING = {{\n{rows}}}\n'
    )


if __name__ == "__main__":
    print(table(Path(sys.argv[1])), end="")
