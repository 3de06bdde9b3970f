"""Takes the root of a box's area in a smaller unit, since float16 has no room for the area of a box above 255 pixels.

Before: `sqrt(width * height)`, by which a feature pyramid chooses a level. After: `sqrt(width / 4 * (height / 4)) * 4`.
The unit is a power of two, so float32 gives the same.
"""

from __future__ import annotations

import math

from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph.rewrites.analysis.ranges import column_ranges
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.CAPTURED)
def scale_areas(program: Program, context: Context) -> Program:
    def replace(node: Node) -> Node:
        if node.op is not prims.SQRT or (area := node.inputs[0]).op is not prims.MUL:
            return node
        largest = math.prod(map(_longest, area.inputs))
        if not LARGEST_FLOAT16 < largest < LARGEST_FLOAT16**2:
            return node
        unit = 2.0 ** math.ceil(math.log2(largest / LARGEST_FLOAT16) / 2)
        return ops.mul(ops.pointwise(prims.SQRT, ops.mul(*(ops.mul(side, 1 / unit) for side in area.inputs))), unit)

    return program.transformed(replace)


def _longest(side: Node) -> float:
    """Of a difference of clipped coordinates."""
    ends = [known for x in side.inputs if (known := column_ranges(x))] if side.op is prims.SUB else []
    if len(ends) < 2:
        return math.inf
    return float(max(high.max() for _, high in ends) - min(low.min() for low, _ in ends))
