"""One export: hooks, capture, rewrite, translate, simplify, verify, save."""

from __future__ import annotations

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stillgraph._base.errors import RefusalError, UsageError, VerificationError
from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph._base.refusals import Unsupported
from stillgraph._runtime.onnx_files import read_model, static_faults
from stillgraph._runtime.providers import LoadError, Session
from stillgraph._runtime.restrictions import target_faults
from stillgraph._runtime.toolchains.process import ToolchainError
from stillgraph._torch import private
from stillgraph._torch.state.watch import unwatched
from stillgraph._verification.carrying import CarriedState
from stillgraph._verification.cases import Case
from stillgraph._verification.checker import Checker
from stillgraph._verification.eager import eager_case
from stillgraph._verification.report import Report
from stillgraph.exporters.approximation import ADVISED_SAMPLES, Approximation, require_samples
from stillgraph.exporters.diagnosis import Evidence, diagnose
from stillgraph.exporters.dump import Dump
from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.gradients import refuse_if_from_autograd
from stillgraph.exporters.from_torch.hooks.export_flag import export_flag
from stillgraph.exporters.job import Job
from stillgraph.exporters.refusal import as_refusal
from stillgraph.exporters.result import Capacity, ExportResult
from stillgraph.exporters.session import CaptureSession
from stillgraph.exporters.to_onnx.assembly import assemble
from stillgraph.exporters.to_onnx.saving import Staged, staged
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import order, workspace
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.manager import run_passes
from stillgraph.rewrites.passes import Context
from stillgraph.rewrites.pipeline import passes_for
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner

_ONE_AT_A_TIME = threading.RLock()  # patches are undone in the order in which they were made
_REPORTED = {prims.NONZERO: "filters", prims.NMS_COUNT: "NMS calls", prims.SIZE: "sizes read from data"}
_NOISE_WARNING = (
    "the file was checked on noise alone, which proves little of what it does on real inputs. Pass real samples"
)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """A fresh start, also for an export that runs inside another."""
    with _ONE_AT_A_TIME, unwatched(), private.without_modes(), tracing.activated(None), workspace():
        yield


def run(job: Job) -> ExportResult:
    try:
        with staged(job.path) as files, _isolated(), export_flag(job.in_onnx_export):
            result = _export(job, files)
            job.on_stage("save")
            files.publish()
            return result
    except Unsupported as error:
        if job.debug:
            raise as_refusal(error) from error
        refusal = as_refusal(error)
    raise refusal


def _export(job: Job, files: Staged) -> ExportResult:
    observe = Dump(job.dump).write if job.dump else None
    require_samples(job)
    job.on_stage("run eager")
    session, state = CaptureSession(job), CarriedState()
    example = eager_case(job.model, job.inputs[0].name, session.example, job.inputs[0].is_noise, state)
    if example.error:
        refuse_if_from_autograd(example.error)
        hint = " It got noise for the shapes that you gave; pass a real input." if example.derived else ""
        raise UsageError(f"The model itself fails on {example.name}: {example.raised}.{hint}") from example.error
    if not example.outputs:
        raise UsageError("The model returns no tensor, so there is nothing to export.")

    job.on_stage("capture")
    captured, fired = session.capture(job.model, session.samples, job.max_paths, example.entered)
    state.add_from_capture(captured.changed_state)
    real = [sample.evaluator for sample, given in zip(session.samples, job.inputs, strict=True) if not given.is_noise]
    requested = dict(job.capacity)
    while True:
        job.on_stage("rewrite")
        context = Context(Planner(requested, real, {limit.site: limit for limit in captured.loops}), job.target)
        steps = run_passes(captured.program, passes_for(job.target), context, job.verifies_passes, observe)
        static, limits = steps[-1].program, list(context.planner.limits.values())
        for site in requested.keys() - job.capacity.keys():
            context.planner.limits[site].origin = "samples"
        job.on_stage("translate and simplify" if job.simplify else "translate")
        assembled = assemble(static, limits, example.input_names, captured.names, job.file_options)
        path, warnings, lines = files.write(assembled.model, job.external_data), assembled.warnings, assembled.lines
        del assembled
        nodes = _require_static(job, path, warnings, lines)
        evidence = Evidence(session, captured, steps, limits, list(fired), example.input_names, files.folder)
        report = _verify(job, path, example, evidence, state) if job.verify else None
        if not (more := _more_rounds(job, limits, report)):
            break
        requested |= more

    precision = None
    if job.precision != "float32":
        if report is not None:
            _require_exact(report)
        made = Approximation(job, session, static, limits, (example.input_names, captured.names)).written(files)
        path, report, warnings, precision = (
            made.path,
            made.report,
            made.assembled.warnings,
            made.assembled.manifest.precision,
        )
        nodes = _require_static(job, path, warnings, made.assembled.lines)
        warnings += _few_samples(job)
    if report is not None:
        _require_exact(report)
        warnings += _doubts(job, report)
    else:
        Session(path)
        warnings.append("the file was not verified")
    warnings += [*state.warnings, *captured.warnings]
    warnings += session.example.warnings(example.input_names)
    warnings += [f"{x.line}: {x.message}; there, exact is false" for x in limits if x.kind == "branch"]
    if job.target.computes_in_float16:
        for probe in (x for x in limits if x.site == RUNTIME_SITE):
            line = probe.line.caller or probe.line
            warnings.append(f"{line}: exact will be false on {job.target.name}: {probe.message}")
    seen = report.needed if report is not None else {}
    return ExportResult(
        path=job.path,
        nodes=nodes,
        macs=sum(map(macs_of, order(static.results))),
        rewritten=_rewritten(captured.program, static),
        hooks=list(fired),
        capacities=[
            Capacity(x.site, x.capacity, seen.get(x.site), x.origin, str(x.line), x.line.code, x.macs)
            for x in limits
            if x.kind not in ("check", "range", "branch")
        ],
        warnings=warnings,
        report=report,
        precision=precision,
    )


