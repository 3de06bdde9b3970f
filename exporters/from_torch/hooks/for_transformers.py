"""Hooks for transformers. Each is in force only where its module has been imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stillgraph._heap.parts import is_stand_in
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering.oracle import require

_WHISPER = "transformers.models.whisper.generation_whisper"


@hook("transformers.masking_utils._ignore_causal_mask_sdpa")
def keep_causal_mask(original: Callable[..., bool], *args: Any, **options: Any) -> bool:
    """To leave the mask out at some lengths changes no result, and would put each layer in the graph several times."""
    return not any(map(is_stand_in, (*args, *options.values()))) and original(*args, **options)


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
