"""The graphs for the calls after a stream's first. They skip that call's own work, and give only what changes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from stillgraph.exporters.graphs import (
    Written,
    known_limits,
    require_static,
    static_program,
    translated,
)
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.lowering.captured import Captured
from stillgraph.exporters.to_onnx.saving import LATER, Beside, Staged
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir.graph import order
from stillgraph.rewrites.planning.limits import Planner

# Below these, a second file costs its user more than it saves.
_LEAST_BYTES, _LEAST_MACS, _LEAST_SHARE_OF_MACS = 1 << 18, 10**7, 0.1


def are_worthwhile(fitted: Fitted, captured: Captured) -> bool:
    """They hold one item's state at its full capacity, in float32."""
    job = fitted.job
    varies_state = any(site not in job.variation.capacities for tier in job.tiers for site in tier)
    is_plain = job.options.precision == "float32" and not (job.variation.is_batched or job.options.split)
    if not fitted.ports.state or not is_plain or varies_state:
        return False
    later = fitted.session.fitted(job, captured, fitted.fired, for_later_calls=True)
    held = [x.port for x in later.ports.state if x.is_kept or x.appended_along is not None]
    whole, left = (sum(map(macs_of, order(each.program.roots))) for each in (fitted, later))
    spares_work = whole - left >= max(_LEAST_MACS, _LEAST_SHARE_OF_MACS * whole)
    return spares_work or sum(math.prod(port.dims) * port.dtype.itemsize for port in held) >= _LEAST_BYTES


def write_later_graphs(largest: Fitted, tiers: Sequence[tuple[Job, Captured, Written]], files: Staged) -> Beside:
    """One for each tier, the smallest first."""
    graphs = []
    for number, (job, captured, whole) in enumerate(tiers, 1):
        job.progress.enter("the graph for later calls")
        fitted = largest.session.fitted(dataclasses.replace(job, dump=None), captured, largest.fired, True)
        planner = Planner.like(whole.limits, known_limits(fitted))
        static = static_program(fitted, planner)[-1].program
        assembled = translated(fitted, static, list(planner.limits.values()))
        if [pair.input for pair in assembled.manifest.state] != [pair.input for pair in whole.manifest.state]:
            return []  # a name of the state has met that of an output which only one of the graphs has
        path = files.write_sharing(assembled.model, LATER, number)
        require_static(job, path, [], assembled.lines)
        graphs.append((path, job.variation.capacities))
    return graphs