def _rewritten(captured: Program, static: Program) -> dict[str, int]:
    kinds = Counter(_REPORTED[node.op] for node in order(captured.roots) if node.op in _REPORTED)
    if static.status and static.status.branches:
        kinds["branches"] = len(static.status.branches)
    return dict(kinds)


def _require_static(job: Job, path: Path, warnings: list[str], lines: Mapping[str, SourceLine]) -> int:
    """Returns the number of nodes, and adds what the target will not take to `warnings`."""
    model = read_model(path)
    if faults := static_faults(model):
        raise RefusalError(f"The graph did not come out static: {faults[0]}. Replace that operator with a hook.")
    if job.target.restrictions and (broken := target_faults(model, job.target)):
        line = lines.get(broken[0].node)
        where = f", from {line.caller or line}" if line else ""
        warnings.append(f"{len(broken)} nodes break a rule of {job.target.name}, first {broken[0]}{where}")
    return len(model.graph.node)


def _verify(job: Job, path: Path, example: Case, evidence: Evidence, state: CarriedState) -> Report:
    def cases() -> Iterator[Case]:
        yield example
        for given in job.inputs[1:]:
            yield eager_case(job.model, given.name, given.load(), given.is_noise, state)

    job.on_stage("verify")
    try:
        report = Checker(path, job.providers if job.precision == "float32" else ["cpu"], job.criteria).check_all(
            cases()
        )
    except LoadError as error:
        raise _not_loadable(error) from None
    if report.verdict == "fail":
        job.on_stage("find the cause")
        raise VerificationError(f"The export failed its check. {diagnose(evidence, report, path)}\n\n{report}", report)
    return report


def _not_loadable(error: LoadError) -> RefusalError:
    missing = re.search(r"implementation for (\w+)\((\d+)\)", str(error))
    if missing and int(missing[2]) > Job.opset:
        return RefusalError(
            f"onnxruntime has no {missing[1]} of opset {missing[2]}. Use opset {int(missing[2]) - 1} or lower."
        )
    if missing:
        return RefusalError(
            f"onnxruntime has no {missing[1]} for this dtype, often float64. Compute that part in float32."
        )
    return RefusalError(str(error) if isinstance(error.__cause__, ToolchainError) else f"{error} Try simplify=False.")


def _more_rounds(job: Job, limits: Sequence[PlannedLimit], report: Report | None) -> dict[str, int]:
    """Only a run tells how many rounds NMS needs on the samples."""
    needed = report.needed if report is not None else {}
    return {
        limit.site: 4 * limit.capacity
        for limit in limits
        if limit.kind == "rounds" and limit.site not in job.capacity and needed.get(limit.site, 0) > limit.capacity
    }


def _require_exact(report: Report) -> None:
    for sample in report.samples:
        if sample.status == "inexact" and not sample.derived:
            raise VerificationError(f"exact is false on {sample.name}: {report.why_inexact(sample)}.", report)


def _few_samples(job: Job) -> list[str]:
    count = sum(not given.is_noise for given in job.inputs)
    if job.precision != "int8" or count >= ADVISED_SAMPLES // 2:
        return []
    return [f"int8 was calibrated and judged on the same {count} samples. Pass {ADVISED_SAMPLES} or more"]


def _doubts(job: Job, report: Report) -> list[str]:
    if all(given.is_noise for given in job.inputs):
        return [_NOISE_WARNING, *report.overflows]
    unknown = [report.summary] if report.verdict == "unknown" else []
    return list(dict.fromkeys([*unknown, *report.gaps, *report.overflows]))
