"""Turns the options `any_photo` and `boxes` into a source, its example, and the axes that vary."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from stillgraph._base.errors import UsageError
from stillgraph._base.options import Options
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import any_photo
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call
from stillgraph._verification.references.eager import eager_case
from stillgraph.rewrites.planning.limits import EVERY_SITE


def spec_with_boxes(source: Source, example: Call, options: Options, given: ImageSpec | None) -> ImageSpec:
    assert options.any_photo
    spec = any_photo.spec_for(example, options.any_photo, given)
    if spec.height > options.any_photo[0] or spec.width > options.any_photo[1]:
        raise UsageError(
            f"any_photo is {tuple(options.any_photo)}, which is less than the example's {spec.height} by {spec.width}."
        )
    wanted = [options.boxes] if isinstance(options.boxes, str) else options.boxes
    if not wanted or (case := eager_case(source, "the example", example)).raised:
        return spec
    names = [*options.output_names, *case.output_names[len(options.output_names) :]][: len(case.outputs)]
    for name in wanted:
        if name not in names:
            raise UsageError(f"boxes names {name!r}, and the example's outputs are {', '.join(names) or 'none'}.")
        boxes = case.outputs[names.index(name)]
        if boxes.dtype.kind != "f" or boxes.shape[-1:] < (4,):
            got = f"The output {name} is {boxes.dtype}{list(boxes.shape)}"
            raise UsageError(f"{got}. Boxes are floats whose last axis starts with x1, y1, x2, y2.")
    return dataclasses.replace(spec, boxes=sorted({case.places[names.index(name)] for name in wanted}))


def with_varying_photo(options: Options, name: str) -> Options:
    """`name` is that of the photo in the file. A capacity for its height or width may add tiers."""
    assert options.any_photo
    given = options.capacity
    capacity = {} if given is None else dict(given) if isinstance(given, Mapping) else {EVERY_SITE: given}
    capacity = dict(zip(any_photo.AXES.values(), options.any_photo, strict=True)) | capacity
    return dataclasses.replace(
        options, capacity=capacity, dynamic_axes={**(options.dynamic_axes or {}), name: any_photo.AXES}
    )
