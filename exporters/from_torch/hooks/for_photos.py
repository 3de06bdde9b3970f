"""The hook that puts the fitting of `any_photo` into the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stillgraph._runtime.images import ImageSpec
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering.banded import fitted_photo, placement


@hook("stillgraph._sources.any_photo.fit")
def fit(original: Callable[..., Any], photo: Tensor, spec: ImageSpec) -> tuple[Tensor, ...]:
    """Pillow's resize, for `any_photo`."""
    return tuple(on_nodes(functools.partial(build, spec=spec), photo) for build in (fitted_photo, placement))
