"""Hooks for torch's own control-flow functions, which the capture follows as plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stillgraph.exporters.from_torch.capture import loops
from stillgraph.exporters.from_torch.hooks.registry import hook

Function = Callable[..., Any]


@hook("torch.cond")
def cond(original: Function, pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    """An ordinary branch."""
    return true_fn(*operands) if pred else false_fn(*operands)


@hook("torch.while_loop")
def while_loop(original: Function, cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any]) -> Any:
    """An ordinary loop."""
    is_first = True
    while cond_fn(*carried_inputs):
        loops.count_own_turn(is_first)
        carried_inputs, is_first = body_fn(*carried_inputs), False
    return tuple(carried_inputs)
