"""Finds the lowering of an operator, and hands it the arguments by the names in torch's schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from stillgraph._torch.private import Operator, overload_name, schema
from stillgraph.exporters.from_torch.lowering.common import Decline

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


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (type(value) in (int, float, bool, str, list) and value == default)


@functools.cache
def _arguments(func: Operator) -> list[tuple[str, str, Any, bool]]:
    return [
        ("x" if a.name in ("self", "input", "a") else a.name, a.name, a.default_value, "int" in str(a.type))
        for a in schema(func).arguments
    ]


LOWERINGS: dict[str, list[Lowering]] = {}


def lowers(names: str, view: bool = False, limit: str = "") -> Callable[[F], F]:
    """Registers a function for operators given as `name`, `name.overload` or `namespace::name`."""

    def register(function: F) -> F:
        family = getattr(function, "func", function).__module__.rpartition(".")[2]
        for name in names.split():
            LOWERINGS.setdefault(name if "::" in name else f"aten::{name}", []).append(
                Lowering(function, family, view, limit)
            )
        return function

    return register


@functools.cache
def rules_for(func: Operator) -> list[Lowering]:
    name = schema(func).name
    return [*LOWERINGS.get(f"{name}.{overload_name(func)}", ()), *LOWERINGS.get(name, ())]
