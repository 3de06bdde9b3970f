"""Collects ONNX nodes and initializers, each once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.refusals import Unsupported
from stillgraph._base.targets import Target
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size
from stillgraph.rewrites.ir.primitives.record import Primitive

Translation = Callable[["Builder", Node], ir.Value]
TRANSLATIONS: dict[Primitive, Translation] = {}
LAYERS: dict[str, Translation] = {}  # by the name in a `layer` node


def translates(*primitives: Primitive) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(primitives, function))
        return function

    return register


def translates_layer(name: str) -> Callable[[Translation], Translation]:
    return lambda function: LAYERS.setdefault(name, function)


class OpsetTooLow(Unsupported):
    def __init__(self, problem: str, lowest: int, line: SourceLine) -> None:
        super().__init__(problem, f"The lowest opset for this model is {lowest}.", line)
        self.lowest = lowest


class Builder:
    def __init__(self, opset: int, target: Target) -> None:
        self.opset, self.target = opset, target
        self.first_input: ir.Value | None = None
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._memo = Memo()
        self.values: dict[Node, ir.Value] = self._memo.known
        self.unmet: list[tuple[int, str, Node | None]] = []  # what needs a later opset
        self.lines: dict[str, SourceLine] = {}  # by the name of each ONNX node
        self._known: dict[Any, Any] = {}
        self._numbers: Counter[str] = Counter()
        self._current: Node | None = None

    def __getitem__(self, node: Node) -> ir.Value:
        """The value of `node`, translated on first use."""
        value: ir.Value = self._memo.get(node, lambda: self._translated(node))
        return value

    def _translated(self, node: Node) -> ir.Value:
        outer, self._current = self._current, node
        try:
            return TRANSLATIONS[node.op](self, node)
        finally:
            self._current = outer

    def takes(self, op_type: str, dtype: torch.dtype) -> bool:
        return self.target.takes(op_type, str(dtype).removeprefix("torch."))

    def name(self, kind: str) -> str:
        self._numbers[kind] += 1
        return f"/{kind}_{self._numbers[kind]}"

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def multi(self, op_type: str, inputs: Sequence[ir.Value | None], count: int, **attrs: Any) -> Sequence[ir.Value]:
        def make() -> Sequence[ir.Value]:
            name = self.name(op_type)
            outputs = [ir.Value(name=f"{name}:{place}") for place in range(count)]
            self.nodes.append(ir.node(op_type, inputs, attrs, outputs=outputs, name=name))
            if self._current:
                self.lines[name] = self._current.line
            return outputs

        outputs: Sequence[ir.Value] = self.once((op_type, *map(id, inputs), repr(attrs)), make)
        return outputs

    def op(self, op_type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        return self.multi(op_type, inputs, 1, **attrs)[0]

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=self.name("const"),
            shape=ir.Shape(tensor.shape.numpy()),
            type=ir.TensorType(tensor.dtype),
            const_value=tensor,
        )
        self.initializers.append(value)
        return value

    def tensor(self, tensor: torch.Tensor) -> ir.Value:
        return self.initializer(TorchTensor(tensor))

    def literal(self, value: Any, dtype: torch.dtype = torch.int64) -> ir.Value:
        made: ir.Value = self.once(
            ("literal", repr(value), dtype), lambda: self.tensor(torch.tensor(value, dtype=dtype))
        )
        return made

    def ints(self, values: Sequence[int]) -> ir.Value:
        return self.literal(list(values))

    def shape(self, shape: Sequence[Size]) -> ir.Value:
        """Only its first size may be a node: a multiple of the batch."""
        if all(isinstance(size, int) for size in shape):
            return self.literal(list(shape))
        self.require_opset(14, "A batch of any size")  # from there on, shape inference follows these operators
        first = self.op("Gather", self.op("Shape", self.first_input), self.ints([0]), axis=0)
        (rows,) = sizes.terms_of(shape[0]).values()
        first = first if rows == 1 else self.op("Mul", first, self.ints([rows]))
        return self.op("Concat", first, self.literal(list(shape[1:])), axis=0) if shape[1:] else first

    def cast(self, value: ir.Value, source: torch.dtype, target: torch.dtype) -> ir.Value:
        return value if source == target else self.op("Cast", value, to=int(from_torch_dtype(target)))

    def typed(self, node: Node, dtype: torch.dtype) -> ir.Value:
        return self.cast(self[node], node.dtype, dtype)

    def require_opset(self, opset: int, what: str) -> None:
        if self.opset < opset:
            self.unmet.append((opset, what, self._current))

    def check_opset(self) -> None:
        if self.unmet:
            lowest, what, node = max(self.unmet, key=lambda need: need[0])
            line = node.line if node else NOWHERE
            raise OpsetTooLow(f"{what} is not in opset {self.opset}.", lowest, line)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Runtimes have few kernels for narrow integers, booleans and bfloat16."""
    if dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16):
        return torch.int32
    if dtype in (torch.uint32, torch.uint64):
        return torch.int64
    return torch.float32 if dtype == torch.bfloat16 else dtype


def empty_floats(builder: Builder) -> ir.Value:
    made: ir.Value = builder.once("empty", lambda: builder.initializer(ir.tensor(np.zeros(0, np.float32))))
    return made


def named_alike(node: Node) -> str:
    """The ONNX operator with the primitive's name: `LeakyRelu` for `leaky_relu`."""
    return node.op.name.title().replace("_", "")
