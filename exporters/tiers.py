"""Writes several graphs on one copy of the weights: one for each tier of capacities, and those for later calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from stillgraph._base.refusals import LimitKind
from stillgraph._runtime.providers import Session
from stillgraph._sources.cases import Case
from stillgraph._sources.samples import Input
from stillgraph.exporters.graphs import Written, verified_again, write_graph
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.later_graphs import write_later_graphs
from stillgraph.exporters.lowering.captured import Captured
from stillgraph.exporters.to_onnx.saving import TIER, Staged
from stillgraph.rewrites.planning.limits import EVERY_SITE, asked_for


def write_tiers(
    largest: Fitted, captured: Captured, files: Staged, example: Case, has_later_graphs: bool
) -> tuple[Written, Written]:
    """Each is verified. Gives the largest, which lists the others, and the smallest that holds the example."""
    job, session = largest.job, largest.session
    written = write_graph(largest, files.apart(), example)
    files.write_sharing(written.path)
    smaller, sources = list[tuple[Path, Mapping[str, int]]](), list[tuple[Job, Captured, Written]]()
    rounds = {x.site: x.capacity for x in written.limits if x.kind == LimitKind.ROUNDS and x.origin == "samples"}
    for_example = None
    for tier in job.tiers:
        job.progress.enter(f"the tier {', '.join(f'{site}={size}' for site, size in tier.items())}")
        own, own_capture = _job_for(job, {**rounds, **tier}), captured
        if any(asked_for(tier, loop.site, loop.line) or EVERY_SITE in tier for loop in captured.loops):
            own_capture, _ = session.capture(
                job.source, session.samples, job.options.max_paths, example.entered, own.capacity
            )
        made = write_graph(session.fitted(own, own_capture, largest.fired), files.apart(), example)
        smaller.append((files.write_sharing(made.path, TIER, len(smaller) + 1), tier))
        sources.append((own, own_capture, made))
        if own.inputs[0] is job.inputs[0] and (made.report is None or made.report.samples[0].status != "inexact"):
            for_example = for_example or made
    later = write_later_graphs(largest, [*sources, (job, captured, written)], files) if has_later_graphs else []
    written.path, written.manifest = files.link(written.manifest, smaller, later)
    Session(written.path)
    if later and job.options.verify:
        written.report = verified_again(job, written.path, example, "The graph for later calls failed its check")
    return written, for_example or written


def _job_for(job: Job, tier: Mapping[str, int]) -> Job:
    """Samples that are too large for it are cut."""
    capacity = {**job.capacity, **tier}
    axes = {name: capacity.get(name) or capacity[EVERY_SITE] for name in job.variation.capacities}
    variation = dataclasses.replace(job.variation, capacities=axes)

    def fitting(given: Input) -> Input:
        if variation.fits(given.load()):
            return given
        return Input(f"{given.name}, cut", lambda: variation.cut(given.load()), given.is_noise)

    inputs = list(map(fitting, job.inputs))
    return dataclasses.replace(
        job, inputs=inputs, capacity=capacity, variation=variation, is_smaller_tier=True, dump=None
    )
