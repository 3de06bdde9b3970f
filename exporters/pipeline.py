"""One export: hooks, capture, rewrite, translate, simplify, verify, save."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections import Counter
from collections.abc import Iterator

from stillgraph._base import interrupts, scoped
from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph._base.progress import Progress
from stillgraph._base.refusals import LimitKind, Refused, Unsupported
from stillgraph._heap import iterators
from stillgraph._heap.differences import listed
from stillgraph._heap.watch import unwatched
from stillgraph._python import versions
from stillgraph._sources.cases import Case
from stillgraph._torch import private
from stillgraph._verification.references.carrying import CarriedState
from stillgraph._verification.references.eager import eager_case
from stillgraph._verification.reports.report import Report
from stillgraph.exporters import later_graphs
from stillgraph.exporters.batches import independence
from stillgraph.exporters.cost import cost_of
from stillgraph.exporters.from_torch.dispatch.gradients import refuse_if_from_autograd
from stillgraph.exporters.from_torch.hooks.export_flag import export_flag
from stillgraph.exporters.from_torch.hooks.registry import registered
from stillgraph.exporters.from_torch.stateful.changes import refusal
from stillgraph.exporters.from_torch.stateful.outlines import NotCarriable
from stillgraph.exporters.generation.export import export_generation
from stillgraph.exporters.graphs import Written, write_graph
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import CaptureSession, Fitted
from stillgraph.exporters.lowering.captured import Captured
from stillgraph.exporters.obstacles import further_obstacles
from stillgraph.exporters.precision.approximation import ADVISED_SAMPLES, require_samples
from stillgraph.exporters.refusal import as_refusal
from stillgraph.exporters.result import Capacity, ExportResult
from stillgraph.exporters.splitting import split
from stillgraph.exporters.tiers import write_tiers
from stillgraph.exporters.to_onnx.saving import Staged, data_path, staged
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import order, workspace
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit

_ONE_AT_A_TIME = threading.RLock()  # patches are undone in the order in which they were made
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_REPORTED = {prims.NONZERO: "filters", prims.NMS_COUNT: "NMS calls", prims.SIZE: "sizes read from data"}
_NOISE_WARNING = (
    "the file was checked on noise alone, which proves little of what it does on real inputs. Pass real samples"
)


@contextlib.contextmanager
def _collecting_less_often() -> Iterator[None]:
    """Nodes live until the export ends, and their number alone makes Python search all of torch for cycles."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def _isolated(progress: Progress) -> Iterator[None]:
    """A fresh start, also for an export that runs inside another."""
    with (
        _ONE_AT_A_TIME,
        _collecting_less_often(),
        unwatched(),
        private.without_modes(),
        scoped.providing({}, alone=True),
        workspace() as space,
    ):
        space.check_time = progress.check
        yield


def run(job: Job) -> ExportResult:
    try:
        with (
            interrupts.between_steps(),
            staged(job.path) as files,
            job.progress.telling(),
            _isolated(job.progress),
            export_flag(job.options.in_onnx_export),
        ):
            result = export_generation(job, files) if job.options.generate else _export(job, files)
            job.progress.tell_of("save")
            files.publish()
            return result
    except Unsupported as error:
        if job.debug:
            raise as_refusal(error) from error
        refused = as_refusal(error)
    raise refused


