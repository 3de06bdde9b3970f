"""Makes one call of NumPy's: finds its rule, and gives the result the memory and the class that eager's has."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.private import untraced
from stillgraph.exporters.from_numpy import converting, lifting, unfollowed
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.dtypes import OBJECT
from stillgraph.exporters.from_numpy.results import in_new_memory, is_in_order
from stillgraph.exporters.from_numpy.rules import RULES
from stillgraph.exporters.from_numpy.rules.registry import Rule
from stillgraph.exporters.from_numpy.rules.subscripts import assign
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.lowering import oracle


def rule_for(function: Any) -> tuple[Rule | None, tuple[Any, ...]]:
    """With the arguments that come before the call's own: for `np.add.reduce`, the ufunc."""
    holder = getattr(function, "__self__", None)
    if isinstance(holder, np.ufunc):
        return (RULES.get(id(getattr(np.ufunc, function.__name__))), (holder,)) if id(holder) in RULES else (None, ())
    return RULES.get(id(function)), ()


def by_rule(rule: Rule, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tables: lifting.Tables) -> Any:
    if isinstance(function, np.ufunc) and len(args) == function.nin + 1:
        args, kwargs = args[:-1], kwargs | {"out": args[-1]}
    kwargs, out = dict(kwargs), kwargs.get("out")
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    where = kwargs.pop("where", True) if out is not None and isinstance(function, np.ufunc) else True
    kwargs.pop("out", None)
    try:
        bound = inspect.signature(rule.function).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"{unfollowed.name_of(function)} is not followed with these arguments ({error}).") from None
    given = list(converting.leaves([args, list(kwargs.values())]))
    if not rule.takes_objects and any(type(x) is Array and x.dtype == OBJECT for x in given):
        raise Unsupported("This is not followed on an array of Python's objects.", "Convert it with astype(float).")
    if rule.gives != "new":
        name = list(bound.arguments)[rule.target]
        if type(target := bound.arguments[name]) is np.ndarray and target.dtype != OBJECT:
            bound.arguments[name] = lifting.lifted(target) if rule.gives == "nothing" else tables.stand_in_for(target)
    out = lifting.lifted(out) if type(out) is np.ndarray else out
    try:
        result = rule.function(*bound.args, **bound.kwargs)
        if out is not None:
            return _stored(result, out, where)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        entries.mark_unconfirmed(error)
        raise
    if rule.gives == "new":
        result = in_new_memory(result, all(map(is_in_order, given)) and rule.keeps_order, rule.gives_scalars)
    return _as_for_tensors(result, function, args, kwargs) if rule.may_give_tensors else result


def _stored(result: Array, out: Any, where: Any) -> Any:
    if type(out) is not Array:
        raise Unsupported("`out` is followed only where it is one array.", "Assign the result instead.")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the output from {result.dtype} to {out.dtype} with casting rule 'same_kind'")
    if result.ndim > out.ndim:
        raise ValueError("non-broadcastable output operand")
    result = converting.cast(result, out.dtype)
    if where is not True:
        result = out.like(torch.where(converting.as_array(where, bool).tensor, result.tensor, out.tensor))
    assign(out, ..., result)
    return out


def _as_for_tensors(result: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Some functions give a tensor back if they get one. NumPy itself is asked which."""
    if not any(isinstance(value, torch.Tensor) for value in args):
        return result
    with oracle.building(), untraced(), warnings.catch_warnings(action="ignore"):
        try:
            answer = function(*map(_blank, args), **{name: _blank(value) for name, value in kwargs.items()})
        except Exception as error:
            raise Unsupported("This function of NumPy's gets a tensor.", "Call numpy() on the tensor first.") from error
    if not any(isinstance(part, torch.Tensor) for part in converting.leaves(answer)):
        return result
    if not isinstance(answer, torch.Tensor) or isinstance(result, (tuple, list)):
        raise Unsupported("This function of NumPy's gets a tensor.", "Call numpy() on the tensor first.")
    return converting.as_array(result).for_torch().to(answer.dtype)


def _blank(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_blank, value))
    if type(value) is Array or isinstance(value, torch.Tensor):
        shape = [extent if type(extent) is int else 1 for extent in value.shape]
        return (
            torch.zeros(shape, dtype=value.dtype) if isinstance(value, torch.Tensor) else np.zeros(shape, value.dtype)
        )
    return converting.blank(value)
