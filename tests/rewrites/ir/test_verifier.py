import dataclasses

import pytest
import torch
from support.graphs import given, program_of

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason
from stillgraph._base.targets import Target
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import at, make
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.ir.verifier import IllFormed, verify
from stillgraph.rewrites.padding.pad_sizes import pad_sizes
from stillgraph.rewrites.passes import Context
from stillgraph.rewrites.planning.limits import Planner

pytestmark = pytest.mark.usefixtures("workspace")

F32, I64, BOOL = torch.float32, torch.int64, torch.bool
WINDOW = {"stride": (2,), "padding": (0,), "dilation": (1,), "transposed": False, "output_padding": (0,), "groups": 1}


def refusal(program, stage=Stage.CAPTURED, **options):
    with pytest.raises(IllFormed) as caught:
        verify(program, stage, **options)
    return str(caught.value)


def padded(*outputs):
    return pad_sizes.rewrite(program_of(*outputs), Context(Planner({}, [])))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.add(given(3), given(5, dtype=I64)),
        lambda: make(prims.ADD, [given(3), given(3)], [3], I64),
        lambda: make(prims.ADD, [given(3)], [3], F32),
        lambda: make(prims.LT, [given(3), given(3)], [3], F32),
        lambda: ops.pointwise(prims.EXP, given(3, dtype=I64)),
        lambda: make(prims.WHERE, [given(3), given(3), given(3)], [3], F32),
        lambda: ops.gather(given(3), given(2), 0),
        lambda: ops.concat([given(3), given(3), given(3, dtype=torch.float16)], 0),
    ],
)
def test_ill_typed(build):
    assert "is ill-typed" in refusal(program_of(build()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.add(given(3), given(5)),
        lambda: make(prims.ADD, [given(3), given(3)], [4], F32),
        lambda: ops.reshape(given(2, 3), [5]),
        lambda: ops.expand(given(2), [3]),
        lambda: ops.expand(given(2, 1), [2]),
        lambda: ops.narrow(given(5), 0, 1, 3, step=2),
        lambda: ops.pad(given(5), [1], [5, 1], 0),
        lambda: ops.concat([given(2, 3), given(2, 4)], 0),
        lambda: ops.matmul(given(2, 3), given(4, 2)),
        lambda: ops.topk(given(3), 4, 0),
        lambda: ops.softmax(given(3), 1),
        lambda: ops.nonzero(given(2, 2, dtype=BOOL)),
        lambda: ops.scatter(given(5), given(3, dtype=I64), given(2), 0),
        lambda: ops.conv(given(1, 2, 5), given(4, 3, 1), **WINDOW),
        lambda: make(prims.CONV, [given(1, 3, 5), given(4, 3, 1)], [1, 4, 5], F32, **WINDOW),
        lambda: ops.nms(given(5, 4), given(6), None, 0.5),
        lambda: make(prims.IOTA, [], [given(2, dtype=I64)], I64),
    ],
)
def test_ill_shaped(build):
    assert "is ill-shaped" in refusal(program_of(build()))


def test_a_missing_attribute():
    assert "lacks the attribute log" in refusal(program_of(make(prims.SOFTMAX, [given(3)], [3], F32, axis=0)))


def test_an_input_from_elsewhere():
    program = program_of(ops.add(given(3), given(3)))
    assert "is no input" in refusal(dataclasses.replace(program, inputs=program.inputs[:1]))


def test_a_failure_that_is_no_truth_value():
    program = program_of(x := given(3))
    failures = {Reason("check", SourceLine("model.py", 1, "f"), "it fails"): ops.lt(x, 0)}
    assert "must be bool of rank 0" in refusal(dataclasses.replace(program, failures=failures))


def test_each_stage_refuses_what_the_one_before_allows():
    survivors = program_of(ops.nms(given(5, 4), given(5), None, 0.5))
    verify(survivors, Stage.CAPTURED)
    assert "is nms_count, which cannot be in a graph that is without NMS" in refusal(survivors, Stage.WITHOUT_NMS)

    counted = ops.iota(ops.count(given(5, dtype=BOOL)))
    verify(program_of(counted), Stage.WITHOUT_NMS)
    assert "is not static, since a size depends on the data" in refusal(program_of(counted), Stage.STATIC)
    assert "has no counts, exact and needed" in refusal(program_of(given(3)), Stage.STATIC)
    verify(padded(counted), Stage.LEGAL)

    ranked, small = padded(ops.topk(given(9), 3, 0)), Target("small", (), max_topk=2)
    verify(ranked, Stage.STATIC, small)
    assert "is not legal for small" in refusal(ranked, Stage.LEGAL, target=small)


def test_the_message_shows_the_node_its_inputs_and_its_line():
    with at(SourceLine("model.py", 7, "forward")):
        total = ops.add(given(3), given(5, dtype=I64))
    assert refusal(program_of(total), made_by="the pass mine").splitlines() == [
        "After the pass mine, %2 is ill-typed, since add is number, number → number, and not float32, int64 → float32:",
        "    %0: float32[3] = input(place=0)",
        "    %1: int64[5] = input(place=1)",
        "    %2: float32[5] = add(%0, %1)",
        "It comes from",
        "  model.py:7, in forward",
    ]
