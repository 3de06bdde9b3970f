import os
import random

import pytest
import torch
from support import judge
from support.models import is_captured

import stillgraph


def summed(x, keep):
    return x[keep].sum(0)


def best(x, keep):
    return x[keep, 0].sort().values[:2]


def dump(model, path, folder):
    stillgraph.export(model, judge.filtered_samples()[0], path, dump=folder)
    return {name: (folder / name).read_text(encoding="utf-8") for name in sorted(os.listdir(folder))}


def test_a_file_for_each_pass_that_changed_the_graph(path, tmp_path):
    files = dump(summed, path, tmp_path / "new" / "passes")
    assert list(files) == ["00-capture.txt", "11-pad_sizes.txt", "runs.txt", "times.txt"]
    assert "nonzero" in files["00-capture.txt"] and "nonzero" not in files["11-pad_sizes.txt"]
    assert "# test_dump.py:13: return x[keep].sum(0)" in files["11-pad_sizes.txt"]
    times = {row.split()[0]: row for row in files["times.txt"].splitlines()[1:]}
    assert "unchanged" in times["06-expand_nms"] and " s " in times["11-pad_sizes"]
    assert [name for name, row in times.items() if "unchanged" not in row] == ["00-capture", "11-pad_sizes"]


def test_the_same_export_gives_the_same_graphs_and_the_same_file(path, tmp_path):
    first, second = (dump(best, path, tmp_path / name) | {"times.txt": ""} for name in "ab")
    dumped = path.read_bytes()
    stillgraph.export(best, judge.filtered_samples()[0], path)
    assert first == second and dumped == path.read_bytes()


def test_an_earlier_dump_goes_and_other_files_stay(path, tmp_path):
    folder = tmp_path / "passes"
    assert "07-fuse_filters.txt" in dump(best, path, folder)
    (folder / "notes.txt").write_text("mine")
    assert list(dump(summed, path, folder)) == [
        "00-capture.txt",
        "11-pad_sizes.txt",
        "notes.txt",
        "runs.txt",
        "times.txt",
    ]


@pytest.mark.parametrize("name", ["times.txt", "01-intro.txt"])
def test_a_file_of_the_user_is_not_replaced(name, path, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(stillgraph.StillgraphError, match=f"{name} is named like a dump's files"):
        dump(summed, path, tmp_path)
    with pytest.raises(stillgraph.StillgraphError, match="a dump needs a folder"):
        dump(summed, path, tmp_path / name)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("folder", [True, "", "model.onnx", "model.onnx/passes"])
def test_what_is_no_folder_for_it(folder, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with pytest.raises(stillgraph.StillgraphError, match="dump"):
        stillgraph.export(torch.sin, (torch.ones(2),), path, dump=folder)
    assert os.listdir() == []


def test_a_failed_export_leaves_its_dump(path, tmp_path):
    with pytest.raises(stillgraph.VerificationError):
        dump(lambda x, keep: x[keep] + is_captured(x), path, tmp_path / "passes")
    assert (tmp_path / "passes" / "11-pad_sizes.txt").exists() and not path.exists()


def test_with_the_decorator(path, tmp_path):
    with stillgraph.static_export(dump=tmp_path / "passes"):
        torch.onnx.export(torch.nn.ReLU(), (torch.randn(3),), path)
    assert "relu(%0)" in (tmp_path / "passes" / "00-capture.txt").read_text(encoding="utf-8")


def test_the_runs_tell_which_line_keeps_paths_apart_also_after_a_refusal(path, tmp_path):
    def model(x):
        order = sorted(range(3), key=lambda at: 1 if x[at] > 0 else 0)
        return x[order] * random.random() if x[0] < 0 and x[1] < 0 else x[order]

    with pytest.raises(stillgraph.StillgraphError, match="random numbers"):
        stillgraph.export(model, (torch.ones(3),), path, dump=tmp_path / "dump")
    runs, line = (tmp_path / "dump" / "runs.txt").read_text(), f"test_dump.py:{model.__code__.co_firstlineno + 1}"
    assert line in runs.splitlines()[2] and "paths cannot join, since" in runs.splitlines()[3]
    assert f"run 2, for the false side at {line}" in runs
