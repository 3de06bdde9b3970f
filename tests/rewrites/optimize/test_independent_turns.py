"""A loop over as many rows as the data decides is one batched turn, if each turn keeps to its own row."""

import onnx
import pytest
import torch
from support import judge
from torch.nn import functional as F

import stillgraph


def written_in_place(x, keep):
    x = x[keep]
    out = torch.zeros(len(x), 4)
    for at in range(len(x)):
        out[at] = (x[at].sin() * 2 + x[at].flip(0)).softmax(0).cumsum(0).exp().tanh().abs().sqrt() - x[at].mean()
    return out


def pasted_by_chunks(x, keep):
    x = x[keep]
    canvas = torch.zeros(len(x), 8, 8)
    if len(x):
        chunks = torch.chunk(torch.arange(len(x)), len(x))
        for rows in chunks:
            top, left = (x[rows][0, :2].sigmoid() * 6).long()
            ys, xs = torch.meshgrid(torch.arange(top, 8) / 8, torch.arange(left, 8) / 8, indexing="ij")
            mask = F.grid_sample(x[rows].view(1, 1, 2, 2), torch.stack([xs, ys], -1)[None], align_corners=False)
            canvas[rows, top:, left:] = mask[0]
    return canvas


def only_where_a_row_is_large(x, keep):
    x = x[keep]
    out = x.clone()
    for at, row in enumerate(x.unbind(0)):
        if row[0] > 0:
            out[at] = (row.sin() * 2 + row.flip(0)).softmax(0).cumsum(0).exp().tanh().abs().sqrt() - row.mean()
    return out


@pytest.mark.parametrize("model", [written_in_place, pasted_by_chunks, only_where_a_row_is_large])
def test_the_turns_are_one(model, path):
    judge.check(model, judge.filtered_samples(counts=(5, 0, 1, 10)), path)
    assert sum(node.op_type in ("Tanh", "GridSample") for node in onnx.load(path).graph.node) == 1


def reads_the_row_before(x, keep):
    out = x[keep].clone()
    for at in range(1, len(out)):
        out[at] = out[at - 1] * 0.5 + out[at]
    return out


def reads_all_rows(x, keep):
    out = x[keep].clone()
    for at in range(len(out)):
        out[at] = out.sum(0).tanh()
    return out


def writes_two_rows(x, keep):
    out = x.clone()
    for at in range(int(keep.sum())):
        out[at] += 1
        out[0] = out[0] * 2 + out[at]
    return out


def leaves_early(x, keep):
    out = torch.zeros_like(x)
    for at in range(int(keep.sum())):
        if x[at, 0] > 1:
            break
        out[-1 - at] = x[at]
    return out


def writes_through_the_pieces(x, keep):
    x = x[keep]
    for at, piece in enumerate(x.split(3)):
        piece += at
    for piece in x.split(3):
        piece *= piece.sum()
    return x


def loops_twice_over_chunks(x, keep):
    pieces, total = x.chunk(int(keep.sum().clamp(min=1, max=4))), torch.zeros(4)
    for first in pieces:
        for second in pieces:
            total = total * 0.9 + first.mean(0) * second.amax(0)
    return total


def branches_between_the_cut_and_the_loop(x, keep):
    pieces = (x[keep] if x[0, 0] > 0 else -x[keep]).unbind()
    total = torch.ones(4) if x[0, 1] > 0 else torch.zeros(4)
    total = total * 2 if x[0, 2] > 0 else total
    for piece in pieces:
        total = total * 0.9 + piece
    return total


def needs_the_tuple(x, keep):
    pieces = x[keep].split(4)
    for piece in pieces:
        x = x + piece.sum()
    return x * len(pieces), torch.cat(pieces[::-1])


@pytest.mark.parametrize(
    "model",
    [
        *(reads_the_row_before, reads_all_rows, writes_two_rows, leaves_early, writes_through_the_pieces),
        *(loops_twice_over_chunks, branches_between_the_cut_and_the_loop, needs_the_tuple),
    ],
)
def test_other_loops_are_right(model, path):
    judge.check(model, judge.filtered_samples(counts=(5, 0, 1, 10, 2, 3, 7, 4)), path)


def test_a_row_that_is_not_there_is_flagged(path):
    def model(x, keep):
        x = x[keep]
        x[torch.tensor([2]), 1:] = 7.0
        return x

    stillgraph.export(model, judge.filtered_samples()[0], path)
    found = [judge.File(path).outcome(model, sample) for sample in judge.filtered_samples(counts=(2, 3))]
    assert found == ["raises", "exact"]
