"""Twelve branches have 4,096 paths. Each of these models gets far fewer runs, and must be right on every sample."""

# ruff: noqa: C400, C417, RUF005

import collections

import onnx
import pytest
import torch
from support import judge

G = torch.Generator().manual_seed(0)
SAMPLES = [(x,) for x in (*torch.randn(4, 12, 2, generator=G), -torch.ones(12, 2), torch.ones(12, 2) / 2)]


def a_count(x):
    return x * sum(1 for row in x if row[0] > 0)


def a_sum_of_rows(x):
    return x + sum(row * 2 for row in x if row[0] > 0)


def two_lists_from_generators(x):
    places = list(place for place in range(6) if x[place, 0] > 0)
    rows = list(row * 2 for row in x[6:] if row[1] > 0)
    return torch.tensor(places, dtype=torch.long), torch.stack(rows) if rows else x[:0]


def a_tuple_from_a_generator(x):
    return torch.stack(tuple(row * 2 if row[0] > 0 else -row for row in x))


def extended_by_what_it_lacks(x):
    kept = [0]
    kept.extend(place % 5 for place in range(12) if x[place, 0] > 0 and place % 5 not in kept)
    return torch.tensor(kept)


def filtered(x):
    return torch.tensor(list(filter(lambda place: x[place, 0] > 0, range(12))), dtype=torch.long)


def mapped(x):
    return x * sum(map(lambda row: 2 if row[0] > 0 else 1, x))


def zipped(x):
    total = 0
    for place, weight in zip(range(12), (2 if row[0] > 0 else 1 for row in x), strict=True):
        total += place * weight
    return x * total


def the_best_by_a_key(x):
    return x[max(range(12), key=lambda place: x[place, 0])]


def the_least_of_those_that_pass(x):
    return x * min((row[1].item() for row in x if row[0] > 0), default=9.0)


def maxima_of_tensors(x):
    return torch.stack([max(row[0], row[1]) for row in x])


def a_longer_list_in_each_turn(x):
    tokens = [1]
    for place in range(12):
        if x[place, 0] > 0:
            tokens = tokens + [place]
    return torch.tensor(tokens)


def a_set_of_places(x):
    seen = set()
    for place in range(12):
        if place not in seen and x[place, 0] > 0:
            seen.add(place + 3)
    return x * len(seen)


def a_counter(x):
    totals = collections.Counter(above=0, below=0)
    for place in range(12):
        totals["above" if x[place, 0] > 0 else "below"] += 2**place
    return x * totals["above"] + totals["below"]


def greedy_decoding(x):
    tokens, previous = [], None
    for token in x.argmax(1).tolist():
        if token != previous:
            tokens.append(token)
        previous = token
    return torch.tensor(tokens)


def suppression_on_a_list(x):
    left, kept = list(x[:6]), []
    while left:
        kept.append(best := left.pop(0))
        left = [row for row in left if (row * best).sum() < 0.3]
    return torch.stack(kept)


def the_last_few(x):
    places = [0]
    for place in range(12):
        if x[place, 0] > 0:
            places.append(place)
        places = places[-3:]
    return torch.tensor(places)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.skipped, self.stats = 0, {"hits": 0}

    def forward(self, x):
        self.skipped, self.stats["hits"], self.kept, h = 0, 0, [], x[0]
        for place, row in enumerate(x):
            if row[0] < 0:
                self.skipped += 1
                continue
            self.stats["hits"] += place
            self.kept.append(row * 2)
            h = h.tanh() + row
        return h * self.skipped + self.stats["hits"], torch.stack(self.kept) if self.kept else x[:0]


@pytest.mark.parametrize(
    "model",
    [
        a_count,
        a_sum_of_rows,
        two_lists_from_generators,
        a_tuple_from_a_generator,
        extended_by_what_it_lacks,
        filtered,
        mapped,
        zipped,
        the_best_by_a_key,
        the_least_of_those_that_pass,
        maxima_of_tensors,
        a_longer_list_in_each_turn,
        a_set_of_places,
        a_counter,
        greedy_decoding,
        suppression_on_a_list,
        the_last_few,
        Counting(),
    ],
)
def test_branches_add_up(model, path):
    warnings = judge.check(model, SAMPLES, path, max_paths=60).warnings
    assert all(warning.startswith("no sample took") for warning in warnings)


def test_few_branches_are_not_merged_where_that_takes_more_paths(path):
    def model(x):
        return torch.tensor([*sorted([-place for place in range(5) if x[place, 0] > 0]), 1])

    assert not any("max_paths" in warning for warning in judge.check(model, SAMPLES, path, max_paths=50).warnings)


def test_paths_that_join_by_their_count_do_not_multiply_the_nodes(path):
    def model(x):
        h, marks = x[0], ""
        for row in x[:10]:
            if row[0] < 0:
                marks += "-"
            else:
                h = (h @ x[:2]).tanh() + row
        return h * len(marks)

    judge.check(model, SAMPLES, path)
    assert len(onnx.load(path).graph.node) < 1500


def test_a_built_in_that_is_not_called_stays_itself(path):
    def model(x):
        rows = list[torch.Tensor](x[:2])
        return {int: torch.neg, list: torch.abs}.get(type(rows), torch.exp)(x) + (int if len(rows) else float)(2.5)

    judge.check(model, SAMPLES[:1], path)


def test_text_that_passes_through_them_to_a_log_is_not_refused(path):
    def model(x):
        print(list(f"{v:.2f}" for v in x[0]), tuple(map(str, x[1])), ", ".join(map(lambda v: f"{v:.1f}", x[2])))
        return x + eval("sum(v for v in zip([1, 2]).__next__())")

    judge.check(model, SAMPLES[:1], path)
