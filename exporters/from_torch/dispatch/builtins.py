"""What the rewritten code runs in the place of `len`, `range`, `int`, `min`, `math`, `is` and their like."""

from __future__ import annotations

import math
import operator
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._heap.parts import is_stand_in
from stillgraph._python import looping_builtins
from stillgraph._python.editing import Filter
from stillgraph._python.frames import is_looped_over, later_callees
from stillgraph._python.rewriting import Rewrites
from stillgraph.exporters.from_torch.control import entries, loops, plain_calls, text
from stillgraph.exporters.from_torch.dispatch import blame, clock
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import IdentityGuard, is_data_array, undisguised
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering.oracle import is_capturing

_ORIGINALS = {id(own): plain for own, plain in looping_builtins.ORIGINALS.items()}


def _len(value: Any) -> Any:
    if is_stand_in(value):
        return len(value) if (length := value.length_from_data()) is None else length
    if type(getattr(type(value), "__len__", None)) is not types.FunctionType:
        return len(value)
    length = type(value).__len__(value)
    length = length if type(length) is numbers.DataInt else operator.index(length)
    if length < 0:
        raise ValueError("__len__() should return >= 0")
    return length


def _type(*args: Any, **kwargs: Any) -> Any:
    kind = undisguised(type(*args, **kwargs))
    return _ORIGINALS.get(id(kind), kind)


def _on_numbers(original: Callable[..., Any], operation: str) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_capturing():
            value: Any = args[0].item() if isinstance(args[0], torch.Tensor) and args[0].numel() == 1 else args[0]
            value = value.as_number() if is_data_array(value) else value
            return numbers.apply(operation, value) if numbers.is_symbolic(value) else original(value)
        return original(*args, **kwargs)

    return replacement


def _extreme(original: Callable[..., Any]) -> Callable[..., Any]:
    beats = operator.lt if original is min else operator.gt

    def without_a_branch(a: Any, b: Any) -> Any:
        """Of an int and a float, the data decides the result's type, so there Python's own comparison is a branch."""
        kind = undisguised(type(a))
        is_of_one_kind = kind is undisguised(type(b)) and numbers.NUMPY_KINDS.get(kind, kind) in (int, float)
        is_from_data = numbers.is_symbolic(a) or numbers.is_symbolic(b)
        return (
            numbers.of_kind(numbers.apply(original.__name__, a, b), kind) if is_of_one_kind and is_from_data else None
        )

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not args or kwargs.keys() - ({"key", "default"} if len(args) == 1 else {"key"}):
            return original(*args, **kwargs)
        items, key = iter(args[0] if len(args) == 1 else args), kwargs.get("key")
        if key is None and not looping_builtins.runs_python(items):
            values = list(items)
            if not any(map(is_stand_in, values)):
                return original(values, **kwargs)
            items = iter(values)
        found = looping_builtins.extreme_of(items, beats, key, without_a_branch)
        return found[0] if found else original((), **kwargs)  # its default, or its error

    return replacement


