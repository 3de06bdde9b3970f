"""Finds the lowering of an operator, and hands it the arguments by the names in torch's schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from stillgraph._torch.private import Operator, overload_name, schema
from stillgraph.exporters.lowering.common import Decline

F = TypeVar("F", bound=Callable[..., Any])

_WITHOUT_EFFECT = {
    *("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit", "cudnn_enabled"),
    *("cudnn_enable", "sparse_grad", "scale_grad_by_freq", "sparse", "padding_idx", "momentum"),
}


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    family: str
    is_view: bool
    limit: str  # what it refuses on a data-dependent axis
    is_composed: bool = False  # it works on tensors, with torch's operators

    @functools.cached_property
    def _parameters(self) -> dict[str, bool]:
        """The function's parameters, and whether each is required."""
        found = inspect.signature(self.function).parameters
        return {name: parameter.default is parameter.empty for name, parameter in found.items()}

    def bind(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, tuple[Any, bool]]:
        """Each argument, and whether it is a size. Declines one that it would have to ignore."""
        bound = {}
        for place, (name, own_name, default, is_size) in enumerate(_arguments(func)):
            is_given = place < len(args) or own_name in kwargs
            value = args[place] if place < len(args) else kwargs.get(own_name, default)
            if name in self._parameters:
                if is_given or self._parameters[name]:
                    bound[name] = value, is_size
            elif is_given and name not in _WITHOUT_EFFECT and not _is_default(value, default):
                raise Decline
        if any(required and name not in bound for name, required in self._parameters.items()):
            raise Decline
        return bound

    def on_tensors(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(**{name: value for name, (value, _) in self.bind(func, args, kwargs).items()})


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (type(value) in (int, float, bool, str, list) and value == default)


@functools.cache
def _arguments(func: Operator) -> list[tuple[str, str, Any, bool]]:
    return [
        ("x" if a.name in ("self", "input", "a", "A") else a.name, a.name, a.default_value, "int" in str(a.type))
        for a in schema(func).arguments
    ]


LOWERINGS: dict[str, list[Lowering]] = {}
COMPLEX_LOWERINGS: dict[str, list[Lowering]] = {}
SPARSE_LOWERINGS: dict[str, list[Lowering]] = {}
Kind = Literal["dense", "complex", "sparse"]
TABLES: dict[Kind, dict[str, list[Lowering]]] = {
    "dense": LOWERINGS,
    "complex": COMPLEX_LOWERINGS,
    "sparse": SPARSE_LOWERINGS,
}


def _registering(table: dict[str, list[Lowering]], names: str, *settings: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        family = getattr(function, "func", function).__module__.rpartition(".")[2]
        for name in names.split():
            table.setdefault(name if "::" in name else f"aten::{name}", []).append(
                Lowering(function, family, *settings)
            )
        return function

    return register


def lowers(names: str, view: bool = False, limit: str = "") -> Callable[[F], F]:
    """Registers a function on nodes, for operators given as `name`, `name.overload` or `namespace::name`."""
    return _registering(LOWERINGS, names, view, limit)


def composes(names: str, limit: str = "") -> Callable[[F], F]:
    """Registers a function on tensors. It is captured as a model is, and so should not branch on data."""
    return _registering(LOWERINGS, names, False, limit, True)


def composes_complex(names: str) -> Callable[[F], F]:
    """Likewise, for a call that takes or gives complex numbers. The function has them as `Parts`."""
    return _registering(COMPLEX_LOWERINGS, names, False, "", True)


def composes_on_sparse(names: str) -> Callable[[F], F]:
    """Likewise, for a call that takes a constant sparse tensor."""
    return _registering(SPARSE_LOWERINGS, names, False, "", True)


@functools.cache
def rules_for(func: Operator, kind: Kind = "dense") -> list[Lowering]:
    name, table = schema(func).name, TABLES[kind]
    rules = [*table.get(f"{name}.{overload_name(func)}", ()), *table.get(name, ())]
    return sorted(rules, key=lambda rule: rule.is_composed)
