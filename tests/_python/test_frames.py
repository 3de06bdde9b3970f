"""What a running frame holds, read on the Python that runs the tests. They need no torch."""

import argparse
import contextlib
import dataclasses
import inspect
import sys
import types

import pytest

from stillgraph._base.errors import UsageError
from stillgraph._python import exits, origins, texts, versions
from stillgraph._python.callers import HiddenState, frame_states
from stillgraph._python.exits import leads_to_raise
from stillgraph._python.flow import flow_of
from stillgraph._python.frames import EMPTY, Frame, function_of, is_looped_over, is_only_looped_over, later_callees
from stillgraph._python.texts import ends_in_a_log


class Probe:
    """Looks at the frame that tests it, compares it, or makes text of it."""

    def __init__(self, look, answer=True):
        self.look, self.answer, self.seen = look, answer, []

    def __bool__(self):
        self.seen.append(self.look(sys._getframe()))
        return self.answer

    def __format__(self, spec):
        self.seen.append(self.look(sys._getframe()))
        return "text"

    def run(self, function, *args):
        origins.call_model(function, (self, *args), {})
        return self.seen


def caller(entry):
    return Frame.of(entry.f_back)


def objects(values):
    return [value for value in values if value is not EMPTY]


def test_this_python_is_in_the_table():
    assert versions.is_known()


def test_an_unknown_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    with pytest.raises(UsageError, match=r"CPython 3\.11 to 3\.15"):
        versions.require_known()


def test_the_operand_stack():
    left = object()
    assert Probe(lambda entry: caller(entry).waiting()).run(lambda p: (left, 7, 1 if p else 2)) == [[left, 7]]


def test_the_call_in_progress():
    def look(entry):
        frame = caller(entry)
        return frame.is_testing_truth, frame.callee(), frame.may_pass_only(entry.f_locals["self"])

    assert Probe(look).run(lambda p: bool(p)) == [(True, bool, True)]


def test_the_function_of_a_frame():
    def model(p):
        return not p

    assert Probe(lambda entry: function_of(entry.f_back)).run(model) == [model]


def test_a_variable_is_assigned():
    def model(p, x):
        return x if p else None

    probe = Probe(lambda entry: caller(entry).assign("x", "new"))
    assert origins.call_model(model, (probe, "old"), {}) == "new"


def test_only_live_variables_count():
    def model(p, dead, live):
        dead = dead + 1
        return live if p else live + 1

    assert Probe(lambda entry: frame_states(entry, None)[0].variables).run(model, 1, 2) == [{"live": 2}]


@pytest.mark.parametrize("make", [list, tuple, iter, lambda items: (item for item in items)])
def test_the_turns_of_a_for_are_different_states(make):
    def model(p, items):
        for _ in items:
            if p:
                pass

    def progress(entry):
        held = objects(frame_states(entry, None)[0].waiting)
        if isinstance(held[0], types.GeneratorType):
            return held[0].gi_frame.f_locals["item"]
        return held[1] if len(held) > 1 else held[0].__reduce__()[2]

    assert Probe(progress).run(model, make([1, 2, 3])) == [1, 2, 3]


def test_the_frames_of_a_generator_and_its_callers():
    def inner(p):
        yield 1 if p else 2

    def outer(p):
        yield from inner(p)

    def model(p):
        for value in outer(p):
            return value

    def names(entry):
        return [state.frame.frame.f_code.co_name for state in frame_states(entry, None)]

    assert Probe(names).run(model) == [["inner", "outer", "model"]]


def test_a_c_function_between_two_frames_hides_the_state():
    with pytest.raises(HiddenState, match="built-in function"):
        Probe(lambda entry: frame_states(entry, None)).run(lambda p: sorted([1], key=lambda _: 1 if p else 0))


def test_a_side_that_leaves_a_loop_drops_its_iterator():
    def model(p):
        for _ in [1, 2]:
            if p:
                break
        return 0

    def look(entry):
        leaving, staying = (exits.side_taken(entry.f_back, truth) for truth in (True, False))
        return leaving.is_exit, staying.is_exit, set(frame_states(entry, leaving)[0].waiting)

    assert Probe(look).run(model) == [(True, False, {None})]


