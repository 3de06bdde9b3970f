"""In-place writes reach exactly the tensors that they reach in eager."""

import pytest
import torch
from support import judge

STATEMENTS = [
    "y = x * 1; v = y[2:5, 1]; v += 1; y[3] *= 2; out = y, v",
    "y = x * 1; y.T[1::2].zero_(); out = y",
    "y = x * 1; y.view(-1)[::3] = 7; y.diagonal().neg_(); out = y",
    "y = x * 1; y.T.reshape(-1).add_(1); y.T.contiguous().add_(1); out = y",
    "y = x.T * 1; y.reshape(-1).add_(1); y.T.reshape(-1).mul_(2); out = y",
    "y = x * 1; y.contiguous().add_(1); y.to(torch.float32).add_(1); y.double().add_(1); out = y",
    "y = x * 1; a, b = y.chunk(2, 1); a.copy_(b * 2); b.clamp_(min=0); out = y",
    "y = torch.zeros(10, 4); row = y[1]; y[keep] = x[keep]; row += 1; out = y, row",
    "y = torch.zeros(10, 4); y[:, 0] += x[:, 1]; y[2:][0] = 5; out = y, torch.tensor(y[2, :2].tolist())",
    "c = torch.ones(4); before = x + c; c += 1; out = before, x + c",
    "y = x[keep]; y[:, :2] -= y[:, 2:]; y[1:] *= 2; y[y > 1] = 0; out = y",
    "y = x.new_zeros(12, 4); n = keep.sum(); y[1 : n + 1] = x[keep]; y[n] = -1; out = y",
    "y = x[keep]; y[-1:] = 3; y.unsqueeze_(0); y.transpose_(0, 2); out = y, torch.tensor(y.shape)",
    "y = torch.empty(10, 4); torch.add(x, 1, out=y); x.mul_(2); out = y, x",
    "y = (x * 9).long(); y[keep] = 2; y //= 2; y[:, 0] = x[:, 0]; out = y",
    "y = x * 1; y[[0, 2], [1, 3]] = torch.tensor([5.0, 6.0]); y[:, keep[:4]] = 0; out = y",
]


@pytest.mark.parametrize("statements", STATEMENTS)
def test_writes(statements, path):
    names = {"torch": torch}
    exec(f"def model(x, keep): {statements}; return out", names)
    judge.check(names["model"], judge.filtered_samples(), path)


def overlapping(x):
    return x.as_strided((2, 2, 2), (x.stride(0), x.stride(1), x.stride(1)))


@pytest.mark.parametrize(
    "model",
    [
        overlapping,
        lambda x: overlapping(x.T),
        lambda x: overlapping(x.T * 2),
        lambda x: overlapping(x[1:, 2:]),
        lambda x: overlapping(x[(x[0, 0] > 0).long()].view(2, 3)),
        lambda x: overlapping(x.unfold(1, 3, 2)[1].T),
        lambda x: overlapping(x.as_strided((3, 3), (7, 2), 1)),
        lambda x: torch.as_strided_copy(x.T[1:], (2, 3), (5, 1)),
        lambda x: x[2].as_strided((3,), (2,), 1),
        lambda x: (y := x.T.clone(), y[1:].as_strided((2, 2), (6, 2)).zero_())[0],
        lambda x: x * x.diagonal().stride(0),
    ],
)
def test_as_strided_reads_the_memory_behind_a_view(model, path):
    judge.check(model, [(torch.arange(24.0).view(4, 6) + shift,) for shift in (0, 1)], path, verify=False)


@pytest.mark.parametrize(
    "viewed",
    [
        lambda rows: rows.t().view(-1),
        lambda rows: rows[:, :2].view(-1),
        lambda rows: rows[::2].view(-1),
        lambda rows: rows[:, None].expand(-1, 2, 4).view(-1, 4),
        lambda rows: rows.t().view(2, 2, len(rows)),
        lambda rows: rows[:, ::2].view_as(rows[:, :2].flatten()),
    ],
)
def test_a_view_that_fits_only_some_counts(viewed, path):
    judge.check(lambda x, keep: viewed(x[keep]), judge.filtered_samples(counts=(1, 0, 2, 3, 10)), path)
