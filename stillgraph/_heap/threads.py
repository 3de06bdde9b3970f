"""Tells what other threads write to from what the model does, so that putting the model back spares their work.

No write can be seen as it is made. So a change is another thread's if that thread's code stores under its name, and
the model's code does not.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from stillgraph._heap import parts
from stillgraph._python.names import names_of
from stillgraph._python.origins import owner
from stillgraph._python.stores import stores_of

_Code = tuple[CodeType, dict[str, Any]]  # with its globals


class OtherThreads:
    """The code that other threads have been seen to run."""

    def __init__(self) -> None:
        self._stored: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._aliases: dict[int, set[str]] = {}  # their variables, by the id of the value
        self._by_model: dict[int, set[str]] = {}  # by the id of the code

    def look(self) -> bool:
        """Notes the code that they run now. Tells whether any that was seen stores anything."""
        innermost = sys._current_frames()
        del innermost[threading.get_ident()]
        for frame in (frame for first in innermost.values() for frame in _outward(first)):
            if id(frame.f_code) not in self._seen:
                self._note(frame)
        return bool(self._stored)

    def _note(self, frame: FrameType) -> None:
        variables = dict(frame.f_locals) if frame.f_code.co_name != "<module>" else {}
        for name, value in variables.items():
            self._aliases.setdefault(id(value), set()).add(name)
        held = [part for value in variables.values() for part in (value, *_attributes(value))]
        # A server's handler or a timer's function is on no stack while the thread waits.
        todo = [(frame.f_code, frame.f_globals), *(code for value in held for code in _code_of(value))]
        while todo:
            code, module = todo.pop()
            is_new, self._seen[id(code)] = id(code) not in self._seen, code
            if is_new and owner(code.co_filename) == "user":
                self._stored |= _stored_names(code)
                names = sorted(names_of(code).mentioned)
                named = [module[name] for name in names if name in module]
                held += named
                members = [_member(value, name) for value in held for name in names]
                todo += [found for value in (*named, *members) if type(value) is not type for found in _code_of(value)]

    def have_stored(self, holder: Any, variable: str, key: Any, model: Iterable[CodeType]) -> bool:
        """Whether the change of `holder[key]` is theirs. `variable` is the model's name for the holder."""
        own = set[str]().union(*map(self._stored_by_model, model))
        if isinstance(key, str) and (key in own or key in self._stored):
            return key not in own
        return variable not in own and not self._stored.isdisjoint({variable, *self._aliases.get(id(holder), ())})

    def _stored_by_model(self, code: CodeType) -> set[str]:
        if id(code) not in self._by_model:
            self._by_model[id(code)] = _stored_names(code)
        return self._by_model[id(code)]


def _stored_names(code: CodeType) -> set[str]:
    stores = stores_of(code)
    return {*names_of(code).mentioned, *code.co_freevars} if stores is None else {chain[-1] for chain in stores}


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _attributes(value: Any) -> list[Any]:
    return [] if issubclass(type(value), (type, ModuleType)) else list((parts.attributes_of(value) or {}).values())


def _member(value: Any, name: str) -> Any:
    """Without running any of its code."""
    tables = [vars(value)] if issubclass(type(value), ModuleType) else map(vars, type(value).__mro__)
    return next((table[name] for table in tables if name in table), None)


def _code_of(value: Any) -> list[_Code]:
    if type(value) is MethodType:
        return _code_of(value.__func__)
    if issubclass(type(value), type):
        return [found for x in vars(value).values() if type(x) is FunctionType for found in _code_of(x)]
    return [(value.__code__, value.__globals__)] if type(value) is FunctionType else []
