"""Runs an exported file once more, for `--picture`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stillgraph._base.manifest import Array
from stillgraph._sources.cases import Case
from stillgraph._sources.variation import Variation
from stillgraph._verification.checker import Checker
from stillgraph._verification.references.schedule import cases_for
from stillgraph._verification.reports.gallery import MOST_PICTURES, Gallery
from stillgraph._verification.reports.report import Report, SampleResult
from stillgraph.exporters.from_torch.hooks.export_flag import export_flag
from stillgraph.exporters.jobs.job import Job


def gallery_of(job: Job, report: Report | None) -> Gallery:
    """Of the file as it was saved, on the first samples. No excuse is sought that the export's report has already."""
    judged = {(sample.name, sample.provider): sample for sample in report.samples} if report else {}
    checker = Checker(job.path, job.providers[:1], dataclasses.replace(job.criteria, strict=bool(judged)))
    gallery, checker.tries_neighbours = Gallery(checker.manifest), False

    def observe(case: Case, result: SampleResult, got: Sequence[Array]) -> None:
        gallery.observe(case, judged.get((result.name, result.provider), result), got)

    calls = ((given.name, given.load(), False) for given in job.inputs[:MOST_PICTURES])
    with export_flag(job.options.in_onnx_export):
        variation = Variation.of_file(checker.manifest, checker.capacities)
        checker.check_all(cases_for(job.source, calls, variation), observe)
    return gallery
