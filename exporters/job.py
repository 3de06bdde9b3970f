"""What one export is asked to do."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillgraph._base.errors import wants_debug
from stillgraph._base.targets import ANY_RUNTIME, Target
from stillgraph._runtime.images import ImageSpec
from stillgraph._torch.original import Original
from stillgraph._torch.samples import Input
from stillgraph._torch.variation import Variation
from stillgraph._verification.checker import Criteria
from stillgraph.exporters.to_onnx.assembly import FileOptions


@dataclass
class Job:
    model: Callable[..., Any]
    inputs: list[Input]  # the example first
    path: Path
    capacity: Mapping[str, int] = field(default_factory=dict)
    tiers: Sequence[Mapping[str, int]] = ()  # where smaller files differ from `capacity`, the smallest first
    is_smaller_tier: bool = False
    variation: Variation = field(default_factory=Variation)
    stateful: bool | None = None  # as it was asked for. What the capture finds is in `variation`
    opset: int = 18
    providers: Sequence[str] = ("cpu",)
    simplify: bool = True
    verify: bool = True
    criteria: Criteria = field(default_factory=Criteria)
    target: Target = ANY_RUNTIME
    precision: str = "float32"
    min_agreement: float = 0.9
    max_paths: int = 512
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    drops_surplus_names: bool = False  # as torch's exporter does
    external_data: bool = False  # a model above 2 GB has it anyway
    in_onnx_export: bool = False
    image: ImageSpec | None = None
    dump: Path | None = None
    debug: bool = field(default_factory=wants_debug)
    on_stage: Callable[[str], None] = lambda stage: None

    @property
    def verifies_passes(self) -> bool:
        return self.debug or bool(os.environ.get("STILLGRAPH_VERIFY_PASSES"))

    @property
    def file_options(self) -> FileOptions:
        return FileOptions(
            self.opset,
            self.target,
            self.input_names,
            self.output_names,
            self.image,
            self.simplify,
            self.drops_surplus_names,
            is_batched=self.variation.is_batched,
            is_first_call=self.stateful is False,
            renews_arguments=self.variation.is_stateful and self.variation.renews_arguments,
            metadata=self.model.file.metadata if isinstance(self.model, Original) else {},
        )
