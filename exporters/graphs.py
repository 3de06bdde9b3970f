"""From a capture to one verified file. An export with tiers makes several."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stillgraph._base.errors import RefusalError
from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import Manifest
from stillgraph._base.options import USUAL_OPSET
from stillgraph._base.refusals import LimitKind
from stillgraph._onnx.files import read_model, static_faults
from stillgraph._onnx.restrictions import in_float64, target_faults
from stillgraph._runtime.providers import LoadError, Session
from stillgraph._runtime.toolchains.process import ToolchainError
from stillgraph._sources.cases import Case
from stillgraph._verification.checker import Checker
from stillgraph._verification.references.schedule import cases_for, made_from
from stillgraph._verification.reports.report import Report, VerificationError
from stillgraph.exporters.diagnosis.causes import Evidence, diagnose
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.precision.approximation import Approximation
from stillgraph.exporters.to_onnx.assembly import Assembled, assemble
from stillgraph.exporters.to_onnx.saving import Staged
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.manager import Step, run_passes
from stillgraph.rewrites.passes import Context, Pass
from stillgraph.rewrites.pipeline import passes_for
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner

_SIZED_BY_SAMPLES = (LimitKind.NMS, LimitKind.KEPT, LimitKind.MASK, LimitKind.SIZE)
_FOR_TORCH_ALONE = ("keep_tails", "keep_extremes", "keep_integers_exact", "keep_sums_accurate")


@dataclass
class Written:
    path: Path
    static: Program
    limits: list[PlannedLimit]
    manifest: Manifest
    nodes: int
    warnings: list[str]
    report: Report | None
    seconds: float | None  # of one call, if it was verified in onnxruntime


def write_graph(fitted: Fitted, files: Staged, example: Case) -> Written:
    job = fitted.job
    written = _in_float32(fitted, files, example)
    if job.options.precision != "float32":
        _require_exact(job, written.report)
        made = Approximation(fitted, written.static, written.limits).written(files)
        warnings, manifest = made.assembled.warnings, made.assembled.manifest
        nodes = require_static(job, made.path, warnings, made.assembled.lines)
        written = Written(
            made.path, written.static, written.limits, manifest, nodes, warnings, made.report, made.seconds
        )
    _require_exact(job, written.report)
    if written.report is None:
        Session(written.path)
    return written


def _passes(job: Job) -> list[Pass]:
    """Some passes mend where onnxruntime differs from torch. For a file, onnxruntime is the reference."""
    left_out = () if job.source.is_torch else _FOR_TORCH_ALONE
    return [each for each in passes_for(job.target) if each.name not in left_out]


def static_program(fitted: Fitted, planner: Planner) -> list[Step]:
    job = fitted.job
    job.progress.enter("rewrite")
    observe = job.dump.write if job.dump else None
    context = Context(planner, job.target, job.options.is_quantised)
    return run_passes(fitted.program, _passes(job), context, job.verifies_passes, observe)


def known_limits(fitted: Fitted) -> dict[str, PlannedLimit]:
    return {limit.site: dataclasses.replace(limit) for limit in fitted.limits}


def translated(fitted: Fitted, static: Program, limits: Sequence[PlannedLimit]) -> Assembled:
    fitted.job.progress.enter("translate and simplify" if fitted.job.options.simplify else "translate")
    return assemble(static, limits, fitted.input_names, fitted.output_names, fitted.file_options)


def _in_float32(fitted: Fitted, files: Staged, example: Case) -> Written:
    job = fitted.job
    real = [evaluator for evaluator, given in zip(fitted.evaluators, job.inputs, strict=True) if not given.is_noise]
    requested = dict(job.capacity)
    while True:
        steps = static_program(fitted, planner := Planner(requested, real, known_limits(fitted)))
        static, limits = steps[-1].program, list(planner.limits.values())
        for site in requested.keys() - job.capacity.keys():
            planner.limits[site].origin = "samples"
        assembled = translated(fitted, static, limits)
        path, warnings = files.write(assembled.model, job.options.external_data), assembled.warnings
        manifest, lines = assembled.manifest, assembled.lines
        del assembled
        nodes = require_static(job, path, warnings, lines)
        evidence = Evidence(fitted, steps, limits, files.folder)
        report, seconds = _verify(path, example, evidence) if job.options.verify else (None, None)
        if not (more := _more_room(job, limits, report)):
            return Written(path, static, limits, manifest, nodes, warnings, report, seconds)
        requested |= more


def require_static(job: Job, path: Path, warnings: list[str], lines: Mapping[str, SourceLine]) -> int:
    """Returns the number of nodes, and adds what the target will not take to `warnings`."""
    model = read_model(path)
    if faults := static_faults(model):
        raise RefusalError(f"The graph did not come out static: {faults[0]}. Replace that operator with a hook.")
    if job.target.restrictions and (broken := target_faults(model, job.target)):
        line = lines.get(broken[0].node)
        where = f", from {line.caller or line}" if line else ""
        warnings.append(f"{len(broken)} nodes break a rule of {job.target.name}, first {broken[0]}{where}")
    if not job.target.has_float64 and (wide := {str(lines[name].short) for name in in_float64(model) if name in lines}):
        warnings.append(
            f"{job.target.name} has no float64, in which the model computes at {', '.join(sorted(wide))}. "
            "Convert those values to float32, as with astype(np.float32)"
        )
    return len(model.graph.node)


def _cases(job: Job, example: Case) -> Iterator[Case]:
    """The samples, and then calls that vary whatever may vary."""
    calls = ((given.name, given.load(), given.is_noise) for given in job.inputs)
    if not job.variation.is_stateful and not job.variation.written and example.name == job.inputs[0].name:
        next(calls)
        yield example
    yield from cases_for(job.source, calls, job.variation)
    yield from cases_for(job.source, made_from(job.inputs[0].name, job.inputs[0].load(), job.variation), job.variation)


def _verify(path: Path, example: Case, evidence: Evidence) -> tuple[Report, float | None]:
    job = evidence.fitted.job
    job.progress.enter("verify")
    try:
        checker = Checker(path, job.providers if job.options.precision == "float32" else ["cpu"], job.criteria)
        checker.reference_name = job.source.name
        checker.tries_neighbours &= not job.is_smaller_tier
        report = checker.check_all(_cases(job, example), lambda *checked: job.progress.check())
    except LoadError as error:
        raise not_loadable(error) from None
    if report.verdict == "fail":
        job.progress.tell_of("find the cause")
        raise VerificationError(f"The export failed its check. {diagnose(evidence, report, path)}\n\n{report}", report)
    return report, checker.seconds if job.options.precision == "float32" else None


def verified_again(job: Job, path: Path, example: Case, failure: str) -> Report:
    """For a file that has passed, and has got further graphs since."""
    job.progress.enter("verify")
    try:
        checker = Checker(path, job.providers, job.criteria)
        checker.reference_name = job.source.name
        report = checker.check_all(_cases(job, example), lambda *checked: job.progress.check())
    except LoadError as error:
        raise not_loadable(error) from None
    if report.verdict == "fail":
        raise VerificationError(f"{failure}, though the whole file passed.\n\n{report}", report)
    return report


def not_loadable(error: LoadError) -> RefusalError:
    missing = re.search(r"implementation for (\w+)\((\d+)\)", str(error))
    if missing and int(missing[2]) > USUAL_OPSET:
        return RefusalError(
            f"onnxruntime has no {missing[1]} of opset {missing[2]}. Use opset {int(missing[2]) - 1} or lower."
        )
    if missing:
        return RefusalError(
            f"onnxruntime has no {missing[1]} for this dtype, often float64. Compute that part in float32."
        )
    return RefusalError(str(error) if isinstance(error.__cause__, ToolchainError) else f"{error} Try simplify=False.")


def _more_room(job: Job, limits: Sequence[PlannedLimit], report: Report | None) -> dict[str, int]:
    """Only a run tells how many rounds NMS needs. No other guess stays below what a sample needs either."""
    samples, more = [] if report is None else report.samples, {}
    for limit in (x for x in limits if x.site not in job.capacity):
        needs = [(x.needed.get(limit.site, 0), x.derived) for x in samples]
        most = max((need for need, derived in needs if not derived), default=0)
        if limit.kind in (LimitKind.ROUNDS, LimitKind.ASSIGNMENT) and any(need > limit.capacity for need, _ in needs):
            more[limit.site] = 4 * limit.capacity
        elif limit.kind in _SIZED_BY_SAMPLES and limit.origin == "samples" and most > limit.capacity:
            more[limit.site] = 2 * most
    return more


def _require_exact(job: Job, report: Report | None) -> None:
    """What a smaller tier cannot hold goes to the next."""
    if report is None or job.is_smaller_tier:
        return
    for sample in report.samples:
        if sample.status == "inexact" and not sample.derived:
            raise VerificationError(f"exact is false on {sample.name}: {report.why_inexact(sample)}.", report)
