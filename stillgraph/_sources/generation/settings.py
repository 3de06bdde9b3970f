"""Learns from short runs of `generate` how it chooses tokens, when it stops, and what it returns."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stillgraph._base.errors import RefusalError
from stillgraph._base.generation import OF_SAMPLING, Decoding, Generation
from stillgraph._sources.generation.recording import Recording, record

# For each class that is followed: its settings, with the attribute that holds each.
_FOLLOWED: dict[str, dict[str, str]] = {
    "RepetitionPenaltyLogitsProcessor": {"repetition_penalty": "penalty"},
    "NoRepeatNGramLogitsProcessor": {"no_repeat_ngram_size": "ngram_size"},
    "NoBadWordsLogitsProcessor": {"bad_words_ids": "sequence_bias"},
    "MinLengthLogitsProcessor": {"min_length": "min_length"},
    "MinNewTokensLengthLogitsProcessor": {"min_new_tokens": "min_new_tokens"},
    "ForcedBOSTokenLogitsProcessor": {"forced_bos_token_id": "bos_token_id"},
    "ForcedEOSTokenLogitsProcessor": {"forced_eos_token_id": "eos_token_id"},
    "SuppressTokensLogitsProcessor": {"suppress_tokens": "suppress_tokens"},
    "SuppressTokensAtBeginLogitsProcessor": {"begin_suppress_tokens": "begin_suppress_tokens"},
    "TemperatureLogitsWarper": {"temperature": "temperature"},
    "TopKLogitsWarper": {"top_k": "top_k"},
    "TopPLogitsWarper": {"top_p": "top_p"},
    "LogitNormalization": {},
    "MaxLengthCriteria": {"max_length": "max_length"},
    "EosTokenCriteria": {"eos_token_id": "eos_token_id"},
}
_SETTING_BEHIND = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "WhisperTimeStampLogitsProcessor": "return_timestamps",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "MaxTimeCriteria": "max_time",
    "StopStringCriteria": "stop_strings",
}


def with_mask(prompt: torch.Tensor, settings: Mapping[str, Any]) -> dict[str, Any]:
    """For greedy decoding, in which no token of the prompt counts as padding."""
    mask = {} if prompt.is_floating_point() else {"attention_mask": torch.ones_like(prompt)}
    return {name: x for name, x in settings.items() if name not in OF_SAMPLING} | mask | {"do_sample": False}


def for_steps(settings: Mapping[str, Any], steps: int) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "max_length"} | {"max_new_tokens": steps}


def without_eos(eos: Sequence[int], scores: torch.Tensor) -> torch.Tensor:
    """So that an answer goes on."""
    scores = scores.clamp(min=torch.finfo(scores.dtype).min)
    scores[:, [token for token in eos if token < scores.shape[1]]] = -torch.inf
    return scores


def generation_of(model: Any, example: Recording, settings: Mapping[str, Any], context: int) -> Generation:
    def first_step(prompt: torch.Tensor, own: Mapping[str, Any]) -> Recording:
        with torch.random.fork_rng([]):
            return record(model, Recording(example.name, prompt), own, lambda _, scores: scores, most_steps=1)

    is_text = not example.prompt.is_floating_point()
    short = example.prompt[:, :1] if is_text else example.prompt
    greedy = first_step(short, with_mask(short, settings))
    found, unfollowed = _settings_in(greedy)
    if unfollowed:
        raise RefusalError(
            f"The model's generate uses {', '.join(unfollowed)}, which a file does not follow. "
            "Set that to None in kwargs (--generate-arg), or leave it out."
        )
    sampled, unfollowed = _settings_in(first_step(short, with_mask(short, settings) | {**settings, "do_sample": True}))
    found = sampled | found | {"do_sample": bool(settings.get("do_sample"))}
    start = greedy.steps[0].sequence

    def asked(name: str) -> Any:
        return settings.get(name, getattr(settings.get("generation_config") or model.generation_config, name, None))

    def last_length(**limits: int | None) -> int:
        own = with_mask(short, settings) | {"max_new_tokens": None} | limits
        return int(_settings_in(first_step(short, own))[0]["max_length"])

    added, without_new_tokens = last_length(max_length=len(start) + 2) - len(start) - 2, last_length()
    found["max_length"] = None if asked("max_length") is None else without_new_tokens - added
    found |= {name: asked(name) for name in ("max_new_tokens", "min_new_tokens")} | {
        "min_length": asked("min_length") or 0
    }
    decoding, padding = Decoding(**found), asked("pad_token_id")
    masks_padding = is_text and padding is not None and padding not in decoding.eos_token_id
    no_timestamps = getattr(model.generation_config, "no_timestamps_token_id", None)
    generation = Generation(
        context,
        decoding,
        start if greedy.encoder_call else [],
        usual_new_tokens=without_new_tokens - len(start) if decoding.max_length is None else None,
        added_to_max_length=added,
        masked_tokens=[padding] if masks_padding else [],
        first_timestamp=None if no_timestamps is None else no_timestamps + 1,
        unfollowed_in_sampling=unfollowed,
        arguments={name: value for name, value in settings.items() if _is_json(value)},
    )
    return _with_form_of_result(generation, model, Recording(example.name, short), settings)


def _settings_in(recording: Recording) -> tuple[dict[str, Any], list[str]]:
    """Also gives the names of the classes that are not followed."""
    found, unfollowed = dict[str, Any](), []
    for step in (*recording.processors, *recording.criteria):
        kind = type(step)
        if kind.__name__ not in _FOLLOWED or not kind.__module__.startswith("transformers."):
            unfollowed.append(_SETTING_BEHIND.get(kind.__name__, kind.__name__))
            continue
        for name, attribute in _FOLLOWED[kind.__name__].items():
            value = getattr(step, attribute)
            value = value.flatten().tolist() if isinstance(value, torch.Tensor) else value
            value = list(map(list, value)) if isinstance(value, dict) else value
            if found.setdefault(name, value) != value:
                unfollowed.append(f"{kind.__name__} twice")
    return found, unfollowed


def _is_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _with_form_of_result(
    generation: Generation, model: Any, recording: Recording, settings: Mapping[str, Any]
) -> Generation:
    """From an answer of two tokens, of which the second is made to end it."""
    eos, answer = generation.decoding.eos_token_id, list[int]()

    def steer(recording: Recording, scores: torch.Tensor) -> torch.Tensor:
        answer.append(eos[0] if eos and answer else int(without_eos(eos, scores).argmax()))
        return torch.zeros_like(scores).index_fill(1, torch.tensor(answer[-1:], device=scores.device), 1)

    result = record(model, recording, for_steps(with_mask(recording.prompt, settings), 2), steer).result
    start = recording.steps[0].sequence
    for returns_prompt in (True, False):
        for returns_eos in (True, False):
            tokens = start * returns_prompt + answer[: 1 + returns_eos]
            if isinstance(result, torch.Tensor) and result.tolist() == [tokens]:
                return dataclasses.replace(generation, returns_prompt=returns_prompt, returns_eos=returns_eos)
    raise RefusalError(
        f"The model's generate returns a {type(result).__name__} that is not just its tokens. "
        "Leave out return_dict_in_generate and the like."
    )
