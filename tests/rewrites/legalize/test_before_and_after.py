"""The passes that runtimes ask for, each on a small graph."""

import pytest
import torch
from support.graphs import given, rewritten, text

from stillgraph._base.targets import Target
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims

pytestmark = pytest.mark.usefixtures("workspace")


def test_a_sigmoid_before_a_log_is_spelled_out():
    gate = ops.pointwise(prims.SIGMOID, given(3))
    before, after = rewritten("legalize.keep_tails", ops.pointwise(prims.LOG, gate))
    assert before == text("""
        %0: float32[3] = input(place=0)
        %1: float32[3] = sigmoid(%0)
        %2: float32[3] = log(%1)
        output %2
    """)
    assert after == text("""
        %0: float32[3] = input(place=0)
        %1: float32[3] = neg(%0)
        %2: float32[3] = exp(%1)
        %3: float32[3] = add(%2, 1.0)
        %4: float32[3] = div(1.0, %3)
        %5: float32[3] = log(%4)
        output %5
    """)


def test_a_product_of_integers_is_taken_by_halves():
    before, after = rewritten("legalize.keep_integers_exact", ops.reduce(given(2, dtype=torch.int64), "prod", [0]))
    assert before == text("""
        %0: int64[2] = input(place=0)
        %1: int64[] = reduce(%0, kind=prod, axes=(0,), keep=false)
        output %1
    """)
    assert after == text("""
        %0: int64[2] = input(place=0)
        %1: int64[1] = slice(%0, axis=0, start=0, step=1)
        %2: int64[1] = slice(%0, axis=0, start=1, step=1)
        %3: int64[1] = mul(%1, %2)
        %4: int64[] = reshape(%3)
        output %4
    """)


def test_a_large_topk_is_taken_in_turns():
    target = Target("small", (), max_topk=2)
    before, after = rewritten("legalize.limit_topk", ops.topk(given(9), 3, 0), target=target)
    assert before == text("""
        %0: float32[9] = input(place=0)
        %1: int64[3] in 0..8 = topk(%0, axis=0, largest=true, plain=false)
        output %1
    """)
    assert after == text("""
        %0: float32[9] = input(place=0)
        %1: float32[9] = maximum(%0, -2.9774705e+38)
        %2: int64[2] in 0..8 = topk(%1, axis=0, largest=true, plain=false)
        %3: float32[2] = [-3.4028235e+38, -3.4028235e+38]
        %4: float32[9] = scatter(%1, %2, %3, axis=0, kind=set)
        %5: int64[1] in 0..8 = topk(%4, axis=0, largest=true, plain=false)
        %6: int64[3] in 0..8 = concat(%2, %5, axis=0)
        output %6
    """)


def test_indices_are_computed_in_int32():
    x = given(9)
    index = ops.div(ops.argmax(x, 0), 2)
    before, after = rewritten("legalize.use_int32", ops.gather(x, index, 0))
    assert before == text("""
        %0: float32[9] = input(place=0)
        %1: int64[1] in 0..8 = argmax(%0, axis=0, largest=true)
        %2: int64[1] in 0..4 = div(%1, 2)
        %3: float32[1] = gather(%0, %2, axis=0)
        output %3
    """)
    assert after == text("""
        %0: float32[9] = input(place=0)
        %1: int64[1] in 0..8 = argmax(%0, axis=0, largest=true)
        %2: int32[1] in 0..8 = cast(%1)
        %3: int32[1] in 0..4 = div(%2, 2)
        %4: float32[1] = gather(%0, %3, axis=0)
        output %4
    """)
