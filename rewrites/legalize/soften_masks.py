"""Gives attention's masks a value that float16 holds, where minus infinity or the like hides scores from a softmax.

Before: `softmax(scores + where(seen, 0, -inf))`, or `softmax(where(seen, scores, -inf))`. After: the same with -30,000,
which gives the same zeros. `exact` is false where it might not: if a score is beyond 7,000, or a row is masked whole.
"""

from __future__ import annotations

import functools
import math

import torch

from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph.rewrites.analysis.magnitudes import magnitude
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant, remake, scalar
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import reaches, replaced_with_check
from stillgraph.rewrites.passes import Context, graph_pass

_MASKED, _LARGEST_SCORE = -30_000.0, 7_000.0
_MESSAGE = "a score of attention is beyond 7,000, or its mask hides a whole row or is not made of 0 and 1"
_CHOOSING = (prims.WHERE, prims.BRANCH, prims.CONCAT, prims.CAST)


@graph_pass(requires=Stage.CAPTURED)
def soften_masks(program: Program, context: Context) -> Program:
    return replaced_with_check(program, _softened, _MESSAGE)


def _softened(softmax: Node) -> tuple[Node, Node] | None:
    """With the condition under which it may give something else."""
    if softmax.op is not prims.SOFTMAX or softmax.attrs["log"]:
        return None
    return _with_filled_mask(softmax) if softmax.inputs[0].op is prims.WHERE else _with_added_mask(softmax)


def _with_filled_mask(softmax: Node) -> tuple[Node, Node] | None:
    condition, *sides = softmax.inputs[0].inputs
    fills = [x for x in sides if x.is_constant and x.value.numel() == 1 and x.value.item() < -LARGEST_FLOAT16]
    if len(fills) != 1:
        return None
    (fill,), (scores,) = fills, (x for x in sides if x not in fills)
    is_seen = ops.expand(condition if scores is sides[0] else ops.invert(condition), softmax.shape)
    failures = _beyond_range(scores, ops.where(is_seen, scores, 0))
    if math.isinf(fill.value.item()):  # a row of one finite fill has equal shares, whatever that is
        failures.append(ops.any_of(ops.invert(ops.any_of(is_seen, [softmax.attrs["axis"]]))))
    softened = remake(softmax, [ops.where(is_seen, scores, _MASKED)], softmax.shape)
    return softened, functools.reduce(ops.either, failures, scalar(False, torch.bool))


def _beyond_range(scores: Node, counted: Node) -> list[Node]:
    if magnitude(scores).largest < _LARGEST_SCORE:
        return []
    return [reaches(ops.reduce(ops.pointwise(prims.ABS, counted), "max", [counted.rank - 1]), _LARGEST_SCORE)]


def _with_added_mask(softmax: Node) -> tuple[Node, Node] | None:
    terms, factors = _terms(softmax.inputs[0]), list[Node]()
    masks = {at: mask for at, term in enumerate(terms) if (mask := _mask(term, factors)) is not term}
    if len(masks) != 1 or len(terms) < 2:
        return None
    ((place, mask),) = masks.items()
    scores = functools.reduce(ops.add, terms[:place] + terms[place + 1 :])
    axis = softmax.attrs["axis"] - softmax.rank + mask.rank
    is_seen = ops.lt(-_LARGEST_SCORE, mask)
    failures = [ops.any_of(ops.invert(ops.any_of(is_seen, [axis]) if axis >= 0 else is_seen))]
    failures += [ops.any_of(ops.invert(ops.either(ops.eq(x, 0), ops.eq(x, 1)))) for x in factors]
    failures += _beyond_range(scores, scores)
    return remake(softmax, [ops.add(scores, mask)], softmax.shape), functools.reduce(ops.either, failures)


def _terms(x: Node) -> list[Node]:
    return [*_terms(x.inputs[0]), x.inputs[1]] if x.op is prims.ADD else [x]


def _mask(x: Node, factors: list[Node]) -> Node:
    """`x` itself if it has no huge negative constant. `factors` gets what such a one is multiplied by."""
    if x.is_constant:
        is_huge = x.value < -LARGEST_FLOAT16 if x.is_float else None
        return x if is_huge is None or not is_huge.any() else constant(x.value.masked_fill(is_huge, _MASKED))
    fill = x.inputs[1] if x.op is prims.MUL else x
    if fill.is_constant and not fill.shape and -math.inf < fill.value.item() < -LARGEST_FLOAT16:
        factors.append(x.inputs[0])
        return ops.mul(x.inputs[0], _MASKED)
    if x.op not in _CHOOSING and not x.has(Trait.MOVING):
        return x
    return remake(x, [_mask(given, factors) if given.is_float else given for given in x.inputs], x.shape)
