"""A report as one self-contained HTML page."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

from stillgraph._base.manifest import Array
from stillgraph._base.text import printable
from stillgraph._sources.cases import Case
from stillgraph._verification.reports import formats
from stillgraph._verification.reports.report import ERROR_DECADES, OutputResult, Report, SampleResult

_MOST_PICTURES, _MOST_BOXES, _PICTURE_SIDE = 4, 100, 640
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
figure { margin: 0; } svg { width: 100%; } svg text { font-size: 10px; fill: currentColor; }
.bar { fill: var(--bar); } .over { fill: #cf222e; } .axis { stroke: currentColor; }
.eager, .file { fill: none; vector-effect: non-scaling-stroke; }
.eager { stroke: var(--eager); stroke-width: 3; }
.file { stroke: var(--file); stroke-width: 1.5; stroke-dasharray: 5 3; }
meter { width: 10rem; }
"""


def _text(value: str) -> str:
    return escape(printable(value))


@dataclass
class _Picture:
    caption: str
    jpeg: str
    size: tuple[int, ...]
    boxes: dict[str, Array]


def _image_in(arrays: Sequence[Array]) -> Array | None:
    images = (a.reshape(-1, *a.shape[-3:])[0] for a in arrays if a.ndim in (3, 4) and a.size)
    return next((a for a in images if a.shape[0] in (1, 3) and min(a.shape[1:]) >= 16), None)


def _place_of_boxes(case: Case) -> int | None:
    fitting = [
        i for i, a in enumerate(case.outputs) if a.dtype.kind == "f" and a.ndim in (2, 3) and 4 <= a.shape[-1] <= 7
    ]
    return next((i for i in fitting if "box" in case.output_names[i]), fitting[0] if fitting else None)


def _first_boxes(array: Array) -> Array:
    rows = array[0] if array.ndim == 3 and len(array) else array
    boxes = rows[:_MOST_BOXES, :4].astype(float) if rows.ndim == 2 and rows.shape[1] >= 4 else np.zeros((0, 4))
    return boxes[np.isfinite(boxes).all(axis=1)]


def _jpeg(image: Array) -> str:
    pixels = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    picture = Image.fromarray(((pixels - low) * (255 / (high - low))).astype(np.uint8).transpose(1, 2, 0).squeeze())
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


class Gallery:
    """Keeps pictures of the first few samples that pass, and of the first few that do not."""

    def __init__(self) -> None:
        self._pictures: dict[bool, list[_Picture]] = {False: [], True: []}

    def observe(self, case: Case, result: SampleResult, got: Sequence[Array]) -> None:
        kept, image, place = (
            self._pictures[result.status == "pass"],
            _image_in(case.inputs),
            _place_of_boxes(case),
        )
        is_dull = case.derived and result.status == "pass"
        if len(kept) < _MOST_PICTURES and not is_dull and image is not None and place is not None and place < len(got):
            boxes = {"eager": _first_boxes(case.outputs[place]), "file": _first_boxes(got[place])}
            kept.append(
                _Picture(f"{case.name} on {result.provider}: {result.status}", _jpeg(image), image.shape[1:], boxes)
            )

    def as_html(self) -> str:
        figures = []
        for picture in (*self._pictures[False], *self._pictures[True]):
            height, width = picture.size
            boxes = "".join(
                f'<path class="{side}" d="M{x:.1f} {y:.1f}H{x2:.1f}V{y2:.1f}H{x:.1f}Z"/>'
                for side, found in picture.boxes.items()
                for x, y, x2, y2 in found
            )
            image = f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{picture.jpeg}"/>'
            drawing = f'<svg role="img" viewBox="0 0 {width} {height}">{image}{boxes}</svg>'
            figures.append(f"<figure>{drawing}<figcaption>{_text(picture.caption)}</figcaption></figure>")
        legend = f"Eager's boxes are solid blue, the file's dashed orange; the first {_MOST_BOXES} of each."
        return f'<h2>Boxes</h2><p>{legend}</p><div class="grid">{"".join(figures)}</div>' if figures else ""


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
    notes = "".join(f"<li>{_text(note)}</li>" for note in formats.notes(report, 200))
    sections = [
        f'<h1>{_text(report.file)}</h1><p class="verdict {report.verdict}">{_text(report.headline)}</p>',
        f"<h2>Notes</h2><ul>{notes}</ul>" if notes else "",
        *map(_table, formats.tables(report)),
        "<h2>Errors</h2><p>Rows by their largest error, as a share of the output's magnitude.</p>" if plots else "",
        f'<div class="grid">{plots}</div>',
        gallery.as_html(),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>stillgraph: {_text(report.file)}</title><style>{_STYLE}</style><body>{''.join(sections)}</body></html>"
    )
