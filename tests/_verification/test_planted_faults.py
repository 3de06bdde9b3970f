"""Files that are wrong in one way each. Every one must fail."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support.models import TinyDetector, images

import stillgraph


def changed(**edits):
    """The detector with its outputs edited."""

    def model(image):
        found = TinyDetector.forward(detector, image)
        return {name: edits.get(name, edits.get("all", lambda x: x))(column) for name, column in found.items()}

    detector = TinyDetector()
    return model


def at(place, edit):
    def apply(x):
        x = x.clone()
        x[place] = edit(x[place])
        return x

    return apply


def swapped(x):
    return torch.cat([x[:3], x[4:5], x[3:4], x[5:]])


def with_weight_changed():
    model = TinyDetector()
    model.head.weight.data[5, 0, 0, 0] += 0.01
    return model


def on_input(edit):
    model = TinyDetector()
    return lambda image: model(edit(image))


def without(name):
    model = TinyDetector()
    return lambda image: {key: value for key, value in model(image).items() if key != name}


def ghost_when_empty():
    model = TinyDetector()

    def haunted(image):
        found = model(image)
        return found if len(found["boxes"]) else {name: x.new_zeros(1, *x.shape[1:]) for name, x in found.items()}

    return haunted


WRONG_MODELS = {
    "a weight changed": with_weight_changed,
    "a box off by a pixel": lambda: changed(boxes=at((7, 2), lambda x: x + 1)),
    "a box off by a fiftieth of a pixel": lambda: changed(boxes=at((0, 0), lambda x: x + 0.02)),
    "all boxes scaled a little": lambda: changed(boxes=lambda x: x * 1.001),
    "x and y exchanged": lambda: changed(boxes=lambda x: x[:, [1, 0, 3, 2]]),
    "boxes rounded": lambda: changed(boxes=torch.round),
    "boxes through float16": lambda: changed(boxes=lambda x: x.half().float()),
    "a label changed": lambda: changed(labels=at(4, lambda x: (x + 1) % 3)),
    "labels counted from 1": lambda: changed(labels=lambda x: x + 1),
    "labels as int32": lambda: changed(labels=lambda x: x.int()),
    "a score a little off": lambda: changed(scores=at(-1, lambda x: x - 1e-3)),
    "a score NaN": lambda: changed(scores=at(2, lambda x: x * torch.nan)),
    "a coordinate infinite": lambda: changed(boxes=at((2, 3), lambda x: x + torch.inf)),
    "logits for scores": lambda: changed(scores=torch.logit),
    "an extra axis": lambda: changed(scores=lambda x: x[:, None]),
    "a duplicate row added": lambda: changed(all=lambda x: torch.cat([x[:3], x[2:]])),
    "a row replaced by its neighbour": lambda: changed(all=lambda x: torch.cat([x[:3], x[2:3], x[4:]])),
    "the last row lost": lambda: changed(all=lambda x: x[:-1]),
    "the first row lost": lambda: changed(all=lambda x: x[1:]),
    "no rows at all": lambda: changed(all=lambda x: x[:0]),
    "two rows exchanged": lambda: changed(all=swapped),
    "the order reversed": lambda: changed(all=lambda x: x.flip(0)),
    "boxes exchanged without their scores": lambda: changed(boxes=swapped),
    "another NMS threshold": lambda: TinyDetector(overlap=0.25),
    "no NMS": lambda: TinyDetector(overlap=1.0, most=64),
    "another score threshold": lambda: TinyDetector(threshold=0.72),
    "a lower cap": lambda: TinyDetector(most=20),
    "BGR for RGB": lambda: on_input(lambda x: x.flip(1)),
    "the image shifted": lambda: on_input(lambda x: x.roll(1, 3)),
    "wrong on bright images only": lambda: on_input(lambda x: x.clamp(max=1)),
    "wrong on empty images only": ghost_when_empty,
    "an output missing": lambda: without("labels"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", WRONG_MODELS)
def test_a_file_of_a_wrong_model(fault, path):
    stillgraph.export(WRONG_MODELS[fault](), images()[0], path, verify=False)
    assert stillgraph.verify(TinyDetector(), path, images()).verdict == "fail"


def edit_output(model, name, op_type, value=None):
    """Passes an output through one more node."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["before" if own == name else own for own in names]
    if value is not None:
        model.graph.initializer.append(numpy_helper.from_array(value, "value"))
    model.graph.node.append(helper.make_node(op_type, ["before", "value"][: 1 + (value is not None)], [name]))


def edit_manifest(model, edit):
    manifest = json.loads(model.metadata_props[0].value)
    edit(manifest)
    model.metadata_props[0].value = json.dumps(manifest)


WRONG_FILES = {
    "padding that is not zero": (
        lambda m: edit_output(m, "scores", "Max", np.float32([1e-9])),
        "padding is not zero",
    ),
    "a count too low": (lambda m: edit_output(m, "count", "Sub", np.int64([1])), "padding is not zero"),
    "a count too high": (
        lambda m: edit_output(m, "count", "Add", np.int64([1])),
        "count is outside|rows and eager",
    ),
    "a count beyond the capacity": (
        lambda m: edit_output(m, "count", "Add", np.int64([99])),
        "count is outside",
    ),
    "exact inverted": (lambda m: edit_output(m, "exact", "Not"), "contradicts"),
    "needed too high": (lambda m: edit_output(m, "needed", "Add", np.int64([999])), "contradicts"),
    "a manifest in another order": (lambda m: edit_manifest(m, lambda x: x["outputs"].reverse()), "int64"),
}


@pytest.mark.parametrize("fault", WRONG_FILES)
def test_a_damaged_file(fault, path):
    edit, message = WRONG_FILES[fault]
    stillgraph.export(TinyDetector(), images()[0], path)
    model = onnx.load(path)
    edit(model)
    onnx.save(model, path)
    with pytest.raises(AssertionError, match=f"FAIL.*({message})"):
        stillgraph.testing.assert_equivalent(TinyDetector(), path, images())


def test_a_manifest_for_other_outputs(path):
    stillgraph.export(TinyDetector(), images()[0], path)
    model = onnx.load(path)
    edit_manifest(model, lambda x: x["outputs"][0].update(name="b"))
    onnx.save(model, path)
    with pytest.raises(stillgraph.StillgraphError, match="the output 'b', which the graph lacks"):
        stillgraph.testing.assert_equivalent(TinyDetector(), path, images())


def test_exact_where_eager_raises(path):
    def guarded(x):
        assert x.sum() > 0
        return x

    stillgraph.export(lambda x: x + 0, (torch.ones(2),), path)
    assert "exact is true, but eager raises" in stillgraph.verify(guarded, path, [torch.ones(2)]).summary


def test_the_right_file_passes(path):
    stillgraph.export(TinyDetector(), images()[0], path)
    report = stillgraph.testing.assert_equivalent(TinyDetector(), path, images(), strict=True)
    assert [sample.status for sample in report.samples] == ["pass"] * 8
    assert 20 < report.outputs[0].shape[0] <= 40
