"""A fault planted in each stage is traced to that stage, and to the user's line."""

import onnxsim
import pytest
import torch
from support import judge
from support.models import is_captured, random_boxes
from torchvision.ops import nms

import stillgraph
from stillgraph._runtime.providers import Session
from stillgraph._verification.references import eager
from stillgraph.exporters.to_onnx.builder import TRANSLATIONS
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.nms import suppression
from stillgraph.rewrites.padding import fuse_filters
from stillgraph.rewrites.padding.padder import RULES
from stillgraph.rewrites.padding.rules import producing


def model(x, keep):
    rows = x[keep].exp()
    total = rows.sum(0)
    return total.cos() * 2


def cause(path, model=model, **options):
    with pytest.raises(stillgraph.VerificationError) as caught:
        stillgraph.export(model, judge.filtered_samples()[0], path, **options)
    assert caught.value.report.verdict == "fail" and not path.exists()
    return str(caught.value).partition("\n\n")[0]


def test_in_the_capture(path):
    def two_faced(x, keep):
        shifted = x + (2 if is_captured(x) else 1)
        return shifted.cos()

    message = cause(path, two_faced)
    assert "in the capture" in message and "shifted = x + " in message


def test_in_the_padding(path, monkeypatch):
    monkeypatch.setitem(RULES, prims.REDUCE, lambda p, node: ops.reduce(p[node.inputs[0]], "sum", [0]))
    message = cause(path)
    assert "in the pass pad_sizes." in message and "total = rows.sum(0)" in message


def test_in_the_translation(path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, prims.COS, lambda g, node: g.op("Sin", g[node.inputs[0]]))
    message = cause(path)
    assert "in the translation" in message and "total.cos()" in message


def ranked(x):
    scores = x.sin()
    rows = x[scores.topk(2).indices]
    return rows.cos()


@pytest.mark.parametrize(
    ("is_cos_wrong", "said", "line"), [(False, "all but tie", "topk(2)"), (True, "in the translation", "rows.cos()")]
)
def test_a_near_tie_is_not_blamed_on_the_translation(is_cos_wrong, said, line, path, monkeypatch):
    """The runtime's sine is a little higher for larger values, and no replay explains the result."""
    monkeypatch.setattr(eager, "_replays", lambda *args, **options: iter(()))

    def tilted(g, node):
        x = g[node.inputs[0]]
        return g.op("Add", g.op("Sin", x), g.op("Mul", x, g.literal(2e-6, torch.float32)))

    monkeypatch.setitem(TRANSLATIONS, prims.SIN, tilted)
    if is_cos_wrong:
        monkeypatch.setitem(TRANSLATIONS, prims.COS, lambda g, node: g.op("Neg", g[node.inputs[0]]))
    with pytest.raises(stillgraph.VerificationError) as caught:
        stillgraph.export(ranked, (torch.tensor([1.5, 1.0, torch.pi - 0.999999, 0.0]),), path)
    message = str(caught.value).partition("\n\n")[0]
    assert said in message and line in message


def test_in_the_simplifier(path, monkeypatch):
    def careless(proto, **options):
        next(node for node in proto.graph.node if node.op_type == "Exp").op_type = "Abs"
        return proto, True

    monkeypatch.setattr(onnxsim, "simplify", careless)
    message = cause(path)
    assert "in the simplifier" in message and "/Exp_1" in message and "x[keep].exp()" in message


def test_a_simplifier_that_crashes_is_a_warning(path, monkeypatch):
    monkeypatch.setattr(onnxsim, "simplify", lambda *args, **options: 1 / 0)
    assert "not simplified" in judge.check(model, judge.filtered_samples(), path).warnings[0]


@pytest.mark.gpu
def test_in_the_provider(path, monkeypatch):
    run = Session.run_batch

    def skewed(session, feeds, **options):
        is_hit = lambda name: session.provider != "cpu" and name.startswith(("/Cos", "output"))  # noqa: E731
        return {name: value + 1 if is_hit(name) else value for name, value in run(session, feeds, **options).items()}

    monkeypatch.setattr(Session, "run_batch", skewed)
    message = cause(path, providers=["cpu", "gpu"])
    assert "in the provider" in message and "total.cos()" in message


def with_nms(boxes, scores):
    kept = scores > 0.2
    return boxes[kept][nms(boxes[kept], scores[kept], 0.3)[:5]]


@pytest.mark.parametrize(
    ("module", "name", "broken", "blamed"),
    [
        (suppression, "_rounded_down", lambda threshold: 2.0, "expand_nms"),
        (fuse_filters._Fusion, "_taken", lambda self, x, index: ops.gather(x, ops.div(index, 2), 0), "fuse_filters"),
        (producing, "first_places", lambda marks, k, target: ops.iota(k), "pad_sizes"),
    ],
)
def test_in_one_of_the_passes_around_an_nms(module, name, broken, blamed, path, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(stillgraph.VerificationError, match=rf"The fault is in the pass {blamed}\."):
        stillgraph.export(with_nms, (random_boxes(30, 20.0), torch.rand(30)), path)
