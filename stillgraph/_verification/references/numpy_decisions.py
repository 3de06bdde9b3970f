"""Lets the replays of `evidence.py` see the decisions that a model makes in NumPy.

NumPy has no dispatch mode. So for the time of a replay, the model's functions hand over the operands of their
comparisons, and the functions that they call under the names of sorts and roundings.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from stillgraph._heap.watch import unwatched
from stillgraph._python.editing import with_callees_filtered, with_orderings_filtered
from stillgraph._python.frames import function_of
from stillgraph._torch.private import untraced
from stillgraph._verification.references.evidence import LowerIndexFirst, NearDecisions, place_of

_PACKAGES = ("numpy", "cv2", "scipy")
_SORTS = ("argsort", "argpartition", "partition")
_EXTREMES = ("argmax", "argmin")
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal")
_ROUNDINGS = "floor ceil trunc rint round around astype int int8 int16 int32 int64 uint8 uint16 uint32 intp".split()
_TO_PYTHON = ("float", "item", "tolist")  # which may compare or round it
_NAMES = {*_SORTS, *_EXTREMES, *_COMPARISONS, *_ROUNDINGS, *_TO_PYTHON, "linear_sum_assignment", "NMSBoxes"}


def _are_floats(value: Any) -> bool:
    return (
        type(value) in (np.ndarray, np.float16, np.float32, np.float64) and value.dtype.kind == "f" and value.size > 0
    )


class NumPyDecisions:
    """The functions that one model runs, and their forms for a replay."""

    def __init__(self, has_arrays: bool) -> None:
        self._functions: list[FunctionType] = []
        self._uses_numpy = has_arrays
        self._mode: Any = None
        self._edited = functools.cache(self._edit)

    def on_new_code(self, frame: FrameType) -> None:
        names = frame.f_code.co_names
        found = (frame.f_globals.get(name) for name in names)
        homes = (str(getattr(x, "__module__", None) or getattr(x, "__name__", "")) for x in found if x is not None)
        self._uses_numpy |= "numpy" in names or any(home.partition(".")[0] in _PACKAGES for home in homes)
        if type(function := function_of(frame)) is FunctionType:
            self._functions.append(function)

    @contextlib.contextmanager
    def seen_by(self, mode: Any) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self._mode = mode
            is_needed = self._uses_numpy and isinstance(mode, NearDecisions | LowerIndexFirst)
            for function in self._functions if is_needed else ():
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = self._edited(function.__code__)
            yield

    def _edit(self, code: CodeType) -> CodeType:
        consts = tuple(self._edited(const) if type(const) is CodeType else const for const in code.co_consts)
        code = with_callees_filtered(code.replace(co_consts=consts), _NAMES, self._callee)
        return with_orderings_filtered(code, self._compared)

    def _compared(self, operands: Sequence[Any]) -> Sequence[Any]:
        a, b = operands
        is_numeric = all(isinstance(x, (int, float, np.number, np.ndarray)) for x in operands)
        if not (is_numeric and isinstance(self._mode, NearDecisions) and (_are_floats(a) or _are_floats(b))):
            return operands
        return _Compared(self._compare, a), b

    def _compare(self, comparison: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        is_first = _are_floats(a) and (np.ndim(a) >= np.ndim(b) or not _are_floats(b))
        other = b if is_first else a
        seen = self._seen(a if is_first else b, abs(float(other)) if type(other) in (int, float) else None)
        return self._noted("a comparison", comparison(a, b), comparison(*((seen, b) if is_first else (a, seen))))

    def _seen(self, x: Any, threshold: float | None = None) -> Any:
        with untraced():
            return self._mode.seen(torch.from_numpy(np.array(x, order="C")), threshold).numpy()[()]

    def _noted(self, what: str, plain: Any, nudged: Any) -> Any:
        self._mode.has_decided = True
        parts = zip(*(x if type(x) is tuple else (x,) for x in (plain, nudged)), strict=False)
        if type(plain) is not type(nudged) or not all(np.array_equal(a, b, equal_nan=True) for a, b in parts):
            self._mode.flipped[place_of(what)] = None
        return nudged

    def _callee(self, callee: Any) -> Any:
        holder, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
        if isinstance(holder, (np.ndarray, np.generic)):
            return functools.partial(self._call, name, getattr(type(holder), name), holder)
        home = str(getattr(callee, "__module__", None) or type(callee).__module__).partition(".")[0]
        is_known = name in _NAMES and (home in _PACKAGES or callee in (int, float, round) or name == "NMSBoxes")
        return functools.partial(self._call, name, callee) if is_known else callee

    def _call(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = function(*args, **kwargs)
        if not args or plain is None or "out" in kwargs:
            return plain
        with unwatched():
            if name in _SORTS:
                return self._sort(name, plain, *args, **kwargs)
            return self._near(name, function, plain, args, kwargs) if isinstance(self._mode, NearDecisions) else plain

    def _near(self, name: str, function: Any, plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "NMSBoxes" and len(args) > 1 and len(args[0]):
            nudged = function(*(self._seen(np.array(x, float)).tolist() for x in args[:2]), *args[2:], **kwargs)
            return self._noted("NMS", plain, nudged)
        if name in _COMPARISONS:
            is_plain = len(args) == 2 and not kwargs and any(map(_are_floats, args))
            return self._compare(function, *args) if is_plain else plain
        x, rest = args[0], args[1:]
        if not _are_floats(x) or (name == "astype" and plain.dtype.kind not in "iu"):
            return plain
        if name in _EXTREMES:
            return self._noted(name, plain, function(self._keys(x, is_stable=True, axis=None), *rest, **kwargs))
        what = "a rounding" if name in _ROUNDINGS else "a number" if name in _TO_PYTHON else "an assignment"
        seen = np.asarray(self._seen(x)) if type(x) is np.ndarray else self._seen(x)
        return self._noted(what, plain, function(seen, *rest, **kwargs))

    def _keys(self, x: Any, is_stable: bool, axis: int | None) -> Any:
        with untraced():
            return self._mode.keys(torch.from_numpy(np.array(x, order="C")), is_stable, axis).numpy()

    def _sort(self, name: str, plain: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
        """NumPy leaves the order of ties open unless the sort is stable, and the order within a partition's parts."""
        given = dict(zip(("axis", "kind") if name == "argsort" else ("kth", "axis"), args, strict=False)) | kwargs
        axis, is_stable = given.get("axis", -1), given.get("stable") or given.get("kind") in ("stable", "mergesort")
        if type(plain) is not np.ndarray or not plain.size or not np.ndim(a):
            return plain
        entries = np.asarray(a) if axis is not None else np.ravel(a)
        keys, axis = entries.astype(float) if entries.dtype == object else entries, axis or 0
        if isinstance(self._mode, NearDecisions) and keys.dtype.kind == "f":
            keys = self._keys(keys, bool(is_stable), axis)
        order = np.argsort(keys, axis, "stable")
        return self._noted(name, plain, np.take_along_axis(entries, order, axis) if name == "partition" else order)


class _Compared:
    """The left operand of a comparison."""

    def __init__(self, compare: Callable[..., Any], value: Any) -> None:
        self._compare, self._value = compare, value

    def _with(self, comparison: Callable[[Any, Any], Any], other: Any) -> Any:
        with unwatched():
            return self._compare(comparison, self._value, other)

    __lt__, __le__ = functools.partialmethod(_with, operator.lt), functools.partialmethod(_with, operator.le)
    __gt__, __ge__ = functools.partialmethod(_with, operator.gt), functools.partialmethod(_with, operator.ge)
