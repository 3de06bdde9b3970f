"""Makes a verified float32 program a file of fewer bits, keeping as little in float32 as the agreement allows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stillgraph._base.errors import RefusalError, UsageError
from stillgraph._base.manifest import KEY, KeptLayer, Precision
from stillgraph._base.targets import Int8Form
from stillgraph._sources.cases import Case
from stillgraph._verification.checker import Checker, Criteria
from stillgraph._verification.compare.agreement import EXPLAINED
from stillgraph._verification.references.schedule import cases_for
from stillgraph._verification.reports.report import Report, VerificationError
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.precision.decisions import require_exact_decisions
from stillgraph.exporters.to_onnx.assembly import Assembled, assemble
from stillgraph.exporters.to_onnx.saving import Staged
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.ir.verifier import verify
from stillgraph.rewrites.legalize.precision.border import Border, Layer
from stillgraph.rewrites.legalize.precision.conversion import Conversion, Converted, Keep
from stillgraph.rewrites.legalize.precision.grids import without_checks_of_quantisers
from stillgraph.rewrites.legalize.precision.to_float16 import ToFloat16
from stillgraph.rewrites.legalize.precision.to_int8 import ToInt8
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner

ADVISED_SAMPLES = 32
_FEWEST_TO_HOLD_OUT, _HELD_OUT_EVERY = 16, 4
_SAMPLES_FOR_RANKING = 3
_REMEMBERED_CASES = 32
_MOST_KEPT = 0.5  # of the weights, and of the MACs; with more, the file is not of the precision that was asked for
_CLOSE_ENOUGH = 0.25  # of the kept layers; to save fewer is not worth another trial
_KEPT_AS = {Keep.ARITHMETIC: "int8 weights, float32 arithmetic", Keep.ALL: "float32"}


def require_samples(job: Job) -> None:
    if job.options.is_quantised and all(given.is_noise for given in job.inputs):
        raise UsageError(
            f"{job.options.precision} is calibrated on real inputs, and there are none. "
            f"Pass {ADVISED_SAMPLES} or more typical ones, as samples=... or --samples FOLDER."
        )


def _form_for(job: Job) -> Int8Form:
    form = job.target.int8
    return (
        dataclasses.replace(form, activation_bits=16, largest_weight=127) if job.options.precision == "w8a16" else form
    )


@dataclass
class Approximated:
    assembled: Assembled
    path: Path
    report: Report | None = None
    seconds: float | None = None


@dataclass
class _Trial:
    """One conversion, and how it was judged."""

    converted: Converted
    assembled: Assembled
    report: Report
    agrees: bool
    seconds: float | None


class Approximation:
    def __init__(self, fitted: Fitted, program: Program, limits: Sequence[PlannedLimit]) -> None:
        self._job = job = fitted.job
        self._fitted, self._limits = fitted, limits
        places = [at for at, given in enumerate(job.inputs) if not given.is_noise] or range(len(job.inputs))
        self._judged = [job.inputs[at] for at in places]
        is_enough = job.options.verify and len(self._judged) >= _FEWEST_TO_HOLD_OUT
        self._held_out = range(_HELD_OUT_EVERY - 1, len(self._judged) if is_enough else 0, _HELD_OUT_EVERY)
        evaluators = fitted.evaluators
        self._samples = [evaluators[at] for place, at in enumerate(places) if place not in self._held_out]
        self._border = Border(without_checks_of_quantisers(program) if job.options.is_quantised else program)
        if not self._border.layers:
            raise RefusalError(
                f"The model has no convolution, product or embedding with learned float32 weights (32 different "
                f"values or more), so nothing can be computed in {job.options.precision}. Leave out the precision."
            )
        job.progress.enter(f"calibrate on {len(self._samples)} samples")
        self._conversion: Conversion = (
            ToInt8(self._border, self._samples, _form_for(job))
            if job.options.is_quantised
            else ToFloat16(self._border, self._samples)
        )
        self._remembered: list[Case] = []

    def written(self, files: Staged) -> Approximated:
        job, plans = self._job, self._plans()
        if not job.options.verify:
            _, assembled = self._assembled(next(plans))
            return Approximated(assembled, files.write(assembled.model, job.options.external_data))
        found = self._fewest_kept(plans, files)
        assembled = self._with_agreement(found.assembled, found.report)
        path, cases = files.write(assembled.model, job.options.external_data), self._cases()
        first_cases = itertools.islice(cases, _SAMPLES_FOR_RANKING)
        require_exact_decisions(self._border, found.converted, assembled, path, first_cases, self._assemble_float32)
        return Approximated(assembled, path, found.report, found.seconds)

    def _fewest_kept(self, plans: Iterator[dict[Layer, Keep]], files: Staged) -> _Trial:
        """Doubles the steps until the agreement is reached, then takes back those that it can do without."""
        drawn, too_few, failed = [next(plans)], -1, list[Report]()
        while not (found := self._tried(drawn[-1], files)).agrees:
            too_few, failed = len(drawn) - 1, [*failed, found.report]
            drawn += itertools.islice(plans, max(too_few, 1))
            if len(drawn) - 1 == too_few:
                raise self._too_low(max(failed, key=lambda report: report.agreement or 0))
        enough = len(drawn) - 1
        while enough - too_few > max(_CLOSE_ENOUGH * enough, 1):
            middle = (too_few + enough) // 2
            if (trial := self._tried(drawn[middle], files)).agrees:
                found, enough = trial, middle
            else:
                too_few = middle
        return found

    def _tried(self, kept: Mapping[Layer, Keep], files: Staged) -> _Trial:
        job = self._job
        converted, assembled = self._assembled(kept)
        path = files.write(assembled.model, job.options.external_data)
        checker = Checker(path, job.providers, Criteria(), held_out=self._held_out)
        report = checker.check_all(self._cases())
        if checker.conversion_fault or any(sample.status == "fail" for sample in report.samples):
            raise VerificationError(f"The export failed its check in {job.options.precision}.\n\n{report}", report)
        agrees = report.agreement is None or report.agreement >= job.options.least_agreement
        return _Trial(converted, assembled, report, agrees, checker.seconds if agrees else None)

    def _too_low(self, best: Report) -> VerificationError:
        job = self._job
        other = ", give more samples, or use float16" if job.options.is_quantised else ""
        if min(best.agreements, key=lambda found: found.value).kind == EXPLAINED:
            other += ". The errors are large beside what tells the samples apart, so see that those differ enough"
        return VerificationError(
            f"In {job.options.precision} the agreement reaches {best.agreement:.3f} with up to half of the weights "
            f"and of the arithmetic in float32, and min_agreement is {job.options.least_agreement:g}. "
            f"Lower that{other}.\n\n{best}",
            best,
        )

    def _cases(self) -> Iterator[Case]:
        yield from self._remembered[:]
        calls = ((given.name, given.load(), False) for given in self._judged[len(self._remembered) :])
        for case in cases_for(self._job.source, calls, self._job.variation):
            if len(self._remembered) < _REMEMBERED_CASES:
                self._remembered.append(case)
            yield case

    def _plans(self) -> Iterator[dict[Layer, Keep]]:
        """What to keep in higher precision. Each has one step more, which takes the most noise out of a layer."""
        kept = dict(self._conversion.out_of_range)
        if too_much := self._undelivered(kept):
            first = _described(next(iter(kept)), Keep.ALL, self._job.options.precision)
            why = "are not finite" if self._job.options.is_quantised else "are too large or too small for it"
            raise RefusalError(
                f"The file would not be in {self._job.options.precision}: {too_much} must stay in float32, "
                f"since on the samples their values {why}, first in the {first.weights} at "
                f"{first.source or 'an unknown line'}. Check the samples and their scale, or leave out the precision."
            )
        yield dict(kept)
        self._job.progress.enter("find the layers that lose most")
        gains = self._conversion.gains(self._samples[:_SAMPLES_FOR_RANKING])
        for layer, keep in sorted((step for step in gains if gains[step] > 0), key=lambda step: -gains[step]):
            if keep > kept.get(layer, Keep.NOTHING) and not self._undelivered(kept | {layer: keep}):
                kept[layer] = keep
                yield dict(kept)

    def _undelivered(self, kept: Mapping[Layer, Keep]) -> str | None:
        """What is too much, if those layers are kept."""
        weights = sum(layer.size for layer, keep in kept.items() if keep is Keep.ALL)
        shares = {
            "weights": weights / sum(layer.size for layer in self._border.layers),
            "MACs": min(sum(layer.macs for layer in kept) / (self._conversion.converted_macs or 1), 1),
        }
        return next((f"layers with {x:.0%} of the {what}" for what, x in shares.items() if x > _MOST_KEPT), None)

    def _assembled(self, kept: Mapping[Layer, Keep]) -> tuple[Converted, Assembled]:
        job, border = self._job, self._border
        job.progress.enter(f"convert to {job.options.precision}" + (f", but for {len(kept)} layers" if kept else ""))
        planner = Planner({}, [], {limit.site: limit for limit in self._limits})
        converted = self._conversion.convert(kept, planner)
        if job.verifies_passes:
            verify(converted.program, Stage.LEGAL, job.target, f"the conversion to {job.options.precision}")
        results = border.program.outputs[: len(self._fitted.returned) or None]
        precision = Precision(
            job.options.precision,
            job.options.least_agreement,
            calibrated_on=len(self._samples),
            logits=[place for place, output in enumerate(results) if border.gives_logits(output)],
            kept=[_described(layer, kept[layer], job.options.precision) for layer in border.layers if layer in kept],
        )
        options = dataclasses.replace(self._fitted.file_options, precision=precision, float32_program=border.program)
        inner = list(converted.network_values.values())
        names = self._fitted.input_names, self._fitted.output_names
        return converted, assemble(converted.program, list(planner.limits.values()), *names, options, inner)

    def _assemble_float32(self, program: Program, inputs: Sequence[str]) -> Assembled:
        """A plain file, in which the next state is one more output."""
        unnamed = dataclasses.replace(self._job.options, input_names=())
        options = dataclasses.replace(self._job.file_options, given=unnamed, is_batched=False)
        state = [f"/state_{place}" for place in range(len(self._fitted.ports.state))]
        return assemble(program, self._limits, inputs, [*self._fitted.output_names, *state], options)

    def _with_agreement(self, assembled: Assembled, report: Report) -> Assembled:
        assert assembled.manifest.precision
        precision = dataclasses.replace(
            assembled.manifest.precision, agreement=report.agreement, held_out=len(self._held_out)
        )
        assembled.manifest = dataclasses.replace(assembled.manifest, precision=precision)
        assembled.model.metadata_props[KEY] = assembled.manifest.to_json()
        return assembled


def _described(layer: Layer, keep: Keep, precision: str) -> KeptLayer:
    call = layer.calls[0]
    more_bytes = (2 if precision == "float16" else 3) * layer.size if keep is Keep.ALL else 0
    weights = f"{call.op} {list(layer.weights.dims)}"
    return KeptLayer(call.line.short if call.line.number else "", weights, _KEPT_AS[keep], more_bytes, layer.macs)