def test_a_result_that_only_a_for_gets():
    seen = []

    def numbers():
        seen.append(is_looped_over(numbers, sys._getframe(1)))
        return ()

    for _ in numbers():
        pass
    list(numbers())
    assert seen == [True, False]


def say(message):
    print("model: " + message, file=sys.stderr)


def logs_in_a_loop(p):
    for name in ["a", "b"]:
        say(f"{name}: {p}")


def logs_after_a_short_circuit(p):
    text = f"{p}"
    is_loud = p.answer or p.seen
    print(text, is_loud)


@pytest.mark.parametrize(
    ("model", "is_logged"),
    [
        (lambda p: print(f"{p} rows"), True),
        (lambda p: say(f"{p}".upper()), True),
        (logs_in_a_loop, True),
        (logs_after_a_short_circuit, True),
        (lambda p: print(f"{p}" or "nothing"), False),
        (lambda p: len(f"{p}"), False),
        (lambda p: {"text": 1}[f"{p}"], False),
        (lambda p: 1 if f"{p}" == "text" else 2, False),
    ],
)
def test_where_text_goes(model, is_logged):
    assert set(Probe(lambda entry: ends_in_a_log(entry.f_back, (), is_result=False)).run(model)) == {is_logged}


def test_text_can_be_followed_through_any_function():
    todo, walked = [compile(inspect.getsource(x), "module", "exec") for x in (argparse, dataclasses, inspect)], 0
    while todo:
        code = todo.pop()
        todo += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        with contextlib.suppress(texts._Used):
            texts._Walk(flow_of(code), {}, (), 0).run(0, (), {"never read": texts._TEXT})
            walked += 1
    assert walked > 300


def test_whose_code_a_file_is(tmp_path):
    files = [pytest.__file__, types.__file__, origins.__file__, str(tmp_path / "site-packages-demo" / "model.py")]
    assert list(map(origins.owner, files)) == ["package", "python", "ours", "user"]


def _replace_waiting_ints(entry):
    frame = Frame.of(entry.f_back)
    for index, value in enumerate(frame.waiting()):
        if type(value) is int and frame.can_assign_waiting(index):
            frame.assign_waiting(index, value + 0.5)


def test_a_number_that_waits_on_the_stack_can_be_replaced():
    def counting(probe, large):
        total = large
        for _ in [1, 2]:
            try:
                raise KeyError
            except KeyError:  # the interpreter keeps ints of its own on the stack here
                total += 1 if probe else 0
        return total, large.to_bytes(4 if probe else 8, "big")

    large, probe = int("1000"), Probe(_replace_waiting_ints)
    references = sys.getrefcount(large)
    assert counting(probe, large) == (1002.5, b"\0\0\x03\xe8") and sys.getrefcount(large) == references


def test_a_result_that_only_loops_read():
    def cut():
        found.append(is_only_looped_over(cut, sys._getframe(1)))
        return [1]

    def caller():
        for _ in cut():
            pieces = cut()
        for _ in pieces:
            kept = cut()
        for _ in kept:
            pass
        return len(kept)

    found = []
    assert caller() == 1 and found == [True, True, False]


def test_a_test_that_leads_to_a_raise():
    def checked(p, kind=0):
        if p:
            if kind:
                raise TypeError(kind)
            raise ValueError(f"{kind}")

    def is_valid(p):
        for _ in range(1):  # noqa: SIM110
            if p:
                return False
        return True

    def by_a_helper(p):
        if not is_valid(p):
            raise ValueError

    def sometimes(p, kind=0):
        if p and kind:
            raise ValueError

    def look(entry):
        return leads_to_raise(entry.f_back, True), leads_to_raise(entry.f_back, False)

    class Untrue:
        def __bool__(self):
            found.append(look(sys._getframe()))
            return False

    found = []
    for model in (checked, by_a_helper, sometimes):
        model(Untrue())
    assert found == [(True, False), (True, False), (False, False)]


def test_the_callees_that_get_a_result():
    def inner():
        return found.extend(later_callees(inner, sys._getframe(1))) or ()

    found = []
    size = len(list(inner()))
    assert (size, found) == (0, [list, len])
