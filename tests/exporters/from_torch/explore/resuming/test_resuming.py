"""One run takes both sides of a branch, and the second must not see what the first did."""

import collections
import contextlib
import dataclasses
import io
import weakref

import numpy as np
import pytest
import torch
from support import judge, ordinary

import stillgraph
from stillgraph.exporters.from_torch.explore.resuming.checkpoints import Checkpoint
from stillgraph.exporters.from_torch.run import Run

pytestmark = pytest.mark.slow
right, quick = ordinary.Programs(), ordinary.Programs()
TOTAL = 0


@dataclasses.dataclass
class Tally:
    hits: int = 0
    last: object = None


def level(value):
    if value > 1:
        return 3
    if value > 0:
        return value * 2
    return -1


@quick
def if_elif_else(x):
    out = x * 1
    for place, value in enumerate(x):
        if value > 1.5:
            out[place] = 7
        elif value > 0:
            out = out * 2
        else:
            out += 1
    return out


@quick
def returns_of_a_helper(x):
    total = x[0] * 0
    for value in x:
        total = total * 0.5 + bent(value)
    return total


def bent(value):
    if value > 1:
        return value.log()
    if value > 0:
        return value * 2
    return -value


@quick
def a_helper_that_steers_its_caller(x):
    total = x[0] * 0
    for value in x:
        total = total * 2 + (value if is_large(value) else -value * 3)
    return total


def is_large(value):
    return True if value > 1 else None


@quick
def a_function_that_an_index_picks(x):
    total = x[0] * 0
    for value in x:
        total = [torch.sin, torch.cos][int(value > 0)](total + value)
    return total


@quick
def in_a_generator(x):
    return x * sum(place for place, value in enumerate(x) if value > 0)


@quick
def over_listed_positions(x):
    total = x[0] * 0
    for place in (x > 0).nonzero()[:, 0].tolist():
        total = total * 0.5 + place
    return total


@quick
def over_numbered_rows_of_each_group(x):
    total = x[0] * 0
    for group in x.view(-1, 3):
        for place, value in enumerate(group[group > 0], start=1):
            total = total * 0.5 + place * value
    return total


@quick
def sides_that_differ_for_a_step(x):
    return torch.stack([value if value > 0 else value * 3 for value in x])


@right
def a_generator_whose_consumer_leaves(x):
    taken = []
    for place, value in enumerate(value * 2 for value in x[:3] if value > 0):
        taken.append(value + place)
        if value > 3:
            break
    return x + sum(taken)


@right
def a_generator_that_is_sent_values(x):
    def running():
        total = 0
        while True:
            value = yield total
            total += 2 if value > 0 else -1

    counter = running()
    next(counter)
    return x * sum([counter.send(value) for value in x[:3]])


@right
def a_helper_that_changes_its_callers_list(x):
    def moved(value, kept):
        kept.append(len(kept))
        return "far" if value > 0 else kept.pop()

    kept, total = [], 0
    for value in x[:3]:
        total = total * 3 + (2 if moved(value, kept) == "far" else len(kept))
    return x * total


@quick
def inside_with_and_try(x):
    out = x * 1
    with torch.no_grad():
        try:
            for value in x:
                out = out + 1 if value > 0 else out * 2
        finally:
            out = -out
    return out


@quick
def attributes_of_an_object(x):
    tally = Tally(last=x[0] * 1)
    for value in x:
        if value > 0:
            tally.hits += 1
            tally.last = value * tally.hits
    return tally.last + tally.hits


@quick
def in_a_comprehension(x):
    return torch.stack([value.sin() if value > 0 else value * 3 for value in x])


@right
def results_of_several_types(x):
    return sum(level(value) * (place + 1) for place, value in enumerate(x[:3])) + x


@right
def nested_breaks(x):
    count = 0
    for first in x[:3]:
        for second in x[:3]:
            if second < first:
                break
            count += 1
        else:
            count *= 2
            continue
        if first > 1:
            break
    return x + count


@right
def sides_that_leave_a_with(x):
    order = []

    @contextlib.contextmanager
    def noted(number):
        try:
            yield
        finally:
            order.append(number)

    for place in range(3):
        with noted(place):
            if x[place] > 0:
                continue
            order.append(9)
    return torch.tensor(order)


