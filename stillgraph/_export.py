"""`stillgraph.export`: checks the options, and hands a job to the pipeline."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillgraph import _providers, _samples, _targets
from stillgraph._errors import UsageError
from stillgraph._images import ImageSpec
from stillgraph._onnx_files import PathLike
from stillgraph._result import ExportResult
from stillgraph._sample_files import files_among
from stillgraph._staging import require_distinct
from stillgraph._verification.checker import Rules
from stillgraph.exporters import _pipeline
from stillgraph.exporters._job import Job
from stillgraph.rewrites._capacity import EVERY_SITE

LOWEST_OPSET = 11


def export(
    model: Callable[..., Any],
    args: Any,
    path: PathLike,
    kwargs: Mapping[str, Any] | None = None,
    samples: Any = (),
    capacity: int | Mapping[str, int] | None = None,
    opset: int = 18,
    providers: str | Sequence[str] = ("cpu",),
    simplify: bool = True,
    verify: bool = True,
    *,
    tolerance: float | None = None,
    target: str | None = None,
    max_paths: int = 512,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    external_data: bool = False,
    in_onnx_export: bool = False,
) -> ExportResult:
    """Writes `model(*args, **kwargs)` to `path` as a static ONNX graph, checked against eager.

    Args:
        model: A module or a function. Modules are exported as in eval mode, and left as they were.
        args: A tuple of example arguments. A meta tensor stands for any tensor of its shape.
        samples: More argument tuples, tensors, files or folders, to size capacities and verify on.
        capacity: Slots for all data-dependent sizes, or a mapping by site, where "*" is all others.
        providers: Where to verify: "cpu", "cuda", "tensorrt", "webgpu" or "gpu".
        tolerance: The allowed error, as a share of each value's magnitude.
        target: "tensorrt", "openvino", "cuda" or "webgpu": choose forms that this runtime takes.
        max_paths: How often the model may be run to capture its branches.
        external_data: Put the weights in a file beside `path`. A model above 2 GB always does.
        in_onnx_export: Make `torch.onnx.is_in_onnx_export()` true for the model, in the file and in its reference.

    Raises:
        StillgraphError: The model is refused, or the file failed its check. `path` is then unchanged.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "args", "path")}
    return _pipeline.run(make_job(model, args, path, **given))


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _capacities(capacity: Any) -> dict[str, int]:
    by_site = {} if capacity is None else dict(capacity) if isinstance(capacity, Mapping) else {EVERY_SITE: capacity}
    for value in by_site.values():
        if not _is_positive(value):
            raise UsageError(f"A capacity is a whole number above 0; got {value!r}.")
    return {site: int(value) for site, value in by_site.items()}


def make_job(
    model: Any,
    args: Any,
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    samples: Any = (),
    capacity: Any = None,
    opset: int = 18,
    providers: str | Sequence[str] = ("cpu",),
    tolerance: float | None = None,
    target: str | None = None,
    image: ImageSpec | None = None,
    example_name: str = "the example",
    **settings: Any,
) -> Job:
    model, newest = _samples.checked_model(model), _providers.newest_opset()
    if not _is_positive(opset) or not LOWEST_OPSET <= opset <= newest:
        raise UsageError(
            f"The opset must be from {LOWEST_OPSET} to {newest}, the newest that onnxruntime runs; got {opset!r}."
        )
    if not _is_positive(settings.get("max_paths", 1)):
        raise UsageError(f"max_paths is a whole number above 0; got {settings['max_paths']!r}.")
    if not isinstance(path, (str, Path)) and not hasattr(path, "__fspath__"):
        raise UsageError(f"The path must be a str or a Path; got {type(path).__name__}.")
    require_distinct([path], files_among(samples))
    checked: dict[str, Any] = {
        "capacity": _capacities(capacity),
        "providers": _providers.resolve_all(providers),
        "rules": Rules(tolerance),
        "target": _targets.ANY_RUNTIME if target is None else _targets.named(target),
    }
    example = _samples.example_input(model, args, kwargs, example_name)
    others = _samples.sample_inputs(model, example.load(), samples, kwargs, image.fit if image else None)
    return Job(model, [example, *others], Path(path), opset=opset, image=image, **checked, **settings)
