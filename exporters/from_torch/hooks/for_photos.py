"""The hook that puts the fitting of `any_photo` into the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stillgraph._base.lines import SourceLine
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import any_photo
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering.banded import fitted_photo, placement
from stillgraph.rewrites.ir.graph import Node, at

_LINE = SourceLine(any_photo.__file__, any_photo.fit.__code__.co_firstlineno, "fit")  # no line of the user's leads here


@hook("stillgraph._sources.any_photo.fit")
def fit(original: Callable[..., Any], photo: Tensor, spec: ImageSpec) -> tuple[Tensor, ...]:
    """Pillow's resize, for `any_photo`."""

    def built(build: Callable[[Node, ImageSpec], Node], pixels: Node) -> Node:
        with at(_LINE):
            return build(pixels, spec)

    return tuple(on_nodes(functools.partial(built, build), photo) for build in (fitted_photo, placement))
