"""Each primitive has all its parts, and its record tells the truth."""

import contextlib
import contextvars

import pytest
import torch
from support.fuzz import run as fuzzer
from support.graphs import given, program_of

import stillgraph
from stillgraph.exporters import graphs
from stillgraph.exporters.to_onnx.builder import TRANSLATIONS
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import compute, constant, order
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.padding.pad_sizes import pad_sizes
from stillgraph.rewrites.padding.padder import RULES
from stillgraph.rewrites.passes import Context
from stillgraph.rewrites.planning.limits import Planner


def lasting_until(stage):
    return {op for op in prims.ALL if op.last_stage >= stage}


def test_all_that_reach_the_padding_have_a_rule():
    assert set(RULES) == lasting_until(Stage.WITHOUT_NMS)


def test_all_that_reach_the_file_have_a_translation():
    assert set(TRANSLATIONS) == lasting_until(Stage.STATIC) - {prims.INPUT, prims.NOISE}


def test_all_that_compute_have_a_kernel():
    assert {op for op in prims.ALL if op.kernel is None} == {prims.INPUT, prims.CONSTANT, prims.HOLE}


def test_each_is_found_under_its_name():
    assert all(getattr(prims, op.name.upper()) is op for op in prims.ALL)


WINDOW = {"stride": (1,), "padding": (1,), "dilation": (1,)}
ALONG_THE_LAST_AXIS = {
    prims.COUNT: lambda x: ops.count(ops.invert(ops.lt(ops.flatten(x), 0))),
    prims.REDUCE: lambda x: ops.reduce(x, "mean", [2]),
    prims.ARGMAX: lambda x: ops.argmax(x, 2),
    prims.SOFTMAX: lambda x: ops.softmax(x, 2),
    prims.TOPK: lambda x: ops.topk(x, 2, 2),
    prims.MATMUL: lambda x: ops.matmul(x, ops.permute(x, (0, 2, 1))),
    prims.POOL: lambda x: ops.pool(x, kind="max", kernel=(3,), ceil_mode=False, **WINDOW),
    prims.CONV: lambda x: ops.conv(
        x, constant(torch.ones(1, 1, 3)), transposed=False, output_padding=(0,), groups=1, **WINDOW
    ),
}


@pytest.mark.parametrize("op", [op for op in prims.ALL if Trait.REDUCING in op.traits], ids=str)
def test_one_that_reduces_does_not_read_its_padding(op, workspace):
    kept = ops.gather(given(1, 1, 5), ops.nonzero(given(5, dtype=torch.bool)), 2)
    dynamic = program_of(ALONG_THE_LAST_AXIS[op](kept))
    static = pad_sizes.rewrite(dynamic, Context(Planner({}, [])))
    x = torch.tensor([[[torch.nan, -2.0, 1e9, -1.0, 3.0]]])
    (want,), (got,) = (Evaluator(p.inputs, [x, x[0, 0] < 9])(*p.outputs) for p in (dynamic, static))
    assert dynamic.outputs[0].op is op
    torch.testing.assert_close(got[tuple(map(slice, want.shape))], want)


def assert_as_declared(node, inputs, value):
    assert all(n == size for n, size in zip(value.shape, node.shape, strict=True) if isinstance(size, int))
    if not node.is_float and value.numel():
        assert node.bounds[0] <= int(value.min()) and int(value.max()) <= node.bounds[1]
    if node.has(Trait.MOVING) and inputs[0].numel():
        assert torch.isin(*(x.flatten().double().nan_to_num() for x in (value, inputs[0]))).all()
    if node.has(Trait.DISTINCT) and node.rank == 1:
        assert len(value.unique()) == len(value)
    if node.rank and len(value) > 1 and (carriers := node.row_inputs):
        last_rows = [x[-1:] if place in carriers else x for place, x in enumerate(inputs)]
        torch.testing.assert_close(compute(node, [1, *value.shape[1:]], last_rows), value[-1:], equal_nan=True)
    if node.op.batched and not (node.op is prims.TOPK and len(inputs) > 1):
        attrs = {**node.attrs, **node.op.batched(node)}
        twice = node.op.kernel([2, *value.shape], *(torch.stack([x, x]) for x in inputs), **attrs)
        torch.testing.assert_close(twice[1].to(node.dtype), value, equal_nan=True)


def test_records_hold_on_random_programs(path, monkeypatch):
    run_passes, programs, seen = graphs.run_passes, [], set()

    def keeping(*args):
        steps = run_passes(*args)
        programs.extend(step.program for step in (steps[0], steps[-1]))
        return steps

    monkeypatch.setattr(graphs, "run_passes", keeping)
    for seed in (seed for seed in range(100) if fuzzer.family_of(seed) is not fuzzer.state):
        family = fuzzer.family_of(seed)
        sample = family.samples(seed)[0]
        with contextlib.suppress(stillgraph.StillgraphError):
            model = fuzzer.builder(family, seed)()
            contextvars.copy_context().run(stillgraph.export, model, sample, path, verify=False, simplify=False)
        while programs:
            program = programs.pop()
            nodes = [node for node in order(program.roots) if node.inputs]
            everything = order(program.roots)
            values = dict(zip(everything, Evaluator(program.inputs, sample)(*everything), strict=True))
            for node in nodes:
                if all(values[x] is not None for x in (node, *node.inputs)):
                    assert_as_declared(node, [values[x] for x in node.inputs], values[node])
                    seen.add(node.op)
    assert len(seen) > 40
