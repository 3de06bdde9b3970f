"""What `export` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from stillgraph._base.manifest import Precision
from stillgraph._base.text import printable
from stillgraph._verification.reports import formats
from stillgraph._verification.reports.report import Report
from stillgraph.exporters.cost import Cost

_COSTLY_SHARE = 0.05  # of the graph's MACs
_ORIGINS = {
    "proven": "proven bound",
    "user": "requested",
    "samples": "from the samples",
    "floor": "floor, no real input",
    "default": "default",
}


@dataclass(frozen=True)
class Capacity:
    site: str  # its name in `capacity={...}`
    capacity: int
    seen: int | None  # the most that a sample needed; None without verification
    origin: str  # "proven" (it cannot overflow), "user", "samples", "floor" or "default"
    source: str  # file:line
    code: str
    macs: int  # of the products and convolutions that run on its slots


def _unit(capacity: Capacity) -> str:
    return "turn" if capacity.site.startswith("turns") else "slot"


@dataclass(frozen=True)
class ExportResult:
    path: Path
    nodes: int
    macs: int
    rewritten: dict[str, int]
    hooks: list[str]  # the targets of those that fired
    capacities: list[Capacity]
    warnings: list[str]
    report: Report | None
    cost: Cost
    precision: Precision | None = None  # of an approximate file
    state: list[str] = field(default_factory=list)  # what is carried from call to call, as the model names it
    written: list[str] = field(default_factory=list)  # the inputs that a call writes to
    tiers: dict[Path, dict[str, int]] = field(default_factory=dict)  # the smaller files, with their capacities
    own_hooks: list[str] = field(default_factory=list)  # those of `hooks` that are not built in
    weights: Path | None = None  # their file, if they have one of their own
    later: dict[Path, dict[str, int]] = field(default_factory=dict)  # the graphs for later calls, with their capacities
    generates: bool = False
    parts: dict[Path, str] = field(default_factory=dict)  # in their order, each for the "device" or the "host"

    def __str__(self) -> str:
        rewritten = ", ".join(f"{kind} x{times}" for kind, times in self.rewritten.items())
        head = [f"{self.path}: static, {self.nodes:,} nodes, {self.macs:,} MACs in products and convolutions"]
        if rewritten:
            head.append(f"Rewritten: {rewritten}")
        if self.own_hooks:
            head.append(f"Hooks: {', '.join(self.own_hooks)}")
        if self.state:
            head.append(f"State: {', '.join(self.state)} (carried from call to call, unless stateful=False)")
        if self.written:
            head.append(f"Written arguments: {', '.join(self.written)} (their new values are outputs)")
        for path, capacities in self.tiers.items():
            head.append(f"Tier: {path.name}, with {', '.join(f'{site}={n}' for site, n in capacities.items())}")
        for path, capacities in self.later.items():
            sizes = ", ".join(f"{site}={n}" for site, n in capacities.items())
            head.append(f"Later calls: {path.name}{sizes and f', with {sizes}'}")
        if self.parts:
            head.append(f"Parts, in their order: {', '.join(path.name for path in self.parts)}")
        if self.weights:
            head.append(f"Weights: {self.weights.name}, which must stay beside it")
        head += formats.precision_lines(self.precision)
        rows = [
            [
                c.site,
                str(c.capacity),
                "" if c.seen is None else str(c.seen),
                _ORIGINS[c.origin],
                Path(c.source).name if ".py:" in c.source else c.source,
            ]
            for c in self.capacities
        ]
        tables = [formats.Table("Capacities", ["site", "capacity", "seen", "chosen as", "source"], rows)]
        tail = str(self.cost).splitlines() + [
            self._price(c) for c in self.capacities if c.macs > _COSTLY_SHARE * self.macs
        ]
        if self.report is not None:
            tables += [
                formats.error_table(self.report),
                formats.agreement_table(self.report),
                formats.provider_table(self.report),
            ]
            tail += [f"Held out of calibration: {', '.join(self.report.held_out)}"] if self.report.held_out else []
            tail += [f"Excused on {s.name}: {e}" for s in self.report.samples for e in s.excused][:5]
        verdict = "NO VERDICT: the file was not verified" if self.report is None else self.report.headline
        tail += [f"Warning: {warning}" for warning in self.warnings if not verdict.endswith(warning)]
        parts = [verdict, "\n".join(head), *(table.as_text() for table in tables if table.rows), "\n".join(tail)]
        return printable("\n\n".join(filter(None, [*parts, f"Next: {self._next_step()}"])))

    def _next_step(self) -> str:
        if self.report is None:
            return f"check it with stillgraph verify MODEL {self.path} --samples FOLDER."
        if self.report.passed and not all(sample.derived for sample in self.report.samples):
            use = f"stillgraph.load({str(self.path)!r}){'.generate(...)' * self.generates}"
            return f"run it with {use}. In another runtime, test its output exact."
        return self.report.next_step

    def _price(self, c: Capacity) -> str:
        """What a site's slots cost, and how to lower it unless the cost's own lines say that."""
        price = f"Cost: {c.site} takes {c.macs / 1e9:.3g} GMAC, {c.macs / c.capacity / 1e9:.3g} a {_unit(c)}."
        if any(spare.site == c.site for spare in self.cost.spare) or any(c.site in x for x in self.tiers.values()):
            return price
        return f"{price} Lower it with --capacity {c.site}=N, or capacity={{'{c.site}': N}}."
