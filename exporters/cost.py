"""What a file costs beside its reference on the example, and what makes it cost more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from stillgraph._base.refusals import LimitKind
from stillgraph._runtime.timing import LONG_RUN, LineTime, times_by_line
from stillgraph._sources.cases import Case
from stillgraph._sources.trees import to_array
from stillgraph._verification.references.eager import seconds_in_eager
from stillgraph._verification.reports.report import SampleResult
from stillgraph.exporters.graphs import Written
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.rewrites.analysis.cost import macs_of, macs_on
from stillgraph.rewrites.ir.graph import order
from stillgraph.rewrites.planning.limits import PlannedLimit, asked_for

_TOO_COSTLY = 2
_NOTICEABLE = 1e-3  # seconds; a shorter run is mostly the runtime's overhead
_LISTED = 3
_SPARE = 1.5  # times what the example needs
_SMALL_SHARE = 0.05


@dataclass(frozen=True)
class Spare:
    """A capacity of which the example uses a part."""

    site: str
    capacity: int
    needed: int
    tiers: tuple[int, ...]  # capacities for the site with which it, and the samples like it, would pay less

    def __str__(self) -> str:
        return (
            f"{self.site} has {self.capacity:,} slots, and the example needs {self.needed:,}. Lower it, or add a tier: "
            f"--capacity {self.site}={':'.join(map(str, self.tiers))}, or capacity={{'{self.site}': {self.tiers}}}"
        )


@dataclass(frozen=True)
class Cost:
    """Of the file, or of its smallest tier that holds the example. Times are None where it was not run."""

    reference: str
    macs: int
    reference_macs: int
    seconds: float | None = None
    reference_seconds: float | None = None
    lines: list[LineTime] = field(default_factory=list)  # the slowest, if the file costs over twice as much
    spare: list[Spare] = field(default_factory=list)  # likewise

    @property
    def macs_ratio(self) -> float | None:
        return self.macs / self.reference_macs if self.reference_macs else None

    @property
    def time_ratio(self) -> float | None:
        return self.seconds / self.reference_seconds if self.seconds and self.reference_seconds else None

    @property
    def is_high(self) -> bool:
        is_slow = (self.time_ratio or 0) > _TOO_COSTLY and (self.seconds or 0) >= _NOTICEABLE
        return is_slow or self.macs > _TOO_COSTLY * self.reference_macs

    def __str__(self) -> str:
        parts = []
        if self.seconds and self.reference_seconds:
            times = f"{_milliseconds(self.seconds)} ms against {_milliseconds(self.reference_seconds)} ms"
            parts.append(f"{self.time_ratio:.2f} of {self.reference}'s time ({times})")
        if self.macs:
            whose = "its" if parts else f"{self.reference}'s"
            parts.append(
                f"{self.macs_ratio:.2f} of {whose} MACs" if self.macs_ratio else f"{self.macs:,} MACs for none"
            )
        lines = [f"Cost on the example: {' and '.join(parts)}"] if parts else []
        lines += [
            f"  {x.share:.0%} of the time is in {x.line} ({', '.join(x.operators[:_LISTED])})" for x in self.lines
        ]
        lines += [f"  {spare}" for spare in self.spare]
        if self.lines and not self.spare:
            lines.append(
                "  No capacity is much too large. Both sides of each branch run; a hook can replace a slow line"
            )
        return "\n".join(lines)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def cost_of(fitted: Fitted, written: Written, example: Case) -> Cost:
    job, call = fitted.job, fitted.session.example
    macs = sum(map(macs_of, order(written.static.results)))
    needed = macs and macs_on(fitted.program.outputs, fitted.evaluators[0])
    if written.report is None or written.seconds is None:
        return Cost(job.source.name, macs, needed)
    in_eager = example.seconds if example.seconds >= LONG_RUN else seconds_in_eager(job.source, call)
    cost = Cost(job.source.name, macs, needed, written.seconds, in_eager)
    if cost.is_high:
        arrays = list(map(to_array, call.tensors))
        lines = times_by_line(written.path, lambda x: dict(zip(x.inputs, arrays, strict=True)), job.providers[0])
        cost.lines.extend(line for line in lines[:_LISTED] if line.share >= _SMALL_SHARE)
        cost.spare.extend(_spare(job, written.limits, written.report.samples)[:_LISTED])
    return cost


def _spare(job: Job, limits: Sequence[PlannedLimit], samples: Sequence[SampleResult]) -> list[Spare]:
    """The one whose unused slots cost most comes first."""
    needed = samples[0].needed
    sized = (x for x in limits if x.kind.has_capacity and x.kind != LimitKind.ROUNDS and x.site in needed)
    spare = [x for x in sized if x.capacity >= _SPARE * max(needed[x.site], 1)]
    spare.sort(key=lambda x: -x.work * (1 - needed[x.site] / x.capacity))
    costly = (x for x in spare if x.work >= _SMALL_SHARE * spare[0].work or x.kind == LimitKind.TURNS)
    return [Spare(x.site, x.capacity, needed[x.site], _tiers(job, x, _room_for(samples, x))) for x in costly]


def _room_for(samples: Sequence[SampleResult], limit: PlannedLimit) -> int:
    """For the example and all real samples that leave much of the capacity unused, up to a power of two."""
    needs = [max(x.needed.get(limit.site, 0), 1) for x in samples if x is samples[0] or not x.derived]
    most = max(need for need in needs if _SPARE * need <= limit.capacity)
    return min(1 << (most - 1).bit_length(), int(limit.capacity / _SPARE))


def _tiers(job: Job, limit: PlannedLimit, least: int) -> tuple[int, ...]:
    """The largest stays, and so does their number, which other sites may share."""
    if not job.tiers:
        return least, limit.capacity
    *smaller, most = (asked_for(x, limit.site, limit.line) or limit.capacity for x in (*job.tiers, job.capacity))
    place = next((at for at, size in enumerate(smaller) if size >= least), len(smaller) - 1)
    return (*smaller[:place], least, *smaller[place + 1 :], most)