def _range(*args: Any) -> Any:
    """A `for` over it takes one turn after another. Most other uses need plain numbers."""
    is_from_data = len(args) < 4 and any(map(is_stand_in, args)) and is_capturing()
    if not is_from_data:
        return range(*args)
    if not is_looped_over(_range, sys._getframe(1)):
        return _as_tensor(args, later_callees(_range, sys._getframe(1))) or range(*args)
    given = list(map(_whole_number, args))
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    step = operator.index(step)
    if not step:
        return range(0, 0, step)  # raises
    return _stepping(start, step, (stop - start + step - (1 if step > 0 else -1)) // step)


def _as_tensor(args: tuple[Any, ...], callees: list[Any]) -> looping_builtins.Collected | None:
    """For `torch.tensor(list(range(n)))`."""
    is_listed = len(args) == 1 and len(callees) > 1 and callees[0] is looping_builtins.REPLACEMENTS[list]
    if not is_listed or (dtype := plain_calls.dtype_made_by(callees[1])) is None:
        return None
    length = _whole_number(args[0])
    is_empty = not isinstance(callees[1], type) and length <= 0  # which makes floats
    return looping_builtins.Collected([] if is_empty else torch.arange(numbers.apply("max", length, 0)).to(dtype))


def _enumerate(*args: Any, **kwargs: Any) -> Any:
    """The original keeps its count in C, where it can be neither merged nor put back."""
    plain = enumerate(*args, **kwargs)
    if is_capturing() and looping_builtins.runs_python(plain) and is_looped_over(_enumerate, sys._getframe(1)):
        return looping_builtins.enumerated(*plain.__reduce__()[1])
    return plain


def _map(*args: Any, **kwargs: Any) -> Any:
    """`map(int, box)` calls what the rewritten code would."""
    if len(args) == 2 and (args[0] is int or args[0] is float) and is_stand_in(args[1]):
        args = _GLOBALS[args[0]], args[1]
    return looping_builtins.REPLACEMENTS[map](*args, **kwargs)


def _whole_number(value: Any) -> Any:
    value = value.as_number() if is_data_array(value) else numbers.as_python(value)
    is_whole_tensor = isinstance(value, Traced) and not value.is_floating_point() and value.numel() == 1
    if is_whole_tensor or type(value) is numbers.DataInt or type(value) is numbers.DataBool:
        return (value.item() if is_whole_tensor else value) + 0
    return operator.index(value)


def _stepping(start: Any, step: int, length: Any) -> Iterator[Any]:
    for done in numbers.counting(length):
        yield start + step * done


def _is(a: Any, b: Any) -> bool:
    if a is not b and (guard := scoped.find(IdentityGuard)):
        guard.on_is(a, b)
    return numbers.are_identical(a, b)


def _id(value: Any) -> int:
    if guard := scoped.find(IdentityGuard):
        guard.on_id(value)
    return id(value)


def _caught(error: BaseException) -> BaseException:
    """Eager raises no such error, or another one. So a handler that gets it may run where eager's does not."""
    if is_capturing() and isinstance(error, Exception):
        shows_placeholder = any(isinstance(part, str) and text.PLACEHOLDER in part for part in error.args)
        if blame.may_differ_in_eager(error) or (shows_placeholder and not text.is_logged_from(sys._getframe(2))):
            entries.note_caught(error)
    return error


def _module_with(original: types.ModuleType, functions: dict[Any, Any]) -> types.ModuleType:
    module = types.ModuleType(original.__name__)
    vars(module).update(vars(original), **{old.__name__: new for old, new in functions.items()})
    return module


_MATH = {
    getattr(math, name): _on_numbers(getattr(math, name), name)
    for name in "sqrt exp log log2 sin cos tanh floor ceil trunc isnan isinf isfinite".split()
}
_OPERATOR = {operator.is_: _is, operator.is_not: lambda a, b: not _is(a, b)}
_TIME = {real: clock.steadied(real) for real in clock.CLOCKS}
_GLOBALS: dict[Any, Any] = {
    len: _len,
    range: _range,
    enumerate: _enumerate,
    type: _type,
    id: _id,
    issubclass: lambda kind, other: issubclass(undisguised(kind), other),
    int: _on_numbers(int, "trunc"),
    float: _on_numbers(float, "float"),
    min: _extreme(min),
    max: _extreme(max),
    **looping_builtins.REPLACEMENTS,
    map: _map,
    math: _module_with(math, _MATH),
    operator: _module_with(operator, _OPERATOR),
    time: _module_with(time, _TIME),
    **_TIME,
    **_MATH,
    **_OPERATOR,
}
REWRITES = Rewrites(
    {id(original): replacement for original, replacement in _GLOBALS.items()},
    identity=Filter(lambda pair: _is(*pair)),
    caught=Filter(_caught),
    extended=Filter(looping_builtins.extending),
    loop_entered=Filter(loops.on_while_entered),
    turn_begun=Filter(loops.on_while_turn),
)
