"""Rewrites the bytecode of the model's functions, where Python gives a stand-in no say.

`len`, `int` and `float` must return plain numbers, `is` cannot be overloaded, and a handler catches errors that
only a stand-in caused. Patching `builtins` would reach all threads and all of torch, so each function that the
model enters is rewritten instead, and the run is made again. On plain values the new code does what the old did.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from bytecode import BinaryOp, Instr

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph._torch.frames import is_looping_builtin, line_from, model_frames, outward, owner
from stillgraph._torch.state.heap import Heap
from stillgraph._torch.state.watch import unwatched
from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.capture.comprehensions import append_to_box, branching_comprehensions, unboxed
from stillgraph.exporters.from_torch.capture.editing import edited
from stillgraph.exporters.from_torch.capture.entries import Abandoned
from stillgraph.exporters.from_torch.capture.flow import Flow, Mark, effect, flow_of, while_loops
from stillgraph.exporters.from_torch.capture.stack import function_of

_MOST_ATTEMPTS = 16
_BEFORE_A_CLOSURE = ("LOAD_CLOSURE", "LOAD_FAST", "BUILD_TUPLE")


class Rerun(Abandoned):
    """This run entered a function that has been rewritten since. No earlier run did."""


class Restart(Abandoned):
    """All runs so far may have gone otherwise."""


@dataclass(frozen=True)
class Filter:
    """`filter @ value` calls it: the one form of call that is the same in every version's bytecode."""

    function: Callable[[Any], Any]

    def __matmul__(self, value: Any) -> Any:
        return self.function(value)


@dataclass(frozen=True)
class Rewrites:
    globals: Mapping[int, Any]  # replacements, by the id of the original
    identity: Filter  # gets the pair of operands of `is`
    caught: Filter  # gets each exception that a handler gets
    extended: Filter  # gets the object whose `extend` gets a generator expression
    loop_entered: Filter  # gets the number of a `while` loop's line
    turn_begun: Filter  # likewise


class Redirector:
    def __init__(self, rewrites: Rewrites, heap: Heap, undo: contextlib.ExitStack) -> None:
        self._rewrites, self._heap, self._undo = rewrites, heap, undo
        self._new: dict[int, tuple[CodeType, CodeType]] = {}  # by the id of the old code
        self._pending: dict[int, tuple[CodeType, Any, SourceLine]] = {}  # with its function, and where that was called
        self._attempts: Counter[int] = Counter()
        self.edits: Counter[tuple[str, int]] = Counter()  # of running code, by its file and first line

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
        replaced = functools.cache(lambda code: _with_replaced(code, old, new))
        for function in {*running, *itertools.chain.from_iterable(self._heap.functions.values())}:
            if type(function) is FunctionType and any(part is old for part in _with_inner(function.__code__)):
                self._undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = replaced(function.__code__)
                self._new.update({id(part): (part, part) for part in _with_inner(function.__code__)})

    def apply(self) -> bool:
        """Gives the functions of all noted code their new code. Tells whether there was any."""
        pending, self._pending = self._pending, {}
        inner = {id(part) for code, _, _ in pending.values() for part in _with_inner(code)[1:]}
        for code, function, caller in pending.values():
            is_rewritten = self.rewrite_functions_of(code, [function] if function else gc.get_referrers(code))
            # `eval` makes a function for each call, and so may a function that is not rewritten itself.
            is_made_anew = (
                not is_rewritten
                or not code.co_flags & inspect.CO_OPTIMIZED
                or self._attempts[id(code)] > _MOST_ATTEMPTS
            )
            self._attempts[id(code)] += 1
            if is_made_anew and id(code) not in inner:
                self._give_up(code, caller)
        return bool(pending)

    def _give_up(self, code: CodeType, caller: SourceLine) -> None:
        if any(_tests_identity(part, place) for part in _with_inner(code) for place in range(len(flow_of(part).steps))):
            raise Refused(
                "This code uses `is`, and is made anew in each call, so the export cannot follow it.",
                "Make it a function, or replace its caller with a hook.",
                caller,
            )
        self._new.update({id(part): (part, part) for part in _with_inner(code)})

    def _rewritten(self, code: CodeType, variables: dict[str, Any]) -> CodeType:
        if id(code) not in self._new:
            new = self._translated(code, variables)
            self._new[id(code)], self._new[id(new)] = (code, new), (new, new)
        return self._new[id(code)][1]

    def _replacement(self, flow: Flow, place: int, variables: dict[str, Any]) -> Any:
        step = flow.steps[place]
        if step.opname != "LOAD_GLOBAL":
            return None
        original = variables.get(step.argval, getattr(builtins, step.argval, None))
        replacement = self._rewrites.globals.get(id(original))
        return replacement if replacement and (isinstance(original, ModuleType) or flow.is_callee(place)) else None

    def _translated(self, code: CodeType, variables: dict[str, Any]) -> CodeType:
        consts = [self._rewritten(c, variables) if isinstance(c, CodeType) else c for c in code.co_consts]
        if any(new is not old for new, old in zip(consts, code.co_consts, strict=True)):
            code = code.replace(co_consts=tuple(consts))
        edits = [self._edit(code, place, variables) for place in range(len(flow_of(code).steps))]
        loops = while_loops(code)
        for found in (comprehensions := branching_comprehensions(code)):
            box = ("COPY", flow_of(code).steps[found.append].argval + 1)
            edits[found.start] = [("BUILD_LIST", 0), ("BUILD_LIST", 1)]
            edits[found.append] = [box, ("BUILD_TUPLE", 2), *filtered(Filter(append_to_box)), ("POP_TOP",)]
        extensions = _extensions_by_generators(flow_of(code))
        if not any(edits) and not loops and not extensions:
            return code
        # What follows the step before a loop is passed on the way in only, since jumps lead past it.
        after = {loop.first - 1: _told(self._rewrites.loop_entered, loop.number) for loop in loops}
        for place in (place for place in after if flow_of(code).steps[place].opname == "NOP"):
            after[place].append(("NOP",))  # it may tell the loop's line
        before = {loop.body: _told(self._rewrites.turn_begun, loop.number) for loop in loops}
        before |= {found.end: filtered(Filter(unboxed)) for found in comprehensions}
        before |= {place: [*before.get(place, ()), *filtered(self._rewrites.extended)] for place in extensions}

        def edit(at: int, own: Instr) -> list[Any]:
            return [*before.get(at, ()), *(edits[at] or (own,)), *after.get(at, ())]

        return edited(code, edit).to_code()

    def _edit(self, code: CodeType, place: int, variables: dict[str, Any]) -> list[tuple[Any, ...]]:
        flow = flow_of(code)
        step = flow.steps[place]
        if (replacement := self._replacement(flow, place, variables)) is not None:
            load: list[tuple[Any, ...]] = [("LOAD_CONST", replacement)]
            null = [("PUSH_NULL",)] if (step.arg or 0) & 1 else []
            return [*load, *null] if sys.version_info >= (3, 13) else [*null, *load]
        if _tests_identity(code, place):
            return [("BUILD_TUPLE", 2), *filtered(self._rewrites.identity), *([("UNARY_NOT",)] if step.arg else [])]
        return [("PUSH_EXC_INFO",), *filtered(self._rewrites.caught)] if step.opname == "PUSH_EXC_INFO" else []


