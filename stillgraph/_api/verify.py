"""`stillgraph.verify`. With a saved reference for a model, it imports no torch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillgraph._base import interrupts
from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import known_fields
from stillgraph._base.staging import require_distinct
from stillgraph._onnx.files import PathLike, files_of
from stillgraph._runtime.images import ImageSpec
from stillgraph._runtime.providers import resolve_all
from stillgraph._sources.cases import Case
from stillgraph._sources.sample_files import files_among
from stillgraph._verification.checker import Checker, Criteria, Observer
from stillgraph._verification.references import saved
from stillgraph._verification.reports.report import Report


def verify(
    model: Callable[..., Any] | PathLike,
    path: PathLike,
    samples: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    providers: str | Sequence[str] = ("cpu",),
    tolerance: float | None = None,
    strict: bool = False,
    derive: bool = True,
    require_coverage: bool = False,
    save_reference: PathLike | None = None,
    in_onnx_export: bool = False,
    stateful: bool | None = None,
) -> Report:
    """Compares the ONNX file at `path`, ours or anyone's, with the eager `model`.

    Args:
        model: A module or a function, or the path of an ONNX file or of a saved reference, which has its own samples.
        samples: Argument tuples, tensors, image or array files, or a folder. They are read one at a time.
        tolerance: The allowed error, as a share of each output's magnitude.
        strict: Excuse no difference, not even a swap of tied rows.
        derive: Also try blank, noisy, flipped and rescaled versions of the first sample.
        require_coverage: Fail when all outputs were empty, or a side of a branch was never taken.
        save_reference: Where to store the inputs and eager's outputs, for a machine without the model.
        in_onnx_export: Make `torch.onnx.is_in_onnx_export()` true for the model.
        stateful: False lets a file without state pass for a model that has some: each sample is a first call.

    Returns:
        A report, which is true only if its verdict is "pass". A mismatch does not raise.
    """
    checker = Checker(path, resolve_all(providers), Criteria(tolerance, strict, require_coverage))
    if save_reference is not None:
        require_distinct([save_reference], [*files_of(path), model, *files_among(samples)])
    report = run(
        checker,
        model,
        samples,
        kwargs=kwargs,
        derive=derive,
        save_reference=save_reference,
        in_onnx_export=in_onnx_export,
        stateful=stateful,
    )
    for warning in report.warnings:
        warnings.warn(f"stillgraph, {report.file}: {warning}", stacklevel=2)
    return report


def is_saved_reference(path: PathLike, samples: Any) -> bool:
    """Else it is an ONNX file. What is neither gets the error of the one that its name or the samples suggest."""
    has_samples = not isinstance(samples, (list, tuple)) or bool(samples)
    return saved.is_one(path) or not (has_samples or Path(path).suffix.lower() == ".onnx")


def run(
    checker: Checker,
    model: Callable[..., Any] | PathLike,
    samples: Any,
    *,
    derive: bool,
    save_reference: PathLike | None,
    kwargs: Mapping[str, Any] | None = None,
    fit: str | None = None,
    observe: Observer | None = None,
    in_onnx_export: bool = False,
    stateful: bool | None = None,
) -> Report:
    if checker.manifest and checker.manifest.generation:
        if save_reference is not None or isinstance(model, (str, os.PathLike)):
            raise UsageError(f"{checker.path.name} generates. Verify it against its model, with no saved reference.")
        from stillgraph._api import generation

        return generation.verify(checker, model, samples, kwargs, derive)
    checker.tries_neighbours &= derive

    def checked(cases: Iterable[Case]) -> Report:
        return checker.check_all(
            cases if save_reference is None else saved.saving(cases, Path(save_reference)), observe
        )

    if isinstance(model, (str, os.PathLike)) and is_saved_reference(model, samples):
        if not isinstance(samples, (list, tuple)) or samples:
            raise UsageError("A saved reference holds its own samples, and has no answer for others. Pass none.")
        return checked(case for case in saved.read(model) if derive or not case.derived)

    from stillgraph._sources.any_photo import AnyPhoto
    from stillgraph._sources.kinds import source_for
    from stillgraph._sources.samples import as_call, listed
    from stillgraph._sources.variation import Variation
    from stillgraph._verification.references.carrying import CarriedState
    from stillgraph._verification.references.schedule import all_cases
    from stillgraph.exporters.from_torch.hooks.export_flag import export_flag

    source, how = source_for(model), fit or checker.fit
    if checker.manifest and (stored := checker.manifest.image) and stored.get("any_photo"):
        source = AnyPhoto(source, known_fields(ImageSpec, stored))
    is_first_call = stateful is False or bool(checker.manifest and checker.manifest.first_call)
    state = None if is_first_call else CarriedState()
    checker.reference_name = source.name
    calls = ((name, as_call(source, s, kwargs, checker.inputs, how)) for name, s in listed(samples))
    with interrupts.between_steps(), export_flag(in_onnx_export):
        report = checked(
            all_cases(source, calls, Variation.of_file(checker.manifest, checker.capacities), derive, state)
        )
    if state:
        state.judge(report)
    return report
