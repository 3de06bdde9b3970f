"""Small graphs for the tests of the IR and of its passes. Build them inside the `workspace` fixture."""

import textwrap

import torch

from stillgraph._base.targets import ANY_RUNTIME
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import current, make, order
from stillgraph.rewrites.ir.printer import as_text
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.ir.verifier import verify
from stillgraph.rewrites.passes import Context, find_pass
from stillgraph.rewrites.planning.limits import Planner


def given(*shape, dtype=torch.float32):
    """A new input."""
    place = sum(node.op is prims.INPUT for node in current().nodes.values())
    return make(prims.INPUT, [], shape, dtype, place=place)


def program_of(*outputs):
    inputs = sorted((x for x in order(outputs) if x.op is prims.INPUT), key=lambda x: x.attrs["place"])
    return Program(inputs, list(outputs))


def rewritten(path, *outputs, target=ANY_RUNTIME, **capacity):
    """The program before and after one pass."""
    rewrite, before = find_pass(path), program_of(*outputs)
    after = rewrite.rewrite(before, Context(Planner(capacity, []), target))
    for program in (before, after):
        verify(program, min(rewrite.requires, Stage.WITHOUT_NMS))
    return as_text(before), as_text(after)


def text(lines):
    return textwrap.dedent(lines).strip("\n") + "\n"
