"""The passes that save time, each on a small graph."""
# ruff: noqa: E501  (printed graphs)

import pytest
import torch
from support.graphs import given, rewritten, text

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import constant
from stillgraph.rewrites.ir.sort_keys import worst_key

pytestmark = pytest.mark.usefixtures("workspace")


def test_a_capped_count_is_taken_among_the_best():
    x, mask = given(40), given(40, dtype=torch.bool)
    best = ops.topk(ops.where(mask, x, worst_key(x.dtype)), 5, 0)
    before, after = rewritten("optimize.count_among_best", best, sizes.minimum(ops.count(mask), 5))
    assert before == text("""
        %0: float32[40] = input(place=0)
        %1: bool[40] = input(place=1)
        %2: float32[40] = where(%1, %0, -3.4028235e+38)
        %3: int64[5] in 0..39 = topk(%2, axis=0, largest=true, plain=false)
        %4: int64[] in 0..40 = count(%1)
        %5: int64[] in 0..5 = minimum(%4, 5)
        output %3
        output %5
    """)
    assert after == text("""
        %0: float32[40] = input(place=0)
        %1: bool[40] = input(place=1)
        %2: float32[40] = where(%1, %0, -3.4028235e+38)
        %3: int64[5] in 0..39 = topk(%2, axis=0, largest=true, plain=false)
        %4: float32[5] = gather(%2, %3, axis=0)
        %5: bool[5] = lt(-3.4028235e+38, %4)
        %6: int64[] in 0..5 = count(%5)
        %7: int64[] in 0..5 = minimum(%6, 5)
        output %3
        output %7
    """)


def test_a_long_topk_takes_two_levels():
    before, after = rewritten("optimize.split_topk", ops.topk(given(20_000), 2, 0))
    assert before == text("""
        %0: float32[20000] = input(place=0)
        %1: int64[2] in 0..19999 = topk(%0, axis=0, largest=true, plain=false)
        output %1
    """)
    assert after == text("""
        %0: float32[20000] = input(place=0)
        %1: float32[200, 100] = reshape(%0)
        %2: float32[200] = reduce(%1, kind=max, axes=(1,), keep=false)
        %3: int64[2] in 0..199 = topk(%2, axis=0, largest=true, plain=false)
        %4: float32[2] = cast(%3)
        %5: float32[2] = neg(%4)
        %6: int64[2] in 0..1 = topk(%5, axis=0, largest=true, plain=false)
        %7: int64[2] in 0..199 = gather(%3, %6, axis=0)
        %8: float32[2, 100] = gather(%1, %7, axis=0)
        %9: float32[200] = reshape(%8)
        %10: int64[2] in 0..199 = topk(%9, axis=0, largest=true, plain=false)
        %11: int64[2] in 0..1 = div(%10, 100)
        %12: int64[2] in 0..199 = gather(%7, %11, axis=0)
        %13: int64[2] in 0..19900 = mul(%12, 100)
        %14: int64[2] in 0..99 = mod(%10, 100)
        %15: int64[2] in 0..19999 = add(%13, %14)
        output %15
    """)


def test_a_scale_and_a_shift_go_into_the_convolution():
    conv = ops.conv(
        given(1, 1, 5),
        constant(torch.tensor([[[1.0]], [[2.0]]])),
        stride=(1,),
        padding=(0,),
        dilation=(1,),
        transposed=False,
        output_padding=(0,),
        groups=1,
    )
    scale, shift = (constant(torch.tensor(column)) for column in ([[3.0], [4.0]], [[5.0], [6.0]]))
    before, after = rewritten("optimize.fold_into_convolutions", ops.add(ops.mul(conv, scale), shift))
    assert before == text("""
        %0: float32[1, 1, 5] = input(place=0)
        %1: float32[2, 1, 1] = [[[1.0]], [[2.0]]]
        %2: float32[1, 2, 5] = conv(%0, %1, stride=(1,), padding=(0,), dilation=(1,), transposed=false, output_padding=(0,), groups=1)
        %3: float32[2, 1] = [[3.0], [4.0]]
        %4: float32[1, 2, 5] = mul(%2, %3)
        %5: float32[2, 1] = [[5.0], [6.0]]
        %6: float32[1, 2, 5] = add(%4, %5)
        output %6
    """)
    assert after == text("""
        %0: float32[1, 1, 5] = input(place=0)
        %1: float32[2, 1, 1] = [[[3.0]], [[8.0]]]
        %2: float32[2] = [5.0, 6.0]
        %3: float32[1, 2, 5] = conv(%0, %1, %2, stride=(1,), padding=(0,), dilation=(1,), transposed=false, output_padding=(0,), groups=1)
        output %3
    """)


def test_an_unrolled_loop_becomes_an_axis():
    x = given(3, 5)
    columns = [ops.pointwise(prims.EXP, ops.pick(x, 1, column)) for column in range(1, 5)]
    before, after = rewritten("optimize.batch_loops", ops.concat(columns, 0))
    assert before == text("""
        %0: float32[3, 5] = input(place=0)
        %1: float32[3] = gather(%0, 1, axis=1)
        %2: float32[3] = exp(%1)
        %3: float32[3] = gather(%0, 2, axis=1)
        %4: float32[3] = exp(%3)
        %5: float32[3] = gather(%0, 3, axis=1)
        %6: float32[3] = exp(%5)
        %7: float32[3] = gather(%0, 4, axis=1)
        %8: float32[3] = exp(%7)
        %9: float32[12] = concat(%2, %4, %6, %8, axis=0)
        output %9
    """)
    assert after == text("""
        %0: float32[3, 5] = input(place=0)
        %1: float32[5, 3] = permute(%0, axes=(1, 0))
        %2: float32[4, 3] = slice(%1, axis=0, start=1, step=1)
        %3: float32[4, 3] = exp(%2)
        %4: float32[12] = reshape(%3)
        output %4
    """)


def test_rows_are_taken_before_the_work():
    table, index = given(2000, 4), given(3, dtype=torch.int64)
    before, after = rewritten("optimize.take_rows_early", ops.gather(ops.pointwise(prims.EXP, table), index, 0))
    assert before == text("""
        %0: float32[2000, 4] = input(place=0)
        %1: int64[3] = input(place=1)
        %2: float32[2000, 4] = exp(%0)
        %3: float32[3, 4] = gather(%2, %1, axis=0)
        output %3
    """)
    assert after == text("""
        %0: float32[2000, 4] = input(place=0)
        %1: int64[3] = input(place=1)
        %2: float32[3, 4] = gather(%0, %1, axis=0)
        %3: float32[3, 4] = exp(%2)
        output %3
    """)


def test_a_slice_of_a_concat_is_its_piece():
    joined = ops.concat([given(2), given(3)], 0)
    before, after = rewritten("optimize.simplify_layouts", ops.narrow(joined, 0, 2, 3))
    assert before == text("""
        %0: float32[2] = input(place=0)
        %1: float32[3] = input(place=1)
        %2: float32[5] = concat(%0, %1, axis=0)
        %3: float32[3] = slice(%2, axis=0, start=2, step=1)
        output %3
    """)
    assert after == text("""
        %0: float32[2] = input(place=0)
        %1: float32[3] = input(place=1)
        output %1
    """)
