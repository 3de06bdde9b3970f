"""`stillgraph.export`: checks the options, and hands a job to the pipeline."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillgraph._api.capacities import capacities_and_tiers, input_names_in_file, is_positive, variation_for
from stillgraph._base import targets
from stillgraph._base.errors import UsageError
from stillgraph._base.staging import require_distinct
from stillgraph._runtime.images import ImageSpec
from stillgraph._runtime.onnx_files import PathLike, files_of
from stillgraph._runtime.providers import newest_opset, resolve_all
from stillgraph._torch.original import Original
from stillgraph._torch.sample_files import files_among
from stillgraph._torch.samples import checked_model, example_input, items_of, sample_inputs
from stillgraph._verification.checker import Criteria
from stillgraph.exporters import pipeline
from stillgraph.exporters.job import Job
from stillgraph.exporters.result import ExportResult
from stillgraph.exporters.to_onnx.saving import data_path

LOWEST_OPSET = 11


def export(
    model: Callable[..., Any] | PathLike,
    args: Any,
    path: PathLike,
    kwargs: Mapping[str, Any] | None = None,
    samples: Any = (),
    capacity: int | Sequence[int] | Mapping[str, int | Sequence[int]] | None = None,
    opset: int | None = None,
    providers: str | Sequence[str] = ("cpu",),
    simplify: bool = True,
    verify: bool = True,
    *,
    tolerance: float | None = None,
    target: str | None = None,
    precision: str = "float32",
    min_agreement: float = 0.9,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_batch: bool = False,
    stateful: bool | None = None,
    max_paths: int = 512,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    external_data: bool = False,
    in_onnx_export: bool = False,
    dump: PathLike | None = None,
) -> ExportResult:
    """Writes `model(*args, **kwargs)` to `path` as a static ONNX graph, checked against eager.

    Args:
        model: A module, a function, or the path of an ONNX file. Modules are exported as in eval mode, and left as
            they were.
        args: A tuple of example arguments. A meta tensor stands for any tensor of its shape.
        samples: More argument tuples, tensors, files or folders, to size capacities and verify on.
        capacity: Slots for all data-dependent sizes, or a mapping by site, where "*" is all others.
            Several numbers in the place of one are tiers: a file for each, with one copy of the weights.
        opset: 18 by default, or that of an ONNX file if it is newer.
        providers: Where to verify: "cpu", "cuda", "tensorrt", "webgpu", "gpu", or a toolchain such as "qnn".
        tolerance: The allowed error, as a share of each value's magnitude.
        target: A runtime, such as "tensorrt" or "webgpu": choose forms that it takes.
        precision: "float16" or "int8" makes the network approximate, and keeps the decisions exact.
        min_agreement: How well such a file must agree with eager, from 0 to 1.
        dynamic_axes: The axes of inputs that vary up to a capacity, as in {"ids": {1: "tokens"}}.
        dynamic_batch: The first axis of every input is free, and each item is a call of its own.
        stateful: By default, what a call leaves in the model and a later one reads is carried. False starts each call
            from the state at export. True also carries what objects among the arguments keep.
        max_paths: How often the model may be run to capture its branches.
        external_data: Put the weights in a file beside `path`. A model above 2 GB always does.
        in_onnx_export: Make `torch.onnx.is_in_onnx_export()` true for the model, in the file and in its reference.
        dump: A folder that gets the graph as text after each pass that changed it, and the times.

    Raises:
        StillgraphError: The model is refused, or the file failed its check. `path` is then unchanged.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "args", "path")}
    return pipeline.run(make_job(model, args, path, **given))


def make_job(
    model: Any,
    args: Any,
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    samples: Any = (),
    capacity: Any = None,
    opset: int | None = None,
    providers: str | Sequence[str] = ("cpu",),
    tolerance: float | None = None,
    target: str | None = None,
    dynamic_axes: Any = None,
    dynamic_batch: bool = False,
    stateful: bool | None = None,
    image: ImageSpec | None = None,
    example_name: str = "the example",
    dump: PathLike | None = None,
    **settings: Any,
) -> Job:
    model, newest = checked_model(model), newest_opset()
    source = model.file if isinstance(model, Original) else None
    opset = max(Job.opset, min(source.opset, newest) if source else 0) if opset is None else opset
    if source and stateful:
        raise UsageError("An ONNX file keeps nothing between calls: its state is among its inputs. Leave out stateful.")
    if not is_positive(opset) or not LOWEST_OPSET <= opset <= newest:
        raise UsageError(
            f"The opset must be from {LOWEST_OPSET} to {newest}, the newest that onnxruntime runs; got {opset!r}."
        )
    if not is_positive(settings.get("max_paths", 1)):
        raise UsageError(f"max_paths is a whole number above 0; got {settings['max_paths']!r}.")
    if (precision := settings.get("precision", "float32")) not in ("float32", "float16", "int8"):
        raise UsageError(f"The precision is float32, float16 or int8; got {precision!r}.")
    if not isinstance(least := settings.get("min_agreement", 0), numbers.Real) or not 0 <= float(least) <= 1:
        raise UsageError(f"min_agreement is a number from 0 to 1; got {least!r}.")
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"The path must be a str or a Path; got {type(path).__name__}.")
    if dump is not None and not (isinstance(dump, (str, os.PathLike)) and os.fspath(dump)):
        raise UsageError(f"dump is a folder, as a str or a Path; got {dump!r}.")
    if dump is not None and Path(dump).resolve().is_relative_to(Path(path).resolve()):
        raise UsageError(f"{path} is the file to write, so the dump cannot go there. Name another folder.")
    require_distinct(
        [path, *([data_path(Path(path))] if source else [])],
        [*files_among(samples), *(files_of(source.path) if source else [])],
    )
    largest, tiers = capacities_and_tiers(capacity)
    checked: dict[str, Any] = {
        "capacity": largest,
        "stateful": None if stateful is None else bool(stateful),
        "tiers": tiers,
        "providers": resolve_all(providers),
        "criteria": Criteria(tolerance),
        "dump": None if dump is None else Path(dump),
        "target": targets.ANY_RUNTIME if target is None else targets.named(target),
    }
    example = example_input(model, args, kwargs, example_name)
    call = example.load()
    names = input_names_in_file(model, call, settings.get("input_names", ()))
    variation = variation_for(model, call, names, largest, dynamic_axes, dynamic_batch, bool(stateful))
    inputs = items_of(example, call, variation)
    inputs += sample_inputs(model, call, samples, kwargs, image.fit if image else None, variation)
    return Job(model, inputs, Path(path), variation=variation, opset=opset, image=image, **checked, **settings)
