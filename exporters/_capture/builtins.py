"""What redirected calls of `len`, `int`, `float`, `min`, `max` and `math` run."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from stillgraph.exporters._capture import numbers
from stillgraph.exporters._capture.oracle import is_capturing


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, numbers.SYMBOLIC)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _on_numbers(original: Callable[..., Any], operation: str) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_capturing():
            value = args[0].item() if isinstance(args[0], torch.Tensor) else args[0]
            if _is_symbolic(value):
                return numbers.apply(operation, value)
            return original(value)
        return original(*args, **kwargs)

    return replacement


def _extreme(original: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else list(args)
        are_numbers = all(isinstance(value, (int, float, *numbers.SYMBOLIC)) for value in values)
        if are_numbers and "key" not in kwargs and any(map(_is_symbolic, values)):
            return functools.reduce(functools.partial(numbers.apply, original.__name__), values)
        return original(values, **kwargs)

    return replacement


def _math_module(functions: dict[Any, Any]) -> types.ModuleType:
    module = types.ModuleType("math")
    vars(module).update(vars(math), **{original.__name__: new for original, new in functions.items()})
    return module


_MATH = {
    getattr(math, name): _on_numbers(getattr(math, name), name)
    for name in "sqrt exp log log2 sin cos tanh floor ceil trunc isnan isinf isfinite".split()
}
REPLACEMENTS: dict[Any, Any] = {
    len: _len,
    int: _on_numbers(int, "trunc"),
    float: _on_numbers(float, "float"),
    min: _extreme(min),
    max: _extreme(max),
    math: _math_module(_MATH),
    **_MATH,
}