@right
def a_side_that_raises_and_is_caught(x):
    for place in range(3):
        try:
            if x[place] > 0:
                raise KeyError(place)
            x = x * 1.5
        except KeyError as error:
            x = x + error.args[0] * 0.125
    return x


@right
def a_side_that_takes_from_an_iterator(x):
    weights, pairs = iter([2, 3, 5, 7]), zip(range(9), "abcdefghi", strict=True)
    for value in x[:3].clone():
        x = x * next(weights) if value > 0 else x + next(pairs)[0]
    return x * next(weights) + next(pairs)[0]


@right
def a_side_that_steps_a_generator(x):
    closed = []

    def counting():
        try:
            yield from range(1, 9)
        finally:
            closed.append(1)

    numbers = counting()
    for value in x[:3].clone():
        if value > 0:
            x = x * next(numbers)
        else:
            numbers = counting()
    return x + len(closed)


@right
def a_side_that_writes_to_containers(x):
    queue, names, table, array = collections.deque([1], maxlen=2), {0}, {"a": 1}, np.ones(2)
    for place in range(3):
        if x[place] > 0:
            queue.append(place)
            names.add(place)
            array[place % 2] += 1
        else:
            table[place] = table.pop("a", 5)
    return x * sum(queue) + len(names) * sum(table.values()) + float(array @ [1, 3])


@right
def a_side_that_writes_through_a_view(x):
    table = torch.zeros(2, 3)
    row, column = table[0], table[:, 1]
    for place in range(3):
        if x[place] > 0:
            row += 1
        else:
            column.add_(x[place]).mul_(2)
    return table


@right
def a_side_that_changes_a_shape_in_place(x):
    y = x * 1
    for place in range(3):
        if x[place] > 0:
            y.unsqueeze_(0)
    return x + y.dim()


@right
def a_side_that_writes_to_a_stream(x):
    text = io.StringIO()
    for place in range(3):
        text.write("ab" if x[place] > 0 else "c")
    return x * len(text.getvalue())


@right
def a_side_that_sets_a_closure_and_a_global(x):
    global TOTAL
    TOTAL = scale = 1

    def double():
        nonlocal scale
        scale *= 2

    for place in range(3):
        if x[place] > 0:
            double()
        else:
            TOTAL += scale
    return x * scale + TOTAL


@right
def a_variable_that_one_side_binds(x):
    for place in range(3):
        if x[place] > 0:
            found = place + 1
    try:
        return x * found
    except UnboundLocalError:
        return -x


@right
def a_side_that_frees_an_object(x):
    freed = []

    class Token:
        def __del__(self):
            freed.append(1)

    tokens = [Token() for _ in range(3)]
    for place in range(3):
        if x[place] > 0:
            tokens.pop()
        x = x + len(freed) * 0.125
    return x


@right
def a_weak_reference_made_on_one_side(x):
    for place in range(3):
        kept = Tally()
        if x[place] > 0:
            watch, kept = weakref.ref(kept), None
            x = x * (2 if watch() is None else 3)
    return x


@right
def a_side_that_changes_a_mode(x):
    with torch.no_grad():
        for place in range(3):
            if x[place] > 0:
                torch.set_grad_enabled(not torch.is_grad_enabled())
        return x * (2 if torch.is_grad_enabled() else 3)


@right
def recursion(x, depth=0):
    if depth == 3:
        return x
    return recursion(x, depth + 1) * 2 if x[depth] > 0 else recursion(x, depth + 1) + 1


@pytest.mark.parametrize("program", right + quick)
def test_it_is_right(program, path):
    ordinary.assert_right(program, path)


@pytest.mark.parametrize("program", quick)
def test_the_runs_do_not_grow_with_the_branches(program, path, monkeypatch):
    runs, to_end = [], Run.to_end
    monkeypatch.setattr(Run, "to_end", lambda *args: runs.append(1) or to_end(*args))
    samples = [(torch.randn(60),) for _ in range(4)]
    stillgraph.export(program, samples[0], path, verify=False)
    assert {judge.File(path).outcome(program, sample) for sample in samples} == {"exact"}
    assert len(runs) < 30


@pytest.mark.parametrize("program", quick)
def test_no_result_rests_on_the_checkpoint(program, path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "restore", lambda *_: None)
    ordinary.assert_right(program, path)


def test_the_function_gets_its_code_back(path):
    code = if_elif_else.__code__
    stillgraph.export(if_elif_else, (torch.randn(12),), path)
    assert if_elif_else.__code__ is code
