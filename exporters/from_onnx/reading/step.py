"""One ONNX node with the values of its inputs, as a rule gets it; and the table of rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import onnx
import onnx_ir as ir

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.values import Listed, Value
from stillgraph.exporters.lowering.common import Decline, axis_of, fixed
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size

if TYPE_CHECKING:
    from stillgraph.exporters.from_onnx.reading.reader import Reader, Scope

Rule = Callable[["Operation"], "Value | Sequence[Value]"]
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}
_WRITTEN_OPSET = 18


def reads(names: str) -> Callable[[R], R]:
    """A rule that raises `Decline` leaves the node to ONNX's definition of it, or has it stay as it is."""

    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@dataclass
class Operation:
    node: ir.Node
    inputs: list[Value]
    attributes: Mapping[str, ir.Attr]
    scope: Scope
    reader: Reader

    @property
    def op(self) -> str:
        return self.node.op_type

    @functools.cached_property
    def schema(self) -> onnx.defs.OpSchema:
        return onnx.defs.get_schema(self.op, self.scope.opset)

    @property
    def version(self) -> int:
        """The opset in which the operator last changed."""
        return self.schema.since_version

    def __getitem__(self, place: int) -> Node:
        if not isinstance(value := self.inputs[place], Node):
            raise Decline
        return value

    @property
    def tensors(self) -> list[Node]:
        return [self[place] for place in range(len(self.inputs))]

    def optional(self, place: int) -> Node | None:
        return self[place] if place < len(self.inputs) and self.inputs[place] is not None else None

    def sequence(self, place: int) -> Listed:
        if not isinstance(value := self.inputs[place], Listed):
            raise Decline
        return value

    def wants(self, place: int) -> bool:
        """Whether anything reads that output."""
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[place : place + 1])

    def attr(self, name: str, default: Any = None) -> Any:
        if name in self.attributes:
            return self.attributes[name].value
        declared = self.schema.attributes.get(name)
        if declared is None or not declared.default_value.type:
            return default
        value = onnx.helper.get_attribute_value(declared.default_value)
        return value.decode() if isinstance(value, bytes) else value

    def axis(self, rank: int | None = None, default: int = 0) -> int:
        return axis_of(self.attr("axis", default), self[0].rank if rank is None else rank)

    def sizes(self, place: int, attribute: str = "") -> list[Size] | None:
        """The entries of an input, which older opsets give as that attribute."""
        if (x := self.optional(place)) is None:
            given = self.attr(attribute)
            return None if given is None else [given] if isinstance(given, int) else list(given)
        if not x.is_static:  # its length is a number of axes, which a graph has only one of
            length = sizes.node(sizes.product(x.shape))
            if len(seen := self.reader.turns.values_seen(length, self.reader.conditions)) != 1:
                raise Unsupported(f"The length of input {place} of this {self.op} depends on the data.")
            require(
                sizes.equal(length, usual := seen.pop()), "this list has another length than in the samples", "range"
            )
            x = ops.narrow(ops.flatten(x), 0, 0, usual)
        return list(map(self.reader.intervals.bounded, self.reader.entries.of(self.reader.folded(x))))

    def ints(self, place: int, attribute: str = "") -> tuple[int, ...] | None:
        found = self.sizes(place, attribute)
        if found is not None and not all(isinstance(entry, int) for entry in found):
            raise Unsupported(f"Input {place} of this {self.op} decides its axes, and depends on the data.")
        return None if found is None else fixed(found)

    def standard_results(
        self, op_type: str, inputs: Sequence[Value], count: int, opset: int = _WRITTEN_OPSET, **attributes: Any
    ) -> list[Node]:
        """Reads a standard operator as if the file had it here."""
        outputs = [ir.Value(name=f"result_{place}") for place in range(count)]
        node = ir.node(op_type, [], attributes, outputs=outputs)
        ir.Graph([], outputs, nodes=[node])  # so that they are wanted
        scope = dataclasses.replace(self.scope, opset=opset)
        found = self.reader.results(Operation(node, list(inputs), dict(node.attributes), scope, self.reader))
        return [x for x in found if isinstance(x, Node)]

    def standard(self, op_type: str, *inputs: Value, **attributes: Any) -> Node:
        return self.standard_results(op_type, inputs, 1, **attributes)[0]

    def scalar(self, place: int) -> Node | None:
        x = self.optional(place)
        return None if x is None or 0 in x.shape else ops.reshape(x, ())
