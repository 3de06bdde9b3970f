"""Runs an exported file once more, for `--picture`."""

from __future__ import annotations

from stillgraph._sources.variation import Variation
from stillgraph._verification.checker import Checker
from stillgraph._verification.references.schedule import cases_for
from stillgraph._verification.reports.gallery import MOST_PICTURES, Gallery
from stillgraph.exporters.from_torch.hooks.export_flag import export_flag
from stillgraph.exporters.jobs.job import Job


def gallery_of(job: Job) -> Gallery:
    """Of the file as it was saved, on the first samples."""
    checker = Checker(job.path, job.providers[:1], job.criteria)
    gallery, checker.tries_neighbours = Gallery(checker.manifest), False
    calls = ((given.name, given.load(), False) for given in job.inputs[:MOST_PICTURES])
    with export_flag(job.options.in_onnx_export):
        variation = Variation.of_file(checker.manifest, checker.capacities)
        checker.check_all(cases_for(job.source, calls, variation), gallery.observe)
    return gallery
