"""Rewrites the bytecode of the model's functions, where Python gives a stand-in no say.

`len`, `int` and `float` must return plain numbers, `is` cannot be overloaded, and a handler catches errors that
only a stand-in caused. Patching `builtins` would reach all threads and all of torch, so each function that the
model enters is rewritten instead, and the run is made again. On plain values the new code does what the old did.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from stillgraph._base import scoped
from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph._heap.heap import Heap
from stillgraph._heap.watch import unwatched
from stillgraph._python.editing import with_inner, with_replaced, with_tests_apart
from stillgraph._python.frames import function_of
from stillgraph._python.jumps import stops_of
from stillgraph._python.origins import is_looping_builtin, line_from, model_frames, outward, owner
from stillgraph._python.rewriting import Rewrites, rewritten, uses_is
from stillgraph.exporters.from_torch.control.restarts import Rerun, Restart, Topic, may_learn

_MOST_REWRITES = 16  # of one code object, whose functions are then taken to be made anew in each call


class Redirector:
    """Gives the model's functions new code for the time of one capture."""

    def __init__(self, rewrites: Rewrites, heap: Heap, undo: contextlib.ExitStack) -> None:
        self._rewrites, self._heap, self._undo = rewrites, heap, undo
        self._new: dict[int, tuple[CodeType, CodeType]] = {}  # by the id of the old code
        self._pending: dict[int, tuple[CodeType, Any, SourceLine]] = {}  # with its function, and where that was called
        self._attempts: Counter[int] = Counter()
        self.without_stops: dict[int, CodeType] = {}  # by the id of the code that has them

    def wants(self, code: CodeType, variables: dict[str, Any]) -> bool:
        return self._rewritten(code, variables) is not code

    def note(self, frame: FrameType) -> None:
        """It runs code that has a rewritten form, so this run does not count."""
        code = frame.f_code
        if self._new[id(code)][1] is not code:
            self._pending[id(code)] = code, function_of(frame), line_from(frame.f_back)

    def rewrite_functions_of(self, code: CodeType, others: Iterable[Any] = ()) -> bool:
        """Tells whether there were any."""
        known = (*self._heap.functions.get(id(code), ()), *others)
        functions = {function for function in known if type(function) is FunctionType and function.__code__ is code}
        for function in functions:
            self._undo.callback(setattr, function, "__code__", code)
            function.__code__ = self._new[id(code)][1]
        return bool(functions)

    def replace_running(self, old: CodeType, new: CodeType) -> None:
        """Also inside the running functions that make a function of `old`, as they do for a comprehension."""
        running = [function_of(frame) for frame in outward(sys._getframe())]
        replaced = functools.cache(lambda code: with_replaced(code, old, new))
        for function in {*running, *itertools.chain.from_iterable(self._heap.functions.values())}:
            if type(function) is FunctionType and any(part is old for part in with_inner(function.__code__)):
                self._undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = replaced(function.__code__)
                self._new.update({id(part): (part, part) for part in with_inner(function.__code__)})

    def apply(self) -> bool:
        """Gives the functions of all noted code their new code. Tells whether there was any."""
        pending, self._pending = self._pending, {}
        inner = {id(part) for code, _, _ in pending.values() for part in with_inner(code)[1:]}
        for code, function, caller in pending.values():
            is_rewritten = self.rewrite_functions_of(code, [function] if function else gc.get_referrers(code))
            # `eval` makes a function for each call, and so may a function that is not rewritten itself.
            is_made_anew = (
                not is_rewritten
                or not code.co_flags & inspect.CO_OPTIMIZED
                or self._attempts[id(code)] > _MOST_REWRITES
            )
            self._attempts[id(code)] += 1
            if is_made_anew and id(code) not in inner:
                self._give_up(code, caller)
        return bool(pending)

    def _give_up(self, code: CodeType, caller: SourceLine) -> None:
        if uses_is(code):
            raise Refused(
                "This code uses `is`, and is made anew in each call, so the export cannot follow it.",
                "Make it a function, or replace its caller with a hook.",
                caller,
            )
        self._new.update({id(part): (part, part) for part in with_inner(code)})

    def _rewritten(self, code: CodeType, variables: dict[str, Any]) -> CodeType:
        if id(code) not in self._new:
            consts = [self._rewritten(c, variables) if isinstance(c, CodeType) else c for c in code.co_consts]
            has_new_parts = any(new is not old for new, old in zip(consts, code.co_consts, strict=True))
            new = rewritten(code.replace(co_consts=tuple(consts)) if has_new_parts else code, variables, self._rewrites)
            self._new[id(code)], self._new[id(new)] = (code, new), (new, new)
        return self._new[id(code)][1]


@contextlib.contextmanager
def redirecting(rewrites: Rewrites, heap: Heap) -> Iterator[Redirector]:
    with contextlib.ExitStack() as undo:
        yield Redirector(rewrites, heap, undo)


def apply_pending() -> None:
    if scoped.get(Redirector).apply():
        raise Rerun("it has entered functions that had yet to be rewritten")


def may_be_edited(code: CodeType) -> bool:
    """The model's code, and those loops of ours that run between its frames."""
    source = owner(code.co_filename)
    is_own_iterator = source == "ours" and bool(code.co_flags & inspect.CO_GENERATOR)
    return source in ("user", "package") or is_own_iterator or is_looping_builtin(code.co_filename)


def edit_running(code: CodeType, edit: Callable[[CodeType], CodeType], topic: Topic, purpose: str) -> None:
    """Starts the capture again with the edited code. Returns if it cannot be edited, or the topic's budget is spent."""
    edit_all([code], edit, topic, purpose)


def edit_all(codes: list[CodeType], edit: Callable[[CodeType], CodeType], topic: Topic, purpose: str) -> None:
    apply_pending()
    redirector = scoped.get(Redirector)
    # Without its other edits a run only takes longer. For these, code gives up its stops, and may get them again.
    plain = redirector.without_stops if topic is Topic.NUMPY else {}
    codes = [code for code in codes if may_be_edited(code) and (id(code) in plain or not stops_of(code))]
    subject = (codes[0].co_filename, codes[0].co_firstlineno) if codes and topic is Topic.CODE else None
    if codes and may_learn(topic, subject):
        for code in sorted(codes, key=lambda code: -len(with_inner(code))):  # an outer one holds its inner ones
            redirector.replace_running(code, new := edit(plain.get(id(code), code)))
            if topic is Topic.STOPS:
                redirector.without_stops[id(new)] = with_tests_apart(code)
        names = ", ".join(code.co_qualname for code in codes)
        raise Restart(topic, f"{names} {'have' if codes[1:] else 'has'} been edited, {purpose}", subject)


def request(names: Collection[str] = ()) -> None:
    """For torch's and Python's own functions, which are rewritten only when they need it (for one of `names`)."""
    apply_pending()
    redirector, frames = scoped.get(Redirector), list(model_frames())
    if not frames or (names and set(names).isdisjoint(frames[0].f_code.co_names)):
        return
    with unwatched():
        if redirector.wants(frames[0].f_code, frames[0].f_globals):
            # A comprehension or inner function is made anew from the code of the function around it.
            for frame in frames:
                is_around = any(part is frames[0].f_code for part in with_inner(frame.f_code))
                if is_around and redirector.wants(frame.f_code, frame.f_globals):
                    redirector.note(frame)
            redirector.apply()
            code = frames[0].f_code
            raise Restart(Topic.CODE, f"{code.co_qualname} has been rewritten", (code.co_filename, code.co_firstlineno))
