"""Turns a draw from torch's generator into an input of the file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from stillgraph._base import scoped
from stillgraph._base.noise import Distribution
from stillgraph._base.refusals import Unsupported
from stillgraph._torch import draws, private
from stillgraph._torch.private import Operator
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.dispatch import probes, writes
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import as_extent
from stillgraph.exporters.lowering.composing import TensorReader
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import make

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.dispatch.tracer import Tracer

DRAWS = "draws"  # among the notes, which are part of a state: paths join only after as many


def _noise(distribution: Distribution, shape: Sequence[Any], device: torch.device) -> torch.Tensor:
    draw = entries.notes().get(DRAWS, 0)
    entries.notes()[DRAWS] = draw + 1
    with oracle.building():
        extents = map(as_extent, scoped.get(TensorReader).argument(list(shape), True))
        return Traced.holding(
            make(prims.NOISE, [], extents, torch.float32, draw=draw, distribution=distribution), device
        )


def call(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = private.named_arguments(func, args, kwargs)
    if given.get("generator") is not None:
        raise Unsupported(
            "This draws from a generator of its own, whose numbers a file cannot repeat.",
            "Drop the generator, and give stillgraph.load() a seed; or pass the numbers as an input.",
        )
    like = given.get("out", given.get("self"))
    if not draws.has_rule(func) or (kwargs.get("dtype") or (torch.float32 if like is None else like.dtype)).is_complex:
        raise Unsupported(
            f"{func.name()} draws random numbers of a kind that has no rule.",
            "Pass the noise as an input, or replace the function with a hook.",
        )
    with tracer.composing():
        values = draws.drawn(func, args, kwargs, _noise)
        if private.schema(func).is_mutable:
            return writes.stored(tracer, [like], [values], [], is_out="out" in given)
    with oracle.building():
        follows = func.name().startswith("aten::normal") or "_like" in func.name()  # the layout of an argument
        tensors = [x for x in args if isinstance(x, torch.Tensor)] if follows else []
        copies = (probes.ask(torch.ops.aten.clone.default, [x], {}, tracer.real).layout(0) for x in tensors)
        is_known = not any(copies) and kwargs.get("memory_format") in (
            None,
            torch.contiguous_format,
            torch.preserve_format,
        )
        return Traced.holding(tracer.real.node(values), values.device, None if is_known else "unknown")
