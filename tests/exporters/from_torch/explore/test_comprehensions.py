"""Paths join between the items of a comprehension, so twenty branches in one stay far below `max_paths`."""

import pytest
import torch
from support import judge

G = torch.Generator().manual_seed(0)
SAMPLES = [(x,) for x in (*torch.randn(3, 20, 2, generator=G), -torch.ones(20, 2), torch.ones(20, 2) / 2)]


def filtered_numbers(x):
    return torch.tensor([place for place in range(len(x)) if x[place, 0] > 0], dtype=torch.long)


def filtered_rows(x):
    rows = [row * 2 for row in x if row[0] > 0 and row[1] < 1]
    return torch.stack(rows) if rows else x[:0]


def two_loops(x):
    return x[0] * len([1 for row in range(10) for column in range(2) if x[row, column] > 0])


def a_view_or_a_new_tensor(x):
    return torch.stack([x[place] if x[place, 0] > 0 else -x[place] for place in range(len(x))])


def one_inside_another(x):
    return torch.tensor([len([v for v in row if v > 0]) for row in x[:5] if row[0] > 0], dtype=torch.long)


def a_list_that_is_changed_later(x):
    kept = same = [place for place in range(8) if x[place, 0] > 0]
    same.append(9)
    return torch.tensor(kept) * (type(kept) is list)


@pytest.mark.parametrize(
    "model",
    [
        filtered_numbers,
        filtered_rows,
        two_loops,
        a_view_or_a_new_tensor,
        one_inside_another,
        a_list_that_is_changed_later,
    ],
)
def test_branches_in_a_comprehension_add_up(model, path):
    judge.check(model, SAMPLES, path)
