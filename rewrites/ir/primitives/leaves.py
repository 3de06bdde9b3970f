"""Primitives without inputs."""

from __future__ import annotations

import torch

from stillgraph._base.noise import fixed_noise
from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.primitives.record import Primitive, Trait
from stillgraph.rewrites.ir.primitives.shapes import known_shape
from stillgraph.rewrites.ir.primitives.types import ANY, FLOAT, INDEX, Types
from stillgraph.rewrites.ir.stages import Stage

INPUT = Primitive("input", "An argument of the model", Types((), ANY), known_shape, None, ("place",))
NOISE = Primitive(
    "noise",
    "One draw of random numbers, which is an input of the file",
    Types((), FLOAT),
    known_shape,
    lambda shape, draw, distribution: torch.from_numpy(fixed_noise(draw, distribution, shape)),
    ("draw", "distribution"),
    is_foldable=False,
)
CONSTANT = Primitive("constant", "A stored tensor", Types((), ANY), known_shape, None)
HOLE = Primitive(
    "hole", "The memory behind a view", Types((), ANY), known_shape, None, ("layout",), last_stage=Stage.TRACING
)
IOTA = Primitive(
    "iota",
    "0, 1, 2 and so on",
    Types((), INDEX),
    lambda node: known_shape(node)[:1] or (None,),
    lambda shape: torch.arange(shape[0]),
    traits=Trait.ANY_WIDTH,
    bounds=lambda node: (0, max(bounds.of(node.shape[0])[1] - 1, 0)),
)
