"""A toolchain that is missing, crashes or refuses. Small programs stand in for its Python."""

import os
import sys

import pytest
import torch

import stillgraph
from stillgraph._base import targets
from stillgraph._runtime.toolchains import catalogue
from stillgraph._tools.inspection import inspect_file


def negated(x):
    return -x


@pytest.fixture
def file(path, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    stillgraph.export(negated, (torch.ones(2),), path)
    yield path
    assert not [name for name in os.listdir(tmp_path / "scratch") if name.startswith("stillgraph-")]


def python_that(code, file, monkeypatch):
    program = file.with_name("python")
    program.write_text(f"#!{sys.executable}\nimport os, sys\n{code}")
    program.chmod(0o755)
    monkeypatch.setenv("STILLGRAPH_TRACT_PYTHON", str(program))


@pytest.mark.parametrize(("name", "way"), [("tract", r"stillgraph\[tract\]"), ("rknn", "STILLGRAPH_RKNN_PYTHON")])
def test_a_missing_one_gets_the_install_command(name, way, file, monkeypatch):
    monkeypatch.setattr(catalogue, "find_spec", lambda module: None)
    monkeypatch.delenv(catalogue.TOOLCHAINS[name].variable, raising=False)
    with pytest.raises(stillgraph.StillgraphError, match=way):
        stillgraph.load(file, provider=name)
    found = inspect_file(file, targets.named(name), needs_profile=False)
    assert found.is_fit and "not installed, so it was not asked" in found.text


def test_one_that_only_builds_points_to_inspect(file):
    with pytest.raises(stillgraph.StillgraphError, match="inspect --target tensorrt-rtx"):
        stillgraph.load(file, provider="tensorrt-rtx")


def test_a_variable_that_names_no_program(file, monkeypatch):
    monkeypatch.setenv("STILLGRAPH_TRACT_PYTHON", "nowhere/python")
    with pytest.raises(stillgraph.StillgraphError, match="STILLGRAPH_TRACT_PYTHON is nowhere/python"):
        stillgraph.load(file, provider="tract")


def test_a_crash_is_an_error_with_its_last_words(file, monkeypatch):
    python_that("print('bad tile', file=sys.stderr, flush=True); os.kill(os.getpid(), 9)", file, monkeypatch)
    with pytest.raises(stillgraph.StillgraphError, match=r"tract does not take.*status -9: bad tile"):
        stillgraph.load(file, provider="tract")
    assert not inspect_file(file, targets.named("tract"), needs_profile=False).is_fit


def test_a_refused_node_is_named_by_its_line(file, monkeypatch):
    python_that("""print('{"error": "no kernel for /Neg_1"}')""", file, monkeypatch)
    line = f"test_toolchain_process.py:{negated.__code__.co_firstlineno + 1}"
    with pytest.raises(stillgraph.StillgraphError, match=f"at {line}"):
        stillgraph.verify(negated, file, [(torch.ones(2),)], providers="tract")
