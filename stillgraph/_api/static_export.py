"""`stillgraph.static_export`: makes `torch.onnx.export` write static, verified files."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, TypeVar, overload

import onnx_ir as ir
import torch

from stillgraph._api import export, script_sessions
from stillgraph._api.capacities import capacities_and_tiers
from stillgraph._api.torch_axes import DeclaredAxes
from stillgraph._api.torch_call import TorchCall
from stillgraph._base import scoped
from stillgraph._base.errors import UsageError
from stillgraph._base.options import Options
from stillgraph._onnx.files import read_model
from stillgraph._python import origins
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._sources import samples
from stillgraph._sources.trees import Call
from stillgraph.exporters import pipeline
from stillgraph.exporters.from_torch.hooks import patching, registry
from stillgraph.exporters.from_torch.hooks.export_flag import export_flag
from stillgraph.exporters.result import ExportResult
from stillgraph.rewrites.ir.graph import has_workspace

F = TypeVar("F", bound=Callable[..., Any])

_OWN_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"kwargs", "generate"}
_NO_STATIC_MEANING = {
    "export_params": True,
    "keep_initializers_as_inputs": False,
    "custom_translation_table": None,
}


class _Block(contextlib.AbstractContextManager[list[ExportResult]], Protocol):
    def __call__(self, function: F, /) -> F: ...


@overload
def static_export(function: F, /) -> F: ...
@overload
def static_export(*, batch_sizes: Sequence[int] = (), **options: Any) -> _Block: ...
def static_export(function: Any = None, /, *, batch_sizes: Sequence[int] = (), **options: Any) -> Any:
    """Inside it, `torch.onnx.export` writes a static, verified file. A decorator, or a `with` block.

    Args:
        batch_sizes: In the place of one file for any batch, writes `model.b4.onnx` and so on, one file
            for each size, and the example's own size to the path itself.
        options: Those of `stillgraph.export`, such as `samples`, `capacity` and `providers`.

    A `with` block gives a list, which receives the result of each export.
    """
    if function is not None and not callable(function):
        raise UsageError(f"static_export takes its options by name, as in samples=...; got {function!r}.")
    block = _block(batch_sizes, options)
    return block if function is None else block(function)


@contextlib.contextmanager
def _block(batch_sizes: Sequence[int], options: Mapping[str, Any]) -> Iterator[list[ExportResult]]:
    if unknown := sorted(set(options) - _OWN_OPTIONS):
        raise UsageError(
            f"static_export has no option {unknown[0]!r}. It has batch_sizes, {', '.join(sorted(_OWN_OPTIONS))}."
        )
    if not all(isinstance(size, int) and size > 0 for size in batch_sizes):
        raise UsageError(f"batch_sizes are whole numbers above 0; got {batch_sizes!r}.")
    results: list[ExportResult] = []
    with scoped.value(_BLOCK, lambda given: _TorchExport(given, options, batch_sizes).run(results)), _PATCH.held():
        yield results


class _SharedPatch:
    """One patch for all open blocks, since blocks in several threads may end in any order."""

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                hooks = {"torch.onnx.export": _replacement, script_sessions.TARGET: script_sessions.run}
                self._undo.enter_context(patching.applied([registry.Hook(*x) for x in hooks.items()], _is_active))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


_PATCH = _SharedPatch()
_BLOCK: ContextVar[Callable[[Mapping[str, Any]], Any]] = scoped.variable("static_export")


def _is_active() -> bool:
    return _BLOCK.get(None) is not None and not has_workspace()  # our translation calls torch's exporter too


def _replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs)
    given.apply_defaults()
    return _BLOCK.get()(given.arguments)


class _TorchExport:
    """One call of `torch.onnx.export`, with the meaning that torch gives its arguments."""

    def __init__(self, given: Mapping[str, Any], options: Mapping[str, Any], batch_sizes: Sequence[int]) -> None:
        self._given, self._own, self._batch_sizes = given, options, batch_sizes
        for name, usual in _NO_STATIC_MEANING.items():
            if given.get(name) is not None and (given[name] or None) != (usual or None):
                raise UsageError(f"static_export does not support {name}={given[name]!r}. Leave it out.")
        if given.get("training") not in (None, torch.onnx.TrainingMode.EVAL):
            raise UsageError("static_export writes the inference graph. Leave out `training`.")
        self._call = call = TorchCall(given)
        self._example, declared = call.example, DeclaredAxes(call)
        named = {"opset": given["opset_version"], "input_names": call.input_names}
        self._options = {name: value for name, value in named.items() if value} | dict(options)
        self._options |= declared.options(options, bool(batch_sizes))
        self._batched = declared.with_first_axis or {at for at, x in enumerate(self._example.tensors) if x.dim()}

    def _resized(self, call: Call, size: int | None) -> Call:
        """Rows are repeated or dropped to make a batch of `size`."""
        return call.replaced(
            [
                x[torch.arange(size) % len(x)] if size and place in self._batched else x
                for place, x in enumerate(call.tensors)
            ]
        )

    def _export(self, path: Path, size: int | None, external_data: bool) -> ExportResult:
        args, kwargs = (call := self._resized(self._example, size)).with_tensors(call.tensors)
        options = {"external_data": external_data, **self._options}
        if size:
            listed = [
                Call.of(s) if isinstance(s, (tuple, torch.Tensor)) else s
                for _, s in samples.listed(options.get("samples", ()))
            ]
            resized = [self._resized(s, size) if isinstance(s, Call) else s for s in listed]
            options["samples"] = [s.with_tensors(s.tensors)[0] if isinstance(s, Call) else s for s in resized]
        job = export.make_job(self._call.model, args, path, Options(kwargs, **options))
        job.drops_surplus_names, job.may_raise_opset = True, "opset" not in self._own
        unused = [] if "input_names" in self._own else self._call.names_of_numbers
        doubts = [f"the name {name!r} falls to a number, which is fixed at export and is no input" for name in unused]
        if "output_names" not in self._own:
            with export_flag(job.options.in_onnx_export):
                names, unused = self._call.output_names_dealt(job.inputs[0].load())
            job.options = dataclasses.replace(job.options, output_names=names)
            doubts += [f"the name {name!r} falls to a number, and only tensors are outputs" for name in unused]
        result = pipeline.run(job)
        manifest = manifest_of(read_model(path), path)
        advice = script_sessions.advice(manifest, path.name) if manifest else None
        result.warnings.extend(filter(None, [*doubts, advice]))
        for warning in result.warnings:
            warnings.warn(f"stillgraph, {path.name}: {warning}", stacklevel=_depth_of_users_frame())
        if self._given.get("verbose"):
            print(result)
        return result

    def run(self, results: list[ExportResult]) -> Any:
        target, dynamo = self._given["f"], self._call.is_dynamo
        if isinstance(target, (str, os.PathLike)):
            path, external = Path(target), bool(dynamo and self._given["external_data"])
            own = len(self._example.tensors[min(self._batched)]) if self._batch_sizes else None
            results.append(self._export(path, own, external))
            for size in dict.fromkeys(self._batch_sizes):
                results.append(self._export(path.with_name(f"{path.stem}.b{size}{path.suffix}"), size, external))
            return _program(path) if dynamo else None
        if self._batch_sizes or capacities_and_tiers(self._options["capacity"])[1]:
            raise UsageError("batch_sizes and tiers write several files, so torch.onnx.export needs a path.")
        if target is None and not dynamo:
            raise UsageError("With dynamo=False, torch.onnx.export needs a path or a file object.")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            results.append(self._export(path, None, external_data=False))
            if target is not None:
                if len(os.listdir(folder)) > 1:
                    raise UsageError("A model above 2 GB keeps its weights in a second file, so it needs a path.")
                target.write(path.read_bytes())
            return _program(path, in_memory=True) if dynamo else None


def _depth_of_users_frame() -> int:
    """As seen from our caller, for a warning."""
    owners = [origins.owner(frame.f_code.co_filename) for frame in origins.outward(sys._getframe(1))]
    return next((depth for depth, owner in enumerate(owners, 1) if owner in ("user", "package")), 1)


def _program(path: Path, in_memory: bool = False) -> Any:
    model = ir.load(path, format="protobuf")
    return torch.onnx.ONNXProgram(ir.external_data.load_to_model(model) if in_memory else model, None)
