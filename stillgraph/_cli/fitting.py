"""Finds the arguments with which a model would have the shapes of a checkpoint, by building it with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stillgraph._base.errors import StillgraphError
from stillgraph._sources.checkpoints import State, resized_keys

Misfits = dict[str, tuple[list[int], list[int]]]


def fitting_arguments(
    build: Callable[[dict[str, int]], Any], numbers: Mapping[str, int], state: State
) -> dict[str, int]:
    """`numbers` are the arguments to try, each with a value that it can take. Gives none unless all shapes fit then."""

    def misfits(changes: dict[str, int]) -> Misfits:
        return resized_keys(state, build(changes).state_dict())

    found: dict[str, int] = {}
    left = misfits(found)
    for name, value in numbers.items():
        if not left:
            break
        try:
            low, high = (misfits(found | {name: probe}) for probe in (value, 2 * value))
            guess = _where_sizes_meet(value, low, high, left)
            if guess > 0 and len(after := misfits(found | {name: guess})) < len(left):
                found[name], left = guess, after
        except StillgraphError:  # the factory does not take such a value
            continue
    return {} if left else found


def _where_sizes_meet(value: int, low: Misfits, high: Misfits, left: Misfits) -> int:
    """Takes a size to be linear in the argument, which was `value` and then twice that. 0 if none depends on it."""
    for key, (stored, _) in left.items():
        sizes = zip(stored, low.get(key, (stored, stored))[1], high.get(key, (stored, stored))[1], strict=False)
        for wanted, at_low, at_high in sizes:
            if at_low != at_high:
                return value + round((wanted - at_low) * value / (at_high - at_low))
    return 0
