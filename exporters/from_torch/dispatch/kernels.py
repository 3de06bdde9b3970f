"""Operators of `torch.library`. A kernel that is written in Python is followed, as any function of the model is."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._python.frames import function_of
from stillgraph._python.origins import owner
from stillgraph._torch import private
from stillgraph._torch.private import Operator, pytree
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.lowering import oracle

_TORCHS_OWN = ("aten", "prim", "prims", "profiler", "torchvision", "quantized", "quantized_decomposed", "onnx")


def is_custom(operator: Operator) -> bool:
    return operator.namespace not in _TORCHS_OWN


class Kernels:
    """The operators that lead straight to their kernels, for the time of one capture."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._followed = undo, set[Any]()

    def follow(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        """For one that has reached the dispatcher with a value from the data."""
        name = private.schema(operator).name
        with oracle.building():
            kernel = None if operator in self._followed else _python_kernel(operator, args, kwargs)
        if kernel is None:
            refusal = Unsupported(f"The operator {name} has no rule, and its kernel cannot be followed.")
            refusal.target = f"torch.ops.{name.replace('::', '.')}"
            raise refusal
        self._followed.add(operator)
        private.intercept(operator, functools.partial(_leading_to, kernel, operator), self._undo)
        raise Restart(Topic.CODE, f"the kernel of {name} is followed", name)


def _leading_to(kernel: Callable[..., Any], operator: Operator, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not oracle.is_capturing():
            return original(*args, **kwargs)
        args, kwargs = _as_dispatched(operator, args, kwargs)
        with torch.no_grad():
            result = kernel(*args, **kwargs)
        return tuple(result) if len(private.schema(operator).returns) > 1 else result

    return call


def _as_dispatched(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A kernel gets its arguments by position, and in the types of the schema."""
    given, arguments = private.named_arguments(operator, args, kwargs), private.schema(operator).arguments
    for argument in arguments:
        kind, value = str(argument.type), given[argument.name]
        if value is not None and ("List[" in kind or kind in ("float", "Optional[float]")):
            given[argument.name] = list(value) if "List[" in kind else value * 1.0
    by_position = tuple(given[x.name] for x in arguments if not x.kwarg_only)
    return by_position, {x.name: given[x.name] for x in arguments if x.kwarg_only}


class _Entered(BaseException):
    """The kernel has been found, and need not run."""


def _python_kernel(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """The dispatcher does not tell it. So the operator is called, and stopped at the first function outside torch."""
    if not re.search(r"^(CPU|CUDA|Composite\w+)\b.* registered at .*\.py:", private.registrations(operator), re.M):
        return None  # a compiled kernel would run, on arguments that mean nothing

    def blank(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty([0] * x.dim(), dtype=x.dtype, device=x.device)
        return x.plain(1) if numbers.is_symbolic(x := numbers.adopted(x)) else x

    def stop(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and owner(frame.f_code.co_filename) in ("user", "package"):
            raise _Entered(function_of(frame), dict(frame.f_locals))

    args, kwargs = _as_dispatched(operator, *pytree.tree_map(blank, (args, kwargs)))
    earlier = sys.getprofile()
    try:
        with private.without_modes():
            sys.setprofile(stop)
            operator(*args, **kwargs)
    except _Entered as entered:
        function, variables = entered.args
        return function if function and _gets_only(function, variables, args, kwargs) else None
    except Exception:
        return None
    finally:
        sys.setprofile(earlier)
    return None


def _gets_only(function: Any, variables: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A method or a `partial` would have got more than the operator's arguments."""
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return False
    defaults = {name: x.default for name, x in bound.signature.parameters.items() if x.default is not x.empty}
    own = (name for name in defaults if name not in bound.arguments)
    first = next(iter(bound.arguments), "")
    has_first = (
        not args
        or not isinstance(args[0], torch.Tensor)
        or any(x is args[0] for x in pytree.tree_leaves(variables[first]))
    )
    return has_first and all(variables[name] is defaults[name] for name in own)
