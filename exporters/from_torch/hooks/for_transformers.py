"""Hooks for transformers. Each is in force only where its module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillgraph._heap.parts import is_stand_in
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering.oracle import require

_EXPERTS = "transformers.integrations.moe"
_WHISPER = "transformers.models.whisper.generation_whisper"


@hook("transformers.masking_utils._ignore_causal_mask_sdpa")
def keep_causal_mask(original: Callable[..., bool], *args: Any, **options: Any) -> bool:
    """To leave the mask out at some lengths changes no result, and would put each layer in the graph several times."""
    return not any(map(is_stand_in, (*args, *options.values()))) and original(*args, **options)


@hook(f"{_EXPERTS}.grouped_mm_experts_forward")
def experts_without_groups(
    original: Callable[..., Any], self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    """A few tokens fetch the weights of their experts. More tokens go through all experts, and take their results."""
    rows, chosen = top_k_index.shape
    is_few = not is_stand_in(rows) and rows * chosen <= self.num_experts
    if is_few or getattr(self, "has_post_expert_norm", False):
        return sys.modules[_EXPERTS].batched_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)

    def projected(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name)  # it stays as it is stored, so that all graphs share it
        product: Tensor = x @ weight if self.is_transposed else (weight @ x.mT).mT
        return product + getattr(self, f"{name}_bias")[:, None] if self.has_bias else product

    has_gate = getattr(self, "has_gate", True)
    inner = projected(hidden_states, "gate_up_proj" if has_gate else "up_proj")
    each = projected(self._apply_gate(inner) if has_gate else self.act_fn(inner), "down_proj").transpose(0, 1)
    taken = each.gather(1, top_k_index[..., None].expand(-1, -1, each.shape[-1]))
    return (taken * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


@hook(f"{_WHISPER}.WhisperGenerationMixin._retrieve_segment")
def one_segment(original: Callable[..., Any], **given: Any) -> Any:
    """Flags two timestamps in a row. They cut the text into segments, and may start the whole model again."""
    if given["return_token_timestamps"]:
        return original(**given)
    tokens, item, first = given["seek_sequence"], given["prev_idx"], given["decoder_input_ids"].shape[-1]
    times = torch.nn.functional.pad(tokens - given["timestamp_begin"], (1, 0), value=-1)
    is_whole = ~((times[1:] >= 0) & (times[:-1] >= 0)).any()
    on_nodes(require, is_whole, "Whisper's text has several segments. Leave out return_timestamps", "range")
    # It ends at its last timestamp, or else with the audio.
    last = times[(torch.arange(times.shape[0], device=times.device) * (times >= 0)).max()]
    frames, start, step = given["seek_num_frames"][item], given["time_offset"][item], given["time_precision"]
    steps = torch.where(last > 0, last, (frames * given["time_precision_features"] / step).long())
    segment = {"start": start, "end": start + steps.to(start.dtype) * step, "tokens": tokens}
    return [segment | {"idxs": (first, first + tokens.shape[0]), "result": given["seek_outputs"][given["idx"]]}], frames
