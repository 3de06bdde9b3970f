import numpy as np
import pytest
import torch
from support import judge

import stillgraph


def through_numpy(x, keep):
    return torch.from_numpy(np.i0(x.numpy()))


def through_numpy_unasked(x, keep):
    return torch.tensor(np.i0(x[keep]))


def endless(x, keep):
    while x.abs().max() > 0.1:
        x = x * 0.999
    return x


def without_a_rule(x, keep):
    return torch.geqrf(x[keep] @ x[keep].T)


def random_numbers(x, keep):
    return x + torch.poisson(x.abs())


def swallowing(x, keep):
    try:
        return torch.geqrf(x[keep] @ x[keep].T)
    except:  # noqa: E722
        return x.sum()


def wide_int(x, keep):
    return x * len(str(hex(int(x.sum() * 1000))))


@pytest.mark.parametrize(
    ("model", "problem", "line", "way_out"),
    [
        (through_numpy, "numpy.i0", "np.i0(x.numpy())", "hook"),
        (through_numpy_unasked, "numpy.i0", "np.i0", "hook"),
        (endless, "more than 1,024 turns", "while x.abs().max() > 0.1:", "--capacity turns=N"),
        (without_a_rule, "geqrf has no rule on a data-dependent axis", "torch.geqrf", "hook"),
        (random_numbers, "random numbers", "torch.poisson(", "as an input"),
        (swallowing, "no rule", "torch.geqrf", "hook"),
        (wide_int, "plain int", "hex(int(", "small range"),
    ],
)
def test_a_refusal_shows_the_line_and_the_way_out(model, problem, line, way_out, path):
    with pytest.raises(stillgraph.StillgraphError) as caught:
        stillgraph.export(model, judge.filtered_samples()[0], path)
    for part in (problem, f"{__file__}:", line, way_out):
        assert part in str(caught.value)
    assert caught.value.__cause__ is None and caught.value.__context__ is None
    assert not list(path.parent.iterdir())


def test_the_traceback_is_there_when_asked_for(path, monkeypatch):
    monkeypatch.setenv("STILLGRAPH_DEBUG", "1")
    with pytest.raises(stillgraph.StillgraphError) as caught:
        stillgraph.export(through_numpy, judge.filtered_samples()[0], path)
    assert caught.value.__cause__ is not None


X = torch.ones(2)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        ("model.pt", (X,), {}, "module or a function"),
        (torch.sin, (X.numpy(),), {}, "itself fails.*must be Tensor"),
        (torch.sin, (3,), {}, "no tensor"),
        (lambda x: 3, (X,), {}, "returns no tensor"),
        (lambda x: x[5], (X,), {}, r"itself fails.*IndexError.*test_refusals.py"),
        (torch.sin, (X,), {"opset": 10}, "from 11"),
        (torch.sin, (X,), {"providers": ["tpu"]}, "no provider 'tpu'"),
        (torch.sin, (X,), {"target": "npu"}, "no target 'npu'"),
        (torch.sin, (X,), {"samples": [(torch.ones(3),)]}, r"sample 0 is \(float32\[3\]\)"),
        (torch.add, (X, 1), {"samples": [(X, 2)]}, "fixes all other arguments"),
        (torch.sin, (X.bfloat16(),), {}, "bfloat16"),
        (torch.nn.Linear(2, 2, device="meta"), (X,), {}, "weights are meta"),
    ],
)
def test_wrong_calls(model, args, options, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(model, args, path, **options)


def test_inputs_on_two_devices_are_named(path):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        on_gpu = torch.empty(2, device="cuda")
    with pytest.raises(stillgraph.StillgraphError, match="left on cpu, right on cuda"):
        stillgraph.export(lambda left, right: left + right, (X, on_gpu), path)
