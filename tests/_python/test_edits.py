"""Edited code does what the original does, and reports what it is to. These tests need no torch."""

import ast
import contextlib
import difflib
import sys
import textwrap
import types

import pytest

from stillgraph._python import looping_builtins
from stillgraph._python.editing import Filter, with_callee_filtered, with_inner, with_operand_filtered, with_tests_apart
from stillgraph._python.flow import flow_of, while_loops
from stillgraph._python.frames import Frame
from stillgraph._python.jumps import Stop, can_have_stops, jump_from, stops_of, with_stops
from stillgraph._python.names import names_of
from stillgraph._python.rewriting import Rewrites, rewritten, uses_is


def reporting(log):
    def noting(name, result=lambda value: value):
        return Filter(lambda value: (log.append(name), result(value))[1])

    replacements = {id(len): lambda value: (log.append("len"), len(value))[1]}
    identity = noting("is", lambda pair: pair[0] is pair[1])
    return Rewrites(replacements, identity, noting("caught"), noting("extend"), noting("while"), noting("turn"))


class Passed(Stop):
    def __bool__(self):
        return False


def with_code(function, code):
    return types.FunctionType(code, function.__globals__, argdefs=function.__defaults__, closure=function.__closure__)


def fully_edited(code, variables, log):
    consts = (fully_edited(c, variables, log) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    code = rewritten(code.replace(co_consts=tuple(consts)), variables, reporting(log))
    return with_stops(with_tests_apart(code), Passed) if can_have_stops(code) else code


def counting_down(n):
    while n > 0:
        n -= 1
        if n == 1:
            continue
    return n


def until_a_break(n):
    while True:
        if n == 0:
            break
        n -= 1
    return n


def comparing(n):
    return n is None, n is not comparing, len([n])


def catching(n):
    with contextlib.nullcontext():
        try:
            return 1 // (n - 3)
        except ZeroDivisionError:
            return "caught"


def collecting(n):
    found = [(a, b) for a in range(n) if a for b in [1, 2] if a != b]
    found.extend(a for a in range(n))
    return found


@pytest.mark.parametrize(
    ("function", "reports"),
    [
        (counting_down, ["while", "turn", "turn", "turn"]),
        (until_a_break, ["while", "turn", "turn", "turn", "turn"]),
        (comparing, ["is", "len"]),
        (catching, ["caught"]),
        (collecting, ["extend"]),
    ],
)
def test_what_rewritten_code_reports(function, reports):
    edited = with_code(function, fully_edited(function.__code__, globals(), log := []))
    assert edited(3) == function(3) and log == reports


def test_a_comprehension_that_branches_builds_its_list_in_a_box():
    code = fully_edited(collecting.__code__, globals(), [])
    filters = [const for part in with_inner(code) for const in part.co_consts if isinstance(const, Filter)]
    assert {"append_to_box", "unboxed"} <= {own.function.__name__ for own in filters}


def test_a_loop_is_known_by_its_line():
    for function in (counting_down, until_a_break):
        assert [loop.number for loop in while_loops(function.__code__)] == [function.__code__.co_firstlineno + 1]


def test_only_is_on_something_but_none_needs_rewriting():
    assert uses_is(comparing.__code__) and not uses_is((lambda x: x is None).__code__)


@pytest.mark.parametrize(
    ("module", "use"),
    [
        (difflib, lambda m: list(m.ndiff(["one two", "three", "four"], ["one too", "four", "five"]))),
        (textwrap, lambda m: m.wrap("a long-winded sentence of words " * 5, 17, max_lines=4)),
        (ast, lambda m: m.dump(m.parse("x = [a for a in b if a is not None]"), indent=1)),
    ],
)
def test_a_whole_module_of_the_library_works_as_before(module, use):
    with open(module.__file__, encoding="utf-8") as file:
        code = compile(file.read(), module.__file__, "exec")
    assert all(flow_of(part).depths for part in with_inner(code))
    edited = types.ModuleType(module.__name__)
    exec(fully_edited(code, vars(module), log := []), vars(edited))
    assert use(edited) == use(module) and log


@pytest.mark.parametrize(
    "model",
    [lambda x: max(1, x), lambda x: max([1, x], default=0), lambda x: max(*[1, x]), lambda x: max([1, x], **{})],
)
def test_a_callee_is_filtered(model):
    instructions = flow_of(model.__code__).instructions
    call = max(at for at, x in enumerate(instructions) if x.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
    assert with_code(model, with_callee_filtered(model.__code__, call, {max: min}.get))(-5) == -5


def test_a_method_is_filtered_with_its_object():
    def model(text):
        return text.split("," if text else ";", maxsplit=len(text.strip()))

    call = max(at for at, x in enumerate(flow_of(model.__code__).instructions) if x.opname in ("CALL", "CALL_KW"))
    filtered = with_callee_filtered(model.__code__, call, lambda method: method.__self__.upper().split)
    assert with_code(model, filtered)("a,b") == ["A", "B"]


def test_an_operand_is_filtered():
    def model(x):
        return x in [x + 1]

    index = next(at for at, x in enumerate(flow_of(model.__code__).instructions) if x.opname == "CONTAINS_OP")
    assert with_code(model, with_operand_filtered(model.__code__, index, lambda items: [3]))(3)


def test_a_frame_jumps_back_to_the_other_side():
    def model(flags, log):
        for flag in flags:
            if flag:
                log.append("true")
            else:
                log.append("false")
            log.append("after")
        return log

    class BothSides(Stop):
        """After the first side, it goes to the other."""

        def __bool__(self):
            frame = Frame.of(sys._getframe(1))
            if log != ["true"]:
                return False
            other = max(index for index in stops if index < self.index)
            jumps.append(jump_from(frame, stops[other], frame.waiting()))
            log.append("jump")
            return True

        def next_jump(self):
            return jumps[-1]

    code, log, jumps = with_stops(model.__code__, BothSides), [], []
    stops = stops_of(code)
    assert with_code(model, code)([True], log)[-3:] == ["jump", "false", "after"]


def test_a_name_that_is_only_added_to_is_not_read():
    def model(self):
        self.calls += 1
        self.log.append(self.gain)

    assert names_of(model.__code__).read & {"calls", "log", "gain"} == {"gain"}


def test_the_twin_of_sum_rounds_as_this_python_does():
    values = [0.1] * 10 + [1e100, 1.0, -1e100]
    assert looping_builtins.REPLACEMENTS[sum](value for value in values) == sum(values)
