"""Makes groups of the classes that a model has shifted apart before NMS, since float16 has no room for that shift.

Before: `nms(boxes + classes * 7680, scores)`, as YOLO has it. After: `batched_nms(boxes, scores, classes)`. A runtime
that computes in float32 still rounds the boxes as the shift does.
"""

from __future__ import annotations

import torch

from stillgraph._base.targets import EXACT_IN_FLOAT16, LARGEST_FLOAT16
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import reaches, replaced_with_check, rounds_to_float16
from stillgraph.rewrites.passes import Context, graph_pass

_LEAST_SPACING = 1024
_MESSAGE = "the shift before NMS does not keep the classes apart"


@graph_pass(requires=Stage.CAPTURED)
def group_shifted_boxes(program: Program, context: Context) -> Program:
    return replaced_with_check(program, _grouped, _MESSAGE)


def _grouped(nms: Node) -> tuple[Node, Node] | None:
    """With the condition under which the groups are not what the shift gives."""
    if nms.op not in (prims.NMS, prims.NMS_COUNT) or len(nms.inputs) > 2:  # it has groups, or a threshold as input
        return None
    shifted, scores = nms.inputs
    if shifted.op is not prims.ADD or (shift := shifted.inputs[1]).op is not prims.MUL:
        return None
    boxes, (classes, spacing) = shifted.inputs[0], shift.inputs
    if boxes.shape != shifted.shape or classes.shape != (boxes.shape[0], 1) or spacing.shape or not spacing.is_constant:
        return None
    if not _LEAST_SPACING <= spacing.value.item() <= LARGEST_FLOAT16:
        return None
    is_whole = ops.eq(ops.pointwise(prims.FLOOR, classes), classes)
    failed = ops.either(ops.any_of(ops.invert(is_whole)), reaches(boxes, spacing.value.item() / 2))
    failed = ops.either(failed, reaches(classes, EXACT_IN_FLOAT16))
    shift = ops.mul(classes, ops.where(rounds_to_float16(failed), 0, spacing))
    inputs = ops.sub(ops.add(boxes, shift), shift), scores, ops.cast(ops.squeeze(classes, 1), torch.int64)
    return make(nms.op, inputs, nms.shape, nms.dtype, **nms.attrs), failed
