"""A loop on data is a limit, and its cost grows in step with its turns."""

import operator
import time

import pytest
import torch
from support import judge, ordinary
from support.models import is_captured
from torch import nn

import stillgraph
from stillgraph.exporters.from_torch.control import turns
from stillgraph.exporters.from_torch.explore import budget
from stillgraph.exporters.from_torch.run import Run

pytestmark = pytest.mark.slow
right = ordinary.Programs()


def halving(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def taking(count):
    return (torch.tensor([0.75 * 2.0**count]),)


def capacities(result):
    return [(c.site, c.capacity, c.origin) for c in result.capacities if c.site.startswith("turns")]


@pytest.fixture
def runs(monkeypatch):
    made, to_end = [], Run.to_end
    monkeypatch.setattr(Run, "to_end", lambda *args: made.append(1) or to_end(*args))
    return made


@pytest.mark.parametrize("name", ["turns", f"test_loops.py:{halving.__code__.co_firstlineno + 1}"])
def test_needed_tells_the_turns_and_more_than_the_capacity_clears_exact(name, path):
    result = judge.check(halving, [taking(n) for n in (2, 0, 1, 5, 6, 60)], path, may_flag=[4, 5], capacity={name: 5})
    assert capacities(result) == [("turns", 5, "user")]
    load = stillgraph.load(path, on_inexact="return")
    assert [load(taking(n)[0].numpy()).needed["turns"] for n in (0, 1, 5, 6, 60)] == [0, 1, 5, 6, 6]
    with pytest.raises(stillgraph.InexactError, match=r"needs more than 5 turns.* capacity=\{'turns': 20\}"):
        stillgraph.load(path)(taking(6)[0].numpy())


def test_the_capacity_comes_from_the_samples(path):
    assert capacities(stillgraph.export(halving, taking(2), path)) == [("turns", 32, "samples")]
    assert capacities(stillgraph.export(halving, taking(2), path, samples=[taking(10)], capacity=7)) == [
        ("turns", 40, "samples")
    ]
    assert capacities(stillgraph.export(halving, (torch.empty(1, device="meta"),), path)) == [("turns", 32, "floor")]


def test_a_counter_proves_the_bound(path):
    def model(x):
        turn = 0
        while turn < 50 and x.abs().max() > 1:
            x, turn = x / 2, turn + 1
        return x + turn

    assert capacities(judge.check(model, [taking(n) for n in (1, 0, 49, 50, 70)], path)) == [("turns", 50, "proven")]


def test_a_loop_whose_turns_are_fixed_is_no_limit(path):
    def model(x):
        place = 0
        while place < 3:
            x, place = x.roll(1) if x[0] > 0 else x + 1, place + 1
        return x

    assert capacities(judge.check(model, ordinary.SAMPLES, path)) == []


def test_an_example_that_needs_more_turns(path):
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)capacity, 3\. The example needs more.*while x.abs\(\)"):
        stillgraph.export(halving, taking(4), path, capacity={"turns": 3})
    with pytest.raises(stillgraph.VerificationError, match="needs more than 3 turns"):
        stillgraph.export(halving, taking(1), path, samples=[taking(4)], capacity={"turns": 3})


def test_a_side_on_which_eager_never_ends_is_flagged(path):
    def model(x):
        stuck = x[0] > 0
        while stuck:
            x = x + 1
        return x

    stillgraph.export(model, (-torch.ones(1),), path)
    assert [judge.File(path).run((torch.tensor([v]),))[1] for v in (-2.0, 2.0)] == [True, False]


def test_each_entry_of_an_inner_loop_has_the_whole_capacity(path):
    def model(x):
        return torch.stack([halving(value) for value in x])

    samples = [(torch.tensor(values),) for values in ([1.0, 3, 1], [7.0, 7, 7], [0.0, 9, 0])]
    judge.check(model, samples, path, may_flag=[2], capacity={"turns": 3})
    assert judge.File(path).outcome(model, samples[2]) == "flagged"


def to_the_roots(parents):
    while True:
        merged = torch.minimum(parents, parents.roll(1) + 1)
        while True:
            further = merged[merged]
            if torch.equal(further, merged):
                break
            merged = further
        if merged.equal(parents):
            return parents
        parents = merged


def test_nested_loops_take_few_runs_and_nodes_grow_in_step(path, runs):
    samples = [(torch.tensor(x),) for x in ([0, 0, 1, 2, 4, 4], [0] * 6, [0, 1, 2, 3, 4, 5], [0, 0, 2, 2, 3, 4])]
    small, large = (judge.check(to_the_roots, samples, path, capacity={"turns": n, "turns2": n}).nodes for n in (6, 12))
    assert large <= 4.4 * small and len(runs) <= 24


