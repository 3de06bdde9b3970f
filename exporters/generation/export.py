"""The stages of such an export: record `generate`, capture, write the graphs, verify."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from stillgraph._base.errors import RefusalError, UsageError
from stillgraph._base.generation import CONTEXT, SOURCE, TOKENS
from stillgraph._base.manifest import Manifest, Precision
from stillgraph._python import versions
from stillgraph._runtime.providers import LoadError
from stillgraph._sources.generation.prompts import in_float32, left_as_it_was, recordings, require_room
from stillgraph._sources.generation.recording import Recording
from stillgraph._sources.generation.settings import generation_of
from stillgraph._sources.generation.steps import Steps
from stillgraph._verification.compare import tolerance
from stillgraph._verification.generation import GenerationChecker, opened
from stillgraph._verification.reports.report import Report, VerificationError
from stillgraph.exporters.cost import Cost
from stillgraph.exporters.from_torch.hooks.registry import registered
from stillgraph.exporters.generation.captures import Captures
from stillgraph.exporters.generation.int4 import Int4
from stillgraph.exporters.generation.weights import store_tied_once
from stillgraph.exporters.graphs import known_limits, not_loadable, require_static, static_program, translated
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.result import Capacity, ExportResult
from stillgraph.exporters.to_onnx.saving import LATER, Staged, data_path
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir.graph import order, workspace
from stillgraph.rewrites.planning.limits import EVERY_SITE, PlannedLimit, Planner

_ALL_SLOTS = 1 << 40  # no prompt tells how others are routed to experts, so each list gets its proven bound
_SAME_IN_PIECES = tolerance.HALF  # this tells another meaning from rounding; the check of the file comes later
_WIDENED = "the model has floats of 16 bits. The file computes in float32, and was compared with the model in float32"


@dataclass
class _Graph:
    path: Path
    manifest: Manifest
    limits: list[PlannedLimit]
    nodes: int
    macs: int
    fired: list[str]


def export_generation(job: Job, files: Staged) -> ExportResult:
    versions.require_known()
    job.progress.enter("run generate")
    model, settings = in_float32(job.source.model), job.options.kwargs or {}
    samples = [Recording(given.name, given.load().tensors[0]) for given in job.inputs]
    source = job.capacity.get(SOURCE, 0)
    require_room(samples, source)
    if job.dump:
        job.dump.clear()
    # The record of the model and the nodes hold copies of weights, which must be gone before the files are run.
    with left_as_it_was(job.source.model):
        generation = generation_of(model, samples[0], settings, job.capacity[CONTEXT])
        recorded = list(recordings(model, samples, settings, generation, source, job.progress.check))
        steps, warnings = Steps(model, recorded), [_WIDENED] * (model is not job.source.model)
        widths = _widths(job, steps, recorded, warnings)
        with workspace() as space:
            space.check_time = job.progress.check
            first, *later = _written(job, steps, recorded, widths, files, warnings)
            del space
    precision = Precision("int4", job.options.least_agreement) if job.options.precision == "int4" else None
    manifest = dataclasses.replace(first.manifest, generation=generation, precision=precision)
    beside = [(graph.path, {TOKENS: width}) for graph, width in zip(later, widths, strict=True)]
    path, manifest = files.link(manifest, [], beside)
    report, seconds = _verified(job, path, manifest, steps, recorded)
    if precision and report:
        precision = dataclasses.replace(precision, agreement=report.agreement)
        path, manifest = files.link(dataclasses.replace(manifest, precision=precision), [], beside)
    fired = list(dict.fromkeys(hook for graph in (first, *later) for hook in graph.fired))
    limits = {x.site: x for graph in (*later, first) for x in graph.limits if x.site in job.capacity}
    return ExportResult(
        path=job.path,
        nodes=first.nodes,
        macs=first.macs,
        rewritten={},
        hooks=fired,
        capacities=[_capacity(job, limit, report) for limit in limits.values()],
        warnings=list(dict.fromkeys(warnings + ["the file was not verified"] * (report is None))),
        report=report,
        cost=Cost(job.source.name, 0, 0, seconds, recorded[0].seconds),
        precision=precision,
        own_hooks=[hook.target for hook in registered() if hook.target in fired and not hook.is_built_in],
        weights=data_path(job.path) if data_path(path).stat().st_size else None,
        later={job.path.with_name(tier.file): tier.capacity for tier in manifest.later_graphs},
        generates=True,
    )


def _widths(job: Job, steps: Steps, recorded: Sequence[Recording], warnings: list[str]) -> list[int]:
    """Of the graphs for later calls. Some models go on from a cache only token by token, and some not at all."""
    widths, widest = [tier[TOKENS] for tier in job.tiers], job.capacity[TOKENS]
    longest = max(recorded, key=lambda recording: recording.prompt.shape[1])
    if steps.has_encoder or widest >= job.capacity[CONTEXT] - 2:
        return [1]
    head, rest, want = longest.prompt[:, :widest], longest.prompt[:, widest:], longest.steps[0].logits
    assert want is not None
    for width in (widest, 1) if rest.numel() else ():
        try:
            got = steps.logits_along(head, rest.split(width, 1))[-1].cpu().numpy()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        if tolerance.agree(want, got, _SAME_IN_PIECES):
            if width < widest:
                warnings.append(f"the model takes one token at a time after its first {widest}, and so does the file")
            return widths if width == widest else [1]
    if not rest.numel():
        return widths
    raise RefusalError(
        f"In eager, the model gives other logits for a prompt of {longest.prompt.shape[1]} tokens in pieces than for "
        f"the whole. Let one graph take any prompt, with capacity={{{TOKENS!r}: {job.capacity[CONTEXT]}}}. "
        "If its positions change at some length, as with dynamic RoPE, keep the context below that."
    )


def _written(
    job: Job, steps: Steps, recorded: Sequence[Recording], widths: Sequence[int], files: Staged, warnings: list[str]
) -> list[_Graph]:
    captures = Captures(job, steps, recorded[0].prompt)
    job.progress.enter("capture the first call")
    first, later = captures.first(), []
    for width in widths:
        job.progress.enter(f"capture a later call, of {width} token{'s' * (width > 1)}")
        later.append(captures.later(width))
    read = captures.read_by(later)
    graphs = [captures.fitted(first, later[0], read), *(captures.fitted(step, step, read) for step in later)]
    stored = Int4(steps, recorded) if job.options.precision == "int4" else store_tied_once
    written = [_write(fitted, files, number, stored, warnings) for number, fitted in enumerate(graphs)]
    sites = {limit.site for graph in written for limit in graph.limits} | {TOKENS, SOURCE, EVERY_SITE}
    if unknown := sorted(site for site in job.capacity.keys() - sites if ":" not in site):
        raise UsageError(f"No capacity is named {unknown[0]!r}. With generate=True there are {CONTEXT} and {TOKENS}.")
    warnings += [warning for step in (first, *later) for warning in step.captured.warnings]
    return written


def _write(
    fitted: Fitted, files: Staged, number: int, stored: Callable[[ir.Model], None], warnings: list[str]
) -> _Graph:
    job = fitted.job
    planner = Planner({EVERY_SITE: _ALL_SLOTS, **job.capacity}, [], known_limits(fitted), knows_all_sites=False)
    static, limits = static_program(fitted, planner)[-1].program, list(planner.limits.values())
    assembled = translated(fitted, static, limits)
    stored(assembled.model)
    path = files.write_sharing(assembled.model, LATER if number else None, number)
    warnings += assembled.warnings
    nodes = require_static(job, path, warnings, assembled.lines)
    return _Graph(path, assembled.manifest, limits, nodes, sum(map(macs_of, order(static.results))), fitted.fired)


def _verified(
    job: Job, path: Path, manifest: Manifest, steps: Steps, recorded: Sequence[Recording]
) -> tuple[Report | None, float | None]:
    job.progress.enter("verify")
    try:
        if not job.options.verify:
            opened(path, manifest, "cpu")
            return None, None
        checker = GenerationChecker(path, manifest, steps, job.criteria)
        report = checker.check_all(recorded, job.providers, job.progress.check)
    except LoadError as error:
        raise not_loadable(error) from None
    if report.verdict == "fail":
        raise VerificationError(f"The export failed its check.\n\n{report}", report)
    return report, checker.seconds


def _capacity(job: Job, limit: PlannedLimit, report: Report | None) -> Capacity:
    seen = [x.needed[limit.site] for x in report.samples if not x.derived and limit.site in x.needed] if report else []
    origin = "user" if limit.site in (job.options.capacity or {}) else "default"  # type: ignore[operator]
    meaning = {CONTEXT: "prompt and answer", TOKENS: "a piece of the prompt", SOURCE: "the encoder's input"}
    source = meaning.get(limit.site) or str(limit.line)
    return Capacity(limit.site, limit.capacity, max(seen, default=None), origin, source, limit.line.code, 0)