def filtered(function: Filter) -> list[tuple[Any, ...]]:
    return [("LOAD_CONST", function), ("SWAP", 2), ("BINARY_OP", BinaryOp.MATRIX_MULTIPLY)]


def _told(function: Filter, number: int) -> list[tuple[Any, ...]]:
    return [("LOAD_CONST", number), *filtered(function), ("POP_TOP",)]


def _tests_identity(code: CodeType, place: int) -> bool:
    steps = flow_of(code).steps
    return steps[place].opname == "IS_OP" and (steps[place - 1].opname, steps[place - 1].argval) != ("LOAD_CONST", None)


def _extensions_by_generators(flow: Flow) -> list[int]:
    """The places that load the method in `items.extend(x for x in xs)`."""
    found = []
    for place, step in enumerate(flow.steps):
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval == "extend" and effect(step) == 1:
            later = (x for x in flow.steps[place + 1 :] if not x.opname.startswith(_BEFORE_A_CLOSURE))
            if getattr(next(later).argval, "co_name", "") == "<genexpr>":
                found.append(place)
    return found


def _with_inner(code: CodeType) -> list[CodeType]:
    return [code, *(c for const in code.co_consts if isinstance(const, CodeType) for c in _with_inner(const))]


def _with_replaced(code: CodeType, old: CodeType, new: CodeType) -> CodeType:
    if code is old:
        return new
    if not any(part is old for part in _with_inner(code)):
        return code
    return code.replace(
        co_consts=tuple(_with_replaced(c, old, new) if type(c) is CodeType else c for c in code.co_consts)
    )


@contextlib.contextmanager
def redirecting(rewrites: Rewrites, heap: Heap) -> Iterator[Redirector]:
    with contextlib.ExitStack() as undo:
        yield Redirector(rewrites, heap, undo)


def apply_pending() -> None:
    if tracing.required().redirector.apply():
        raise Rerun


def may_be_edited(code: CodeType) -> bool:
    """The model's code, and those loops of ours that run between its frames."""
    source = owner(code.co_filename)
    is_own_iterator = source == "ours" and bool(code.co_flags & inspect.CO_GENERATOR)
    return source in ("user", "package") or is_own_iterator or is_looping_builtin(code.co_filename)


def edit_running(code: CodeType, edit: Callable[[CodeType], CodeType]) -> None:
    """Starts the capture again with the edited code. Returns where the code has stops, or keeps being made anew."""
    apply_pending()
    redirector, origin = tracing.required().redirector, (code.co_filename, code.co_firstlineno)
    has_stops = any(isinstance(const, Mark) for const in code.co_consts)
    if may_be_edited(code) and not has_stops and redirector.edits[origin] < _MOST_ATTEMPTS:
        redirector.edits[origin] += 1
        redirector.replace_running(code, edit(code))
        raise Restart


def request(names: Collection[str] = ()) -> None:
    """For torch's and Python's own functions, which are rewritten only when they need it (for one of `names`)."""
    apply_pending()
    redirector, frames = tracing.required().redirector, list(model_frames())
    if not frames or (names and set(names).isdisjoint(frames[0].f_code.co_names)):
        return
    with unwatched():
        if redirector.wants(frames[0].f_code, frames[0].f_globals):
            # A comprehension or inner function is made anew from the code of the function around it.
            for frame in frames:
                is_around = any(part is frames[0].f_code for part in _with_inner(frame.f_code))
                if is_around and redirector.wants(frame.f_code, frame.f_globals):
                    redirector.note(frame)
            redirector.apply()
            raise Restart
