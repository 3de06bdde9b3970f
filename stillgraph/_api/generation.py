"""`generate=True`: checks the options of such an export, and verifies its file later."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from stillgraph._api.capacities import capacities_and_tiers
from stillgraph._base import interrupts
from stillgraph._base.errors import UsageError
from stillgraph._base.generation import CONTEXT, SOURCE, TOKENS
from stillgraph._base.options import Options
from stillgraph._sources.generation.prompts import (
    in_float32,
    left_as_it_was,
    prompt_and_settings,
    recordings,
    require_room,
    sample_prompts,
)
from stillgraph._sources.generation.recording import Recording
from stillgraph._sources.generation.settings import generation_of
from stillgraph._sources.generation.steps import Steps
from stillgraph._sources.kinds import source_for
from stillgraph._sources.samples import Input
from stillgraph._sources.trees import Call
from stillgraph._verification.checker import Checker
from stillgraph._verification.generation import GenerationChecker
from stillgraph._verification.reports.report import Report

_USUAL_CONTEXT, _USUAL_WIDTH = 512, 64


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


def verify(checker: Checker, model: Any, samples: Any, kwargs: Mapping[str, Any] | None, derive: bool) -> Report:
    """`kwargs` are by default those of the export."""
    assert checker.manifest and checker.manifest.generation
    stored, model = checker.manifest.generation, source_for(model).model
    settings = dict(stored.arguments if kwargs is None else kwargs)
    given = [Recording(name, prompt) for name, prompt in sample_prompts(model, samples)]
    if not given:
        raise UsageError("There are no samples to verify on.")
    longest, model = checker.capacities.get(SOURCE, 0), in_float32(model)
    require_room(given, longest)
    with interrupts.between_steps(), left_as_it_was(model):
        own = dataclasses.replace(generation_of(model, given[0], settings, stored.context), arguments=stored.arguments)
        if own != stored:
            ours, theirs = (dataclasses.asdict(x) | dataclasses.asdict(x.decoding) for x in (stored, own))
            name = next(name for name in ours if ours[name] != theirs[name] and name != "decoding")
            return Report(
                checker.path.name, "fail", f"{name} is {ours[name]} in the file, and {theirs[name]} in the model"
            )
        recorded = list(recordings(model, given, settings, stored, longest))
        own_checker = GenerationChecker(checker.path, checker.manifest, Steps(model, recorded), checker.criteria)
        return own_checker.check_all([x for x in recorded if derive or not x.is_derived], checker.providers)
