"""A dict or a set keeps the hash of a key, so paths on which that differs must not join."""

import collections
import dataclasses
import enum
import functools
from fractions import Fraction

import pytest
import torch
from support import judge, ordinary

TEMPLATE = """
def model(x):
    label = int(x[:3].argmax())
    {store}
    for place in range(4):
        if x[place % 3] > place - 2:
            x, label = x + 0.125, label + 0
    return x + ({ask}) + label
"""
Pair = collections.namedtuple("Pair", "row column")
Side = enum.Enum("Side", "LEFT RIGHT")
SEEN = {}


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int


class Place:
    def __init__(self, row):
        self.row = row

    def __hash__(self):
        return hash(int(self.row) * 10 + 1)

    def __eq__(self, other):
        return bool(self.row == other.row)


ONLY = Place(0)
LIBRARIES = (functools, Fraction)  # for the programs
KEYS = [
    ("table = {label}", "(2 in table) + 2 * (1 in table)"),
    ("table = {label: 5}", "table.get(2, 1) + table.get(0, 3)"),
    ("table = {(1, label): 5}", "table.get((1, 2), 1)"),
    ("table = frozenset([Pair(label, 1)])", "Pair(1, 1) in table"),
    ("table = {(x[0] > 0).item(): 5}", "table.get(True, 1)"),
    ("table = collections.Counter([label, 1])", "table[1] + 3 * table[2]"),
    ("table = collections.OrderedDict({label: 5, 1: 7})", "len(table) + table.get(2, 0)"),
    ("SEEN.clear(); SEEN[label] = 5", "SEEN.get(1, 2)"),
    ("table = {Cell(label)}", "Cell(2) in table"),
    ("key = Cell([0, 1, 2][label]); table = {key}", "(Cell(2) in table) + 2 * (key in table)"),
    ("table = {Place(label)}", "Place(1) in table"),
    ("table = {Place(x[:3].argmax())}", "Place(1) in table"),
    ("ONLY.row = label; table = {ONLY}", "Place(1) in table"),
    ("table = {Fraction(label, 3)}", "Fraction(2, 3) in table"),
    ("twice = functools.cache(lambda n: [n * 2]); twice(label).append(1)", "len(twice(2))"),
    ("twice = functools.cache(lambda n: [n * 2]); twice(*[label]).append(1)", "len(twice(2))"),
    ("twice = functools.lru_cache(8)(lambda n: [n]); twice(1).append(1)", "len(twice(label))"),
    ("twice = functools.lru_cache(typed=True)(lambda n, m: [n]); twice(label, 1).append(1)", "len(twice(2, 1))"),
    ("twice = functools.cache(lambda n: [n * 2]); twice(n=label).append(1)", "len(twice(n=2))"),
]


@pytest.mark.parametrize(("store", "ask"), KEYS, ids=[store for store, _ in KEYS])
def test_a_key_from_the_data_is_found_after_later_branches(store, ask, path):
    exec(compile(TEMPLATE.format(store=store, ask=ask), "m.py", "exec"), names := dict(globals()))
    ordinary.assert_right(names["model"], path)


@pytest.mark.parametrize("call", ["next(map(twice, [label]))", "functools.partial(twice)(label)"])
def test_a_cache_that_gets_a_key_in_another_way(call, path):
    store = f"twice = functools.cache(lambda n: [n * 2]); {call}.append(1)"
    exec(compile(TEMPLATE.format(store=store, ask="len(twice(2))"), "m.py", "exec"), names := dict(globals()))
    ordinary.assert_declined(names["model"], path)


def test_keys_that_no_data_decides_let_paths_join(path):
    weights = {Side.LEFT: 2, Side.RIGHT: 3, ONLY: 0.5}

    def model(x):
        for value in x:
            x = x * weights[ONLY] + weights[Side.LEFT if value > 0 else Side.RIGHT]
        return x

    judge.check(model, [(torch.randn(12),) for _ in range(4)], path, max_paths=40)
