"""Hooks for single draws from Python and NumPy, which layer drop makes in eval mode too, and then ignores."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from stillgraph.exporters.from_torch.dispatch.draws import unknown_number
from stillgraph.exporters.from_torch.hooks.registry import hook


@hook("random.random")
@hook("random.uniform")
@hook("numpy.random.uniform")
def one_number(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A number that the graph may not depend on."""
    bounds = [value for value in args if not isinstance(value, random.Random)]  # `uniform` is a method
    is_one = not kwargs and len(bounds) in (0, 2) and all(type(bound) in (int, float) for bound in bounds)
    return unknown_number() if is_one else original(*args, **kwargs)
