"""What a library gives for a name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class NamedModel:
    """A model, and how a photo, a line of text or a recording becomes its tensors.

    Attributes:
        model: Takes those tensors by position.
        prepare: Gives them for a batch of one. For photos it gets an RGB PIL image and the height and width that the
            file has, or None for its own choice. For text it gets a str, and for audio a float32 array of one channel.
        network: The module that `--weights` is loaded into, if that is not `model`.
        lengths: The tiers of the second axis of all inputs, if that varies.
        classes: The names of the labels.
        note: What the user should know of this model.
    """

    model: Callable[..., Any]
    takes: Literal["photos", "text", "audio"]
    prepare: Callable[..., Sequence[torch.Tensor]]
    input_names: Sequence[str]
    network: torch.nn.Module | None = None
    lengths: Sequence[int] = ()
    sampling_rate: int = 16000
    classes: Sequence[str] = ()
    note: str | None = None
