"""`stillgraph export`."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillgraph._base.errors import UsageError, wants_debug
from stillgraph._base.options import Options
from stillgraph._base.progress import Progress
from stillgraph._base.staging import require_distinct
from stillgraph._base.text import printable
from stillgraph._cli import options


def _capacities(given: list[str]) -> dict[str, tuple[int, ...]]:
    by_site = {}
    for text in (part for entry in given for part in entry.split(",")):
        site, _, tiers = text.rpartition("=")
        if not all(number.isdecimal() for number in tiers.split(":")):
            raise UsageError(f"--capacity is N or SITE=N, as in nms=4096, or for tiers nms=512:4096; got {text!r}.")
        by_site[site or "*"] = tuple(map(int, tiers.split(":")))
    return by_site


def _dynamic_axes(given: list[str]) -> dict[str, dict[int, str]]:
    by_input: dict[str, dict[int, str]] = {}
    for text in (part for entry in given for part in entry.split(",")):
        if not (found := re.fullmatch(r"(.+):(-?\d+)=(.+)", text)):
            raise UsageError(f"--dynamic-axes is INPUT:AXIS=NAME, as in ids:1=tokens; got {text!r}.")
        by_input.setdefault(found[1], {})[int(found[2])] = found[3]
    return by_input


def export(
    model: Annotated[str, Argument(metavar="MODEL", help=f"{options.MODEL_FORMS}.")],
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="FILE|SHAPE",
            help="An image, an array file, or 1x3x300x300:float32; one for each input. NAME= may come first.",
        ),
    ] = None,
    samples: options.Samples = None,
    arg: options.Args = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    like: options.Like = None,
    size: Annotated[
        str | None, Option(metavar="HxW", help="The size that photos are fitted to (the first one's).")
    ] = None,
    fit: options.Fit = None,
    capacity: Annotated[
        list[str] | None, Option(metavar="N|SITE=N", help="Slots for all sizes, or for one site. N:M makes tiers.")
    ] = None,
    dynamic_axes: Annotated[
        list[str] | None, Option(metavar="INPUT:AXIS=NAME", help="An axis that varies, up to --capacity NAME=N.")
    ] = None,
    dynamic_batch: Annotated[bool, Option("--dynamic-batch", help="One file for any batch.")] = False,
    any_photo: Annotated[
        str | None, Option(metavar="HxW", help="The file takes any uint8 photo up to this size, and fits it to --size.")
    ] = None,
    boxes: Annotated[
        list[str] | None, Option(metavar="OUTPUT", help="With --any-photo, an output to give in the photo's pixels.")
    ] = None,
    stateful: Annotated[
        bool | None,
        Option(help="State is carried between calls. --no-stateful starts each from the state at export."),
    ] = None,
    generate: Annotated[
        bool, Option("--generate", help="Graphs for the model's generate, with --capacity context=N,tokens=1:M.")
    ] = False,
    generate_arg: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An argument of generate, such as language=en.")
    ] = None,
    opset: Annotated[int | None, Option(help="The ONNX opset, from 11 on (18, or a newer file's own).")] = None,
    target: options.TargetName = None,
    precision: Annotated[
        str, Option(metavar="NAME", help="Of the network: float32, float16, int8, w8a16, or int4 with --generate.")
    ] = Options.precision,
    min_agreement: Annotated[
        float | None, Option(help="How well an approximate file must agree with eager (0.9, or 0.7 for int4).")
    ] = Options.min_agreement,
    split: Annotated[
        bool, Option("--split", help="Also write the network and the decisions as files of their own.")
    ] = False,
    hooks: options.Hooks = None,
    providers: options.Providers = None,
    tolerance: options.Tolerance = None,
    max_paths: Annotated[
        int, Option(help="How often the model may be run to capture its branches.")
    ] = Options.max_paths,
    max_seconds: Annotated[float, Option(help="The export's budget of time.")] = Options.max_seconds,
    simplify: Annotated[bool, Option(help="Run onnx-simplifier.")] = Options.simplify,
    verify: Annotated[bool, Option(help="Check the file against eager.")] = Options.verify,
    external_data: Annotated[bool, Option("--external-data", help="Put the weights in a second file.")] = False,
    in_onnx_export: options.InOnnxExport = False,
    dump: Annotated[
        Path | None, Option(metavar="DIR", help="Write the capture's runs there, and the graph after each pass.")
    ] = None,
    picture: options.Picture = None,
    debug: options.Debug = False,
) -> None:
    """Export a model as a static ONNX graph, checked against eager PyTorch."""
    capacities, fit = _capacities(capacity or []), options.checked_fit(fit)
    axes = _dynamic_axes(dynamic_axes or [])
    if generate_arg and not generate:
        raise UsageError("--generate-arg goes with --generate.")
    if generate and picture:
        raise UsageError("--picture draws boxes, and a model that generates has none. Leave it out.")
    if not (inputs or samples or size or options.is_file_name(model) or generate):
        raise UsageError("Give an example: --input photo.jpg, --input 1x3x300x300, or --samples folder.")
    options.require_picture_name(picture)
    written, read = [output, picture], [*(inputs or []), *(hooks or []), weights, model, model.rpartition(":")[0]]
    require_distinct(written, [*read, model.partition(":")[2], *(text.partition("=")[2] for text in inputs or [])])
    options.require_writable([picture])

    progress = Progress(Options(max_seconds=max_seconds).max_seconds, tells_each_stage=True)
    from stillgraph._onnx.files import existing_file

    for source in samples or []:
        if not source.is_dir():
            existing_file(source, "a sample, or a folder of them")
    progress.tell_of("build the model")
    from stillgraph._api.export import make_job
    from stillgraph._cli import examples, models, pictures
    from stillgraph._cli.inputs import parse_size
    from stillgraph._sources import sample_files
    from stillgraph.exporters import pipeline
    from stillgraph.exporters.to_onnx import saving

    extent = parse_size(size) if size else None
    built = models.build_model(model, arg or [], weights, like, weights_key, generate)
    files = [file for source in samples or [] for file in sample_files.files_in(source, built.sample_kind)]
    for path in hooks or []:
        models.import_file(path)
    options.require_no_source(written)
    require_distinct([*written, saving.data_path(output)], [*read, *files, *built.files])
    given = Options(
        samples=files,
        capacity=capacities,
        dynamic_axes=axes,
        dynamic_batch=dynamic_batch,
        any_photo=parse_size(any_photo, "--any-photo") if any_photo else None,
        boxes=[name for entry in boxes or [] for name in entry.split(",")],
        stateful=stateful,
        generate=generate,
        split=split,
        kwargs=models.parsed_arguments(generate_arg, "--generate-arg") if generate_arg else None,
        opset=opset,
        providers=providers or Options.providers,
        tolerance=tolerance,
        target=target,
        precision=precision,
        min_agreement=min_agreement,
        max_paths=max_paths,
        max_seconds=max_seconds,
        simplify=simplify,
        verify=verify,
        external_data=external_data,
        in_onnx_export=in_onnx_export,
        dump=dump,
    )
    example, given = examples.example_for(built, inputs or [], extent, fit, given)
    name = f"the example ({example.name})" if example.name else "the example"
    job = make_job(built, example.args, output, given, example.image, name)
    job.debug, job.progress = debug or wants_debug(), progress
    result = pipeline.run(job)
    if picture:
        progress.tell_of("draw the boxes")
        print(printable(pictures.gallery_of(job, result.report).save(picture)), file=sys.stderr)
    print(result)
