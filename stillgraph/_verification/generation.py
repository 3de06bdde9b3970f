"""Verifies a file that generates: its logits along eager's own tokens, and its choice of each token."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from stillgraph._base.errors import InexactError, first_line
from stillgraph._base.generation import CONTEXT
from stillgraph._base.manifest import Array, Manifest
from stillgraph._onnx.files import files_of
from stillgraph._runtime.decoding import scores_of
from stillgraph._runtime.generating import Stream
from stillgraph._runtime.providers import UNTUNED, Tuning
from stillgraph._runtime.tiers import Tiers
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._sources.cases import Case
from stillgraph._sources.generation.recording import Recording
from stillgraph._sources.generation.steps import Steps
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call, to_array
from stillgraph._verification.checker import Criteria
from stillgraph._verification.compare.comparison import Comparison, compare
from stillgraph._verification.compare.tolerance import FLOAT16_RUNTIME, FULL, distance
from stillgraph._verification.references.eager import eager_case
from stillgraph._verification.reports.report import Agreement, OutputResult, Report, SampleResult

_NAMES = ["logits of the prompt", "logits of the steps"]
_STEPS_AFTER_A_RESET = 4
_MOST_TO_REPACK = 200 << 20  # bytes
_FEWEST_TOKENS = 16
_MASKED = 1e4  # a larger logit stands for a token that is ruled out


def _spares_memory(path: Path, manifest: Manifest) -> bool:
    """The model is in memory too. The kernel for 4 bits needs its own layout, which is small."""
    return not manifest.precision and sum(file.stat().st_size for file in files_of(path)) > _MOST_TO_REPACK


def opened(path: Path, manifest: Manifest, provider: str) -> Tiers:
    return Tiers(path, manifest, provider, Tuning.sparing_memory() if _spares_memory(path, manifest) else UNTUNED)


class GenerationChecker:
    def __init__(self, path: Path, manifest: Manifest, steps: Steps, criteria: Criteria) -> None:
        assert manifest.generation
        self._path, self._manifest, self._generation = path, manifest, manifest.generation
        self._steps, self._criteria = steps, criteria
        self._precision = manifest.precision if criteria.tolerance is None and not criteria.strict else None
        self._report = Report(path.name, precision=manifest.precision.name if manifest.precision else "float32")
        self._answered: set[int] = set()  # the tokens that agreement is measured on
        self.seconds: float | None = None  # of the first recording, if it has run as it does in `load`

    def check_all(
        self, recordings: Sequence[Recording], providers: Sequence[str], check_time: Callable[[], None] = lambda: None
    ) -> Report:
        """The first recording runs once more at the end, when the others have left their traces."""
        first, agreed = recordings[0], Counter[bool]()
        again = dataclasses.replace(
            first, name=f"{first.name}, after a reset", is_derived=True, steps=first.steps[:_STEPS_AFTER_A_RESET]
        )
        for provider in providers:
            graphs = opened(self._path, self._manifest, provider)
            self._report.providers[provider] = graphs.largest.placement()
            for recording in (*recordings, again):
                result = SampleResult(recording.name, provider, "pass", recording.is_derived)
                result.needed = {CONTEXT: len(recording.steps[-1].sequence) + 1}
                self._report.samples.append(result)
                try:
                    got = self._logits(graphs, recording, check_time)
                except InexactError as error:
                    result.status, result.problems = "fail", [f"eager answers, and the file is flagged. {error}"]
                    continue
                self._judge(recording, got, graphs.largest.computes_in_float16, result, agreed)
            del graphs  # before the next provider gets the weights
        if providers[0] in TOOLCHAINS or _spares_memory(self._path, self._manifest):
            self.seconds = None
        return self._concluded(agreed)

    def _logits(self, graphs: Tiers, recording: Recording, check_time: Callable[[], None]) -> Array:
        started = time.perf_counter()
        stream = Stream(graphs, self._generation, to_array(recording.prompt))
        rows = [stream.logits]
        for step in recording.steps[1:]:
            check_time()
            stream.add(step.sequence[-1:])
            rows.append(stream.logits)
        self.seconds = self.seconds or time.perf_counter() - started
        return np.stack(rows)

    def _judge(
        self, recording: Recording, got: Array, in_float16: bool, result: SampleResult, agreed: Counter[bool]
    ) -> None:
        want = np.stack([step.logits for step in recording.steps if step.logits is not None])
        if self._choices(recording, want) != [step.best for step in recording.steps]:
            result.status, result.problems = "fail", ["on eager's own logits, the file's settings choose other tokens"]
        elif self._precision:
            same = [a == step.best for a, step in zip(self._choices(recording, got), recording.steps, strict=True)]
            result.agreement = sum(same) / len(same)
            agreed.update([] if recording.is_derived else same)
            self._answered.update(step.best for step in recording.steps if not recording.is_derived)
        else:
            found = self._compared(recording, want, got, in_float16)
            result.status, result.problems = found.status, found.problems
            result.excused, result.outputs = found.excused, found.outputs

    def _choices(self, recording: Recording, logits: Iterable[Array]) -> list[int]:
        decoding = dataclasses.replace(self._generation.decoding, max_new_tokens=recording.asked)
        start, pairs = len(recording.steps[0].sequence), zip(logits, recording.steps, strict=True)
        return [int(scores_of(decoding, row, step.sequence, start).argmax()) for row, step in pairs]

    def _compared(self, recording: Recording, want: Array, got: Array, in_float16: bool) -> Comparison:
        """Replays of eager, which may excuse a difference, are prepared only where there is one."""
        case = Case(recording.name, [], [], recording.is_derived, outputs=[want[:1], want[1:]], tables=[0, 1])
        case.output_names, parts = _NAMES, [got[:1], got[1:]]
        tolerance = self._criteria.tolerance or (FLOAT16_RUNTIME if in_float16 else None)
        outputs = list(map(functools.partial(_measured, tolerance or FULL), _NAMES, case.outputs, parts))
        if all(x.passes_at is not None and x.passes_at <= x.tolerance for x in outputs):
            return Comparison("pass", outputs=outputs)
        found = compare(case, parts, tolerance, strict=True)
        if self._criteria.strict:
            return found
        tokens = recording.prompt.new_tensor([recording.steps[-1].sequence], dtype=torch.int64)
        pieces = tokens[:, len(recording.steps[0].sequence) :].split(1, 1)
        source = Source(functools.partial(_in_eager, self._steps, pieces))
        replayed = eager_case(source, recording.name, Call.of((recording.prompt,)))
        if replayed.error:
            return dataclasses.replace(found, problems=[*found.problems, first_line(replayed.error)])
        replays = replayed.float16_replays if in_float16 and replayed.float16_replays else replayed.replays
        return compare(dataclasses.replace(case, replays=replays), parts, tolerance)

    def _concluded(self, agreed: Counter[bool]) -> Report:
        report = self._report
        failed = [x for x in report.samples if x.status == "fail"]
        undecided = [x for x in report.samples if x.is_undecided and not x.derived]
        found = "the file's logits match eager's"
        if self._precision and agreed:
            report.agreement = agreed[True] / agreed.total()
            report.agreements = [Agreement("logits", "next token", f"{agreed.total()} tokens", report.agreement)]
            found = f"in {report.precision} the file agrees with eager on the next token to {report.agreement:.3f}"
            if len(self._answered) < min(_FEWEST_TOKENS, agreed.total() / 4):
                report.gaps = [f"eager's answers repeat {len(self._answered)} tokens, so the agreement proves little"]
        if worst := next(iter(failed or undecided), None):
            report.verdict = "fail" if failed else "unknown"
            report.summary = f"{worst.name} on {worst.provider}: {worst.problems[0]}"
        elif self._precision and (report.agreement or 0) < self._precision.min_agreement:
            report.verdict = "fail"
            report.summary = f"{found}, and the least allowed is {self._precision.min_agreement:g}"
        else:
            passed = {(x.name, x.derived) for x in report.samples if x.status == "pass"}
            kinds = Counter("derived input" if is_derived else "sample" for _, is_derived in sorted(passed))
            checks = " and ".join(f"{kinds[x]} {x}{'s' * (kinds[x] > 1)}" for x in ("sample", "derived input"))
            report.verdict = "pass"
            longest = max(x.needed[CONTEXT] for x in report.samples)
            report.summary = f"{found} on {checks}, up to {longest} tokens in a context of {self._generation.context}"
            report.summary += "".join(f", but {gap}" for gap in report.gaps)
        return report


def _measured(tolerance: float, name: str, want: Array, got: Array) -> OutputResult:
    """Only differences between logits mean something, so an error counts against the largest of its row."""
    result = OutputResult(name, str(want.dtype), list(want.shape), tolerance)
    errors, sizes = distance(want, got).max(1), np.abs(want)
    result.record(errors, errors / sizes.max(1, where=sizes < _MASKED, initial=np.finfo(np.float32).tiny))
    return result


def _in_eager(steps: Steps, pieces: Sequence[torch.Tensor], prompt: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits = steps.logits_along(prompt, pieces)
    return logits[:1], logits[1:]
