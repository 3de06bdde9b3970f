"""Runs cases through a file, and gives the verdict."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array, Manifest, Output, Precision, causes
from stillgraph._onnx.files import PathLike
from stillgraph._onnx.low_precision import delivery_fault
from stillgraph._runtime.beside import later_graphs, smaller_tiers
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.providers import Session
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._sources.cases import Case
from stillgraph._verification.compare import agreement
from stillgraph._verification.compare.comparison import Comparison, compare
from stillgraph._verification.compare.measures import Measure, by_group, pooled
from stillgraph._verification.compare.presence import LinedUp, lined_up
from stillgraph._verification.compare.tolerance import FLOAT16_RUNTIME
from stillgraph._verification.driving import Driver
from stillgraph._verification.float16_runtime import Decisions
from stillgraph._verification.neighbours import may_turn_away, neighbours
from stillgraph._verification.reports.report import Agreement, Report, SampleResult

_QUICK_REPLAY = 0.01  # seconds
_FLOAT16_HARDWARE = Precision("float16", min_agreement=0.9)  # as for a file of that precision
Observer = Callable[[Case, SampleResult, Sequence[Array]], None]


@dataclass(frozen=True)
class Criteria:
    tolerance: float | None = None
    strict: bool = False
    require_coverage: bool = False

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise UsageError(
                f"The tolerance is a share of each output's magnitude, between 0 and 1; got {self.tolerance}."
            )


class Checker:
    def __init__(
        self,
        path: PathLike,
        providers: Sequence[str],
        criteria: Criteria,
        optimise: bool = True,
        held_out: Container[int] = (),
        built_from: Path | None = None,
    ) -> None:
        """`held_out` has the places of the cases that the calibration of an approximate file did not see.

        `built_from` is the ONNX file behind a folder, if that is at hand.
        """
        self._sessions = [Session(path, x, optimise=optimise, with_sides=True, in_parts=True) for x in providers]
        self._graph = built_from or (None if self._sessions[0].build else Path(path))
        manifest = self._sessions[0].manifest
        if manifest and not manifest.stands_alone:
            raise UsageError(f"{path} serves only some calls of a stream. Verify the file that it belongs to.")
        self.path, self.providers = Path(path), providers
        self._is_built_part = bool(built_from and not manifest)  # a network alone, which a chip rounds in its own way
        self.manifest, self.criteria = manifest, criteria
        self.capacities = self._sessions[0].feeder.capacities  # of the inputs' axes
        files = smaller_tiers(Path(path), manifest)
        later = [] if manifest and manifest.generation else later_graphs(Path(path), manifest)
        self._lacks_tiers = bool(manifest and len([*files, *later, *self._sessions[0].parts]) < len(manifest.beside))
        self._later = [Driver(Session(file, x, optimise=optimise)) for file in later for x in providers]
        tiers = [Session(file, x, optimise=optimise) for file in files for x in providers]
        tiers += [Session(path, optimise=optimise)] if self._sessions[0].parts else []  # the whole file
        self._drivers = [Driver(session) for session in (*self._sessions, *tiers)]
        self._report = Report(Path(path).name, limits=manifest.limits if manifest else [])
        self._report.providers = {session.provider: session.placement() for session in self._sessions}
        self._sides = np.zeros((len(manifest.branches) if manifest else 0, 2), bool)
        self._saw_content, self.conversion_fault = False, self._sessions[0].conversion_fault
        self.conversion_fault = self.conversion_fault or (
            delivery_fault(self._graph, manifest) if self._graph else None
        )
        # A tolerance that is given asks for a comparison of entries, whatever the file is.
        self._precision = (
            manifest.precision if manifest and criteria.tolerance is None and not criteria.strict else None
        )
        self._report.precision = manifest.precision.name if manifest and manifest.precision else "float32"
        self.reference_name = "eager"  # for the verdict
        self.tries_neighbours = bool(self._graph and manifest and any(map(may_turn_away, manifest.limits)))
        self._turned_away: list[SampleResult] = []
        self._passed: dict[int, bool] = {}  # by their places, whether the cases are derived
        self._held_out, self._place = held_out, 0
        self._measures: dict[str, list[Measure]] = {}
        self._decisions = functools.cache(Decisions)

    @property
    def inputs(self) -> dict[str, tuple[str, Sequence[Any]]]:
        batch = [self.manifest.batch] if self.manifest and self.manifest.batch else []
        return {
            name: (kind, [*batch, *shape[len(batch) :]]) for name, (kind, shape) in self._sessions[0].inputs.items()
        }

    @property
    def seconds(self) -> float | None:
        """Of one call on the first provider. None for a toolchain, which may only emulate its chip."""
        return None if self._sessions[0].provider in TOOLCHAINS else self._drivers[0].seconds()

    @property
    def fit(self) -> str | None:
        """How the export fitted its photos."""
        return (self.manifest.image or {}).get("fit") if self.manifest else None

    def check_all(self, cases: Iterable[Case], observe: Observer | None = None) -> Report:
        for place, case in enumerate(cases):
            self._place = place
            self._report.held_out += [case.name] if self._place in self._held_out else []
            for driver in self._later:
                self._check_later_call(driver, case)
            for driver in self._drivers[: len(self._sessions)]:
                result = SampleResult(case.name, driver.session.provider, "pass", case.derived)
                got = self._check(driver, case, result)
                result.problems, result.excused = map(self._with_reference_name, (result.problems, result.excused))
                self._report.samples.append(result)
                if result.status == "pass":
                    self._passed[place] = case.derived
                if observe:
                    observe(case, result, got)
            for driver in self._drivers[len(self._sessions) :]:
                self._check_in_tier(driver, case)
            if self.tries_neighbours and not case.derived and result.status == "pass":
                self._try_neighbours(case)
        self._report.samples += self._turned_away
        return self._conclude()

    def _with_reference_name(self, remarks: list[str]) -> list[str]:
        return [re.sub(r"\beager\b", lambda _: self.reference_name, remark) for remark in remarks]

    def _try_neighbours(self, case: Case) -> None:
        """Of the first sample that passes, each as a first call."""
        assert self.manifest
        self.tries_neighbours, session = False, self._sessions[0]
        session = self._on_the_cpu if session.provider in TOOLCHAINS else session
        for near in neighbours(_feed(session, case), self.manifest):
            demands = self.manifest.demands(session.run(near.feed))
            if near.is_turned_away(self.manifest, demands):
                problems = causes(self.manifest.limits, demands)
                name = f"{case.name}, {near.change}"
                self._turned_away.append(
                    SampleResult(name, session.provider, "inexact", True, problems, needed=demands)
                )

    def _check_later_call(self, driver: Driver, case: Case) -> None:
        """It goes on from its own state, or else from a copy of the file's."""
        if not case.continues:
            driver.state = None
            return
        driver.state = driver.state or {name: x.copy() for name, x in (self._drivers[0].state or {}).items()} or None
        self._check_in_tier(driver, case)

    def _check_in_tier(self, driver: Driver, case: Case) -> None:
        """Only what a smaller tier calls exact counts."""
        session = driver.session
        if driver.can_run(dict(zip(session.inputs, case.inputs, strict=True)), case.continues):
            result = SampleResult(f"{case.name}, in {session.path.name}", session.provider, "pass", case.derived)
            self._check(driver, case, result)
            self._report.samples += [] if result.status == "inexact" else [result]

    def _check(self, driver: Driver, case: Case, result: SampleResult) -> list[Array]:
        session, manifest = driver.session, driver.session.manifest
        feed = driver.fed(_feed(session, case), case.continues)
        if case.raised and not manifest:
            result.status, result.problems = "raises", [f"eager raises {case.raised}"]
            return []
        try:
            raw = driver.run(feed)
        except Exception as error:  # onnxruntime's errors have no common base
            result.status, result.problems = "fail", [f"the file faults: {first_line(error)}"]
            return []
        if manifest is None:
            both = LinedUp(case, list(raw.values()), [])
        else:
            if faults := _contract_faults(manifest, raw):
                result.status, result.problems = "fail", faults
                return []
            result.needed = manifest.demands(raw)
            if case.raised or not raw[manifest.exact]:
                _judge_flag(manifest, bool(raw[manifest.exact]), case, result)
                return manifest.trim(raw)
            results = manifest.results(raw)
            if not manifest.flags and len(case.outputs) == len(results) - len(manifest.written):
                results = results[: len(case.outputs)]  # of a reference that was saved without the writes
            both = lined_up(case, results, manifest.outputs)
        if self._precision:
            found = self._agreement(both, result, self._precision)
        elif both.problem:
            found = Comparison("fail", [both.problem])
        else:
            names = [output.name for output in both.outputs] if manifest else list(raw)
            found = self._compared(session, _with_names(both.case, names), both.got)
            if found.status != "pass" and self._has_rounded_network(session):
                found = self._as_in_float16(session, feed, both, result)
            elif found.status != "pass" and self._is_built_part:
                outputs = [Output(name, [None] * array.ndim) for name, array in raw.items()]
                found = self._agreement(dataclasses.replace(both, outputs=outputs), result, _FLOAT16_HARDWARE)
                self._report.precision = "the chip's arithmetic"
        result.status, result.problems, result.excused, result.outputs = (
            found.status,
            found.problems,
            found.excused,
            found.outputs,
        )
        if result.status == "pass":
            self._saw_content |= _has_content(both.outputs, both.got)
            if manifest and manifest.sides_taken and session in self._sessions and self._graph:
                told = raw if manifest.sides_taken in raw else self._on_the_cpu.run(feed)
                self._sides |= told.get(manifest.sides_taken, False)
        return both.got

    @functools.cached_property
    def _on_the_cpu(self) -> Session:
        """A toolchain does not tell which sides were taken."""
        assert self._graph
        return Session(self._graph, with_sides=True)

    def _has_rounded_network(self, session: Session) -> bool:
        """A network in float16 moves some values further than any tolerance that would still show a fault."""
        if not (session.computes_in_float16 and self.manifest) or self.criteria.tolerance or self.criteria.strict:
            return False
        return (
            self._decisions(self._graph, session.provider).has_network
            if self._graph
            else bool(session.build and session.build.has_network)
        )

    def _as_in_float16(self, session: Session, feed: Feed, both: LinedUp, result: SampleResult) -> Comparison:
        """Agreement for the whole. Decisions that ran on the host, or whose graph is not at hand, are not run apart."""
        found = self._agreement(both, result, _FLOAT16_HARDWARE)
        if found.status == "pass" and self._graph and not session.parts:
            found = self._decisions(self._graph, session.provider).compared(both.case.name, feed)
            found.problems, found.outputs = [f"in the decisions alone, {problem}" for problem in found.problems], []
        self._report.precision = _FLOAT16_HARDWARE.name
        return found

    def _agreement(self, both: LinedUp, result: SampleResult, asked: Precision) -> Comparison:
        """A sample passes if it can be measured. The verdict is on all together, without the derived ones."""
        case, got, whole = both.case, both.got, self.manifest or Manifest(both.outputs, [])
        kinds = [[(x.dtype, x.ndim) for x in arrays] for arrays in (case.outputs, got)]
        if kinds[0] != kinds[1]:
            return Comparison("fail", ["the file's outputs differ from eager's in number, dtype or rank"])
        logits = {whole.outputs[place].name for place in asked.logits}
        precision = dataclasses.replace(asked, logits=[at for at, x in enumerate(both.outputs) if x.name in logits])
        manifest = dataclasses.replace(whole, outputs=both.outputs, precision=precision)
        measures = pooled(agreement.measures(case, got, manifest))
        result.agreement = min((measure.value for measure in measures), default=1.0)
        if not case.derived or (asked is _FLOAT16_HARDWARE and not self._place):  # then there may be no other
            which = "held out" if self._place in self._held_out else "calibration" if self._held_out else "all"
            group = which if len(self._sessions) == 1 else f"{which}, on {result.provider}"
            self._measures[group] = pooled([*self._measures.get(group, ()), *measures])
        return Comparison("pass")

    def _compared(self, session: Session, case: Case, got: Sequence[Array]) -> Comparison:
        """Once the verdict is a failure, no replay could change it."""
        failed = next((x for x in self._report.samples if (x.status, x.provider) == ("fail", session.provider)), None)
        if failed is None or self.criteria.strict or case.seconds < _QUICK_REPLAY:
            return self._compare(session, case, got)
        found = self._compare(session, dataclasses.replace(case, replays=list, probes=list, float16_replays=list), got)
        if found.status == "fail":
            found.status = "unknown"
            found.problems = [f"{x}; no excuse was looked for, since {failed.name} has failed" for x in found.problems]
        return found

    def _compare(self, session: Session, case: Case, got: Sequence[Array]) -> Comparison:
        tolerance, strict = self.criteria.tolerance, self.criteria.strict
        if not session.computes_in_float16:
            return compare(case, got, tolerance, strict)
        rounded = dataclasses.replace(case, probes=list, replays=case.float16_replays or case.replays)
        found = compare(rounded, got, tolerance or FLOAT16_RUNTIME, strict)
        if found.status == "fail" and not case.float16_replays and not strict:
            found.status = "unknown"
            found.problems = [f"{x}; a saved reference cannot tell whether float16 explains it" for x in found.problems]
        return found

    def _conclude(self) -> Report:
        report, samples = self._report, self._report.samples
        if not samples:
            raise UsageError("There are no samples to verify on.")
        failed = [sample for sample in samples if sample.status == "fail"]
        undecided = [sample for sample in samples if sample.is_undecided and not sample.derived]
        if not failed:
            report.gaps = self._gaps()
        report.agreements = [Agreement(x.outputs, x.kind, group, value) for group, x, value in by_group(self._measures)]
        lowest = min(report.agreements, key=lambda found: found.value, default=None)
        report.agreement = lowest.value if lowest else None
        if fault := self.conversion_fault:
            report.verdict, report.summary = "fail", fault
        elif not failed and lowest and lowest.value < (least := (self._precision or _FLOAT16_HARDWARE).min_agreement):
            report.verdict = "fail"
            report.summary = (
                f"in {report.precision}, {lowest.outputs} agrees with {self.reference_name} to {lowest.value:.3f} "
                f"({lowest.kind}), and the least allowed is {least:g}"
            )
        elif failed or undecided:
            worst = (failed or undecided)[0]
            report.verdict = "fail" if failed else "unknown"
            more = f" (and {len(failed or undecided) - 1} more)" if len(failed or undecided) > 1 else ""
            why = f"exact is false: {report.why_inexact(worst)}" if worst.status == "inexact" else worst.problems[0]
            report.summary = f"{worst.name} on {worst.provider}{more}: {why}"
        elif report.gaps and self.criteria.require_coverage:
            report.verdict, report.summary = "fail", f"coverage is required, and {report.gaps[0]}"
        elif not self._saw_content:
            report.verdict, report.summary = "unknown", report.gaps[0]
            if inexact := next((sample for sample in samples if sample.status == "inexact"), None):
                report.summary += f"; exact is false on {inexact.name}: {inexact.problems[0]}"
        else:
            kinds = Counter("derived input" if is_derived else "sample" for is_derived in self._passed.values())
            checks = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in kinds.items())
            report.verdict = "pass"
            found = (
                f"in {report.precision} the file agrees with {self.reference_name} to {lowest.value:.3f}"
                if lowest
                else f"the file matches {self.reference_name}"
            )
            report.summary = f"{found} on {checks}" + (f", but {report.gaps[0]}" if report.gaps else "")
            for near in self._turned_away[:1]:
                report.verdict = "unknown"
                report.summary = (
                    f"{found} on {checks}, but inputs like the samples are flagged. "
                    f"On {near.name}, exact is false: {report.why_inexact(near)}"
                )
        return report

    def _gaps(self) -> list[str]:
        if not self._saw_content:
            compared = any(sample.status == "pass" for sample in self._report.samples)
            return [
                "every sample gave empty outputs, which proves little" if compared else "no sample could be compared"
            ]
        sources = self.manifest.branches if self.manifest else []
        return ["a smaller tier is missing, or is from another export"] * self._lacks_tiers + [
            f"no sample took {'one side of ' if sides.any() else ''}the branch at {source}"
            for source, sides in zip(sources, self._sides, strict=True)
            if self._graph and not sides.all()
        ]


