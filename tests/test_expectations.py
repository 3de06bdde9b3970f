"""The sweep and the conformance suite's `operators` fail when a case does worse than it is stored."""

import json

import pytest
from support import expectations

STORED = {"add": "right", "sort": "flagged", "eig": "refused", "rand": "no reference"}


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "expected.json").write_text(json.dumps({"source": "torch 1", "cases": STORED}))
    return file


@pytest.mark.parametrize(
    ("name", "word", "fails", "fails_on_another_release"),
    [
        ("add", "right", False, False),
        ("add", "flagged", True, True),
        ("add", "refused", True, True),
        ("add", "no reference", True, False),
        ("sort", "refused", True, True),
        ("eig", "refused", False, False),
        ("eig", "right", False, False),
        ("rand", "wrong", True, True),
        ("new", "refused", True, False),
        ("new", "wrong", True, True),
    ],
)
def test_a_case_may_not_do_worse(name, word, fails, fails_on_another_release, file):
    assert bool(expectations.judge(file, "torch 1", {name: word}, STORED)) == fails
    assert bool(expectations.judge(file, "torch 2", {name: word}, STORED)) == fails_on_another_release


def test_storing_keeps_what_was_not_run_and_nothing_wrong(file):
    faults = expectations.judge(file, "torch 2", {"eig": "right", "add": "wrong"}, ["add", "sort", "eig"], store=True)
    assert faults == ["add is wrong, and is expected to be right"]
    assert json.loads(file.read_text()) == {
        "source": "torch 2",
        "cases": {"add": "right", "eig": "right", "sort": "flagged"},
    }