def test_a_filtered_list_that_indexes_itself(path):
    def model(x):
        places = torch.arange(len(x[x > 0])).roll(1)
        for _ in range(40):
            places = places[places]
        return places

    assert judge.check(model, ordinary.SAMPLES, path).nodes < 2000


@pytest.mark.parametrize(
    "test", ["torch.allclose(y, x, atol=0.1)", "y.allclose(x, 0, 0.1)", "not y.round().any().is_nonzero()"]
)
def test_a_loop_that_ends_on_a_comparison_takes_no_run_for_each_turn(test, path, runs):
    text = f"def model(x):\n while True:\n  y = x / 2\n  done = {test}\n  if done: return y\n  x = y"
    exec(compile(text, "m.py", "exec"), names := {"torch": torch})
    judge.check(names["model"], [taking(n) for n in (2, 0, 20)], path, capacity={"turns": 80})
    assert len(runs) <= 20


def test_the_budget_of_turns_names_the_loop(path, monkeypatch):
    monkeypatch.setattr(turns, "MAX_TURNS_IN_ALL", 40)
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)more than 40 turns.*while x.abs.*--capacity turns=N"):
        stillgraph.export(halving, taking(2), path)


def test_the_budget_of_nodes_names_the_loop(path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_NODES", 60)
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)more than 60 nodes.*while x.abs.*lower capacity"):
        stillgraph.export(halving, taking(2), path)


def test_the_budget_of_constants_spares_the_weights(path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_CONSTANT_BYTES", 1000)
    weight = torch.rand(64, 64) / 100

    def model(x, growth):
        scale = 1.0
        while x.norm() > 1:
            x, scale = x @ (weight * scale), scale * growth
        return x

    stillgraph.export(model, (torch.ones(1, 64), 1.0), path)
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)GiB of constants.*while x.norm"):
        stillgraph.export(model, (torch.ones(1, 64), 0.9), path)


def test_the_summary_prices_a_turn_and_the_weights_are_stored_once(path):
    layer = nn.Linear(64, 64)

    def model(x):
        while x.norm() > 1:
            x = layer(x)
        return x

    result = judge.check(model, [(torch.randn(1, 64),)], path, capacity={"turns": 20})
    assert result.macs == result.capacities[0].macs == 20 * 64 * 64 and "4.1e-06 a turn" in str(result)
    assert path.stat().st_size < 3 * layer.weight.nbytes


def breaking(count):
    def model(x):
        kept = []
        for turn in range(count):  # noqa: B007  (it is read after the loop)
            x = x * 0.9
            kept.append(x)
            if x.abs().max() < 0.1:
                break
        return torch.stack(kept) + turn

    return model


def test_ways_out_of_a_loop_take_no_run_each_and_nodes_grow_in_step(path, runs):
    samples = [(torch.full([4], v),) for v in (1.0, 0.0, 0.2, 1e9)]
    small, large = (judge.check(breaking(count), samples, path).nodes for count in (10, 100))
    assert large <= 12 * small and len(runs) <= 12


def test_layers_after_a_loop_are_there_once(path):
    head = nn.Linear(1, 50)
    result = judge.check(lambda x: head(halving(x)), [taking(n) for n in (2, 0, 9)], path, capacity={"turns": 9})
    assert result.macs == 50


def counting(x):
    count, ids, rows = 0, [], []
    for place, value in enumerate(x):
        if value > 0:
            count += 1
            ids.append(place)
            rows.append((x * count)[:2])
    return torch.tensor(ids, dtype=torch.long), torch.cat(rows) if rows else x[:0], x * count


def skipping_empty_images(x):
    found = [torch.zeros(0)] * len(x)
    for place, image in enumerate(x[:, None] * torch.tensor([1.0, 0.2])):
        kept = image[image > 0.3]
        if not len(kept):
            continue
        found[place] = kept * 2
    for boxes in found:
        boxes += 1
    return found


def painting(x):
    canvas, segments = torch.zeros(len(x)), []
    for place in range(len(x)):
        if x[place] > 0:
            segments.append({"id": len(segments) + 1, "score": x[place].item()})
            canvas[x > x[place]] = len(segments)
    return canvas, {"segments": segments}


@pytest.mark.parametrize("model", [counting, skipping_empty_images, painting])
def test_counters_and_lists_cost_a_run_for_each_branch(model, path, runs):
    samples = [(torch.randn(16) + shift,) for shift in (0, 0, 0, 0, 9, -9)]
    judge.check(model, samples, path)
    assert len(runs) <= 40


def test_a_time_limit_neither_parts_the_paths_nor_is_passed(path, runs):
    def model(x):
        started = time.time()
        for place in range(12):
            x = x.roll(1) + 0.25 if x[place % 6] > 0 else x * 1
            if time.time() - started > (0.01 if is_captured(x) else 60):
                break
        return x

    judge.check(model, ordinary.SAMPLES, path)
    assert len(runs) < 20


