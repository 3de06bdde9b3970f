"""The list of passes, what a target adds to it, and how a broken pass is found."""

import re
import sys
import types

import onnx
import pytest
import torch
from support import judge
from support.sources import ROOT

import stillgraph
from stillgraph._base import targets
from stillgraph.rewrites import pipeline
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import make
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.ir.verifier import IllFormed
from stillgraph.rewrites.passes import graph_pass


def model(x, keep):
    rows = x[keep].exp()
    return rows.sum(0).cos()


def install(monkeypatch, name, **contents):
    module = types.ModuleType(f"stillgraph.rewrites.optimize.{name}")
    vars(module).update(contents)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return f"optimize.{name}"


def add_pass(monkeypatch, after, stage, replace):
    """One named `careless`, which changes each `exp`."""

    @graph_pass(requires=stage)
    def careless(program, context):
        return program.transformed(lambda node: replace(node) if node.op is prims.EXP else node)

    listed = list(pipeline.PIPELINE)
    listed.insert(listed.index(after) + 1, install(monkeypatch, "careless", careless=careless))
    monkeypatch.setattr(pipeline, "PIPELINE", listed)


@pytest.mark.parametrize("target", [targets.ANY_RUNTIME, *targets.TARGETS.values()], ids=lambda target: target.name)
def test_each_pass_gets_the_stage_that_it_requires(target):
    passes = pipeline.passes_for(target)
    assert len(passes) == len(pipeline.PIPELINE) + len(target.passes) + len(pipeline.LAST)
    assert passes[-1].name == "probe_runtime"
    assert [Stage.CAPTURED, *(each.ensures for each in passes)] == [*(each.requires for each in passes), Stage.STATIC]


def test_a_targets_pass_runs_last_in_its_stage():
    names = [
        each.name
        for each in pipeline.passes_for(targets.Target("t", (), ("legalize.use_int32", "legalize.keep_tails")))
    ]
    assert names[names.index("pad_sizes") - 1] == "keep_tails" and names[-len(pipeline.LAST) - 1] == "use_int32"


def test_a_pass_in_the_wrong_place(path, monkeypatch):
    add_pass(monkeypatch, "padding.fuse_filters", Stage.STATIC, lambda node: node)
    with pytest.raises(
        IllFormed, match="careless requires a graph that is static, and after fuse_filters it is without"
    ):
        stillgraph.export(model, judge.filtered_samples()[0], path)


@pytest.mark.parametrize(
    ("replace", "problem"),
    [
        (lambda node: make(prims.ADD, [node, ops.cast(node, torch.int64)], node.shape, node.dtype), "is ill-typed"),
        (lambda node: make(prims.RESHAPE, [ops.narrow(node, 0, 0, 3)], node.shape, node.dtype), "is ill-shaped"),
        (lambda node: ops.gather(node, ops.nonzero(ops.lt(ops.pick(node, 1, 0), 9)), 0), "is nonzero, which cannot"),
    ],
)
def test_the_verifier_names_a_broken_pass_and_the_node(replace, problem, path, monkeypatch):
    add_pass(monkeypatch, "optimize.split_topk", Stage.STATIC, replace)
    with pytest.raises(IllFormed, match=rf"(?s)After the pass careless, %\d+ {problem}.*rows = x\[keep\].exp\(\)"):
        stillgraph.export(model, judge.filtered_samples()[0], path)


@pytest.mark.parametrize(
    ("after", "stage"),
    [
        ("nms.expand_nms", Stage.WITHOUT_NMS),
        ("padding.merge_pyramids", Stage.WITHOUT_NMS),
        ("padding.pad_sizes", Stage.STATIC),
        ("legalize.keep_integers_exact", Stage.STATIC),
    ],
)
def test_a_failed_check_names_the_pass_that_changed_the_values(after, stage, path, monkeypatch):
    monkeypatch.delenv("STILLGRAPH_VERIFY_PASSES")
    add_pass(monkeypatch, after, stage, lambda node: ops.add(node, 1))
    with pytest.raises(stillgraph.VerificationError, match=r"(?s)in the pass careless\. .*rows = x\[keep\].exp\(\)"):
        stillgraph.export(model, judge.filtered_samples()[0], path)


def test_an_error_in_a_pass_tells_which(path, monkeypatch):
    add_pass(monkeypatch, "optimize.split_topk", Stage.STATIC, lambda node: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        stillgraph.export(model, judge.filtered_samples()[0], path)
    assert caught.value.__notes__ == ["This was in the pass careless."]


def test_a_target_whose_limit_no_pass_keeps(path, monkeypatch):
    monkeypatch.setitem(targets.TARGETS, "forgetful", targets.Target("forgetful", (), max_topk=2))
    with pytest.raises(IllFormed, match="is not legal for forgetful"):
        stillgraph.export(lambda x: x.topk(3).values, (torch.randn(9),), path, target="forgetful")


def documented(heading):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    return re.search(r"(?s)```python\n(.*?)```", page.partition(f"### {heading}\n")[2])[1]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_pass_in_the_docs(path, monkeypatch):
    samples = [(torch.randn(5),)]
    judge.check(lambda x: x.neg().neg().exp(), samples, path, simplify=False)
    assert operators(path).count("Neg") == 2
    exec(documented("A pass"), contents := {})
    monkeypatch.setattr(
        pipeline, "PIPELINE", [*pipeline.PIPELINE, install(monkeypatch, "drop_double_negation", **contents)]
    )
    judge.check(lambda x: x.neg().neg().exp(), samples, path, simplify=False)
    assert "Neg" not in operators(path)


def test_the_target_in_the_docs(path, monkeypatch):
    def ranked(x):
        return torch.nn.functional.hardswish(x).round().topk(20).values

    monkeypatch.setitem(targets.TARGETS, "tiny", eval(documented("A target"), vars(targets)))
    result = judge.check(ranked, [(torch.randn(50) * 99,)], path, target="tiny", simplify=False)
    assert operators(path).count("TopK") == 2 and "HardSwish" not in operators(path)
    assert "1 nodes break a rule of tiny, first Round" in result.warnings[0]
