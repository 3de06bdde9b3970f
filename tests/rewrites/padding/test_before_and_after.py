"""The passes before and of the padding, each on a small graph."""

import pytest
import torch
from support.graphs import given, rewritten, text

from stillgraph.rewrites.ir import ops, sizes

pytestmark = pytest.mark.usefixtures("workspace")


def test_a_filter_before_a_topk_stays_a_mask():
    x, mask = given(10), given(10, dtype=torch.bool)
    kept = ops.gather(x, ops.nonzero(mask), 0)
    best = ops.gather(kept, ops.topk(kept, sizes.minimum(kept.shape[0], 3), 0), 0)
    before, after = rewritten("padding.fuse_filters", best)
    assert before == text("""
        %0: float32[10] = input(place=0)
        %1: bool[10] = input(place=1)
        %2: int64[] in 0..10 = count(%1)
        %3: int64[%2] in 0..9 = nonzero(%1)
        %4: float32[%2] = gather(%0, %3, axis=0)
        %5: int64[] in 0..3 = minimum(%2, 3)
        %6: int64[%5] in 0..9 = topk(%4, axis=0, largest=true, plain=false)
        %7: float32[%5] = gather(%4, %6, axis=0)
        output %7
    """)
    assert after == text("""
        %0: float32[10] = input(place=0)
        %1: bool[10] = input(place=1)
        %2: int64[] in 0..10 = count(%1)
        %3: int64[] in 0..3 = minimum(%2, 3)
        %4: int64[%3] in 0..9 = topk(%0, %1, axis=0, largest=true, plain=false)
        %5: float32[%3] = gather(%0, %4, axis=0)
        output %5
    """)


def test_a_sum_of_filtered_rows_fills_its_padding():
    rows = ops.gather(given(6, 2), ops.nonzero(given(6, dtype=torch.bool)), 0)
    before, after = rewritten("padding.pad_sizes", ops.reduce(rows, "sum", [0]), mask=4)
    assert before == text("""
        %0: float32[6, 2] = input(place=0)
        %1: bool[6] = input(place=1)
        %2: int64[] in 0..6 = count(%1)
        %3: int64[%2] in 0..5 = nonzero(%1)
        %4: float32[%2, 2] = gather(%0, %3, axis=0)
        %5: float32[2] = reduce(%4, kind=sum, axes=(0,), keep=false)
        output %5
    """)
    assert after == text("""
        %0: float32[6, 2] = input(place=0)
        %1: bool[6] = input(place=1)
        %2: int64[4] in 0..3 = iota()
        %3: int64[] in 0..6 = count(%1)
        %4: int64[] in 0..4 = minimum(%3, 4)
        %5: bool[4] = lt(%2, %4)
        %6: bool[4, 1] = reshape(%5)
        %7: float32[6] = cast(%1)
        %8: float32[6] = [6.0, 5.0, 4.0, 3.0, 2.0, 1.0]
        %9: float32[6] = mul(%7, %8)
        %10: int64[4] in 0..5 = topk(%9, axis=0, largest=true, plain=true)
        %11: float32[4, 2] = gather(%0, %10, axis=0)
        %12: float32[4, 2] = where(%6, %11, 0.0)
        %13: float32[2] = reduce(%12, kind=sum, axes=(0,), keep=false)
        %14: int64[1] = [4]
        %15: int64[1] in 0..6 = reshape(%3)
        %16: bool[1] = lt(%14, %15)
        %17: bool[] = reshape(%16)
        %18: bool[] = not(%17)
        output %13
        exact %18
        needed %15
    """)
