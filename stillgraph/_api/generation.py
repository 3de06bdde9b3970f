"""Checks the options of an export with `generate=True`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from stillgraph._api.capacities import capacities_and_tiers
from stillgraph._base.errors import UsageError
from stillgraph._base.generation import CONTEXT, SOURCE, TOKENS
from stillgraph._base.options import Options
from stillgraph._sources.generation.prompts import prompt_and_settings, sample_prompts
from stillgraph._sources.samples import Input
from stillgraph._sources.trees import Call

_USUAL_CONTEXT, _USUAL_WIDTH = 512, 64
_OPSET_WITH_INT4 = 21


def prompts(model: Any, args: Any, options: Options, name: str) -> tuple[list[Input], Options]:
    """The example and the samples. In the new options, `kwargs` has the settings alone."""
    example, settings = prompt_and_settings(model, args, options.kwargs)
    named = [(name, example), *sample_prompts(model, options.samples)]
    return [Input.of(own, Call.of((x,))) for own, x in named], dataclasses.replace(options, kwargs=settings)


def capacities(model: Any, capacity: Any) -> tuple[dict[str, int], list[dict[str, int]]]:
    """The capacity of each site, and the widths of the graphs for later calls. One of those is always 1."""
    if not isinstance(capacity or {}, Mapping):
        raise UsageError(f'With generate=True, name each capacity, as in {{"context": 256}}; got {capacity!r}.')
    given, tiers = capacities_and_tiers(capacity)
    if several := [site for tier in tiers for site in tier if site != TOKENS]:
        raise UsageError(f"With generate=True, only {TOKENS} may have several capacities; got them for {several[0]}.")
    has_encoder = model.config.is_encoder_decoder
    if unused := [site for site in given if site == (TOKENS if has_encoder else SOURCE)]:
        why = "takes one token a call" if has_encoder else "has no encoder"
        if given[unused[0]] > 1 or not has_encoder:
            raise UsageError(f"This model's decoder {why}. Leave out the capacity {unused[0]}.")
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, key, None) for key in ("max_target_positions", "max_position_embeddings"))
    context = given.setdefault(CONTEXT, min([_USUAL_CONTEXT, *(n for n in limits if isinstance(n, int) and n > 0)]))
    given.setdefault(*((SOURCE, context) if has_encoder else (TOKENS, _USUAL_WIDTH)))
    given[TOKENS] = min(given.get(TOKENS, 1), context)
    widths = {1, given[TOKENS], *(min(tier[TOKENS], context) for tier in tiers)}
    return given, [{TOKENS: width} for width in sorted(widths)]


def opset_for(options: Options, usual: int) -> int:
    if options.precision == "int4" and options.opset is not None and options.opset < _OPSET_WITH_INT4:
        raise UsageError(f"int4 needs opset {_OPSET_WITH_INT4} or later; got {options.opset}.")
    return max(usual, _OPSET_WITH_INT4) if options.precision == "int4" else usual
