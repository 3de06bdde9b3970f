"""`stillgraph.export`: checks the options, and hands a job to the pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillgraph._api import generation, photos
from stillgraph._api.capacities import capacities_and_tiers, input_names_in_file, variation_for
from stillgraph._base import targets
from stillgraph._base.errors import UsageError
from stillgraph._base.options import OPSET_WITH_4_AND_16_BITS, USUAL_OPSET, Options, is_positive
from stillgraph._base.progress import Progress
from stillgraph._base.staging import require_distinct
from stillgraph._onnx.files import PathLike
from stillgraph._runtime.images import ImageSpec
from stillgraph._runtime.providers import newest_opset, resolve_all
from stillgraph._sources.any_photo import AnyPhoto
from stillgraph._sources.kinds import source_for
from stillgraph._sources.sample_files import files_among
from stillgraph._sources.samples import Input, example_input, items_of, sample_inputs
from stillgraph._sources.variation import Variation
from stillgraph._verification.checker import Criteria
from stillgraph.exporters import pipeline
from stillgraph.exporters.jobs.dump import Dump
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.result import ExportResult
from stillgraph.exporters.to_onnx.saving import data_path

LOWEST_OPSET = 11


def export(
    model: Callable[..., Any] | PathLike,
    args: Any,
    path: PathLike,
    kwargs: Mapping[str, Any] | None = Options.kwargs,
    samples: Any = Options.samples,
    capacity: int | Sequence[int] | Mapping[str, int | Sequence[int]] | None = Options.capacity,
    opset: int | None = Options.opset,
    providers: str | Sequence[str] = Options.providers,
    simplify: bool = Options.simplify,
    verify: bool = Options.verify,
    *,
    tolerance: float | None = Options.tolerance,
    target: str | None = Options.target,
    precision: str = Options.precision,
    min_agreement: float | None = Options.min_agreement,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = Options.dynamic_axes,
    dynamic_batch: bool = Options.dynamic_batch,
    any_photo: Sequence[int] | None = Options.any_photo,
    boxes: str | Sequence[str] = Options.boxes,
    stateful: bool | None = Options.stateful,
    generate: bool = Options.generate,
    split: bool = Options.split,
    max_paths: int = Options.max_paths,
    max_seconds: float = Options.max_seconds,
    input_names: Sequence[str] = Options.input_names,
    output_names: Sequence[str] = Options.output_names,
    external_data: bool = Options.external_data,
    in_onnx_export: bool = Options.in_onnx_export,
    dump: PathLike | None = Options.dump,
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
        precision: "float16", "int8" or "w8a16" makes the network approximate, and keeps the decisions exact. "int4" is
            for the weights of a model that generates.
        min_agreement: How well such a file must agree with eager, from 0 to 1. By default 0.9, and 0.7 for int4.
        dynamic_axes: The axes of inputs that vary up to a capacity, as in {"ids": {1: "tokens"}}.
        dynamic_batch: The first axis of every input is free, and each item is a call of its own.
        any_photo: The largest height and width of a uint8 RGB photo, which the file fits to the example's size.
        boxes: The outputs that come back in that photo's pixels.
        stateful: By default, what a call leaves in the model and a later one reads is carried. False starts each call
            from the state at export. True also carries what objects among the arguments keep.
        generate: Write the graphs for a transformers model's `generate`, whose arguments `args` and `kwargs` are.
            The capacity "context" bounds prompt and answer together, and "tokens" gives the graphs' widths.
        split: Also write the network and the decisions as files of their own, for a chip that takes only a network.
        max_paths: How often the model may be run to capture its branches.
        max_seconds: The budget of time. After ten silent seconds, the export tells on stderr how far it is.
        external_data: Put the weights in a file beside `path`. A model above 2 GB always does.
        in_onnx_export: Make `torch.onnx.is_in_onnx_export()` true for the model, in the file and in its reference.
        dump: A folder that gets the graph as text after each pass that changed it, the times, and the runs.

    Raises:
        StillgraphError: The model is refused, or the file failed its check. `path` is then unchanged.
    """
    options = Options(
        kwargs=kwargs,
        samples=samples,
        capacity=capacity,
        opset=opset,
        providers=providers,
        simplify=simplify,
        verify=verify,
        tolerance=tolerance,
        target=target,
        precision=precision,
        min_agreement=min_agreement,
        dynamic_axes=dynamic_axes,
        dynamic_batch=dynamic_batch,
        any_photo=any_photo,
        boxes=boxes,
        stateful=stateful,
        generate=generate,
        split=split,
        max_paths=max_paths,
        max_seconds=max_seconds,
        input_names=input_names,
        output_names=output_names,
        external_data=external_data,
        in_onnx_export=in_onnx_export,
        dump=dump,
    )
    return pipeline.run(make_job(model, args, path, options))


