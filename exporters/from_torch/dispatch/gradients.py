"""Models that take gradients while they run, which an export does not follow."""

from __future__ import annotations

import traceback

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import line_of

GRADIENT_FUNCTIONS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


def without_gradients(line: SourceLine | None = None) -> Unsupported:
    return Unsupported(
        "This takes a gradient with autograd. stillgraph runs the model under no_grad, and exports no backward pass.",
        "Write the derivative as a formula, there or in a hook.",
        line,
    )


def refuse_if_from_autograd(error: BaseException) -> None:
    """Such an error comes of our `no_grad`, and is no fault of the model."""
    entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    if any(function.__code__ in entered for function in GRADIENT_FUNCTIONS):
        raise without_gradients(line_of(error))
