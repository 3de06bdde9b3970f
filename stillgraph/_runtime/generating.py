"""Runs the graphs of a file that generates, from a prompt to the end of its answer. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stillgraph._base.errors import InexactError, UsageError
from stillgraph._base.generation import CONTEXT, SOURCE, TOKENS, Decoding, Generation, require_full_mask
from stillgraph._base.manifest import Array, causes
from stillgraph._runtime.decoding import decoding_for, last_length, next_token, scores_of
from stillgraph._runtime.providers import Session
from stillgraph._runtime.tiers import Tiers


class Stream:
    """The cache of one prompt and its answer. `logits` are those of the next token."""

    def __init__(self, graphs: Tiers, generation: Generation, prompt: Array) -> None:
        self._graphs, self._state = graphs, dict[str, Array]()
        self._width = _width_of(graphs.for_later_calls[-1])
        first = prompt if generation.decoder_prompt else prompt[:, : _width_of(graphs.largest)]
        self._run(graphs.largest, first)
        self.add(prompt[0, first.shape[1] :].tolist() if not generation.decoder_prompt else [])

    def add(self, tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), self._width):
            self._run(self._graphs.for_later_calls[0], np.array([tokens[start : start + self._width]], np.int64))

    def _run(self, like: Session, array: Array) -> None:
        (name,) = like.inputs
        (answer,) = self._graphs.run([{name: array, **self._state}])
        manifest = answer.manifest
        if not answer.is_exact:
            why = "; ".join(causes(manifest.limits, manifest.demands(answer.raw)))
            raise InexactError(f"The logits are not exact: {why}.")
        self._state = manifest.state_after(answer.raw)
        self.logits: Array = answer.raw[manifest.outputs[0].name][0]


def _width_of(session: Session) -> int:
    return int(session.feeder.capacities.get(TOKENS, 1))


class Request:
    """One call of `generate`, with its arguments checked."""

    def __init__(self, graphs: Tiers, generation: Generation, prompt: Any, settings: dict[str, Any]) -> None:
        self._graphs, self._generation = graphs, generation
        (name,) = graphs.largest.inputs
        if isinstance(prompt, Mapping):  # as a tokenizer returns it
            prompt, settings = None, {**prompt, **settings}
        given = [x for x in (prompt, settings.pop(name, None), settings.pop("inputs", None)) if x is not None]
        if len(given) != 1:
            raise UsageError(f"generate takes one prompt, by position or as {name}; it got {len(given)}.")
        mask, padding = settings.pop("attention_mask", None), settings.pop("pad_token_id", None)
        self.decoding: Decoding = decoding_for(generation, settings)
        self.prompt = self._checked(name, np.asarray(given[0]))
        masked = generation.masked_tokens if padding is None else {padding} - set(self.decoding.eos_token_id)
        require_full_mask(mask, self.prompt.dtype.kind == "i")
        if mask is None and self.prompt.dtype.kind == "i" and np.isin(self.prompt, list(masked)).any():
            raise UsageError(
                f"The prompt has the token {min(masked)}, which the model's generate takes for padding. "
                "Leave the padding out, or pass an attention_mask of ones."
            )
        self.start: list[int] = generation.decoder_prompt or self.prompt[0].tolist()

    def _checked(self, name: str, prompt: Array) -> Array:
        session = self._graphs.largest
        if prompt.dtype.kind == "U":
            raise UsageError(
                "generate takes tokens as integers, and no text. Put it through the model's tokenizer first."
            )
        if session.inputs[name][0] != "int64":
            session.check({name: prompt})
            return prompt
        if prompt.ndim != 2 or len(prompt) != 1 or not prompt.size or prompt.dtype.kind not in "iu":
            raise UsageError(
                f"generate takes one prompt of at least one token, as integers of the shape [1, length]; "
                f"got {prompt.dtype}{list(prompt.shape)}."
            )
        length, context = prompt.shape[1], self._generation.context
        if self._generation.decoder_prompt and length > session.feeder.capacities.get(SOURCE, length):
            session.feeder.require_room({name: prompt})
        if not self._generation.decoder_prompt and length >= context:
            raise UsageError(f"The prompt has {length} tokens, and {_way_out(context, length + 1)}")
        return prompt.astype(np.int64)

    def tokens(self, generator: np.random.Generator) -> Iterator[int]:
        """The new ones, each as soon as it is chosen."""
        sequence, end, context = list(self.start), last_length(self.decoding, len(self.start)), self._generation.context
        if end is not None and end <= len(sequence):
            raise UsageError(f"The prompt has {len(sequence)} tokens, and max_length is {end}. Pass max_new_tokens.")
        stream = Stream(self._graphs, self._generation, self.prompt)
        while True:
            scores = scores_of(self.decoding, stream.logits, sequence, len(self.start))
            sequence.append(token := next_token(self.decoding, scores, generator))
            self._require_one_segment(sequence[len(self.start) :])
            is_eos = token in self.decoding.eos_token_id
            if self._generation.returns_eos or not is_eos:
                yield token
            if is_eos or len(sequence) == end:
                return
            if len(sequence) == context:
                raise InexactError(f"The answer has not ended, and {_way_out(context, end or 2 * context)}")
            stream.add([token])

    def _require_one_segment(self, answer: Sequence[int]) -> None:
        first = self._generation.first_timestamp
        if first is not None and len(answer) > 1 and min(answer[-2:]) >= first:
            raise InexactError("The model gave two timestamps in a row. Its generate cuts there, and this one cannot.")

    def result(self, answer: Sequence[int]) -> Array:
        return np.array([[*(self.start if self._generation.returns_prompt else ()), *answer]], np.int64)


def _way_out(context: int, needed: int) -> str:
    return (
        f"the context holds {context} tokens of prompt and answer together. Ask for fewer, or export with "
        f"capacity={{{CONTEXT!r}: {needed}}} or more (--capacity {CONTEXT}={needed})."
    )
