"""Reads the model's arguments in a call of `torch.onnx.export` as torch does, and tells which gets which name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._sources.kinds import source_for
from stillgraph._sources.samples import Model
from stillgraph._sources.trees import Call, fields_of, leaves_of, named_tensors
from stillgraph._torch.private import pytree
from stillgraph._verification.references.eager import eager_case

Parameter = inspect.Parameter
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ANY_SIGNATURE = inspect.signature(lambda *args, **kwargs: None)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NUMBERS = (bool, int, float)


class TorchCall:
    """torch's two exporters differ. The tracer (`dynamo=False`) passes all by position, and numbers as tensors."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        model, args, kwargs = given["model"], given["args"], given.get("kwargs")
        self.program = model if isinstance(model, torch.export.ExportedProgram) else None
        describes_itself = isinstance(model, getattr(torch.onnx, "ExportableModule", ()))
        self.is_dynamo = bool(given["dynamo"] or self.program or describes_itself)
        if describes_itself and isinstance(args, tuple) and not args and not kwargs:
            args, kwargs = model.example_arguments()
            own = {key: getattr(model, key)() for key in ("input_names", "output_names", "dynamic_shapes")}
            given = {**given, **{key: value for key, value in own.items() if given[key] is None}}
        self.model = source_for(self.program.module() if self.program else model).model
        self._signature = _signature_of(self.model)
        shapes = given.get("dynamic_shapes")
        self.dynamic_axes = (None if self.program or shapes else given.get("dynamic_axes")) or {}
        self.output_names = list(given["output_names"] or ())

        args = args if isinstance(args, tuple) else (args,)
        args, kwargs = _for_program(self.program, args, kwargs) if self.program else self._split(args, kwargs)
        if not self.is_dynamo or (not shapes and not self.program and given.get("dynamic_axes") is not None):
            kwargs = self._in_order_of_parameters(args, kwargs)
        self.example = Call.of(args, kwargs)
        if shapes is not None and hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
            shapes = shapes.dynamic_shapes(self.model, args, kwargs)
        leaves = list(self._with_shapes(args, kwargs, shapes))
        self.shapes = [shape for leaf, shape in leaves if isinstance(leaf, torch.Tensor)]
        if self.is_dynamo:
            named = [
                leaf for leaf, shape in leaves if isinstance(leaf, torch.Tensor) or _is_dynamic_number(leaf, shape)
            ]
        else:
            named = _tensors_and_numbers([args, *self._after(args, kwargs).values()])
        self.input_names, self.names_of_numbers = _dealt(given["input_names"] or (), map(torch.is_tensor, named))

    def _takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Arguments:
        """A last dict holds the keywords, unless the model can only take it as one argument."""
        is_trailing = not kwargs and (self.is_dynamo or kwargs is None) and args and isinstance(args[-1], dict)
        before, named = (args[:-1], dict(args[-1])) if is_trailing else (args, dict(kwargs or {}))
        parameters = self._signature.parameters
        if not self.is_dynamo and all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
            named = {name: value for name, value in named.items() if name in list(parameters)[len(before) :]}
        return (
            (args, {}) if is_trailing and not self._takes(before, named) and self._takes(args, {}) else (before, named)
        )

    def _after(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """What follows `args`, in the order of the parameters and with their defaults."""
        parameters = list(self._signature.parameters.values())
        filled = [x for x in parameters if x.kind in _BY_POSITION][: len(args)]
        rest = [x for x in parameters if x.name not in {y.name for y in filled}]
        return {x.name: x.default for x in rest if x.name in kwargs or x.default is not x.empty} | dict(kwargs)

    def _in_order_of_parameters(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """For the tracer, a tensor among the defaults is an input too."""
        return {
            name: value
            for name, value in self._after(args, kwargs).items()
            if name in kwargs or (not self.is_dynamo and named_tensors(value))
        }

    def _with_shapes(self, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any) -> Iterator[tuple[Any, Any]]:
        """Each leaf of the call with its entry of `dynamic_shapes`, which follows the model's parameters."""
        if not shapes or not self._takes(args, kwargs):
            yield from _paired([args, kwargs], None)
            return
        bound = self._signature.bind(*args, **kwargs).arguments
        kinds = {name: self._signature.parameters[name].kind for name in bound}
        if isinstance(shapes, Mapping):
            by_name = dict(shapes)
        elif len(shapes) == len(bound):
            by_name = dict(zip(bound, shapes, strict=True))
        elif len(shapes) == len(args) + len(kwargs):  # `*args` and `**kwargs` are spread out
            yield from _paired([*args, *kwargs.values()], shapes)
            return
        else:
            raise UsageError(f"dynamic_shapes has {len(shapes)} entries, and the arguments are {', '.join(bound)}.")
        if unknown := [name for name in by_name if name not in (*self._signature.parameters, *kwargs)]:
            raise UsageError(f"dynamic_shapes names {unknown[0]!r}, and the arguments are {', '.join(bound)}.")
        for name, kind in kinds.items():
            if kind is Parameter.VAR_KEYWORD:
                by_name |= by_name.pop(name, None) or {}
            elif name not in kwargs:
                yield from _paired(bound[name], by_name.get(name))
        for name, value in kwargs.items():
            yield from _paired(value, by_name.get(name))

    def output_names_dealt(self, call: Call) -> tuple[list[str], list[str]]:
        """Those of the result's tensors, and those of its numbers. Only a run tells where these stand."""
        layout = functools.partial(_where_tensors_stand, self.model)
        found = eager_case(source_for(layout), "the example", call).outputs if self.output_names else []
        return _dealt(self.output_names, found[0]) if found else (self.output_names, [])


def _signature_of(model: Model) -> inspect.Signature:
    forward = getattr(model, "forward", model)
    if isinstance(schema := getattr(forward, "schema", None), torch.FunctionSchema):  # of TorchScript
        return inspect.Signature(
            [
                Parameter(
                    x.name,
                    Parameter.KEYWORD_ONLY if x.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                    default=x.default_value if x.has_default_value() else Parameter.empty,
                )
                for x in schema.arguments[forward is not model :]
            ]
        )
    try:
        return inspect.signature(forward)
    except (TypeError, ValueError):
        return _ANY_SIGNATURE


def _for_program(program: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Arguments:
    """torch needs no arguments for a program. Any that fit it are our example, in the program's order."""
    own_args, own_kwargs = pytree.tree_unflatten([None] * (spec := program.call_spec.in_spec).num_leaves, spec)
    if len(args) == len(own_args) and set(kwargs or ()) == set(own_kwargs):
        return args, {name: (kwargs or {})[name] for name in own_kwargs}
    if not program.example_inputs:
        raise UsageError("This ExportedProgram holds no example inputs. Pass its arguments, as to torch.export.export.")
    args, stored = program.example_inputs
    return tuple(args), {name: stored[name] for name in own_kwargs}


def _tensors_and_numbers(tree: Any) -> list[Any]:
    return [leaf.value for leaf in leaves_of(tree) if isinstance(leaf.value, (torch.Tensor, *_NUMBERS))]


def _where_tensors_stand(model: Model, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.tensor([torch.is_tensor(x) for x in _tensors_and_numbers(model(*args, **kwargs))])


def _is_dynamic_number(leaf: Any, shape: Any) -> bool:
    return isinstance(leaf, int) and not isinstance(shape, (int, type(None))) and shape != torch.export.Dim.STATIC


def _dealt(names: Iterable[str], are_tensors: Iterable[bool]) -> tuple[list[str], list[str]]:
    """The names that fall to tensors, and those that fall to numbers."""
    pairs = list(zip(names, are_tensors, strict=False))
    return [name for name, is_tensor in pairs if is_tensor], [name for name, is_tensor in pairs if not is_tensor]


def _paired(value: Any, shape: Any) -> Iterator[tuple[Any, Any]]:
    """A dict's shapes are in a dict. Those of any other container are in a list, in the order of its parts."""
    leaves = [leaf.value for leaf in leaves_of(value)]
    if shape is None or (len(leaves) == 1 and leaves[0] is value):
        yield from ((leaf, shape) for leaf in leaves)
        return
    parts, _ = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
    if len(parts) == 1 and parts[0] is value:  # an object that pytree does not know
        parts = list((fields_of(value) or {}).values())
    if isinstance(value, Mapping) and isinstance(shape, Mapping):
        shapes = [shape.get(key) for key in value]
    else:
        shapes = list(shape) if isinstance(shape, (list, tuple)) else []
    if len(shapes) != len(parts):
        raise UsageError(f"dynamic_shapes has {shape!r} for a {type(value).__name__} of {len(parts)} parts.")
    for part, own in zip(parts, shapes, strict=True):
        yield from _paired(part, own)
