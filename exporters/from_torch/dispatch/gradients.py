"""Models that take gradients while they run.

torch's own autograd records the forward pass on the stand-ins, and its backward pass reaches us as more operators. So
`detach`, `no_grad` and a function's own `backward` mean what they do in eager.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import line_of
from stillgraph._torch import private
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic

aten: Any = torch.ops.aten
_ACCUMULATING = (torch.autograd.backward, torch.Tensor.backward)
_CONTIGUOUS = (torch.Tensor.contiguous, aten.contiguous.default)
_NOTHING = contextlib.nullcontext()


class Gradients:
    """Whether the model takes any. Autograd splits layers into smaller operators, so it is off until then."""

    def __init__(self) -> None:
        self.are_taken = False

    def note_call(self, function: Any) -> None:
        if function in _ACCUMULATING:
            raise _backward_refusal()
        if function is torch.autograd.grad and not self.are_taken:
            self.are_taken = True
            raise Restart(Topic.CODE, "the model takes gradients", "gradients")

    def around(self, function: Any) -> contextlib.AbstractContextManager[None]:
        """For one call of torch's."""
        if not self.are_taken:
            return _NOTHING
        if function is torch.autograd.grad:
            return _in_this_thread()
        return _recording() if torch.is_grad_enabled() else _NOTHING

    def in_place_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Autograd takes every stand-in for contiguous."""
        if self.are_taken and function in _CONTIGUOUS and not args[0].is_contiguous(**kwargs):
            return lambda x, memory_format=torch.contiguous_format: x.clone(memory_format=memory_format)
        return function


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    with private.recording_gradients(), sdpa_kernel(SDPBackend.MATH):
        yield


@contextlib.contextmanager
def _in_this_thread() -> Iterator[None]:
    with torch.autograd.set_multithreading_enabled(False), private.recording_gradients():
        yield


def _backward_refusal(line: SourceLine | None = None) -> Unsupported:
    return Unsupported(
        "backward() adds gradients to the model's own weights.",
        "Take the one that you need with torch.autograd.grad(output, input), inside `with torch.enable_grad():`, "
        "or replace the function with a hook.",
        line,
    )


def refuse_if_from_autograd(error: BaseException) -> None:
    """Such an error may come of our `no_grad`, and is then no fault of the model."""
    entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    if any(function.__code__ in entered for function in _ACCUMULATING):
        raise _backward_refusal(line_of(error))
    if torch.autograd.grad.__code__ in entered and "does not require grad" in str(error):
        raise Unsupported(
            "This takes a gradient of what autograd has not recorded, since stillgraph runs the model under no_grad.",
            "Put it, and the lines that it differentiates, inside `with torch.enable_grad():`.",
            line_of(error),
        )
