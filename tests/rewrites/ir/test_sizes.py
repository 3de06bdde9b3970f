"""The algebra of sizes and their bounds, against Python's integers."""

import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import make, workspace

STEPS = {
    operator.add: sizes.add,
    operator.sub: sizes.sub,
    operator.mul: sizes.mul,
    min: sizes.minimum,
    max: sizes.maximum,
    lambda a, b: a // (abs(b) + 1): lambda a, b: sizes.floor_div(a, sizes.add(sizes.maximum(b, sizes.mul(b, -1)), 1)),
    lambda a, b: (a + b) % 3: lambda a, b: sizes.mod(sizes.add(a, b), 3),
    lambda a, b: (a - b) // -2: lambda a, b: sizes.floor_div(sizes.sub(a, b), -2),
}
leaves = st.sampled_from(["m", "n"]) | st.integers(-4, 9)
expressions = st.recursive(leaves, lambda inner: st.tuples(st.sampled_from(list(STEPS)), inner, inner), max_leaves=7)


def built(expression, values, step):
    if isinstance(expression, tuple):
        return step(expression[0])(*(built(part, values, step) for part in expression[1:]))
    return values.get(expression, expression)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(expressions, expressions, st.integers(0, 8), st.integers(0, 5))
def test_values_bounds_and_proofs_hold(first, second, m, n):
    with workspace():
        masks = [make(prims.INPUT, [], [length], torch.bool, place=place) for place, length in enumerate((8, 5))]
        counts = dict(zip("mn", map(ops.count, masks), strict=True))
        evaluate = Evaluator(masks, [torch.arange(8) < m, torch.arange(5) < n])
        a, b = (built(expression, counts, STEPS.get) for expression in (first, second))
        x, y = (built(expression, {"m": m, "n": n}, lambda step: step) for expression in (first, second))
        questions = sizes.node(a), sizes.less_equal(a, b), sizes.less(a, b), sizes.equal(a, b)
        assert [value.item() for value in evaluate(*questions)] == [x, x <= y, x < y, x == y]
        assert sizes.low(a) <= x <= sizes.high(a)


def test_equal_sizes_are_one_node():
    with workspace():
        n = ops.count(make(prims.INPUT, [], [8], torch.bool, place=0))
        assert sizes.floor_div(sizes.mul(n, 6), 2) is sizes.add(n, sizes.mul(2, n))
        assert sizes.minimum(sizes.minimum(n, 3), n) is sizes.minimum(3, n)
