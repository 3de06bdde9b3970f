"""One node of the user's ONNX file that stays as it is."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch

from stillgraph._onnx.files import fixed_shape
from stillgraph._runtime.providers import run_alone
from stillgraph.rewrites.ir.graph import Node

_SOME_ROWS = 2  # in the place of a size that depends on the data


@dataclass(frozen=True)
class Verbatim:
    function: str  # the operator
    model: bytes = dataclasses.field(repr=False)  # with that node alone, and no shapes
    output: int = 0
    takes_any_rows = True  # its form does not rest on the sizes of its free axes

    @classmethod
    def of(
        cls, node: onnx.NodeProto, opset: int, fixed: Mapping[str, onnx.TensorProto], fed: Mapping[str, Node]
    ) -> Verbatim:
        kinds = {name: ir.tensor(torch.empty(0, dtype=x.dtype)).dtype for name, x in fed.items()}
        inputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
        for name, tensor in fixed.items():
            tensor.name = name
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        imports = [onnx.helper.make_opsetid("", opset)]
        graph = onnx.helper.make_graph([node], "verbatim", inputs, outputs, list(fixed.values()))
        model = onnx.helper.make_model(
            graph, opset_imports=imports, ir_version=max(onnx.helper.find_min_ir_version_for(imports), 4)
        )
        return cls(node.op_type, model.SerializeToString())

    def __str__(self) -> str:
        return f"{self.function}[{self.output}]" if self.output else self.function

    def giving(self, output: int) -> Verbatim:
        return dataclasses.replace(self, output=output)

    def _with_shapes(self, shapes: Sequence[Sequence[int]]) -> onnx.ModelProto:
        model = onnx.ModelProto.FromString(self.model)
        for value, shape in zip(model.graph.input, shapes, strict=True):
            sizes = [_SOME_ROWS if size < 0 else size for size in shape]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))
        try:
            return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        except onnx.shape_inference.InferenceError as error:
            raise ValueError(str(error).strip().rpartition("] ")[2]) from error

    def inferred(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, list[int] | None]]:
        """The type of each output, and its shape if that is fixed."""
        return [(x.type.tensor_type.elem_type, fixed_shape(x)) for x in self._with_shapes(shapes).graph.output]

    def in_opset(self, shapes: Sequence[Sequence[int]], opset: int) -> tuple[ir.Model, int]:
        """In its own opset where it cannot be converted."""
        model = self._with_shapes(shapes)
        own = model.opset_import[0].version
        if opset < own or onnx.defs.get_schema(self.function, opset).since_version > own:
            with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
                model, own = onnx.version_converter.convert_version(model, opset), opset
        return ir.from_proto(model), own

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        run: Any = _runner(self.model)
        return torch.from_numpy(run([tensor.contiguous().numpy() for tensor in tensors])[self.output])


_runner = functools.lru_cache(maxsize=256)(run_alone)
