"""`stillgraph verify`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Exit, Option

from stillgraph._base.errors import UsageError
from stillgraph._base.text import printable
from stillgraph._cli import options

_WITHOUT_WEIGHTS = (
    "without --weights, the model has the weights that it comes with. If the export had --weights, add it here too"
)


def verify(
    model: Annotated[str, Argument(metavar="MODEL", help=f"{options.MODEL_FORMS}; or a saved reference.")],
    file: Annotated[Path, Argument(metavar="FILE", help="Any ONNX file, or a folder that build wrote.")],
    samples: options.Samples = None,
    arg: options.Args = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    like: options.Like = None,
    fit: options.Fit = None,
    providers: options.Providers = None,
    tolerance: options.Tolerance = None,
    strict: Annotated[bool, Option("--strict", help="Excuse no difference, not even a swap of tied rows.")] = False,
    derive: Annotated[bool, Option(help="Also try blank, noisy, flipped and rescaled inputs.")] = True,
    require_coverage: Annotated[
        bool,
        Option("--require-coverage", help="Fail if all outputs were empty, or a branch was never taken."),
    ] = False,
    json: Annotated[Path | None, Option(help="Write the report as JSON.")] = None,
    junit: Annotated[Path | None, Option(help="Write the report as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(help="Write the report as Markdown.")] = None,
    html: Annotated[Path | None, Option(help="Write the report as one HTML page.")] = None,
    picture: options.Picture = None,
    save_reference: Annotated[Path | None, Option(help="Store inputs and eager's outputs, to use as MODEL.")] = None,
    in_onnx_export: options.InOnnxExport = False,
    stateful: Annotated[
        bool | None, Option(help="--no-stateful checks each sample as a first call, also if the model has state.")
    ] = None,
    debug: options.Debug = False,
) -> None:
    """Check any ONNX file against eager PyTorch, another ONNX file or a saved reference."""
    from stillgraph._api.verify import is_saved_reference, run

    if options.is_file_name(model) and not Path(model).is_file():
        raise UsageError(f"MODEL is {options.MODEL_FORMS}, or a saved reference; there is no file {model}.")
    is_reference, fit = (
        options.is_file_name(model) and is_saved_reference(model, samples or ()),
        options.checked_fit(fit),
    )
    if not is_reference and not samples:
        raise UsageError("Give inputs to verify on: --samples FILE, or --samples FOLDER.")
    options.require_picture_name(picture)
    written = [json, junit, markdown, html, picture, save_reference]

    from rich.console import Console
    from rich.progress import Progress

    from stillgraph._base import staging
    from stillgraph._onnx.files import files_of
    from stillgraph._runtime.providers import resolve_all
    from stillgraph._sources import sample_files
    from stillgraph._verification.checker import Checker, Criteria
    from stillgraph._verification.reports import formats, page
    from stillgraph._verification.reports.gallery import Gallery

    staging.require_distinct(written, [*files_of(file), model, *model.rpartition(":"), weights])
    options.require_writable(written)
    names = resolve_all(providers or ["cpu"])
    checker = Checker(file, names, Criteria(tolerance, strict, require_coverage))
    gallery, reference, cases = Gallery(checker.manifest), cast(Any, model), list[Any](samples or [])
    if not is_reference:
        from stillgraph._cli import models, named_inputs

        generates = bool(checker.manifest and checker.manifest.generation)
        reference = models.build_model(model, arg or [], weights, like, weights_key, generates)
        files = [found for source in cases for found in sample_files.files_in(source, reference.sample_kind)]
        staging.require_distinct(written, [*files, *reference.files])
        options.require_no_source(written)
        cases = named_inputs.samples_for(checker, reference, files)

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Verifying", total=(len(cases) + (1 if derive else 0)) * len(names) if cases else None)

        def observe(case: Any, result: Any, got: Sequence[Any]) -> None:
            progress.advance(task, 0.2 if case.derived else 1)
            if html or picture:
                gallery.observe(case, result, got)

        report = run(
            checker,
            reference,
            cases,
            derive=derive,
            save_reference=save_reference,
            fit=fit,
            observe=observe,
            in_onnx_export=in_onnx_export,
            stateful=stateful,
        )

    if not is_reference and not weights and report.verdict == "fail" and getattr(reference.model, "state_dict", dict)():
        report.warnings.insert(0, _WITHOUT_WEIGHTS)
    if picture:
        print(printable(gallery.save(picture)), file=sys.stderr)
    for target, render in (
        (json, report.to_json),
        (junit, lambda: formats.as_junit(report)),
        (markdown, lambda: formats.as_markdown(report)),
        (html, lambda: page.as_html(report, gallery)),
    ):
        if target:
            staging.write_text(target, render())
    print(report)
    raise Exit(report.exit_status)
