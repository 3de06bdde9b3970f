"""What one export is asked to do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillgraph._images import ImageSpec
from stillgraph._targets import ANY_RUNTIME, Target
from stillgraph._trees import Call
from stillgraph._verification.checker import Rules


@dataclass
class Input:
    name: str
    load: Callable[[], Call]  # files are read when needed, so that a large folder takes little memory
    is_noise: bool = False  # made up from a shape

    @classmethod
    def of(cls, name: str, call: Call, is_noise: bool = False) -> Input:
        return cls(name, functools.partial(lambda call: call, call), is_noise)


@dataclass
class Job:
    model: Callable[..., Any]
    inputs: list[Input]  # the example first
    path: Path
    capacity: Mapping[str, int] = field(default_factory=dict)
    opset: int = 18
    providers: Sequence[str] = ("cpu",)
    simplify: bool = True
    verify: bool = True
    rules: Rules = field(default_factory=Rules)
    target: Target = ANY_RUNTIME
    max_paths: int = 512
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    external_data: bool = False  # a model above 2 GB has it anyway
    in_onnx_export: bool = False
    image: ImageSpec | None = None
    on_stage: Callable[[str], None] = lambda stage: None
