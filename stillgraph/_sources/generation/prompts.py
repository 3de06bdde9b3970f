"""The arguments of `generate`, and the prompts on which it is recorded."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.generation import Generation, require_full_mask, require_plain_sampling
from stillgraph._heap.heap import Heap
from stillgraph._heap.places import putting_back
from stillgraph._sources.generation.recording import Recording, driven_module, record
from stillgraph._sources.generation.settings import for_steps, with_mask, without_eos
from stillgraph._sources.sample_files import read_arrays
from stillgraph._sources.samples import Prepared, device_of, listed
from stillgraph._sources.trees import describe, has_entries

_STEPS_OF_A_SAMPLE, _STEPS_OF_A_DERIVED_PROMPT = 128, 4
_FEWEST_STEPS = 2  # so that a later call is seen


def input_name(model: Any) -> str:
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return str(getattr(encoder, "main_input_name", model.main_input_name))


def prompt_and_settings(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[torch.Tensor, dict[str, Any]]:
    """`args` may also be what a tokenizer returns."""
    driven_module(model)
    args = args if isinstance(args, tuple) else (args,)
    given, settings = [x for x in args if not isinstance(x, Mapping)], dict(kwargs or {})
    for named in (x for x in args if isinstance(x, Mapping)):
        settings |= named
    given += [settings.pop(name) for name in ("inputs", input_name(model)) if name in settings]
    if len(given) != 1 or not isinstance(given[0], (torch.Tensor, np.ndarray)):
        raise UsageError(f"With generate=True, args holds one tensor: the {input_name(model)} of one prompt.")
    prompt, mask = torch.as_tensor(given[0]), settings.pop("attention_mask", None)
    if prompt.is_meta or not prompt.numel() or prompt.dim() < 2 or len(prompt) != 1:
        raise UsageError(
            f"generate=True takes one real prompt, whose first axis has the size 1; got {describe(prompt)}."
        )
    require_full_mask(mask if mask is None else torch.as_tensor(mask).cpu(), not prompt.is_floating_point())
    require_plain_sampling(settings)
    if tensors := [name for name, value in settings.items() if has_entries(value)]:
        raise UsageError(f"A file that generates has one input, {input_name(model)}, so it cannot take {tensors[0]}.")
    return prompt.to(device_of(model), torch.float32 if prompt.is_floating_point() else torch.int64), settings


def sample_prompts(model: Any, samples: Any) -> Iterator[tuple[str, torch.Tensor]]:
    driven_module(model)
    if isinstance(samples, (list, tuple)) and any(isinstance(x, str) and not Path(x).exists() for x in samples):
        raise UsageError(
            "A sample is a tensor of tokens or a file of one, and no text. Put it through the tokenizer first."
        )
    for name, sample in listed(samples):
        if isinstance(sample, Path):
            sample = tuple(read_arrays(sample))
        prompt, settings = prompt_and_settings(
            model, sample.tensors()[0] if isinstance(sample, Prepared) else sample, {}
        )
        if settings:
            raise UsageError(f"{name} has {min(settings)}. A sample is a prompt, and has the example's settings.")
        yield name, prompt


def require_room(samples: Sequence[Recording], longest_source: int) -> None:
    for sample in samples:
        prompt, first = sample.prompt, samples[0]
        if prompt.dtype != first.prompt.dtype or (prompt.is_floating_point() and prompt.shape != first.prompt.shape):
            raise UsageError(f"{sample.name} has another dtype or shape than {first.name}. Pad it as that is padded.")
        if not prompt.is_floating_point() and 0 < longest_source < (length := prompt.shape[1]):
            raise UsageError(f"{sample.name} has {length} tokens. Export with capacity={{'source': {length}}} or more.")


def in_float32(model: Any) -> Any:
    """The model, or a copy of it if it holds floats of 16 bits."""
    widened: dict[int, Any] = {}
    for x in itertools.chain(model.parameters(), model.buffers()):
        if x.is_floating_point() and x.itemsize == 2:
            wide = x.detach().float()
            widened[id(x)] = torch.nn.Parameter(wide, x.requires_grad) if isinstance(x, torch.nn.Parameter) else wide
    return copy.deepcopy(model, widened) if widened else model


def left_as_it_was(model: Any) -> AbstractContextManager[object]:
    """`generate` may leave a cache in the model, or other tables for its positions."""
    return putting_back(Heap({"self": model}, is_eager=True))


def recordings(
    model: Any,
    samples: Iterable[Recording],
    settings: Mapping[str, Any],
    generation: Generation,
    longest_source: int,
    check_time: Callable[[], None] = lambda: None,
) -> Iterator[Recording]:
    """Of the samples, and then of prompts made from the first: the shortest, the longest, and one between."""

    def steer(recording: Recording, scores: torch.Tensor) -> torch.Tensor:
        check_time()
        return without_eos(generation.decoding.eos_token_id, scores)

    def recorded(recording: Recording, steps: int) -> Recording:
        start = len(generation.decoder_prompt) or recording.prompt.shape[1]
        if start + _FEWEST_STEPS > generation.context:
            raise UsageError(
                f"{recording.name} starts from {start} tokens, too many for a context of {generation.context}. "
                f"Pass capacity={{'context': {2 * start + _FEWEST_STEPS}}} or more."
            )
        recording.asked = min(steps, generation.context - start)
        own = for_steps(with_mask(recording.prompt, settings), recording.asked)
        return record(model, recording, own, steer, recording.asked)

    first, *others = samples
    yield recorded(first, generation.context if generation.decoder_prompt else _STEPS_OF_A_SAMPLE)
    yield from (recorded(sample, _STEPS_OF_A_SAMPLE) for sample in others)
    for change, prompt in _derived(first, generation, longest_source).items():
        yield recorded(Recording(f"{first.name}, {change}", prompt, is_derived=True), _STEPS_OF_A_DERIVED_PROMPT)


def _derived(first: Recording, generation: Generation, longest_source: int) -> dict[str, torch.Tensor]:
    if first.prompt.is_floating_point():
        return {"blank": torch.zeros_like(first.prompt), "flipped": first.prompt.flip(-1)}
    text = first.prompt[0].tolist() if generation.decoder_prompt else first.steps[-1].sequence
    longest = longest_source if generation.decoder_prompt else max(generation.context - _STEPS_OF_A_DERIVED_PROMPT, 1)
    return {
        f"at a length of {length}": first.prompt.new_tensor([list(itertools.islice(itertools.cycle(text), length))])
        for length in (1, min(2, longest), max(longest * 2 // 5, 1), longest)
    }
