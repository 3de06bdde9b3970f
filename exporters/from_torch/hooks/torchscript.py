"""TorchScript as Python. Its interpreter takes no size from the data, and no paths can join inside it.

A graph is written out as a function with one statement a node, which the capture follows as it does the model's own.
The graph is what eager runs, so this also serves a module that was loaded from a file.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch

from stillgraph._python.origins import TRANSLATED_LINES, owner
from stillgraph._torch import private

_NO_END = 2**63 - 1  # the number of turns of a `while`
_SOURCE = re.compile(r'File "([^<"][^"]*)", line (\d+)')
_NUMBERS = ("int", "float", "bool", "number")

# Of nodes that take a tensor, or anything.
_ANY = {
    **dict.fromkeys(("prim::unchecked_cast", "prim::TupleUnpack", "prim::ListUnpack"), "{0}"),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), "{0}.item()"),
    **dict.fromkeys(("aten::Int", "aten::IntImplicit"), "int({0})"),
    **dict.fromkeys(("aten::Float", "aten::FloatImplicit"), "float({0})"),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), "{0}[{1}]"),
    **dict.fromkeys(("prim::Uninitialized", "aten::warn", "prim::Print"), "None"),
    "aten::Bool": "{0} != 0",
    "aten::numel": "{0}.numel()",
    "aten::len": "len({0})",
    "aten::__is__": "{0} is {1}",
    "aten::__isnot__": "{0} is not {1}",
    "aten::__not__": "{0} == False",
    "aten::format": "{0}.format({rest})",
    "aten::append": "{0}.append({1}) or {0}",
    "aten::extend": "{0}.extend({1})",
    "aten::_set_item": "{0}.__setitem__({1}, {2}) or {0}",
    "aten::list": "list({0})",
    "aten::tensor": "torch.tensor({0}, dtype=dtype_of({1}), device={2})",
    "prim::tolist": "{0}.tolist()",
    "prim::ListConstruct": "[{all}]",
    "prim::TupleConstruct": "({all})",
    "prim::DictConstruct": "dict(zip([{all}][::2], [{all}][1::2]))",
}
# Of nodes that take numbers, or lists.
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__and__": "&", "__or__": "|"}
_PLAIN = {
    **{f"aten::{name}": f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    "aten::neg": "-{0}",
    "prim::abs": "abs({0})",
    "prim::min": "min({all})",
    "prim::max": "max({all})",
    "aten::floor": "math.floor({0})",
    "aten::ceil": "math.ceil({0})",
    "aten::slice": "{0}[{1}:{2}:{3}]",
    "aten::__range_length": "max(({1} - {0} + {2} - (1 if {2} > 0 else -1)) // {2}, 0)",
    "aten::__derive_index": "{1} + {0} * {2}",
}


class NotTranslatable(Exception):
    """The graph holds something that only TorchScript's own interpreter runs rightly."""


def dtype_of(number: int | None) -> torch.dtype | None:
    """TorchScript numbers them."""
    return None if number is None else torch.ops.aten.empty.memory_format([0], dtype=number).dtype


def as_python(script: Any) -> Callable[..., Any]:
    """For a function or a method. It takes what `arguments_for` gives."""
    if "NamedTuple" in str(script.inlined_graph):
        raise NotTranslatable
    writer = _Writer(script)
    module, _, name = getattr(script, "qualified_name", "").removeprefix("__torch__.").rpartition(".")
    function = _compiled("\n".join(writer.text), tuple(writer.lines), module, name or script.name)
    return functools.partial(function, tuple(writer.stored))


