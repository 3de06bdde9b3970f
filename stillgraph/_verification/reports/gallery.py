"""Both sides' boxes on the images of a check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stillgraph._base.manifest import Array, Manifest
from stillgraph._base.staging import publish, staging, writing
from stillgraph._sources.cases import Case
from stillgraph._verification.reports.formats import outcome
from stillgraph._verification.reports.report import SampleResult

MOST_PICTURES, MOST_BOXES, _MOST_LABELS, _SIDE = 4, 100, 10, 480
COLOURS = {"eager": "#00d0ff", "file": "#ff9500"}
LEGEND = f"Eager's boxes are blue and the file's orange: the first {MOST_BOXES}, and the labels of {_MOST_LABELS}."


@dataclass
class Box:
    corners: tuple[float, float, float, float]  # in the picture's pixels
    label: str


@dataclass
class Picture:
    caption: str
    has_passed: bool
    image: Image.Image
    boxes: dict[str, list[Box]]  # by side


class Gallery:
    """Keeps pictures of the first few samples that pass, and of the first few that do not."""

    def __init__(self, manifest: Manifest | None = None) -> None:
        self._spec, self._classes = (manifest and manifest.image) or {}, manifest.classes if manifest else []
        self._pictures: dict[bool, list[Picture]] = {False: [], True: []}

    @property
    def pictures(self) -> list[Picture]:
        return [*self._pictures[False], *self._pictures[True]]

    def observe(self, case: Case, result: SampleResult, got: Sequence[Array]) -> None:
        has_passed, pixels, place = result.status == "pass", _image_in(case.inputs), _place_of_boxes(case)
        if len(self._pictures[has_passed]) == MOST_PICTURES or (case.derived and has_passed):
            return
        if pixels is not None and place is not None and len(got) == len(case.outputs):
            image, scale = self._shown(pixels), _SIDE / max(pixels.shape[:2])
            sides = {"eager": case.outputs, "file": got}
            boxes = {side: self._boxes(case, outputs, place, scale) for side, outputs in sides.items()}
            caption = f"{case.name} on {result.provider}: {outcome(result)}"
            self._pictures[has_passed].append(Picture(caption, has_passed, image, boxes))

    def _shown(self, pixels: Array) -> Image.Image:
        values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        if "mean" in self._spec and not self._spec.get("any_photo"):
            values = values * self._spec["std"] + self._spec["mean"]
        low, high = min(values.min(), 0), max(values.max(), 255 if pixels.dtype == np.uint8 else 1)
        image = Image.fromarray(((values - low) * (255 / (high - low))).astype(np.uint8).squeeze()).convert("RGB")
        width, height = (max(round(side * _SIDE / max(image.size)), 1) for side in image.size)
        return image.resize((width, height))

    def _boxes(self, case: Case, outputs: Sequence[Array], place: int, scale: float) -> list[Box]:
        is_batch = case.outputs[place].ndim == 3
        beside = [x[0] if is_batch and x.ndim and len(x) else x for x in outputs]
        if (rows := beside[place]).ndim != 2 or rows.shape[1] < 4:
            return []
        columns = [x for x, at in zip(beside, case.tables, strict=True) if at == case.tables[place]]
        columns = [x for x in columns if x.shape == rows.shape[:1]]
        scores = next((x for x in columns if x.dtype.kind == "f"), rows[:, 4] if rows.shape[1] > 4 else None)
        labels = next((x for x in columns if x.dtype.kind in "iu"), rows[:, -1] if rows.shape[1] > 5 else None)
        found = []
        for row in np.flatnonzero(np.isfinite(rows).all(axis=1))[:MOST_BOXES]:
            words = [] if labels is None else [self._class_of(int(labels[row]))]
            words += [] if scores is None else [f"{scores[row]:.2f}"]
            x, y, x2, y2 = (float(np.clip(corner * scale, -_SIDE, 2 * _SIDE)) for corner in rows[row, :4].astype(float))
            corners = min(x, x2), min(y, y2), max(x, x2), max(y, y2)
            found.append(Box(corners, " ".join(words) if row < _MOST_LABELS else ""))
        return found

    def _class_of(self, label: int) -> str:
        return self._classes[label] if 0 <= label < len(self._classes) else f"class {label}:"

    def save(self, path: Path) -> str:
        """A row for each side, and a column for each input. Gives a line for the user."""
        if not self.pictures:
            return f"No picture was written to {path}: it needs an image among the inputs, and boxes among the outputs."
        pictures, font, margin = self.pictures[:MOST_PICTURES], ImageFont.load_default(15), 24
        height = max(picture.image.height for picture in pictures) + margin
        sheet, left = Image.new("RGB", (sum(x.image.width + 6 for x in pictures) - 6, 2 * height), "white"), 0
        for picture in pictures:
            for row, (side, boxes) in enumerate(picture.boxes.items()):
                title = "PyTorch" if side == "eager" else f"ONNX: {picture.caption}"
                ImageDraw.Draw(sheet).text((left + 2, row * height + 4), title, "black", font)
                sheet.paste(_with_boxes(picture.image, boxes, COLOURS[side], font), (left, row * height + margin))
            left += picture.image.width + 6
        with staging(path) as folder:
            with writing(path):
                sheet.save(drawn := folder / f"picture{path.suffix}", quality=85)
            publish(drawn, path)
        return f"Both sides' boxes are in {path}."


def _with_boxes(
    image: Image.Image, boxes: Sequence[Box], colour: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont
) -> Image.Image:
    draw = ImageDraw.Draw(drawn := image.copy())
    for box in boxes:
        draw.rectangle(box.corners, outline=colour, width=2)
    for box in (box for box in boxes[::-1] if box.label):
        corner = max(box.corners[0], 0) + 3, max(box.corners[1], 0)
        x, y, x2, y2 = draw.textbbox(corner, box.label, font)
        draw.rectangle((x - 3, y - 3, x2 + 3, y2 + 3), fill=colour)
        draw.text(corner, box.label, "black", font)
    return drawn


def _image_in(arrays: Sequence[Array]) -> Array | None:
    """As height, width and channels."""
    for array in (a.reshape(-1, *a.shape[-3:])[0] for a in arrays if a.ndim in (3, 4) and a.size):
        for pixels in (array.transpose(1, 2, 0), array):
            if pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= 16:
                return np.asarray(pixels)
    return None


def _place_of_boxes(case: Case) -> int | None:
    tables = [(place, x) for place, x in enumerate(case.outputs) if x.dtype.kind == "f" and x.ndim in (2, 3)]
    fitting = [place for place, x in tables if 4 <= x.shape[-1] <= 7]
    named = [place for place in fitting if "box" in case.output_names[place]]
    others = [at for at in fitting if case.output_names[at] not in ("logits", "probabilities", "xywhr")]
    return next(iter(named + others), None)
