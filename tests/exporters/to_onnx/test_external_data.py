import contextlib
import itertools
import os
import shutil

import onnx
import pytest
import torch
from support import judge
from torch import nn

import stillgraph
from stillgraph._tools.diff import first_difference
from stillgraph._tools.inspection import inspect_file

X = (torch.ones(1, 64),)


def exported(path):
    model = nn.Linear(64, 64)
    stillgraph.export(model, X, path, external_data=True)
    return model


def assert_opens(model, path, twin):
    assert stillgraph.load(path)(*X).exact and stillgraph.verify(model, path, [X]).passed
    assert first_difference(path, twin) is None and inspect_file(path, None, needs_profile=True).is_fit


def test_the_name_is_always_the_same_and_another_exports_weights_are_refused(path, tmp_path):
    exported(path)
    shutil.copy(path, tmp_path / "kept.onnx")
    for _ in range(2):
        model = exported(path)
        assert sorted(os.listdir(tmp_path)) == ["kept.onnx", "model.onnx", "model.onnx.data"]
        assert judge.File(path).outcome(model, X) == "exact"
        for read in (stillgraph.load, lambda file: first_difference(file, path)):
            with pytest.raises(stillgraph.StillgraphError, match="weights of another export"):
                read(tmp_path / "kept.onnx")


def test_the_path_holds_a_whole_model_at_every_step(path, monkeypatch):
    """Each rename is interrupted in turn. How many there are depends on onnx-ir's release."""
    replace, second = os.replace, nn.Linear(64, 64)
    for done in itertools.count():
        first, steps = exported(path), itertools.count()

        def interrupted(*paths, done=done, steps=steps):
            if next(steps) == done:
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            stillgraph.export(second, X, path, external_data=True)
            break
        assert any(stillgraph.verify(model, path, [X], derive=False).passed for model in (first, second))
    assert done >= 4 and stillgraph.verify(second, path, [X], derive=False).passed


def test_an_export_through_a_link(tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "latest.onnx").symlink_to("store/v2.onnx")
    assert_opens(exported(link), link, tmp_path / "store" / "v2.onnx")
    assert link.is_symlink() and sorted(os.listdir(tmp_path / "store")) == ["v2.onnx", "v2.onnx.data"]


@pytest.mark.parametrize("linked", [["model.onnx.data"], ["model.onnx", "model.onnx.data"]])
def test_files_that_are_links_into_a_store(linked, path, tmp_path):
    model = exported(path)
    stillgraph.export(model, X, tmp_path / "whole.onnx")
    for number, name in enumerate(linked):
        (store := tmp_path / f"store{number}").mkdir()
        (tmp_path / name).symlink_to(shutil.move(tmp_path / name, store / "blob"))
    assert_opens(model, path, tmp_path / "whole.onnx")


def test_weights_that_are_missing_or_outside_the_folder(path):
    exported(path)
    os.remove(f"{path}.data")
    with pytest.raises(stillgraph.StillgraphError, match="Copy both files"):
        stillgraph.load(path)
    model = onnx.load(path, load_external_data=False)
    next(t for t in model.graph.initializer if t.external_data).external_data[0].value = "../other.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(stillgraph.StillgraphError, match="outside its folder"):
        stillgraph.load(path)