def test_a_time_limit_may_grow_with_a_free_batch(path):
    def model(x):
        started, limit, rows = time.time(), 60 + 0.05 * x.shape[0], []
        for row in x:
            rows.append(row * 2)
            if time.time() - started > limit:
                break
        return torch.stack(rows)

    stillgraph.export(model, (torch.randn(2, 3),), path, dynamic_batch=True)
    assert [item[0].tolist() for item in stillgraph.load(path)(torch.ones(5, 3).numpy())] == [[[2, 2, 2]]] * 5


def test_a_long_line_keeps_its_number(path):
    """Rewritten with a column past 127, it once gave a line table that was longer than the code."""
    source = f"def model(x):\n    n = {' ' * 130}len(x)\n    m = {' ' * 130}len(x)\n    return x[x > n - m]\n"
    exec(compile(source, "long.py", "exec"), names := {})
    result = stillgraph.export(names["model"], (torch.randn(4),), path)
    assert result.capacities[0].source == "long.py:4"


@right
def while_true_with_break(x):
    while True:
        x = x * 0.5
        if x.abs().max() < 0.4:
            break
    return x


@right
def while_with_continue_and_else(x):
    turn = 0
    while x.sum() < 9:
        x, turn = x + 0.5, turn + 1
        if turn % 2:
            continue
        if x[0] > 2.5:
            break
    else:
        x = -x
    return x + turn


@right
def while_on_a_flag(x):
    done = False
    while not done:
        x = x + 1
        done = bool(x.min() > 0) or x.max().item() > 5
    return x


@right
def a_range_of_starred_bounds(x):
    count = (x > 0).sum().item()
    print(*["positive:", count])
    return x * sum(range(*[1, count]))


@right
def continue_in_try(x):
    try:
        while x.abs().max() > 1:
            x = x / 2
            if x[0] > 0:
                continue
            x = x * 0.75
    finally:
        x = x + 1
    return x


@right
def while_in_try(x):
    try:
        while x.max() < 8:
            try:
                x = x * 1.5
                if x[0] > 3:
                    raise KeyError
            except KeyError:
                x = x + 1
    finally:
        x = x - 1
    return x


@right
def ranges_from_data(x):
    count = (x > 0).sum()
    for place in range(count):
        x = x + place
    for place in range(count.item(), 0, -2):
        x = x * 0.5 + place
    for place in range(1, int(count)):
        x = x + x[place]
    return x


@right
def range_that_is_not_only_looped_over(x):
    places = range(int((x > 0).sum()))
    return x + len(places) + sum(places) + sum(reversed(places))


@right
def tolist_of_a_tensor_that_the_loop_changes(x):
    kept = x[x > 0]
    for value in kept.tolist():
        kept += 1
        x = x + value
    return x, kept


@right
def tolist_by_way_of_map(x):
    for values in list(map(operator.methodcaller("tolist"), [x[x > 0]])):
        x = x + isinstance(values, list)
    return x


@right
def early_return_from_rows(x):
    for place, value in enumerate(x[x.abs() > 0.6]):
        if value < 0:
            return x * place
    return -x


@right
def variable_that_outlives_the_loop(x):
    for place in range(6):
        if x[place] < 0:
            break
    return x[place:]


@right
def iterator_that_outlives_the_loop(x):
    rest = iter(range(7))
    for place in rest:
        if x[place] < 0:
            break
    return x * next(rest)


@right
def generator_with_finally(x):
    seen = []

    def places():
        try:
            for place in range(6):
                yield place
        finally:
            seen.append(place)

    for place in places():
        if x[place] < 0:
            break
    return x * seen[0]


@right
def torchs_while_loop(x):
    return torch.while_loop(lambda x, n: x.sum() < 20, lambda x, n: (x + 1, n + 1), (x, torch.tensor(0)))


@right
def split_by_lengths_from_data(x):
    first = int((x > 0).sum())
    return torch.stack([piece.sum() for piece in x.split([first, 6 - first])])


@pytest.mark.parametrize("program", right)
def test_right(program, path):
    ordinary.assert_right(program, path)


@pytest.mark.parametrize("keeps_notes", [False, True])
def test_the_search_for_an_end_stops_early_where_none_can_come(keeps_notes, path, monkeypatch):
    def model(x):
        left, notes, shared = x.abs().sum(), [], []
        while left > 1:
            left = left * 0.5
            notes += [{"shared": shared}] * keeps_notes
        return left + len(notes)

    reached, admit = [], turns.LoopLimits.admit
    monkeypatch.setattr(turns.LoopLimits, "admit", lambda *given: reached.append(given[2]) or admit(*given))
    judge.check(model, [(torch.ones(9),), (torch.zeros(9),), (torch.full((9,), 1e5),)], path)
    assert max(reached) == (129 if keeps_notes else 33)
