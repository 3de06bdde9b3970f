"""Tells when all that a top-k ranks has passed a threshold, and so is neither NaN, -inf nor tiny."""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.primitives.record import Primitive
from stillgraph.rewrites.ir.sort_keys import worst_key

_FINITE = worst_key(torch.float32) / 2


def ranks_above_threshold(ranking: Node, least: float = _FINITE) -> bool:
    x, *masks = ranking.inputs
    return _passed_threshold(x, least) or any(_is_above_threshold(x, mask, least) for mask in masks)


def _leaves(node: Node, joins: tuple[Primitive, ...]) -> list[Node]:
    found, todo = {node: None}, [node]
    while todo:
        inputs = todo[-1].inputs if todo[-1].op in joins else ()
        todo[-1:] = [x for x in inputs if x not in found]
        found.update(dict.fromkeys(inputs))
    return [x for x in found if x.op not in joins]


def _is_above_threshold(x: Node, mask: Node, least: float) -> bool:
    return x.dtype == torch.float32 and any(
        part.op in (prims.LT, prims.LE)
        and part.inputs[1] is x
        and part.inputs[0].is_constant
        and bool((part.inputs[0].value > least).all())
        for part in _leaves(mask, (prims.AND,))
    )


def _passed_threshold(x: Node, least: float) -> bool:
    """Whether every real entry was taken from among those above a threshold."""
    return all(
        piece.op is prims.GATHER
        and (best := piece.inputs[1]).op is prims.TOPK
        and len(best.inputs) == 2
        and best.inputs[0] is piece.inputs[0]
        and _is_above_threshold(best.inputs[0], best.inputs[1], least)
        for piece in _leaves(x, (prims.CONCAT, prims.WIDEN))
    )
