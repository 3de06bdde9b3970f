"""Classes that hold columns, tables of ints, and subclasses of Tensor: none takes a path for each count.

PYTEST_DONT_REWRITE, so that the model's `assert` is Python's own.
"""

import pytest
import torch
from support import judge

SAMPLES = judge.filtered_samples(rows=300, counts=(120, 0, 1, 300))


class Columns:
    def __init__(self, **columns):
        self._columns = {}
        for name, column in columns.items():
            setattr(self, name, column)

    def __setattr__(self, name, column):
        if name.startswith("_"):
            return super().__setattr__(name, column)
        if len(self._columns):
            assert len(self) == len(column), f"Adding a column of {len(column)} to a table of {len(self)}"
        self._columns[name] = column

    def __getattr__(self, name):
        if name not in vars(self).get("_columns", ()):
            raise AttributeError(name)
        return self._columns[name]

    def __len__(self):
        return next(iter(self._columns.values())).__len__()

    def __getitem__(self, keep):
        return Columns(**{name: column[keep] for name, column in self._columns.items()})

    def __setitem__(self, name, column):
        setattr(self, name, -column if column.sum() < 0 else column)

    def __add__(self, other):
        return Columns(rows=torch.cat([self.rows, other.rows])) if other else self


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sub if func is torch.add else func, types, args, kwargs)

    def doubled(self):
        return self * 2


def filtered(x, keep):
    return Columns(rows=x, scores=x[:, 0])[keep]


def by_length(x, keep):
    return x.sum(0) / max(len(filtered(x, keep)), 1)


def by_truth(x, keep):
    found = filtered(x, keep)
    return found.rows.amax(0) if found and bool(found[found.scores > 0]) else x[0]


def by_checked_columns(x, keep):
    found = filtered(x, keep)
    found.other = x[x[:, 1] > 0]
    return found.other


def by_branches_in_protocols(x, keep):
    found = filtered(x, keep)
    for column in range(8):
        found[f"column{column}"] = found.rows[:, column % 4] - column / 10
    return found.column7, (found + found[found.scores > 1]).rows


def by_a_set(x, keep):
    return x[0] if int(keep.sum()) in {0, 120, 7} else x[1]


def by_a_dict_of_ints(x, keep):
    numbers, found = {}, x.new_zeros(())
    for label in (x[:12, 0].abs() * 2).long().clamp(0, 5).tolist():
        if label not in numbers:
            numbers[label] = int(found) % 7
        found = found * 0.5 + numbers[label] + 3
    return found


def by_a_legacy_constructor(x, keep):
    rows = x[keep]
    places = torch.Tensor(list(range(len(rows)))).long()
    return rows[places] * torch.FloatTensor([len(rows)]), torch.LongTensor([rows.shape[0], 2])


def by_a_subclass(x, keep):
    tagged = x[keep].as_subclass(Tagged)
    tagged.note = 3
    result = torch.add(tagged[1:].doubled(), tagged.note)
    return result.as_subclass(torch.Tensor) if type(result) is Tagged and isinstance(result, Tagged) else x


MODELS = [by_length, by_truth, by_branches_in_protocols, by_a_set, by_a_dict_of_ints, by_a_legacy_constructor]


@pytest.mark.parametrize("model", [*MODELS, by_checked_columns, by_a_subclass])
def test_right_within_few_paths(model, path):
    x, keep = SAMPLES[0]
    first = (x, x[:, 1] > 0) if model is by_checked_columns else (x, keep)
    result = judge.check(model, [first, *SAMPLES], path, max_paths=100)
    assert not [warning for warning in result.warnings if "not in the graph" in warning]


def test_a_check_inside_a_loop_costs_no_run_for_each_turn(path):
    def model(x):
        for row in range(40):
            if x[row].isnan().any() or x[row].isinf().any():
                raise ValueError(f"row {row} is not finite")
        return x * 2

    x = torch.randn(40, 3)
    samples = [(x,), (x.index_fill(0, torch.tensor([33]), torch.inf),)]
    assert not judge.check(model, samples, path, max_paths=4).warnings
