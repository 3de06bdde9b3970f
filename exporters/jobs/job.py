"""What one export is asked to do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stillgraph._base.errors import wants_debug
from stillgraph._base.options import Options
from stillgraph._base.progress import Progress
from stillgraph._base.targets import Target
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources.samples import Input
from stillgraph._sources.source import Source
from stillgraph._sources.variation import Variation
from stillgraph._verification.checker import Criteria
from stillgraph.exporters.jobs.dump import Dump
from stillgraph.exporters.to_onnx.assembly import FileOptions


@dataclass
class Job:
    """The options of one export, and what they come to for its source."""

    source: Source
    inputs: list[Input]  # the example first
    path: Path
    options: Options
    capacity: Mapping[str, int]
    tiers: Sequence[Mapping[str, int]]  # where smaller files differ from `capacity`, the smallest first
    variation: Variation
    opset: int
    providers: Sequence[str]
    criteria: Criteria
    target: Target
    dump: Dump | None
    image: ImageSpec | None
    progress: Progress
    is_smaller_tier: bool = False
    drops_surplus_names: bool = False  # as torch's exporter does
    may_raise_opset: bool = False
    debug: bool = field(default_factory=wants_debug)

    @property
    def verifies_passes(self) -> bool:
        return self.debug or bool(os.environ.get("STILLGRAPH_VERIFY_PASSES"))

    @property
    def file_options(self) -> FileOptions:
        return FileOptions(
            self.options,
            self.opset,
            self.target,
            self.image,
            self.drops_surplus_names,
            self.may_raise_opset,
            is_batched=self.variation.is_batched,
            shared=self.variation.shared,
            renews_arguments=self.variation.is_stateful and self.variation.renews_arguments,
            metadata=self.source.metadata,
            classes=self.source.classes,
        )