def arguments_for(script: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """By position, and converted as on the way into TorchScript, which copies lists and dicts."""
    parameters = script.schema.arguments[hasattr(script, "owner") :]
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    defaults = {x.name: x.default_value for x in parameters if x.has_default_value()}
    if len(given) != len(args) + len(kwargs) or (defaults | given).keys() != {x.name for x in parameters}:
        raise NotTranslatable
    return [_converted((defaults | given)[x.name], x.type) for x in parameters]


def _converted(value: Any, kind: Any) -> Any:
    name, inner = kind.kind(), kind.containedTypes()
    if name == "OptionalType":
        return None if value is None else _converted(value, inner[0])
    if name == "ListType" and isinstance(value, (list, tuple)):
        return [_converted(item, inner[0]) for item in value]
    if name == "TupleType" and isinstance(value, (list, tuple)) and len(value) == len(inner):
        return tuple(map(_converted, value, inner))
    if name == "DictType" and isinstance(value, dict):
        return {key: _converted(item, inner[1]) for key, item in value.items()}
    if name == "FloatType" and isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value * 1.0
    kinds: dict[str, Any] = {"IntType": (int, torch.SymInt), "BoolType": (bool, torch.SymBool), "StringType": str}
    kinds |= {"TensorType": torch.Tensor, "DeviceObjType": torch.device}
    if not isinstance(value, kinds.get(name, ())):
        raise NotTranslatable
    return value


@functools.lru_cache(maxsize=256)  # each run of a capture must enter the same function
def _compiled(text: str, lines: tuple[tuple[str, int], ...], module: str, name: str) -> Callable[..., Any]:
    variables: dict[str, Any] = {"__name__": module, "torch": torch, "math": math, "dtype_of": dtype_of}
    variables[TRANSLATED_LINES] = lines
    exec(compile(text, "<TorchScript>", "exec"), variables)
    function: FunctionType = variables["script"]
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


class _Writer:
    """The text of the function for one graph."""

    def __init__(self, script: Any) -> None:
        self.text: list[str] = []
        self.lines: list[tuple[str, int]] = []  # from which each line of the text comes
        self.stored: list[Any] = []  # the tensors and other objects that the text refers to by number
        graph = script.inlined_graph
        self._line = "<TorchScript>", 1
        self._names: dict[int, str] = {}
        inputs = list(graph.inputs())
        self._modules = {inputs.pop(0).unique(): script.owner} if hasattr(script, "owner") else {}
        self._has_stored_list = self._writes_to_list = False
        self._add(0, f"def script(stored, {self._listed(inputs)}):")
        self._block(graph, 1)
        self._add(1, f"return {self._name(next(graph.outputs()))}")
        if self._has_stored_list and self._writes_to_list:  # it may be the module's own
            raise NotTranslatable

    def _add(self, depth: int, statement: str) -> None:
        self.text.append("    " * depth + statement)
        self.lines.append(self._line)

    def _name(self, value: Any) -> str:
        if value.unique() in self._modules:
            raise NotTranslatable
        return self._names.setdefault(value.unique(), f"v{len(self._names)}")

    def _listed(self, values: Iterable[Any]) -> str:
        return "".join(f"{self._name(value)}, " for value in values)

    def _assign(self, depth: int, targets: Iterable[Any], values: Iterable[Any]) -> None:
        self._add(depth, f"{listed}= {self._listed(values)}" if (listed := self._listed(targets)) else "pass")

    def _block(self, block: Any, depth: int) -> None:
        for node in block.nodes():
            found = _SOURCE.search(node.sourceRange())
            self._line = (found[1], int(found[2])) if found and owner(found[1]) != "torch" else self._line
            self._node(node, depth)

    def _node(self, node: Any, depth: int) -> None:
        kind, inputs, outputs = node.kind(), list(node.inputs()), list(node.outputs())
        if kind == "prim::Constant":
            self._store(outputs[0], outputs[0].toIValue())
        elif kind == "prim::GetAttr" and inputs[0].unique() in self._modules:
            self._store(outputs[0], self._modules[inputs[0].unique()].getattr(node.s("name")))
        elif kind == "prim::If":
            for head, block in zip((f"if {self._name(inputs[0])}:", "else:"), node.blocks(), strict=True):
                self._add(depth, head)
                self._block(block, depth + 1)
                self._assign(depth + 1, outputs, block.outputs())
        elif kind == "prim::Loop":
            self._loop(node, depth)
        elif kind == "prim::RaiseException":
            self._add(depth, f"raise torch.jit.Error({self._name(inputs[0])})")
        else:
            is_unpacked = len(outputs) > 1 or kind.endswith("Unpack")
            targets = self._listed(outputs) if is_unpacked else self._listed(outputs).rstrip(", ")
            self._add(depth, f"{targets or '_'} = {self._expression(node)}")

    def _store(self, output: Any, value: Any) -> None:
        if isinstance(value, private.SCRIPT_MODULE):
            self._modules[output.unique()] = value
        elif value is None or type(value) in (bool, int, str):
            self._names[output.unique()] = f"({value!r})"
        else:
            self._has_stored_list |= isinstance(value, (list, dict))
            self._names[output.unique()] = f"stored[{len(self.stored)}]"
            self.stored.append(value)

    def _loop(self, node: Any, depth: int) -> None:
        (turns, starts, *initial), block = node.inputs(), next(node.blocks())
        (turn, *carried), (goes_on, *following) = block.inputs(), block.outputs()
        number, test = self._name(turn), f"{self._name(turn)}_goes_on"
        self._assign(depth, carried, initial)
        self._add(depth, f"{test} = {self._name(starts)}")
        if turns.toIValue() == _NO_END and not turn.uses():
            self._add(depth, f"while {test}:")
        else:
            self._add(depth, f"for {number} in range({self._name(turns)}):")
            self._add(depth + 1, f"if not {test}: break")
        self._block(block, depth + 1)
        self._add(depth + 1, f"{test} = {self._name(goes_on)}")
        self._assign(depth + 1, carried, following)
        self._assign(depth, node.outputs(), carried)

    def _expression(self, node: Any) -> str:
        kind, types = node.kind(), [str(value.type()) for value in node.inputs()]
        names = [self._name(value) for value in node.inputs()]
        self._writes_to_list |= kind in ("aten::append", "aten::extend", "aten::_set_item")
        if kind == "aten::size":
            return f"{names[0]}.size({names[1]})" if names[1:] else f"list({names[0]}.shape)"
        if kind == "prim::NumToTensor":
            dtype = {"int": "int64", "float": "float64", "bool": "bool"}.get(types[0])
            if dtype:
                return f"torch.tensor({names[0]}, dtype=torch.{dtype})"
        is_plain = all(x in (*_NUMBERS, "str", "NoneType") or x.startswith("List[") for x in types)
        is_plain &= "Tensor" not in map(str, (value.type() for value in node.outputs()))
        if template := _ANY.get(kind) or (is_plain and _PLAIN.get(kind)):
            text = template.format(*names, all="".join(f"{x}, " for x in names), rest=", ".join(names[1:]))
            return f"({text}) * 1.0" if is_plain and "float" in types and kind in ("prim::min", "prim::max") else text
        return _operator_call(node, names)


def _operator_call(node: Any, names: Sequence[str]) -> str:
    if (schema := private.schema_of_node(node)) is None or len(schema.arguments) != len(names):
        raise NotTranslatable
    if any(x.alias_info and x.alias_info.is_write and str(x.type) != "Tensor" for x in schema.arguments):
        raise NotTranslatable  # it would get a copy of the list
    namespace, name = schema.name.split("::")
    if not hasattr(getattr(getattr(torch.ops, namespace), name, None), overload := schema.overload_name or "default"):
        raise NotTranslatable
    arguments = (f"{x.name}={own}" if x.kwarg_only else own for x, own in zip(schema.arguments, names, strict=True))
    return f"getattr(torch.ops.{namespace}.{name}, {overload!r})({', '.join(arguments)})"
