"""A report as text, Markdown and JUnit XML."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from stillgraph._base.manifest import Precision
from stillgraph._base.text import printable
from stillgraph._verification.reports.report import OutputResult, Report, SampleResult

_MOST_NOTES = 12
_OUTCOMES = {
    "pass": "matches",
    "fail": "differs",
    "unknown": "cannot tell",
    "inexact": "not compared, since exact is false",
    "raises": "not compared, since the original raises",
}


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = [
            [cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in (self.header, *self.rows)
        ]
        return "\n".join("  " + "  ".join(line).rstrip() for line in lines)


def number(value: float | None) -> str:
    return "shapes differ" if value is None else f"{value:.2g}"


def outcome(sample: SampleResult) -> str:
    if sample.status == "pass" and sample.agreement is not None:
        return f"agreement {sample.agreement:.3f}"
    return "matches, up to rounding" if sample.status == "pass" and sample.excused else _OUTCOMES[sample.status]


def _severity(output: OutputResult) -> float:
    return math.inf if output.passes_at is None else output.passes_at


def error_table(report: Report) -> Table:
    """Each output on the input where it is worst."""
    worst: dict[str, tuple[OutputResult, str]] = {}
    for sample in report.samples:
        where = sample.name + f" on {sample.provider}" * (len(report.providers) > 1)
        for output in sample.compared:
            if output.name not in worst or _severity(output) > _severity(worst[output.name][0]):
                worst[output.name] = output, where
    names = dict.fromkeys(output.name for sample in report.samples for output in sample.outputs)
    in_order = (worst[name] for name in names if name in worst)
    rows = [[x.name, x.dtype, *map(number, (x.max_error, x.passes_at, x.tolerance)), at] for x, at in in_order]
    return Table("Outputs", ["output", "dtype", "largest error", "relative error", "tolerance", "worst input"], rows)


def input_table(report: Report, most: int) -> Table:
    rows = [[x.name, x.provider, outcome(x)] for x in _by_weight(report)[:most]]
    return Table("Inputs", ["input", "provider", "result"], rows)


def _by_weight(report: Report) -> list[SampleResult]:
    return sorted(report.samples, key=lambda sample: (sample.status != "fail", not sample.is_undecided))


def agreement_table(report: Report) -> Table:
    rows = [[x.outputs, x.kind, x.samples, f"{x.value:.3f}"] for x in report.agreements]
    return Table("Agreement", ["output", "measure", "samples", f"agreement in {report.precision}"], rows)


def precision_lines(precision: Precision | None) -> list[str]:
    if precision is None:
        return []
    rows = [[x.source, x.weights, x.kept_as, f"{x.bytes:,}", f"{x.macs:,}"] for x in precision.kept]
    kept = Table("", ["kept in higher precision", "weights", "as", "more bytes", "MACs"], rows)
    return [f"Precision: {precision}", *([kept.as_text()] if rows else [])]


def provider_table(report: Report) -> Table:
    rows = [
        [
            name,
            f"{at.on_device} ({at.share:.0%})",
            ", ".join(f"{op} x{n}" for op, n in at.fallen_back.items()) or "none",
        ]
        for name, at in report.providers.items()
        if at
    ]
    return Table("Providers", ["provider", "nodes on the device", "fell back to the CPU"], rows)


def tables(report: Report) -> list[Table]:
    needed = report.needed
    rows = [[x.site, str(x.capacity), str(needed[x.site]), x.source] for x in report.limits if x.is_capacity]
    capacities = Table("Capacities", ["site", "capacity", "most needed", "source"], rows)
    return [
        table
        for table in (error_table(report), agreement_table(report), capacities, provider_table(report))
        if table.rows
    ]


def sample_notes(sample: SampleResult) -> list[str]:
    problems = ["; ".join(sample.problems)] if sample.status == "inexact" else sample.problems
    return [
        *(f"{sample.status}: {problem}" for problem in problems),
        *(f"excused: {e}" for e in sample.excused),
    ]


def notes(report: Report, most: int | None = None) -> list[str]:
    found = [f"{x.name} on {x.provider}, {note}" for x in _by_weight(report) for note in sample_notes(x)]
    if most is not None and len(found) > most:
        found[most:] = [f"{len(found) - most} more notes are in the JSON report"]
    first, last = ([f"warning: {warning}" for warning in given] for given in (report.warnings, report.overflows))
    return [*first, *found, *(f"not proven: {gap}" for gap in report.gaps), *last]


def as_text(report: Report) -> str:
    listed = "\n".join(f"- {note}" for note in notes(report, _MOST_NOTES))
    parts = [report.headline, *(table.as_text() for table in tables(report)), listed, f"Next: {report.next_step}"]
    return printable("\n\n".join(filter(None, parts)))


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]", lambda found: "\\" + found[0], printable(text).replace("\n", " "))


def as_markdown(report: Report) -> str:
    lines = [
        f"## stillgraph: {_markdown_text(report.file)}",
        "",
        f"**{_markdown_text(report.headline)}**",
        "",
    ]
    for table in tables(report):
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        lines += [*(f"| {' | '.join(map(_markdown_text, row))} |" for row in rows), ""]
    return "\n".join([*lines, *(f"- {_markdown_text(note)}" for note in notes(report, 4 * _MOST_NOTES)), ""])


def as_junit(report: Report) -> str:
    """One test for each sample and provider, and one for the verdict."""
    suite = ElementTree.Element("testsuite", name=printable(f"stillgraph {report.file}"))

    def add(group: str, name: str, tag: str | None, lines: list[str]) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=f"stillgraph.{group}", name=printable(name))
        if tag:
            ElementTree.SubElement(case, tag, message=printable(lines[0]))
        if lines:
            ElementTree.SubElement(case, "system-out").text = printable("\n".join(lines))

    for sample in report.samples:
        tag = "failure" if sample.status == "fail" else "skipped" if sample.is_undecided else None
        add(sample.provider, sample.name, tag, sample_notes(sample))
    add(
        "verdict",
        report.file,
        {"fail": "failure", "unknown": "error"}.get(report.verdict),
        [report.headline, *report.gaps, *report.warnings],
    )
    suite.set("tests", str(len(suite)))
    for attribute, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{kind}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True)
