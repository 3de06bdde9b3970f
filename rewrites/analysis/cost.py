"""What a node costs to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from stillgraph.rewrites.analysis.guards import find_guards
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, Size

MACS_AN_ENTRY = 16  # that a CPU does in the time in which it writes one entry of any other operator


def macs_of(node: Node, extent: Callable[[Size], int] = sizes.high) -> int:
    if node.op is prims.MATMUL:
        return math.prod(map(extent, (*node.shape, node.inputs[0].shape[-1])))
    if node.op is prims.CONV:
        places = node.inputs[0] if node.attrs["transposed"] else node
        return math.prod(map(extent, (*places.shape, *node.inputs[1].shape[1:])))
    if node.op is prims.RECURRENT and not node.attrs["result"]:
        x, _, weights, recurrence, *_ = node.inputs
        return math.prod(map(extent, x.shape[:2])) * (math.prod(weights.dims) + math.prod(recurrence.dims))
    return 0


def macs_on(outputs: Sequence[Node], sample: Callable[[], Evaluator]) -> int:
    """Those of the sides that a sample takes, at the sizes that it has."""
    guards = {node: guard for node, guard in find_guards(outputs).items() if macs_of(node)}
    asked = {size for node in guards for x in (node, *node.inputs) for size in x.shape if isinstance(size, Node)}
    asked |= {condition for guard in guards.values() for condition, _ in guard}
    values = {node: 0 if x is None else int(x) for node, x in sample().each(list(asked))} if asked else {}
    taken = (node for node, guard in guards.items() if all(values[condition] == side for condition, side in guard))
    return sum(macs_of(node, lambda size: size if isinstance(size, int) else values[size]) for node in taken)
