"""A report as one self-contained HTML page."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from html import escape

import numpy as np

from stillgraph._base.text import printable
from stillgraph._verification.reports import formats
from stillgraph._verification.reports.gallery import LEGEND, Gallery, Picture
from stillgraph._verification.reports.report import ERROR_DECADES, OutputResult, Report

_MOST_ROWS = 200
_OF_HISTOGRAMS = "The rows of all compared inputs by their largest error, as a share of the output's magnitude."
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --eager: #00d0ff; --file: #ff9500; --bar: #3b82c4; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1, p, li, td, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; } h2 { font-size: 1.1rem; margin-top: 2rem; }
.verdict { padding: .8rem 1rem; border-radius: 6px; color: white; font-weight: 600; }
.pass { background: #1a7f37; } .fail { background: #cf222e; } .unknown { background: #9a6700; }
table { border-collapse: collapse; }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid var(--line); }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem; margin-top: 1rem; }
.grid.wide { grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); }
figure { margin: 0; } svg { width: 100%; } svg text { font-size: 10px; fill: currentColor; }
.bar { fill: var(--bar); } .over { fill: #cf222e; } .axis { stroke: currentColor; }
.eager, .file { fill: none; vector-effect: non-scaling-stroke; }
.eager { stroke: var(--eager); stroke-width: 3; }
.file { stroke: var(--file); stroke-width: 1.5; stroke-dasharray: 5 3; }
svg text.of-eager, svg text.of-file { font-size: 13px; stroke: black; stroke-width: 3; paint-order: stroke; }
svg text.of-eager { fill: var(--eager); } svg text.of-file { fill: var(--file); }
meter { width: 10rem; }
"""


def _text(value: str) -> str:
    return escape(printable(value))


def _figure(picture: Picture) -> str:
    """Eager's labels stand at the top of their boxes. Where the file's differ, they stand at the bottom."""
    picture.image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    (width, height), jpeg = picture.image.size, base64.b64encode(buffer.getvalue()).decode()
    parts = [f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{jpeg}"/>']
    for side, boxes in picture.boxes.items():
        for box in boxes:
            x, y, x2, y2 = box.corners
            line = max(y, 0) + 16 if side == "eager" else min(y2, height) - 6
            parts.append(f'<path class="{side}" d="M{x:.1f} {y:.1f}H{x2:.1f}V{y2:.1f}H{x:.1f}Z"/>')
            if box.label and (side == "eager" or not picture.has_passed):
                parts.append(
                    f'<text class="of-{side}" x="{max(x, 0) + 4:.1f}" y="{line:.1f}">{_text(box.label)}</text>'
                )
    drawing = f'<svg role="img" viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'
    return f"<figure>{drawing}<figcaption>{_text(picture.caption)}</figcaption></figure>"


def _boxes(report: Report, pictures: Sequence[Picture]) -> str:
    is_elsewhere = not report.passed and all(picture.has_passed for picture in pictures)
    cause = f"<p>No single picture shows the cause of the verdict: {_text(report.summary)}.</p>" if is_elsewhere else ""
    figures = "".join(map(_figure, pictures))
    return f'<h2>Boxes</h2><p>{LEGEND}</p>{cause}<div class="grid wide">{figures}</div>' if pictures else ""


def _histogram(output: OutputResult) -> str:
    step, tallest, parts = 30, np.log1p(max(*output.histogram, 1)), []
    for place, (decade, rows) in enumerate(zip(ERROR_DECADES, output.histogram, strict=True)):
        height, x = 70 * np.log1p(rows) / tallest, step * place
        kind = "over" if 10.0 ** (decade - 1) >= output.tolerance * 0.999 else "bar"
        if rows:
            parts.append(
                f'<rect class="{kind}" x="{x + 2}" y="{95 - height:.1f}" width="{step - 4}" height="{height:.1f}"/>'
            )
            parts.append(f'<text x="{x + step / 2}" y="{92 - height:.1f}" text-anchor="middle">{rows}</text>')
        if decade % 2 == 0 and decade < 0:
            parts.append(f'<text x="{x + step}" y="108" text-anchor="middle">1e{decade}</text>')
    limit = step * (np.log10(output.tolerance) - ERROR_DECADES[0] + 1)
    parts.append(f'<path class="axis" d="M0 95H300"/><path class="axis" stroke-dasharray="3" d="M{limit:.1f} 0V95"/>')
    parts.append(f'<text x="{limit + 3:.1f}" y="9">tolerance</text>')
    plot = f'<svg role="img" viewBox="0 0 300 112">{"".join(parts)}</svg>'
    return f"<figure>{plot}<figcaption>{_text(output.name)}</figcaption></figure>"


def _table(table: formats.Table) -> str:
    rows = [[_text(cell) for cell in row] for row in table.rows]
    if table.title == "Capacities":
        for row in rows:
            row[2] = f'<meter max="{row[1]}" value="{row[2]}"></meter> {row[2]}'
    head = "".join(f"<th>{cell}</th>" for cell in table.header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<h2>{table.title}</h2><table><tr>{head}</tr>{body}</table>"


def as_html(report: Report, gallery: Gallery) -> str:
    plots = "".join(_histogram(output) for output in report.outputs if output.histogram)
    notes = "".join(f"<li>{_text(note)}</li>" for note in formats.notes(report, _MOST_ROWS))
    sections = [
        f'<h1>{_text(report.file)}</h1><p class="verdict {report.verdict}">{_text(report.headline)}</p>',
        f"<h2>Notes</h2><ul>{notes}</ul>" if notes else "",
        _boxes(report, gallery.pictures),
        *map(_table, [*formats.tables(report), formats.input_table(report, _MOST_ROWS)]),
        f'<h2>Errors</h2><p>{_OF_HISTOGRAMS}</p><div class="grid">{plots}</div>' if plots else "",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>stillgraph: {_text(report.file)}</title><style>{_STYLE}</style><body>{''.join(sections)}</body></html>"
    )
