"""Tells whether a path that no run took to its end may leave state. After such a call the stream is lost."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

from stillgraph._base.lines import SourceLine
from stillgraph._heap.heap import Heap
from stillgraph._python.names import names_of
from stillgraph._python.origins import code_owner, module_owner
from stillgraph._python.stores import stores_of

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_CALLED_WITHOUT_A_NAME = ("forward", "__call__")


class UnfinishedPaths:
    """What the runs of one capture have shown of the paths that end early."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._lasting: dict[tuple[str, int], set[str]] = defaultdict(set)  # variables that held objects of the heap
        self._changed: dict[bool, set[str]] = {True: set(), False: set()}  # by whether the run came to its end

    def note_run(self, changed: Collection[str], error: BaseException | None) -> None:
        self._changed[error is None].update(changed)
        step = error.__traceback__ if error else None
        while step:
            frame, step = step.tb_frame, step.tb_next
            if id(frame.f_code) in self._heap.entered:
                self._lasting[_origin(frame.f_code)] |= {name for name, x in frame.f_locals.items() if x in self._heap}

    def may_leave_state(self, missing: Collection[SourceLine]) -> bool:
        """`missing` has the lines at which sides were left out. What those would do is read from their source."""
        if not all(map(_is_in_a_package, self._changed[False] - self._changed[True])):
            return True
        return bool(missing) and any(self._stores_beyond_the_call(*code) for code in self._code_around(missing))

    def _code_around(self, missing: Collection[SourceLine]) -> Iterator[tuple[CodeType, dict[str, Any], bool]]:
        """The user's code and that of those lines, and what they may call. Each tells whether it has ever run."""
        files, entered = {line.file for line in missing}, list(self._heap.entered.values())
        functions = {(line.file, line.function) for line in missing}
        names, seen = set(_CALLED_WITHOUT_A_NAME), {_origin(code) for code, _ in entered}
        for code, variables in entered:
            if code_owner(code, variables) == "user" or (code.co_filename, code.co_name) in functions:
                names |= names_of(code).read
                yield code, variables, True
        idle = [
            function
            for function, *_ in self._heap.functions.values()
            if code_owner(function.__code__, function.__globals__) == "user" or function.__code__.co_filename in files
        ]
        while called := [x for x in idle if x.__name__ in names and _origin(x.__code__) not in seen]:
            for function in called:
                seen.add(_origin(function.__code__))
                names |= names_of(function.__code__).read
                yield function.__code__, function.__globals__, False

    @functools.cached_property
    def _classes_in_use(self) -> set[str]:
        return {"", *(base.__qualname__ for kind in self._heap.classes() for base in kind.__mro__)}

    def _stores_beyond_the_call(self, code: CodeType, variables: dict[str, Any], has_run: bool) -> bool:
        stores = set() if code.co_name in _CONSTRUCTORS else stores_of(code)
        if stores is None:
            return True
        parameters = inspect.getargs(code).args
        lasting = {*({"self", "cls"} & {*parameters} if has_run else parameters)}
        if not has_run and _class_of(code) not in self._classes_in_use:
            lasting.discard("self")  # only an object that the call makes could have this method
        lasting |= self._lasting[_origin(code)]
        if any(_origin(x.__code__) == _origin(code) for x, *_ in self._heap.functions.values()):
            lasting |= {*code.co_freevars}
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for root, *steps in stores:
            is_global = root not in own and (steps or not issubclass(type(variables.get(root)), ModuleType))
            is_tally = not steps and has_run and root not in self._heap.read and root not in code.co_varnames
            if (root in lasting or is_global) and not is_tally:
                return True
        return False


def _class_of(code: CodeType) -> str:
    around = code.co_qualname.rpartition(".")[0]
    return "" if around.endswith("<locals>") else around


def _is_in_a_package(path: str) -> bool:
    """To word an error, packages fill caches of their own."""
    module = sys.modules.get(path.partition(".")[0])
    return "." in path and module is not None and module_owner(module) == "package"


def _origin(code: CodeType) -> tuple[str, int]:
    """It is the same for rewritten code."""
    return code.co_filename, code.co_firstlineno
