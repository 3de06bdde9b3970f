"""Leads to the rules all by which a model gives data to NumPy or to a library in C.

Most of NumPy's functions hand a stand-in over by themselves. `np.array`, `np.float32(x)`, a real array's subscripts and
methods, and other libraries do not. The first time that one of those gets data, its instruction is edited.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, MethodType
from typing import Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Refused, Unsupported
from stillgraph._heap.effects import is_of_extension
from stillgraph._heap.watch import Watcher, unwatched
from stillgraph._python.callers import mark_as_forwarding
from stillgraph._python.editing import Filter, with_callee_filtered, with_callees_filtered, with_operands_filtered
from stillgraph._python.frames import Frame
from stillgraph._python.origins import outward, owner
from stillgraph.exporters.from_numpy import (
    calls,
    converting,
    dtypes,
    lifting,
    scalars,
    unfollowed,
)
from stillgraph.exporters.from_numpy.array import OPERATORS, Array
from stillgraph.exporters.from_numpy.rules.joining import JOINERS
from stillgraph.exporters.from_numpy.unfollowed import Unfollowed
from stillgraph.exporters.from_torch.control import entries, redirect
from stillgraph.exporters.from_torch.control.entries import Entries, entry
from stillgraph.exporters.from_torch.control.restarts import Topic
from stillgraph.exporters.from_torch.hooks.patching import Patched
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import is_data_list
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir.graph import Node

_PURPOSE = "so that NumPy is followed"
_MAKERS = ("array", "asarray", "ascontiguousarray")
_FORWARDED = ("__array_ufunc__", "__array_function__")


class Follower(NumPy):
    """NumPy's front end, for all runs of one capture."""

    def __init__(self) -> None:
        self._tables = lifting.Tables()
        self._has_arrays = self._is_in_rule = False
        self._pending: tuple[Any, int] | None = None  # the code and the index of a call into C that has got an array
        self._refusal: Unsupported | None = None

    def begin_run(self) -> None:
        self._tables.begin_run()
        self._pending = self._refusal = None

    def check(self) -> None:
        if self._pending:
            (code, index), self._pending = self._pending, None
            edit = functools.partial(with_callee_filtered, call=index, function=_routed)
            redirect.edit_running(code, edit, Topic.NUMPY, _PURPOSE)
            raise Refused("A function in C gets an array that depends on the data, from code that cannot be edited.")
        if self._refusal:
            raise self._refusal
        self._tables.check()

    def array_over(self, tensor: torch.Tensor, dtype: Any = None) -> Array:
        self._has_arrays = True
        return converting.over(tensor, dtype)

    def array_of_input(self, tensor: torch.Tensor) -> Array:
        self._has_arrays = True
        return converting.over(tensor, is_shared=False)

    def array_for(self, value: Any) -> Array | None:
        if type(value) is Array:
            return value
        self._has_arrays = True
        return converting.copy_of(value) if dtypes.is_held(value.dtype) else None

    def scalar(self, value: Node, kind: type) -> Any:
        return scalars.scalar(value, kind)

    def table_for(self, array: np.ndarray[Any, Any]) -> Array:
        return self._tables.stand_in_for(array)

    @entry
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if patched := scoped.get(Patched).get(id(function)):
            return patched(*args, **kwargs)
        self._divert_outer_call()
        rule, first = calls.rule_for(function)
        given = list(converting.leaves([args, list(kwargs.values())]))
        if rule is None or any(type(value) is Unfollowed for value in given):
            return unfollowed.skipped(function, args, kwargs)
        with self._in_rule():
            return calls.by_rule(rule, function, (*first, *args), kwargs, self._tables)

    def _divert_outer_call(self) -> None:
        """`np.full` hands nothing over, but calls `copyto`, which does. The model's own call is the one to follow."""
        current = entries.current()
        if current and not self._is_in_rule and owner(current.caller.f_code.co_filename) == "python":
            frame = (caller := _model_frame(current.caller)) and Frame.of(caller)
            if frame and frame.is_calling and calls.rule_for(frame.callee())[0]:
                self.divert()

    @contextlib.contextmanager
    def _in_rule(self) -> Iterator[None]:
        if {"raise", "call"} & set(np.geterr().values()):
            raise Unsupported("NumPy is set to raise on floating-point errors here.", "Leave that np.errstate() out.")
        was_in_rule, self._is_in_rule = self._is_in_rule, True
        try:
            with unwatched(), np.errstate(all="ignore"):
                yield
        finally:
            self._is_in_rule = was_in_rule

    def operate(self, name: str, *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        is_scalar = type(first) is not Array and type(last) is not Array
        if isinstance(last, torch.Tensor) or type(last) is Unfollowed:
            return NotImplemented
        if not all(map(_is_operand, operands)):
            return NotImplemented if is_scalar or name not in ("eq", "ne") else self._with_other(name, operands)
        if is_scalar and name == "mul" and any(isinstance(x, (list, tuple)) or is_data_list(x) for x in operands):
            return NotImplemented  # that repeats the list
        if is_scalar and (result := scalars.on_nodes(name, operands)) is not None:
            return result
        if name == "pow" and type(first) is Array and type(last) is int and last == 2:  # booleans then give int8
            return self.call(np.square, first)
        return self.call(OPERATORS[name], *operands)

    def _with_other(self, name: str, operands: tuple[Any, ...]) -> Any:
        """`array == None`."""
        array, other = operands if type(operands[0]) is Array else operands[::-1]
        return self.call(np.full_like, array, name == "ne", bool) if other is None else NotImplemented

    def divert(self, number: Node | None = None) -> None:
        if abandoned := scoped.get(Entries).abandoned:  # NumPy has swallowed it, and tries another way
            raise abandoned
        current = entries.current()
        is_from_model = current and (not self._is_in_rule or current.call[0].__name__ in _FORWARDED)
        caller = _model_frame(current.caller) if current and is_from_model else None
        frame = Frame.of(caller) if caller else None
        if frame is None or (number is not None and self._takes_paths(number)):
            return
        if frame.is_calling and _is_outside(frame.callee()):
            is_first = _ROUTING not in frame.frame.f_code.co_consts  # then those that may follow are spared a restart
            edit = functools.partial(
                with_callees_filtered, names=_MAKERS * is_first, function=_routed, also=frame.index
            )
        elif (kind := frame.operation) and _has_real_array(frame):
            edit = functools.partial(with_operands_filtered, index=frame.index, function=_FILTERS[kind])
        else:
            return
        redirect.edit_running(frame.frame.f_code, edit, Topic.NUMPY, _PURPOSE)

    def _takes_paths(self, number: Node) -> bool:
        """Where no array depends on the data, a small int is better plain, as all that is made of it then is."""
        is_small = not number.is_float and number.bounds[1] - number.bounds[0] <= oracle.MAX_VALUES
        return not self._has_arrays and (is_small or number.is_constant)

    def on_native_call(self, caller: FrameType, function: Any) -> None:
        """A library in C tells a stand-in of nothing. It only raises, or takes it for a sequence."""
        if not (is_of_extension(function) or id(function) in scoped.get(Patched)):
            return
        if not redirect.may_be_edited(caller.f_code) or (frame := Frame.of(caller)) is None or not frame.is_calling:
            return
        if (skipped := entries.notes().get(unfollowed.SKIPPED)) and not frame.drops_result:
            self._refusal = Refused(skipped[0], "Replace it with a hook.", skipped[1])
        operands = frame.operands() if frame.has_live_operands else []
        values = [list(x.values()) if type(x) is dict else x for x in operands]
        if frame.callee() is function and any(type(x) in (Array, Unfollowed) for x in converting.leaves(values)):
            self._pending = self._pending or (caller.f_code, frame.index)


def _model_frame(innermost: FrameType) -> FrameType | None:
    """The one whose instruction has led to the stand-in that asks, through NumPy's and torch's own code alone."""
    for frame in outward(innermost):
        if redirect.may_be_edited(frame.f_code) and owner(frame.f_code.co_filename) != "ours":
            return frame
        is_numpys = str(frame.f_globals.get("__name__")).partition(".")[0] in ("numpy", "torch")
        if not is_numpys and frame.f_code.co_name not in ("__array__", "__getattr__"):
            return None
    return None


def _is_operand(value: Any) -> bool:
    is_array = isinstance(value, (Array, np.ndarray, np.generic, torch.Tensor, list, tuple, range))
    return is_array or isinstance(value, (int, float)) or numbers.is_symbolic(value) or is_data_list(value)


def _is_outside(callee: Any) -> bool:
    """Whether it is NumPy's, or an extension's. A method is as the stack holds it, which may be without its object."""
    holder = getattr(callee, "__objclass__", None) or type(getattr(callee, "__self__", None))
    modules = (getattr(callee, "__module__", None), holder.__module__, type(callee).__module__)
    is_cython = type(callee).__name__ in ("cython_function_or_method", "fused_cython_function")
    return any(str(module).partition(".")[0] == "numpy" for module in modules) or is_of_extension(callee) or is_cython


def _has_real_array(frame: Frame) -> bool:
    return any(isinstance(x, (np.ndarray, np.generic)) or id(x) in JOINERS for x in frame.operands())


def _routed(callee: Any) -> Any:
    if not scoped.find(NumPy) or not (_is_outside(callee) or id(callee) in scoped.get(Patched)):
        return callee
    return MethodType(_call, callee)  # a `partial` of one argument would hide itself on the stack


_ROUTING = Filter(_routed)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    holder: Any = getattr(function, "__self__", None)
    is_method = isinstance(holder, (np.ndarray, np.generic)) and type(function) is BuiltinFunctionType
    with unwatched():
        has_data = unfollowed.has_data([args, list(kwargs.values())]) and not (is_method and holder.dtype.kind in "OSU")
    if not has_data:
        if is_of_extension(function):
            scoped.get(Watcher).note_unseen_change()
        return function(*args, **kwargs)
    if is_method:
        function, args = getattr(np.ndarray, function.__name__), (holder, *args)
    return scoped.get(NumPy).call(function, *args, **kwargs)


mark_as_forwarding(_call.__code__)


def _is_table(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_held(value.dtype)


def _filter(kind: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, with stand-ins for the real arrays among them if any depends on the data."""
    follower = scoped.find(NumPy)
    with unwatched():
        if not isinstance(follower, Follower) or not unfollowed.has_data(operands):
            return operands
    return _with_stand_ins(follower, kind, operands)


@entry
def _with_stand_ins(follower: Follower, kind: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    place = int(kind == "store")
    target = operands[place]
    if kind == "other" or (kind == "in place" and not _is_table(target)):
        return tuple(converting.as_array(x) if _is_table(x) else x for x in operands)
    if id(target) in JOINERS:
        target = JOINERS[id(target)]
    elif _is_table(target):
        target = follower.table_for(target) if kind == "subscript" else lifting.lifted(target)
    return (*operands[:place], target, *operands[place + 1 :])


_FILTERS = {kind: MethodType(_filter, kind) for kind in ("subscript", "store", "in place", "other")}
