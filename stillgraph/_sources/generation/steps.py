"""The calls of `forward` that `generate` makes, as two functions of tensors: for its first call, and for later ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stillgraph._base.errors import RefusalError
from stillgraph._heap.parts import AroundModel
from stillgraph._sources.generation.holdings import Holdings, Lengths, cloned
from stillgraph._sources.generation.recording import Recording, Step, driven_module
from stillgraph._torch.modules import in_eval_mode


class _Position(NamedTuple):
    """All that a tensor among the arguments may be made of."""

    tokens: torch.Tensor  # the new ones, or the encoder's input
    lengths: Lengths

    @property
    def end(self) -> Any:
        return self.lengths.context + self.tokens.shape[1]


_Argument = Callable[[_Position], Any]


# What an argument may have along its last axis: positions, masks of three lengths, and the types of tokens.
_ROWS: list[_Argument] = [
    lambda at: torch.arange(at.tokens.shape[1]) + at.lengths.context,
    lambda at: torch.ones(at.end),
    lambda at: torch.ones(at.lengths.source),
    lambda at: torch.ones(at.tokens.shape[1]),
    lambda at: torch.zeros(at.tokens.shape[1]),
]


def _as_row(row: _Argument, like: torch.Tensor, at: _Position) -> Any:
    return row(at).to(like.device, like.dtype).expand(*like.shape[:-1], -1)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num())
    return type(a) is type(b) and bool(a == b)


def _learnt(calls: Sequence[tuple[_Position, Mapping[str, Any]]]) -> dict[str, _Argument]:
    """For each keyword, the first rule that gives its value in all calls."""
    arguments = {}
    for name in {name: None for _, given in calls for name in given}:
        like = calls[0][1].get(name)
        rules: list[_Argument] = [lambda at: at.tokens]
        if isinstance(like, torch.Tensor) and like.dim():
            rules += [functools.partial(_as_row, row, like) for row in _ROWS]
        rules.append(functools.partial(lambda value, at: value, like))
        fitting = (rule for rule in rules if all(_is_same(rule(at), given.get(name)) for at, given in calls))
        if (rule := next(fitting, None)) is None:
            raise RefusalError(
                f"The model's generate cannot be followed: it gives the model an argument {name} that is not made of "
                "the new tokens, their positions or a mask of ones. If it has no cache, or one of a fixed size, "
                'pass kwargs={"use_cache": True, "cache_implementation": "dynamic"}. If it drops its cache at some '
                "length, as with longrope, keep the context below that."
            )
        arguments[name] = rule
    return arguments


def source_length(prompt: torch.Tensor, has_encoder: bool) -> Any:
    return prompt.shape[1] if has_encoder and not prompt.is_floating_point() else 0


def _positions(recording: Recording) -> list[_Position]:
    source = source_length(recording.prompt, recording.encoder_call is not None)
    pasts = [0, *(len(step.sequence) for step in recording.steps[:-1])]
    return [
        _Position(torch.tensor([step.sequence[past:]], device=recording.prompt.device), Lengths(past, source))
        for step, past in zip(recording.steps, pasts, strict=True)
    ]


class Steps(AroundModel):
    """Both functions give the next token's logits, how far the holdings drift from their form, and their tensors."""

    def __init__(self, model: Any, recordings: Sequence[Recording]) -> None:
        self.model, example = driven_module(model), recordings[0]
        firsts: list[tuple[_Position, Step]] = []
        laters: list[tuple[_Position, Step]] = []
        for recording in recordings:
            first, *rest = zip(_positions(recording), recording.steps, strict=True)
            firsts, laters = [*firsts, first], [*laters, *rest]
        self._first, self._later = (_learnt([(at, x.plain) for at, x in calls]) for calls in (firsts, laters))
        if not laters[0][1].origins:
            raise RefusalError("The model's generate cannot be followed: it hands no cache from one call to the next.")
        like = min((x for x in recordings if len(x.before) > 1), key=lambda x: x.prompt.numel()).before[1]
        self.holdings = Holdings(like, [(at.lengths, step.outline) for at, step in laters])
        self._origins, self._encoded_as = laters[0][1].origins, example.encoded_as
        self._empty = {name: x for name, x in example.before[0].items() if name != self._encoded_as}
        self._encoder, self.start = model.get_encoder() if example.encoder_call else None, firsts[0][0].tokens
        calls = ((x.prompt, at.lengths, x.encoder_call) for x, (at, _) in zip(recordings, firsts, strict=True))
        self._encoding = _learnt([(_Position(prompt, lengths), call or {}) for prompt, lengths, call in calls])
        if self._encoder and not (self._encoded_as and all(_is_same(at.tokens, self.start) for at, _ in firsts)):
            raise RefusalError(
                "The model's generate cannot be followed: its decoder does not start from the encoder's result and "
                "the same tokens each time."
            )

    @property
    def has_encoder(self) -> bool:
        return self._encoder is not None

    def first(self, prompt: torch.Tensor) -> tuple[torch.Tensor, ...]:
        objects, lengths = cloned(self._empty), Lengths(0, source_length(prompt, self.has_encoder))
        if self._encoder and self._encoded_as:
            given = {name: rule(_Position(prompt, lengths)) for name, rule in self._encoding.items()}
            objects[self._encoded_as] = self._encoder(**given)
        return self._forward(self._first, _Position(self.start if self._encoder else prompt, lengths), objects)

    def later(
        self, input_ids: torch.Tensor, past: torch.Tensor, source: torch.Tensor, *held: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Of `past` and `source`, only the lengths count."""
        lengths = Lengths(past.shape[0], source.shape[0])
        return self._forward(self._later, _Position(input_ids, lengths), self.holdings.built(held, lengths))

    def _forward(
        self, arguments: Mapping[str, _Argument], at: _Position, objects: Mapping[str, Any]
    ) -> tuple[torch.Tensor, ...]:
        result = self.model(**{name: rule(at) for name, rule in arguments.items()} | dict(objects))
        following = {name: result[key] if key else objects[name] for name, key in self._origins.items()}
        tensors, drift = self.holdings.taken_apart(following, Lengths(at.end, at.lengths.source))
        return result.logits[:, -1].float(), torch.tensor([0, *drift]), *tensors

    def after_first(self, prompt: torch.Tensor) -> tuple[Lengths, list[torch.Tensor]]:
        with in_eval_mode(self.model), torch.no_grad():
            return self._lengths_after(prompt), list(self.first(prompt)[2:])

    def _lengths_after(self, prompt: torch.Tensor) -> Lengths:
        return Lengths((self.start if self._encoder else prompt).shape[1], source_length(prompt, self.has_encoder))

    def logits_along(self, prompt: torch.Tensor, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """In eager, as a file computes them: after the first call, and after each further piece of tokens."""
        with in_eval_mode(self.model), torch.no_grad():
            logits, _, *held = self.first(prompt)
            rows, (past, source) = [logits], self._lengths_after(prompt)
            for piece in pieces:
                logits, _, *held = self.later(piece, torch.zeros(past), torch.zeros(source), *held)
                rows, past = [*rows, logits], past + piece.shape[1]
        return torch.cat(rows)
