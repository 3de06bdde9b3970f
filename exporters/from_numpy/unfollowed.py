"""Functions that have no rule, and get an array from the data. They are refused, unless nothing depends on them.

Such a call is not made. Its result is a stand-in that can only be passed on, and an array that it may write to gets a
value that no file has.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Refused, Unsupported
from stillgraph._heap.parts import is_value
from stillgraph._python.frames import Frame
from stillgraph._python.origins import current_line, model_frames
from stillgraph.exporters.from_numpy import converting
from stillgraph.exporters.from_numpy.array import BINARY, OPERATORS, Array, Dispatching
from stillgraph.exporters.from_torch.control import entries, text
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import StandIn, StateBuilder, is_asked_by_model
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import make, order
from stillgraph.rewrites.ir.program import Program

SKIPPED, _WRITES = "skipped call", "unfollowed writes"  # notes of a run
_FIRST_DRAW = 1 << 42  # past torch's draws, and Python's
_IN_PLACE = set("put place putmask copyto fill fill_diagonal put_along_axis at sort partition resize byteswap".split())
_IMAGES = ("dst", "img", "image", "edges", "blob")  # results of OpenCV's that are never None


class Unfollowed(Dispatching, StandIn):
    """The result of a call that was not made. Any question about it raises that call's refusal."""

    __slots__ = ("_is_array", "_refusal")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, refusal: Unsupported, is_array: bool) -> None:
        self._refusal, self._is_array = refusal, is_array

    def describe_in(self, state: StateBuilder) -> Sequence[Any]:
        state.add_key("unfollowed", self._refusal.line, self._is_array)
        return ()

    def held_items(self) -> list[Any]:
        return []

    @entry
    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._refusal

    require_returnable = as_subscript = length_from_data = __bool__ = __len__ = __iter__ = refuse
    __int__ = __float__ = __index__ = __contains__ = __reduce_ex__ = refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise next(x for x in converting.leaves([args, list((kwargs or {}).values())]) if type(x) is cls)._refusal

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.refuse() if is_asked_by_model() else type(self)

    @entry
    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        scoped.get(NumPy).divert()
        self.refuse()

    def __repr__(self) -> str:
        return text.PLACEHOLDER if text.is_only_logged() else self.refuse()

    def _derived(self, *_: Any) -> Unfollowed:
        return self if self._is_array else self.refuse()

    __getitem__ = _derived

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._is_array and not callable(getattr(np.ndarray, name, None)):
            return self if name in ("T", "real", "imag", "shape", "size") else self.refuse()
        is_method = self._is_array or name in ("save", "show")  # of an image. Any other attribute may be a value
        return functools.partial(_method, self, name) if is_method else self.refuse()


for _name in (*OPERATORS, *(f"r{name}" for name in BINARY)):
    setattr(Unfollowed, f"__{_name}__", Unfollowed._derived)


@entry
def _method(result: Unfollowed, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """As `image.save(path)` or `edges.astype(bool)`."""
    if not all(map(_is_constant, converting.leaves([args, list(kwargs.values())]))) or name in _IN_PLACE:
        result.refuse()
    return result if result._is_array or _is_dropped() else result.refuse()


def _is_constant(value: Any) -> bool:
    return is_value(value) or isinstance(value, (type, np.dtype, np.generic)) or hasattr(type(value), "__fspath__")


def _is_dropped() -> bool:
    frame = Frame.of(next(model_frames()))
    return frame is not None and frame.drops_result


def has_data(value: Any) -> bool:
    return converting.is_data(value) or any(type(leaf) is Unfollowed for leaf in converting.leaves(value))


def name_of(function: Any) -> str:
    """As a hook names it."""
    holder, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    if isinstance(holder, np.ufunc):
        return f"numpy.{holder.__name__}.{name}"
    if hasattr(function, "__objclass__"):
        return f"numpy.{function.__qualname__}"
    own = str(getattr(function, "__module__", None) or "cv2")
    packages = [module for module in sorted(sys.modules, key=len) if module.partition(".")[0] == own.partition(".")[0]]
    holders = (
        module for module in (*packages, "scipy.special") if vars(sys.modules.get(module) or np).get(name) is function
    )
    return f"{next(holders, own)}.{name}"


def refusal_of(function: Any) -> Unsupported:
    name = name_of(function)
    refusal = Unsupported(
        f"{name} gets an array that depends on the data, and is not followed.",
        "Write it with the functions that docs/numpy.md lists, or replace it with a hook.",
        current_line(),
    )
    refusal.target = "" if name.startswith("numpy.") else name
    return refusal


def skipped(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_array: bool | None = None) -> Any:
    """What stands for its result. With `is_array`, it is known to give an object, and to write to nothing."""
    given = list(converting.leaves([args, list(kwargs.values())]))
    earlier = next((x._refusal for x in given if type(x) is Unfollowed), None)
    refusal, name = earlier or refusal_of(function), name_of(function)
    holder = getattr(function, "__self__", None)
    if not all(_is_constant(x) or numbers.is_symbolic(x) or type(x) in (Array, Unfollowed, np.ndarray) for x in given):
        raise refusal
    if is_array is not None:
        return Unfollowed(refusal, is_array)
    if name.startswith("numpy."):
        if ".random." in name or name.rpartition(".")[2] in _IN_PLACE or _has_out(function, args, kwargs):
            raise refusal
        return Unfollowed(refusal, is_array=True)
    if holder is not None and not isinstance(holder, ModuleType):  # the object may keep what it is given
        raise refusal
    written, results = _described(function, args, kwargs) if name.startswith("cv2.") else (given, [])
    if not (_is_dropped() or (len(results) == 1 and results[0] in _IMAGES)):
        raise refusal
    for array in written:
        if isinstance(array, np.ndarray):
            raise refusal
        if type(array) is Array:
            _overwrite(array)
    if not results or results[0] not in _IMAGES:  # it is called for its effect, which a later call may read back
        entries.notes()[SKIPPED] = refusal.problem, refusal.line
    return Unfollowed(refusal, is_array=True)


def _has_out(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if isinstance(function, np.ufunc):
        return len(args) > function.nin or "out" in kwargs
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return len(args) > 1 or bool(kwargs)
    return any(name in given for name in ("out", "overwrite_input", "copy"))


def _described(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """The arguments that it writes to, and the names of its results. OpenCV says `blur(src, k[, dst]) -> dst`."""
    written, results = [], list[str]()
    forms = re.findall(rf"^{function.__name__}\((.*)\) -> (.*)$", function.__doc__ or "", re.MULTILINE)
    for parameters, returned in forms:
        results = re.findall(r"\w+", returned)
        given = dict(zip(re.findall(r"\w+", parameters), args, strict=False)) | kwargs
        written += [value for name, value in given.items() if name in results]
    return list(converting.leaves(written if forms else [args, list(kwargs.values())])), results


def _overwrite(array: Array) -> None:
    notes = entries.notes()
    notes[_WRITES] = draw = notes.get(_WRITES, _FIRST_DRAW) + 1
    with oracle.building():
        view = array.tensor.stands_for
        unknown = make(prims.NOISE, [], (), torch.float32, draw=draw, distribution="uniform")
        view.memory.write(view.chain, ops.expand(ops.cast(unknown, view.chain.dtype), view.chain.shape))


def refuse_unfollowed_writes(program: Program) -> None:
    for node in order(program.roots):
        if node.op is prims.NOISE and node.attrs["draw"] > _FIRST_DRAW:
            raise Refused(
                "This call is not followed. It may write to its array, on which the result depends.",
                "Give it a copy(), or replace the function with a hook.",
                node.line,
            )