def _with_names(case: Case, names: list[str]) -> Case:
    """Those that the outputs have in the file."""
    return dataclasses.replace(case, output_names=names) if len(names) == len(case.outputs) else case


def _has_content(outputs: Sequence[Output], got: Sequence[Array]) -> bool:
    """Where a model has lists among its outputs, those are what must not be empty."""
    lists = [array for output, array in zip(outputs, got, strict=False) if any(output.counts)]
    if not lists and any(array.size == 0 for array in got):
        return any(array.size > 1 for array in got)
    return any(array.size for array in lists or got)


def _feed(session: Session, case: Case) -> dict[str, Array]:
    """By position. Some exporters drop unused inputs; the rest are then found by name, or by type and order."""
    names = list(session.inputs)
    if len(names) == len(case.inputs):
        feed = dict(zip(names, case.inputs, strict=True))
    elif len(set(case.input_names)) == len(case.inputs) and set(names) <= set(case.input_names):
        feed = {name: case.inputs[case.input_names.index(name)] for name in names}
    else:
        arrays = iter(case.inputs)
        found = [next((array for array in arrays if session.accepts(name, array)), None) for name in names]
        feed = {name: array for name, array in zip(names, found, strict=True) if array is not None}
    if len(feed) < len(names):
        raise UsageError(
            f"{case.name} has {len(case.inputs)} tensors, but {session.path.name} takes {', '.join(names)}."
        )
    try:
        session.check(feed)
        session.feeder.require_room(feed)
    except UsageError as error:
        raise UsageError(f"{case.name} does not fit. {error}") from None
    return feed