def _export(job: Job, files: Staged) -> ExportResult:
    require_samples(job)
    if job.source.is_torch:
        versions.require_known()
    job.progress.enter("run eager" if job.source.is_torch else "run the original")
    session, state = CaptureSession(job), CarriedState()
    example = _example(session, state)
    if job.dump:
        job.dump.clear()

    job.progress.enter("capture")
    try:
        captured, fired = session.capture(job.source, session.samples, job.options.max_paths, example.entered)
    except Unsupported as first:
        if not isinstance(first, Refused):
            first.further = further_obstacles(session, first, example.entered)
        raise
    if not captured.output_names:
        raise UsageError("The model returns no tensor, so there is nothing to export.")
    fitted = session.fitted(job, captured, list(fired))
    if state.shown and session.carrier and not fitted.ports.is_stream:
        raise refusal(NotCarriable(listed(state.shown), "the export cannot follow how that changes its answer"))
    if job.variation.is_batched:
        session.shared_decisions = independence.shared_decisions(fitted, example.entered)
        fitted = session.fitted(job, captured, list(fired))
        independence.require_undisputed_samples(fitted)
    if (has_later_graphs := later_graphs.are_worthwhile(fitted, captured)) or job.tiers:
        written, for_example = write_tiers(fitted, captured, files, example, has_later_graphs)
    else:
        written = for_example = write_graph(fitted, files, example)
    if job.options.split:
        split(job, written, files, example)

    seen = written.report.needed if written.report is not None else {}
    return ExportResult(
        path=job.path,
        nodes=written.nodes,
        macs=sum(map(macs_of, order(written.static.results))),
        rewritten=_rewritten(captured.program, written.static),
        hooks=list(fired),
        capacities=[
            Capacity(x.site, x.capacity, seen.get(x.site), x.origin, _source_of(x), x.line.code, x.macs)
            for x in written.limits
            if x.kind.has_capacity
        ],
        warnings=_warnings(fitted, captured, written),
        report=written.report,
        cost=cost_of(fitted, for_example, example),
        precision=written.manifest.precision,
        state=list(dict.fromkeys(x.source for x in fitted.ports.state if x.source and not x.counts)),
        written=[output.argument for output in written.manifest.written],
        tiers={job.path.with_name(tier.file): tier.capacity for tier in written.manifest.tiers},
        later={job.path.with_name(tier.file): tier.capacity for tier in written.manifest.later_graphs},
        parts={job.path.with_name(part.file): part.runs_on for part in written.manifest.parts},
        own_hooks=[hook.target for hook in registered() if hook.target in fired and not hook.is_built_in],
        weights=data_path(job.path) if data_path(written.path).exists() else None,
    )


def _example(session: CaptureSession, state: CarriedState) -> Case:
    job = session.job
    example = eager_case(job.source, job.inputs[0].name, session.example, job.inputs[0].is_noise, state)
    for path, kind in state.iterators.items():
        raise iterators.refusal(path, kind)
    if example.error:
        refuse_if_from_autograd(example.error)
        hint = " It got noise for the shapes that you gave; pass a real input." if example.derived else ""
        raise UsageError(f"The model itself fails on {example.name}: {example.raised}.{hint}") from example.error
    return example


def _source_of(limit: PlannedLimit) -> str:
    return {"axis": "an input's axis", "state": limit.message}.get(limit.kind, limit.line.node or str(limit.line))


def _warnings(fitted: Fitted, captured: Captured, written: Written) -> list[str]:
    job = fitted.job
    warnings = [*written.warnings, *_few_samples(job)]
    warnings += ["the file was not verified"] if written.report is None else _doubts(job, written.report)
    if job.options.stateful and not fitted.ports.is_stream:
        warnings.append("no call reads what an earlier one left, so the file has no state")
    warnings += captured.warnings
    until = ", and until a reset" if fitted.ports.is_stream else ""
    warnings += [
        f"{x.line}: {x.message}; there, exact is false{until}" for x in written.limits if x.kind == LimitKind.BRANCH
    ]
    if job.target.computes_in_float16:
        for probe in (x for x in written.limits if x.site == RUNTIME_SITE):
            line = probe.line.caller or probe.line
            warnings.append(f"{line}: exact will be false on {job.target.name}: {probe.message}")
    return warnings


def _rewritten(captured: Program, static: Program) -> dict[str, int]:
    kinds = Counter(
        _REPORTED[node.op] for node in order(captured.roots) if node.op in _REPORTED and "given" not in node.attrs
    )
    if static.status and static.status.branches:
        kinds["branches"] = len(static.status.branches)
    return dict(kinds)


def _few_samples(job: Job) -> list[str]:
    count = sum(not given.is_noise for given in job.inputs)
    if not job.options.is_quantised or count >= ADVISED_SAMPLES // 2:
        return []
    return [
        f"{job.options.precision} was calibrated and judged on the same {count} samples. Pass {ADVISED_SAMPLES} or more"
    ]


def _doubts(job: Job, report: Report) -> list[str]:
    if all(given.is_noise for given in job.inputs):
        return [_NOISE_WARNING, *report.overflows]
    unknown = [report.summary] if report.verdict == "unknown" else []
    return list(dict.fromkeys([*unknown, *report.gaps, *report.overflows]))
