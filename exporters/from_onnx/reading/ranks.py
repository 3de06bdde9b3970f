"""Tells where a scalar and a vector of one entry would lead to the same results."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

_OWNER = "owner"
_ENTRY_BY_ENTRY = set(
    "Add And Cast Div Equal Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mul Not Or Sub Where Xor".split()
)


def note_owners(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                attribute.value.meta[_OWNER] = node


def is_blind_to_rank(*values: ir.Value) -> bool:
    seen, waiting = set(values), list(values)
    while waiting:
        for heir in _heirs(waiting.pop()):
            if heir is None:
                return False
            if heir not in seen:
                seen.add(heir)
                waiting.append(heir)
    return True


def _heirs(value: ir.Value) -> Iterator[ir.Value | None]:
    """The values that may get the same doubt about their rank. None stands for a use that shows it."""
    for node, place in value.uses():
        if node.op_type == "Loop":
            yield from _carried(node, place - 2)
        elif node.op_type in _ENTRY_BY_ENTRY:
            yield node.outputs[0]
        elif node.op_type not in ("If", "Reshape", "Size"):
            yield None
    if value.graph is not None and value.is_graph_output():
        owner = value.graph.meta.get(_OWNER)
        for place in (place for place, output in enumerate(value.graph.outputs) if output is value):
            if owner is not None and owner.op_type == "Loop":
                yield from _carried(owner, place - 1)
            else:
                yield owner.outputs[place] if owner is not None and owner.op_type == "If" else None


def _carried(loop: ir.Node, place: int) -> list[ir.Value | None]:
    """A place below 0 is that of the count or of the condition."""
    body = loop.attributes["body"].as_graph()
    if place < 0:
        return [body.inputs[1]]
    return [body.inputs[2 + place], *loop.outputs[place : place + 1]] if place < len(body.inputs) - 2 else [None]
