"""Hooks for torch's control flow and TorchScript, which are followed as plain Python, and for its transformers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._torch import private
from stillgraph.exporters.from_torch.control import loops
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.hooks import torchscript
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.sequences import is_left_aligned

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


@hook("torch.jit.ScriptFunction.__call__")
@hook("torch.ScriptMethod.__call__")
def script(original: Function, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript's graph, run as Python."""
    return _as_python(original, called, args, kwargs)()


def _as_python(original: Function, called: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Function:
    if scoped.get(Tracer).depends_on_data(private.pytree.tree_leaves((args, kwargs))):
        with contextlib.suppress(torchscript.NotTranslatable):
            arguments = torchscript.arguments_for(called, args, kwargs)
            with oracle.building():
                return functools.partial(torchscript.as_python(called), *arguments)
    return functools.partial(original, called, *args, **kwargs)


@hook("torch.nn.functional.scaled_dot_product_attention")
def attention(original: Function, *args: Any, **options: Any) -> Any:
    """`is_causal` often comes from a length, and torch takes only a plain bool for it."""
    flags = {name: bool(value) for name, value in options.items() if name in ("is_causal", "enable_gqa")}
    return original(*args, **options | flags)


@hook("torch.overrides.has_torch_function")
def has_torch_function(original: Function, arguments: Sequence[Any]) -> bool:
    """Hides the capture from the transformer layers, whose fast path differs from their slow one."""
    ours = scoped.get(Tracer).modes
    if any(isinstance(mode, TorchFunctionMode) and mode not in ours for mode in private.active_modes()):
        return True
    with private.without_function_modes():
        return bool(original(arguments))


def _takes_nested_path(encoder: Any, src: Tensor, mask: Tensor | None) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (encoder.layers[0].training or torch.is_autocast_enabled() or torch.is_grad_enabled())
        and src.dim() == 3
        and mask is None
    )


@hook("torch.nn.TransformerEncoder.forward")
def encoder_forward(
    original: Function,
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Eager drops the padding where it all stands at the end, and puts zeros back. Here it is masked."""
    if src_key_padding_mask is None or not _takes_nested_path(encoder, src, mask):
        return original(encoder, src, mask, src_key_padding_mask, is_causal)
    if any(type(layer).forward is not torch.nn.TransformerEncoderLayer.forward for layer in encoder.layers):
        raise Unsupported(
            "This encoder hands nested tensors to layers of its own.", "Build it with enable_nested_tensor=False."
        )
    is_padding = src_key_padding_mask.bool()
    if not getattr(encoder, "mask_check", True):
        is_padding = torch.arange(src.shape[1], device=src.device) >= (~is_padding).sum(1, keepdim=True)
    is_dropped = is_padding & is_left_aligned(~is_padding)
    private.require(~is_dropped.all(), "all of the batch is padding")
    hidden = src.masked_fill(is_dropped[..., None], 0)
    for layer in encoder.layers:
        hidden = layer(hidden, src_key_padding_mask=is_padding, is_causal=False)
    hidden = hidden.masked_fill(is_dropped[..., None], 0)
    return hidden if encoder.norm is None else encoder.norm(hidden)
