"""Places where torch's own capture, optimiser or translation is silently wrong."""

import numpy as np
import onnx
import pytest
import torch
from support import judge

import stillgraph

NAN, INF = torch.nan, torch.inf


def test_squeeze_drops_an_axis_of_one_row(path):
    judge.check(
        lambda x, keep: x - x[keep.nonzero().squeeze()].mean(0),
        judge.filtered_samples(counts=(4, 1, 10)),
        path,
    )


@pytest.mark.parametrize("copy", [lambda t: t.contiguous(), lambda t: t.reshape(-1)])
def test_a_copy_that_is_a_view_at_one_row_is_flagged(copy, path):
    def model(x, keep):
        rows = x[keep]
        copy(rows.T).add_(1)
        return rows

    samples = judge.filtered_samples(counts=(4, 0, 1))
    judge.check(model, samples[:2], path)
    assert judge.File(path).outcome(model, samples[2]) == "flagged"


def unused_maximum(x, keep):
    x[keep].max()
    return x


def masked_write(x, keep):
    x[x[:, 0] > 9] = x[keep][2:]
    return x


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (unused_maximum, 3, 0),
        (masked_write, 2, 5),
        (lambda x, keep: x[keep][3], 4, 3),
        (lambda x, keep: x[keep] + x[:4], 4, 5),
        (lambda x, keep: x[keep.sum() + torch.arange(2)], 8, 9),
        (lambda x, keep: x * (1 / len(x[keep])), 1, 0),
    ],
)
def test_exact_is_false_where_eager_raises(model, good, bad, path):
    fine, faulty = judge.filtered_samples(counts=(good, bad))
    judge.check(model, [fine], path)
    assert judge.File(path).outcome(model, faulty) == "raises"
    with pytest.raises(stillgraph.InexactError, match=r"the original would raise at check \(test_traps.py:\d+\)"):
        stillgraph.load(path)(*faulty)


def test_one_row_broadcasts_against_any_number(path):
    judge.check(lambda x, keep: x[keep] + x[:4], judge.filtered_samples(counts=(4, 1)), path)


def test_code_that_knows_it_is_exported_stays_as_in_eager(path):
    judge.check(lambda x: x + torch.compiler.is_exporting() + torch.onnx.is_in_onnx_export(), [(torch.ones(2),)], path)


def test_an_error_that_the_model_catches_is_flagged_not_wrong(path):
    def model(x, keep):
        try:
            return x[keep].max()
        except RuntimeError:
            return x.min()

    judge.check(model, judge.filtered_samples(counts=(3, 0)), path, may_flag=[1])


def test_tiny_constants_survive(path):
    stillgraph.export(lambda x: (x + 1e-8, (x + 1) * 1.000005), (torch.zeros(2),), path)
    small, near_one = stillgraph.load(path)(np.zeros(2, np.float32))
    assert (small[0], near_one[0]) == (np.float32(1e-8), np.float32(1.000005))


def test_large_integers_divide_exactly(path):
    big = torch.tensor([2**24 + 1, -(2**40) - 1, 2**53 + 1, -7])
    judge.check(lambda x: (x // 3, x.div(-3, rounding_mode="trunc"), x % 5, x.fmod(5)), [(big,)], path)


def test_extremes_and_order_with_nan_and_infinities(path):
    def model(x):
        return (
            x.amax(1),
            x.amin(1),
            x.argmax(1),
            x.argmin(1),
            x.sort(stable=True),
            x.cummax(1),
            x.relu(),
            x.log_softmax(1),
        )

    lowest = torch.finfo(torch.float32).min
    odd = torch.tensor([[1, NAN, INF, NAN], [-INF, lowest, -INF, 0], [NAN, 0, -INF, 2], [INF, -lowest, INF, 1]])
    judge.check(model, [(torch.randn(4, 4),), (odd,)], path)


def test_log2_is_exact_at_powers_of_two(path):
    judge.check(lambda x: x.log2().floor().long(), [(2.0 ** torch.arange(-30, 40),)], path)


def test_an_input_named_like_an_output_is_renamed(path):
    judge.check(lambda boxes, exact: {"boxes": boxes, "count": boxes[exact]}, judge.filtered_samples(), path)
    graph = onnx.load(path).graph
    assert [v.name for v in graph.input] == ["boxes_", "exact_"]
    assert [v.name for v in graph.output] == ["boxes", "count", "count_", "exact", "needed"]