def _contract_faults(manifest: Manifest, raw: Mapping[str, Array]) -> list[str]:
    named = {
        manifest.exact,
        manifest.needed,
        *(n for o in manifest.outputs for n in (o.name, o.present, *o.counts) if n),
    }
    if absent := sorted(named - set(raw)):
        return [f"the manifest names the output {absent[0]}, which the file lacks"]
    if raw[manifest.needed].shape != (len(manifest.limits),):
        return [f"{manifest.needed} does not have one entry for each limit"]
    faults = []
    for output in manifest.outputs:
        padded, real = raw[output.name], manifest.real_part(output, raw)
        if len(real) != padded.ndim or any(
            not 0 <= (s.stop or 0) <= n for s, n in zip(real, padded.shape, strict=True)
        ):
            faults.append(f"{output.name}: its count is outside its shape {list(padded.shape)}")
        elif output.present and not raw[output.present].item() and padded.any():
            faults.append(f"{output.name}: it is not present, and not zero")
        elif np.count_nonzero(padded) != np.count_nonzero(padded[real]):
            faults.append(f"{output.name}: its padding is not zero")
    if bool(raw[manifest.exact]) == bool(causes(manifest.limits, manifest.demands(raw))):
        faults.append(f"{manifest.exact} is {bool(raw[manifest.exact])}, which {manifest.needed} contradicts")
    return faults


def _judge_flag(manifest: Manifest, exact: bool, case: Case, result: SampleResult) -> None:
    if case.raised and exact:
        result.status, result.problems = "fail", [f"exact is true, but eager raises {case.raised}"]
    elif case.raised:
        result.status, result.problems = (
            "raises",
            [f"eager raises {case.raised}, and exact is false, as it must be"],
        )
    else:
        result.status, result.problems = "inexact", causes(manifest.limits, result.needed)
