import contextlib
import copy
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import stillgraph
from stillgraph._tools.inspection import inspect_file

DATA = Path(__file__).parents[1] / "data"
GONE = object()
CALLS = {
    "manifest-1.onnx": np.float32([0.9, 0.1, 0.7, 0.2]),
    "manifest-1-int8.onnx": np.ones((1, 16), np.float32),
    "manifest-2.onnx": np.float32([1, 2]),
    "manifest-2-served.onnx": np.ones((2, 3), np.float32),
}


def with_text(source, text, path):
    model = onnx.load(source)
    model.metadata_props[0].value = text
    onnx.save(model, path)
    return path


def with_value(source, place, value, path):
    holder = manifest = json.loads(onnx.load(source).metadata_props[0].value)
    for key in place[:-1]:
        holder = holder[key]
    if value is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = copy.deepcopy(value)
    return with_text(source, json.dumps(manifest), path)


def places(value, above=()):
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, inner in entries:
        yield (*above, key)
        yield from places(inner, (*above, key))


@pytest.mark.filterwarnings("ignore:stillgraph.*its tier")
@pytest.mark.parametrize("name", CALLS)
def test_no_damage_gives_a_raw_error(name, path):
    for place in places(json.loads(onnx.load(DATA / name).metadata_props[0].value)):
        for value in (GONE, None, "nope", "", "needed", -1, 0.5, True, [], [None], {}):
            with contextlib.suppress(stillgraph.StillgraphError):
                run = stillgraph.load(with_value(DATA / name, place, value, path), on_inexact="return")
                for _ in range(2):
                    run(CALLS[name])


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("manifest-1", ["format"], GONE, "format is null, and not an integer"),
        ("manifest-1", ["outputs"], GONE, "outputs is missing"),
        ("manifest-1", ["outputs"], [], "does not tell what the output 'kept' is"),
        ("manifest-1", ["outputs", 0, "counts"], [None], "does not tell what the output 'count' is"),
        ("manifest-1", ["outputs", 0, "counts"], ["count", None], "has 1 axes and not 2"),
        ("manifest-1", ["outputs", 0, "counts"], ["kept"], "'kept', which is not int64"),
        ("manifest-1", ["exact"], "nope", "exact names the output 'nope', which the graph lacks"),
        ("manifest-1", ["limits"], [], "an entry for each limit"),
        ("manifest-1", ["limits", 0, "capacity"], "3", r'limits\[0\].capacity is "3", and not an integer'),
        ("manifest-1", ["inputs"], [{"name": "q", "counts": ["t"]}], "the input 'q', which the graph lacks"),
        ("manifest-1", ["image"], {"height": 3}, "image.width is missing"),
        ("manifest-1", ["image"], {"height": 3, "width": 0}, "no photo can be fitted"),
        ("manifest-1", ["batch"], "batch", "axes"),
        ("manifest-1-int8", ["precision", "logits"], [4], "a place that no output has"),
        ("manifest-2", ["noise", 0, "distribution"], "poisson", 'not "normal" or "uniform"'),
        ("manifest-2", ["noise", 0], GONE, "does not tell what the input 'noise_0' is"),
        ("manifest-2-served", ["reset"], GONE, "only one of state and reset"),
        ("manifest-2-served", ["batch_added"], GONE, "axes"),
    ],
)
def test_every_reader_names_the_damage(name, place, value, message, path):
    whole = DATA / f"{name}.onnx"
    with_value(whole, place, value, path)
    for read in (
        lambda: stillgraph.load(path),
        lambda: stillgraph.verify(DATA / "reference-1.zip", path),
        lambda: inspect_file(path, None, False),
    ):
        with pytest.raises(stillgraph.StillgraphError, match=f"manifest of .*model.onnx is damaged: .*({message})"):
            read()


@pytest.mark.parametrize("text", ["", "{", "[]", "null", "3", "[" * 100_000], ids=lambda text: text[:4])
def test_what_is_no_json_object(text, path):
    with pytest.raises(stillgraph.StillgraphError, match="is damaged: it is"):
        stillgraph.load(with_text(DATA / "manifest-1.onnx", text, path))


@pytest.mark.parametrize(("key", "value"), [("branches", ["a", "b", "c"]), ("sides_taken", "needed")])
def test_branches_that_the_graph_does_not_have(key, value, path):
    def model(x):
        return x + 1 if x.sum() > 0 else x * 2

    stillgraph.export(model, (torch.ones(2),), path)
    with pytest.raises(stillgraph.StillgraphError, match="sides_taken names"):
        stillgraph.verify(model, with_value(path, [key], value, path), [torch.ones(2)])


def test_an_output_that_was_added_for_debugging(path):
    model = onnx.load(DATA / "manifest-1.onnx")
    model.graph.output.add().name = model.graph.node[0].output[0]
    onnx.save(model, path)
    assert stillgraph.load(path)(CALLS["manifest-1.onnx"]).names == ["kept"]
