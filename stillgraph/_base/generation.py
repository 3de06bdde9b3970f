"""How a model's `generate` turns logits into text, as a manifest holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError

OF_SAMPLING = ("temperature", "top_k", "top_p")
CONTEXT, TOKENS, SOURCE = "context", "tokens", "source"  # the sites of such a file


@dataclass(frozen=True)
class Decoding:
    """The settings that a call may change, under the names that transformers has for them."""

    max_new_tokens: int | None = None
    max_length: int | None = None  # it counts only where there is no `max_new_tokens`
    min_new_tokens: int | None = None
    min_length: int = 0  # likewise
    eos_token_id: list[int] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Generation:
    context: int  # the most tokens that prompt and answer have together
    decoding: Decoding
    decoder_prompt: list[int] = field(default_factory=list)  # only behind an encoder
    usual_new_tokens: int | None = None  # where no setting gives a limit
    added_to_max_length: int = 0  # Whisper does not count its prompt
    returns_prompt: bool = True
    returns_eos: bool = True
    masked_tokens: list[int] = field(default_factory=list)  # in a prompt without a mask, they count as padding
    first_timestamp: int | None = None  # two tokens in a row from this one on start another segment
    unfollowed_in_sampling: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # of the export's call, such as a language


def require_plain_sampling(given: Mapping[str, Any], samples_by_default: bool = False) -> None:
    """Given alone, a temperature makes some models sample, and others ignore it."""
    named = [name for name in OF_SAMPLING if given.get(name) is not None]
    if named and "do_sample" not in given and not samples_by_default:
        raise UsageError(f"{named[0]} is for sampling. Pass do_sample=True with it, or leave it out.")


def require_full_mask(mask: Any, is_text: bool) -> None:
    if mask is not None and not np.asarray(mask).all():
        way_out = (
            "Pass the prompt without its padding"
            if is_text
            else "If the model ignores it, as Whisper does, leave it out"
        )
        raise UsageError(f"attention_mask hides some entries, and a file takes no mask. {way_out}.")