def make_job(
    model: Any, args: Any, path: PathLike, options: Options, image: ImageSpec | None = None, name: str = "the example"
) -> Job:
    """`image` tells how the example was made from a photo, and `name` what reports call it."""
    source, newest = source_for(model), newest_opset()
    opset = max(USUAL_OPSET, min(source.opset, newest)) if options.opset is None else options.opset
    if options.stateful and not source.is_torch:
        raise UsageError(
            f"{source.name} keeps nothing between calls: its state is among its inputs. Leave out stateful."
        )
    if not is_positive(opset) or not LOWEST_OPSET <= opset <= newest:
        raise UsageError(
            f"The opset must be from {LOWEST_OPSET} to {newest}, the newest that onnxruntime runs; got {opset!r}."
        )
    if options.precision in ("int4", "w8a16") and opset < OPSET_WITH_4_AND_16_BITS:
        if options.opset is not None:
            raise UsageError(f"{options.precision} needs opset {OPSET_WITH_4_AND_16_BITS} or later; got {opset}.")
        opset = OPSET_WITH_4_AND_16_BITS
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"The path must be a str or a Path; got {type(path).__name__}.")
    if options.dump and Path(options.dump).resolve().is_relative_to(Path(path).resolve()):
        raise UsageError(f"{path} is the file to write, so the dump cannot go there. Name another folder.")
    written = [path, *([data_path(Path(path))] if source.files else [])]
    require_distinct(written, [*files_among(options.samples), *source.files])
    providers = resolve_all(options.providers)
    target = targets.ANY_RUNTIME if options.target is None else targets.named(options.target)
    reads_no_16_bits = target.newest_opset is not None and target.newest_opset < OPSET_WITH_4_AND_16_BITS
    if options.precision == "w8a16" and (target.int8.is_symmetric or reads_no_16_bits):
        raise UsageError(f"{target.name} has no activations of 16 bits. Use float16 or int8 there.")
    criteria, dump = Criteria(options.tolerance), Dump(Path(options.dump)) if options.dump else None
    if options.generate:
        prompts, options = generation.prompts(source.model, args, options, name)
        capacity, widths = generation.capacities(source.model, options.capacity)
        given = capacity, widths, Variation(), opset, providers, criteria, target, dump, None
        return Job(source, prompts, Path(path), options, *given, Progress(options.max_seconds))
    example = example_input(source, args, options.kwargs, name)
    if options.any_photo:
        image = photos.spec_with_boxes(source, example.load(), options, image)
        source = AnyPhoto(source, image)
        example = Input.of(name, source.prepared(example.load()), example.is_noise)
    call = example.load()
    names = input_names_in_file(source.input_names(call), options.input_names)
    options = photos.with_varying_photo(options, names[0]) if options.any_photo else options
    capacity, tiers = capacities_and_tiers(options.capacity)
    if tiers and options.split:
        raise UsageError("A split file has no tiers. Give each site one capacity, or leave out split.")
    variation = variation_for(source, call, names, capacity, options)
    inputs = items_of(example, call, variation)
    inputs += sample_inputs(source, call, options.samples, options.kwargs, image.fit if image else None, variation)
    settled = capacity, tiers, variation, opset, providers, criteria, target, dump, image
    return Job(source, inputs, Path(path), options, *settled, Progress(options.max_seconds))
