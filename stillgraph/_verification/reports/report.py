"""The result of a verification, and its JSON form."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from stillgraph._base.errors import StillgraphError, UsageError, first_line
from stillgraph._base.manifest import Array, Limit, known_fields, with_way_out
from stillgraph._runtime.placement import Placement
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS

FORMAT = 1
ERROR_DECADES = range(-9, 1)  # the histogram's bins end at these powers of ten; the last has no end

Verdict = Literal["pass", "fail", "unknown"]
Status = Literal["pass", "fail", "unknown", "inexact", "raises"]
_EXIT_STATUS = {"pass": 0, "fail": 1, "unknown": 3}
_WORDS = {"pass": "PASS", "fail": "FAIL", "unknown": "CANNOT TELL"}


@dataclass
class OutputResult:
    name: str
    dtype: str
    shape: list[int]
    tolerance: float
    max_error: float | None = None  # None where the shapes differ
    passes_at: float | None = None  # the smallest tolerance that covers the error
    histogram: list[int] = field(default_factory=list)  # rows, by the decade of their relative error

    def record(self, absolute: Array, relative: Array) -> None:
        self.max_error, self.passes_at = float(absolute.max(initial=0)), float(relative.max(initial=0))
        bins = np.searchsorted([10.0**decade for decade in ERROR_DECADES[:-1]], relative)
        self.histogram = np.bincount(bins, minlength=len(ERROR_DECADES)).tolist()


@dataclass
class SampleResult:
    name: str
    provider: str
    status: Status
    derived: bool = False
    problems: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    outputs: list[OutputResult] = field(default_factory=list)
    needed: dict[str, int] = field(default_factory=dict)
    agreement: float | None = None  # of an approximate file

    @property
    def is_undecided(self) -> bool:
        return self.status in ("unknown", "inexact")

    @property
    def compared(self) -> list[OutputResult]:
        """The outputs whose errors count: not those of an undecided input, nor those that were excused."""
        if self.status == "pass":
            return [x for x in self.outputs if x.passes_at is not None and x.passes_at <= x.tolerance]
        return self.outputs if self.status == "fail" else []


@dataclass
class Agreement:
    outputs: str
    kind: str
    samples: str  # which it is pooled over
    value: float


@dataclass
class Report:
    """`verdict` is "pass", "fail", or "unknown" when the samples could not tell."""

    file: str
    verdict: Verdict = "unknown"
    summary: str = ""
    samples: list[SampleResult] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what the samples left unproven
    limits: list[Limit] = field(default_factory=list)
    providers: dict[str, Placement | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # about the model, whatever the verdict
    precision: str = "float32"
    agreement: float | None = None  # the lowest of `agreements`
    agreements: list[Agreement] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)  # the samples that calibration did not see

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.verdict]

    @property
    def headline(self) -> str:
        return f"{_WORDS[self.verdict]}: {self.summary}"

    @property
    def outputs(self) -> list[OutputResult]:
        """Each output's worst result over all samples that were compared."""
        worst: dict[str, OutputResult] = {}
        for output in (output for sample in self.samples for output in sample.compared):
            known = worst.setdefault(
                output.name, OutputResult(output.name, output.dtype, output.shape, output.tolerance)
            )
            if output.max_error is not None and output.passes_at is not None:
                known.max_error = max(known.max_error or 0.0, output.max_error)
                known.passes_at = max(known.passes_at or 0.0, output.passes_at)
            if output.histogram:
                totals = known.histogram or [0] * len(output.histogram)
                known.histogram = [a + b for a, b in zip(totals, output.histogram, strict=True)]
        for output in (output for sample in self.samples if sample.status == "fail" for output in sample.outputs):
            if output.max_error is None:
                worst[output.name].max_error = worst[output.name].passes_at = None
        return list(worst.values())

    @property
    def next_step(self) -> str:
        if self.verdict == "fail" and self.gaps and self.summary.endswith(self.gaps[0]):
            return "no input differs. Add the sample or the file that is missing, or leave out --require-coverage."
        if self.verdict == "fail":
            return "do not ship this file. --html report.html shows each input, and the manual's trouble.md the causes."
        if all(sample.derived for sample in self.samples):
            return "check the file on real inputs, with --samples FOLDER (samples= in Python)."
        if self.verdict == "unknown" and any(sample.status == "inexact" for sample in self.samples):
            return "raise the limit that the verdict names, or replace that line with a hook, and export again."
        if self.verdict == "unknown" and any(sample.status == "unknown" for sample in self.samples):
            return "check the file on other samples: on this one, rounding or ties decide the model's own result."
        if self.verdict == "unknown":
            return "check the file with trained weights, on samples in which the model finds something."
        where = "on its chip" if self.providers.keys() & TOOLCHAINS.keys() else "in any ONNX runtime"
        return f"run the file {where}" + (", and test its output exact on each call." if self.limits else ".")

    @property
    def needed(self) -> dict[str, int]:
        """The most that any sample asked of each limit."""
        return {
            limit.site: max((s.needed.get(limit.site, 0) for s in self.samples), default=0) for limit in self.limits
        }

    def why_inexact(self, sample: SampleResult) -> str:
        """With one way out that serves all samples like it."""
        alike = [other for other in self.samples if other.derived == sample.derived]
        demands = {limit.site: max(other.needed.get(limit.site, 0) for other in alike) for limit in self.limits}
        return with_way_out(sample.problems[0], self.limits, demands)

    @property
    def overflows(self) -> list[str]:
        """Explains a count above its capacity that does not decide the verdict, since no real sample had it."""
        capacities = [limit for limit in self.limits if limit.is_capacity]
        over = [s for s in self.samples if any(s.needed.get(x.site, 0) > x.capacity for x in capacities)]
        if not over or not all(sample.derived for sample in over) or over[0].status != "inexact":
            return []
        return [
            f"{over[0].name} is no real input, and was not compared, since exact is false there. "
            f"That matters only if real ones need as much: {self.why_inexact(over[0])}"
        ]

    def to_json(self) -> str:
        return json.dumps(_finite({"format": FORMAT, **asdict(self)}), indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> Report:
        try:
            stored = json.loads(text)
            if stored["format"] > FORMAT:
                raise UsageError(f"This report has format {stored['format']}. Upgrade stillgraph to read it.")
            for sample in stored["samples"]:
                for output in sample["outputs"]:
                    output.update({key: math.inf for key in ("max_error", "passes_at") if output[key] == "inf"})
                sample["outputs"] = [known_fields(OutputResult, output) for output in sample["outputs"]]
            stored["samples"] = [known_fields(SampleResult, sample) for sample in stored["samples"]]
            stored["limits"] = [known_fields(Limit, limit) for limit in stored["limits"]]
            stored["agreements"] = [known_fields(Agreement, found) for found in stored.get("agreements", ())]
            stored["providers"] = {name: at and known_fields(Placement, at) for name, at in stored["providers"].items()}
            return known_fields(cls, stored)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"This is not a stillgraph report ({first_line(error)}).") from error

    def __str__(self) -> str:
        from stillgraph._verification.reports.formats import as_text

        return as_text(self)


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it is written as the string "inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return "inf" if value == math.inf else value


class VerificationError(StillgraphError):
    """A file does not compute what its reference computes."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report
