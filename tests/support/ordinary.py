"""Judges small programs on `x`, six floats whose first three take every combination of signs."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from support import judge

import stillgraph
from stillgraph.exporters.from_torch.explore.resuming import policy

SAMPLES = [(torch.tensor([a, 2 * b, 3 * c, -0.75, 0.5, 2.5]),) for a, b, c in itertools.product([1.0, -1.0], repeat=3)]
EXAMPLES = (2, 7)  # each export sees one of these alone; the last one resumes at once


def resuming_at_once(is_on=True):
    """A small program has all its paths before a run would begin to take both sides of a branch."""
    return mock.patch.object(policy, "_PLAIN_RUNS", 0 if is_on else policy._PLAIN_RUNS)


class Programs(list):
    """A decorator that collects functions, and classes of modules."""

    def __call__(self, program):
        self.append(pytest.param(program, id=program.__name__))
        return program


def _outcomes(program, example, path):
    model = program() if isinstance(program, type) else program
    with resuming_at_once(example == EXAMPLES[-1]):
        stillgraph.export(model, SAMPLES[example], path, verify=False)
    file, found = judge.File(path), set()
    for sample in SAMPLES:
        if isinstance(program, type):  # each sample is a first call; a function's globals cannot be copied
            file.reset()
        found.add(file.outcome(copy.deepcopy(model), sample))
    return found


def assert_right(program, path):
    for example in EXAMPLES:
        assert _outcomes(program, example, path) <= {"exact", "raises"}


def assert_declined(program, path):
    """It is refused with its line, or flagged somewhere and wrong nowhere."""
    for example in EXAMPLES:
        try:
            assert "flagged" in _outcomes(program, example, path)
        except stillgraph.StillgraphError as error:
            assert ".py:" in str(error) and "itself fails" not in str(error)
