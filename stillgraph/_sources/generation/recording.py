"""Runs a model's own `generate`, and writes down each call of `forward` and each choice of a token."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stillgraph._base.errors import RefusalError, StillgraphError, UsageError, first_line
from stillgraph._base.manifest import Array
from stillgraph._heap.parts import is_value
from stillgraph._sources.generation.holdings import Outline, cloned, outline_of
from stillgraph._sources.trees import to_array
from stillgraph._torch.modules import in_eval_mode
from stillgraph._torch.precision import without_tf32

_ONE_AT_A_TIME = threading.RLock()


@dataclass
class Step:
    """One call of `forward`, and the token that came of it."""

    plain: dict[str, Any]  # its tensors and values, by their keywords
    origins: dict[str, str | None]  # of its other arguments: the key of the last result that held each, if one did
    outline: Outline  # of those, before the call
    sequence: list[int] = field(default_factory=list)  # before the token
    logits: Array | None = None
    best: int = 0  # which `generate` would choose


@dataclass
class Recording:
    name: str
    prompt: torch.Tensor
    is_derived: bool = False
    asked: int | None = None  # max_new_tokens, if the recording set it
    steps: list[Step] = field(default_factory=list)
    encoder_call: dict[str, Any] | None = None
    encoded_as: str | None = None  # the keyword under which `forward` gets the encoder's result
    before: list[dict[str, Any]] = field(default_factory=list)  # the objects that the first two calls got
    processors: list[Any] = field(default_factory=list)
    criteria: list[Any] = field(default_factory=list)
    result: Any = None
    seconds: float = 0.0


class _Enough(BaseException):
    """Ends `generate` before its own end."""


Steering = Callable[[Recording, torch.Tensor], torch.Tensor]  # changes the scores that a token is chosen by


def driven_module(model: Any) -> torch.nn.Module:
    """The one whose `forward` is called: an adapter hands `generate` on to its base."""
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise UsageError(
            f"generate=True needs a model of transformers that has generate; got {type(model).__name__}. "
            "Load it with AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq."
        )
    found: torch.nn.Module = getattr(model, "get_base_model", lambda: model)()
    return found


def record(
    model: Any, recording: Recording, settings: Mapping[str, Any], steer: Steering, most_steps: int | None = None
) -> Recording:
    """It stops `generate` after `most_steps`, and then has no result."""
    import transformers

    watcher, module = _Watcher(recording, steer, most_steps), driven_module(model)
    with _ONE_AT_A_TIME, in_eval_mode(model), without_tf32(), contextlib.ExitStack() as undo:
        undo.enter_context(module.register_forward_pre_hook(watcher.before_forward, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(watcher.after_forward))
        if model.config.is_encoder_decoder:
            undo.enter_context(model.get_encoder().register_forward_hook(watcher.after_encoder, with_kwargs=True))
        undo.enter_context(_calls_through(transformers.LogitsProcessorList, watcher.on_logits))
        undo.enter_context(_calls_through(transformers.StoppingCriteriaList, watcher.on_stop))
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        undo.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))  # on settings that are ours
        started = time.perf_counter()
        try:
            recording.result = model.generate(recording.prompt.clone(), **settings)
        except _Enough:
            pass
        except StillgraphError:
            raise
        except Exception as error:
            raise UsageError(_failure(recording, error)) from error
        recording.seconds = time.perf_counter() - started - watcher.own_seconds
    return recording


def _failure(recording: Recording, error: Exception) -> str:
    problem = f"The model's generate itself fails on {recording.name}: {first_line(error)}."
    is_late = recording.is_derived or len(recording.steps) > 1
    return f"{problem} If the model takes fewer tokens than the context, lower that." if is_late else problem


@contextlib.contextmanager
def _calls_through(kind: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread only. `generate` builds these lists itself, and shows them to no one."""
    original, thread = kind.__call__, threading.get_ident()

    def call(own: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(own, *args, **kwargs)
        return wrapper(own, *args[:2], result) if threading.get_ident() == thread else result

    kind.__call__ = call
    try:
        yield
    finally:
        kind.__call__ = original


class _Watcher:
    def __init__(self, recording: Recording, steer: Steering, most_steps: int | None) -> None:
        self._recording, self._steer, self._most_steps = recording, steer, most_steps
        self._last: Mapping[str, Any] = {}
        self._encoded: Any = None
        self._logits: Array | None = None
        self.own_seconds = 0.0

    def after_encoder(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if args or self._recording.steps:
            raise _unfollowed("it runs the encoder within the decoder's calls, or more than once")
        self._recording.encoder_call, self._encoded = dict(kwargs), result

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        started, recording = time.perf_counter(), self._recording
        if args:
            raise _unfollowed("it passes arguments to forward by position")
        if (recording.steps and recording.steps[-1].logits is None) or (
            module.config.is_encoder_decoder and not self._encoded
        ):
            raise _unfollowed(
                "it calls the model without choosing a token, as it does to detect a language. "
                'Name that, as in kwargs={"language": "en"} (--generate-arg language=en)'
            )
        plain = {name: x for name, x in kwargs.items() if isinstance(x, torch.Tensor) or is_value(x)}
        objects = {name: x for name, x in kwargs.items() if name not in plain}
        origins = {name: next((key for key, y in self._last.items() if y is x), None) for name, x in objects.items()}
        if len(recording.steps) < 2:
            recording.before.append(cloned(objects))
        recording.encoded_as = next((name for name, x in objects.items() if x is self._encoded), None)
        recording.steps.append(Step(cloned(plain), origins, outline_of(objects)))
        self.own_seconds += time.perf_counter() - started

    def after_forward(self, module: Any, args: tuple[Any, ...], result: Any) -> None:
        self._last, logits = result, result.logits
        if logits.dim() != 3 or len(logits) != 1:
            raise _unfollowed('it follows several sequences at once. For beam search, pass kwargs={"num_beams": 1}')
        self._logits = to_array(logits[0, -1].float())

    def on_logits(self, processors: Any, sequence: torch.Tensor, logits: torch.Tensor, scores: torch.Tensor) -> Any:
        recording = self._recording
        if not recording.steps or recording.steps[-1].logits is not None:
            raise _unfollowed("it chooses several tokens from one call of the model, as with an assistant")
        step, recording.processors = recording.steps[-1], list(processors)
        step.sequence, step.logits, step.best = sequence[0].tolist(), self._logits, int(scores[0].argmax())
        return self._steer(recording, scores)

    def on_stop(self, criteria: Any, sequence: torch.Tensor, scores: Any, is_done: torch.Tensor) -> torch.Tensor:
        self._recording.criteria = list(criteria)
        if len(self._recording.steps) == self._most_steps:
            raise _Enough
        return is_done


def _unfollowed(why: str) -> RefusalError:
    return RefusalError(f"The model's generate cannot be followed: {why}.")
