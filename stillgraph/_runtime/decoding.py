"""Chooses the next token from logits, as transformers' `generate` does. Needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError
from stillgraph._base.generation import Decoding, Generation, require_plain_sampling
from stillgraph._base.manifest import Array
from stillgraph._base.records import record_from

_WITHOUT_EFFECT = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "return_dict_in_generate": False}
_UNSET = Decoding()


def decoding_for(generation: Generation, given: Mapping[str, Any]) -> Decoding:
    """The export's settings, with those of one call in their place."""
    settings = dataclasses.asdict(generation.decoding)
    fixed = _WITHOUT_EFFECT | generation.arguments
    require_plain_sampling(given, generation.decoding.do_sample)
    for name, value in given.items():
        value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
        if name in settings:
            is_one_of_a_list = name.endswith("eos_token_id") and isinstance(value, int)
            settings[name] = getattr(_UNSET, name) if value is None else [value] if is_one_of_a_list else value
        elif name in fixed and value != fixed[name]:
            raise UsageError(f"This file generates with {name}={fixed[name]!r}, and cannot follow {value!r}.")
        elif name not in fixed:
            raise UsageError(f"generate does not follow {name}. It follows {', '.join(settings)}.")
    try:
        decoding = record_from(Decoding, settings)
    except ValueError as error:
        raise UsageError(f"generate cannot take its settings: {error}.") from None
    _require_in_range(decoding)
    if decoding.max_length is not None:
        decoding = dataclasses.replace(decoding, max_length=decoding.max_length + generation.added_to_max_length)
    elif decoding.max_new_tokens is None:
        decoding = dataclasses.replace(decoding, max_new_tokens=generation.usual_new_tokens)
    if decoding.do_sample and generation.unfollowed_in_sampling:
        raise UsageError(
            f"The model samples with {', '.join(generation.unfollowed_in_sampling)}, which generate does not follow. "
            "Set that to None in the export's kwargs, or pass do_sample=False."
        )
    return decoding


def _require_in_range(decoding: Decoding) -> None:
    rules = {
        "max_new_tokens": (decoding.max_new_tokens is None or decoding.max_new_tokens > 0, "above 0"),
        "repetition_penalty": (decoding.repetition_penalty > 0, "above 0"),
        "temperature": (decoding.temperature > 0 or not decoding.do_sample, "above 0"),
        "top_p": (0 <= decoding.top_p <= 1, "from 0 to 1"),
        "top_k": (decoding.top_k >= 0, "0 or more"),
        "no_repeat_ngram_size": (decoding.no_repeat_ngram_size >= 0, "0 or more"),
        "bad_words_ids": (all(decoding.bad_words_ids), "a list of lists with tokens"),
    }
    for name, (holds, allowed) in rules.items():
        if not holds:
            raise UsageError(f"{name} is {allowed}; got {getattr(decoding, name)!r}.")


def last_length(decoding: Decoding, prompt_length: int) -> int | None:
    """At which the sequence ends at the latest."""
    return decoding.max_length if decoding.max_new_tokens is None else prompt_length + decoding.max_new_tokens


def scores_of(decoding: Decoding, logits: Array, sequence: Sequence[int], prompt_length: int) -> Array:
    """The logits of the token after `sequence`, with penalties, and with -inf for those that may not follow."""
    scores, length = logits.astype(np.float32), len(sequence)
    if decoding.repetition_penalty != 1:
        seen = _known(sequence, scores)
        penalty = np.float32(decoding.repetition_penalty)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    scores[_known(_banned(decoding, list(sequence), prompt_length), scores)] = -np.inf
    is_bos_forced = decoding.forced_bos_token_id is not None
    forced = [decoding.forced_bos_token_id] if is_bos_forced and length == 1 else []
    if decoding.forced_eos_token_id and length + 1 == last_length(decoding, prompt_length):
        forced = [*decoding.forced_eos_token_id]
    if forced:
        scores = np.where(np.isin(np.arange(len(scores)), np.array(forced)), 0, -np.inf).astype(np.float32)
    is_at_begin = length == prompt_length + (is_bos_forced and prompt_length == 1)
    scores[_known(decoding.suppress_tokens + decoding.begin_suppress_tokens * is_at_begin, scores)] = -np.inf
    return scores


def _known(tokens: Sequence[int], scores: Array) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def _banned(decoding: Decoding, sequence: list[int], prompt_length: int) -> list[int]:
    size, length = decoding.no_repeat_ngram_size, len(sequence)
    earlier = [sequence[at : at + size] for at in range(length - size + 1)] if size else []
    words = [word for word in (*earlier, *decoding.bad_words_ids) if len(word) <= length]
    banned = [word[-1] for word in words if sequence[length - len(word) + 1 :] == word[:-1]]
    is_short = length < (
        decoding.min_length if decoding.min_new_tokens is None else prompt_length + decoding.min_new_tokens
    )
    return banned + decoding.eos_token_id * is_short


def probabilities_of(decoding: Decoding, scores: Array) -> Array:
    """After the temperature, top-k and top-p, in that order."""
    scaled = scores.astype(np.float64) / decoding.temperature
    if 0 < decoding.top_k < len(scaled):
        scaled[scaled < np.partition(scaled, -decoding.top_k)[-decoding.top_k]] = -np.inf
    weights: Array = np.exp(scaled - scaled.max())
    if decoding.top_p < 1:
        possible = np.flatnonzero(weights)
        rising = possible[np.argsort(weights[possible], kind="stable")]
        is_unlikely = np.cumsum(weights[rising]) <= (1 - decoding.top_p) * weights.sum()
        weights[rising[:-1][is_unlikely[:-1]]] = 0
    weights /= weights.sum()
    return weights


def next_token(decoding: Decoding, scores: Array, generator: np.random.Generator) -> int:
    if not decoding.do_sample:
        return int(scores.argmax())
    return int(generator.choice(len(scores), p=probabilities_of(decoding, scores)))
