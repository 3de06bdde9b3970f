"""Opens onnxruntime sessions. A provider that is missing or fails is an error, never a run on the CPU."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, defs, helper

from stillgraph._base import scoped
from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array, Manifest
from stillgraph._base.noise import fixed_noise
from stillgraph._runtime.external_data import checked_data_files, entries_of, external_tensors, set_entries
from stillgraph._runtime.onnx_files import PathLike, existing_file, metadata_of, read_model

with scoped.environment_default("ORT_DISABLE_TELEMETRY", "1"):  # it is read once, at the import
    import onnxruntime as ort

_NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_CUDA = (_NAMES["cuda"], {"use_tf32": "0"})  # TF32 keeps 10 bits of a float32's 23
_CHAINS: dict[str, list[Any]] = {
    "cpu": [],
    "cuda": [_CUDA],
    "tensorrt": [(_NAMES["tensorrt"], {"trt_fp16_enable": False}), _CUDA],
}
_GPU_BUILD = "pip install --force-reinstall --no-deps onnxruntime-gpu"
_DTYPES = {"float": "float32", "double": "float64"}


@dataclass
class Placement:
    """Where a session's nodes run, after onnxruntime's own optimisations."""

    on_device: int = 0
    fallen_back: dict[str, int] = field(default_factory=dict)  # by operator

    @property
    def share(self) -> float:
        return self.on_device / max(self.on_device + sum(self.fallen_back.values()), 1)


@functools.cache
def _webgpu_devices() -> list[Any]:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        return []
    ort.register_execution_provider_library("stillgraph_webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def _is_present(provider: str) -> bool:
    return bool(_webgpu_devices()) if provider == "webgpu" else _NAMES[provider] in ort.get_available_providers()


def resolve(provider: str) -> str:
    """The provider's name, with `gpu` made the best one at hand."""
    if provider not in (*_NAMES, "gpu"):
        raise UsageError(f"There is no provider {provider!r}. Choose from {', '.join(_NAMES)} and gpu.")
    for candidate in ("cuda", "webgpu") if provider == "gpu" else (provider,):
        if _is_present(candidate):
            return candidate
    raise UsageError(f"The provider {provider} is not available. {_way_to(provider)}")


def _way_to(provider: str) -> str:
    webgpu = 'Run `pip install "stillgraph[webgpu]"`, and check the GPU\'s driver.'
    if provider == "webgpu":
        return webgpu
    if any(metadata.distributions(name="onnxruntime-gpu")):
        return f"onnxruntime's CPU build has overwritten onnxruntime-gpu, whose folder it shares. Run `{_GPU_BUILD}`."
    if provider == "gpu":
        return f"{_way_to('cuda')} Or, without CUDA: {webgpu}"
    return f'Run `pip install "stillgraph[{provider}]" && {_GPU_BUILD}`.'


def resolve_all(providers: str | Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(map(resolve, [providers] if isinstance(providers, str) else providers)))
    if not names:
        raise UsageError("Name at least one provider, such as 'cpu'.")
    return names


class LoadError(UsageError):
    """onnxruntime does not take this file."""


class Session:
    def __init__(
        self,
        path: PathLike,
        provider: str = "cpu",
        inner: Sequence[str] = (),
        optimise: bool = True,
        with_sides: bool = False,
    ) -> None:
        """`inner` names tensors to return besides the file's outputs; `with_sides` adds the sides of branches taken."""
        self.path, self.provider = existing_file(path, "an ONNX file"), resolve(provider)
        options = ort.SessionOptions()
        options.log_severity_level = 4  # errors are raised; logging them too would print them twice
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.provider != "cpu":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        model = read_model(self.path)
        self.manifest = Manifest.read(metadata_of(model), self.path)
        if with_sides and self.manifest and self.manifest.sides_taken:
            inner = [*inner, self.manifest.sides_taken]
        source = _source(model, self.path, inner, options)
        del model  # it holds a copy of the weights
        try:
            self.runtime = self._open(source, options)
        except Exception as error:  # onnxruntime's errors have no common base
            raise LoadError(
                f"onnxruntime cannot load {self.path.name} on {self.provider} ({first_line(error)})."
            ) from error
        if _NAMES[self.provider] not in self.runtime.get_providers():
            raise UsageError(
                f"The provider {self.provider} is installed but did not start. Check its driver and libraries."
            )
        self.output_names: list[str] = [output.name for output in self.runtime.get_outputs()]
        self._types = {value.name: (_dtype(value.type), value.shape) for value in self.runtime.get_inputs()}
        listed = self.manifest.noise if self.manifest else []
        self.noise = {noise: self._types[noise.name][1] for noise in listed if noise.name in self._types}
        self.inputs = {name: kind for name, kind in self._types.items() if all(name != x.name for x in listed)}

    def _open(self, source: str | bytes, options: Any) -> Any:
        if self.provider == "webgpu":
            options.add_provider_for_devices(_webgpu_devices(), {})
            return ort.InferenceSession(source, options, enable_fallback=False)
        if self.provider != "cpu":
            ort.preload_dlls()
        if self.provider == "tensorrt":
            with contextlib.suppress(ImportError):  # then the libraries are the system's
                import_module("tensorrt")  # onnxruntime does not find those of the wheel by itself
        with self._without_tf32():
            return ort.InferenceSession(
                source, options, [*_CHAINS[self.provider], _NAMES["cpu"]], enable_fallback=False
            )

    def _without_tf32(self) -> contextlib.AbstractContextManager[None]:
        """TensorRT has no option for it, and reads this variable when it builds and when it runs."""
        is_needed = self.provider == "tensorrt"
        return scoped.environment_default("NVIDIA_TF32_OVERRIDE", "0") if is_needed else contextlib.nullcontext()

    def placement(self) -> Placement | None:
        if self.provider == "cpu":
            return None
        placed: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        for part in self.runtime.get_provider_graph_assignment_info():
            placed[part.ep_name != _NAMES["cpu"]].update(node.op_type for node in part.get_nodes())
        return Placement(placed[True].total(), dict(placed[False].most_common()))

    def accepts(self, name: str, array: Array) -> bool:
        dtype, shape = self._types[name]
        if str(array.dtype) != dtype or (shape and len(shape) != array.ndim):
            return False
        return all(size == given for size, given in zip(shape, array.shape, strict=False) if isinstance(size, int))

    def check(self, feed: Mapping[str, Array]) -> None:
        for name, array in feed.items():
            if not self.accepts(name, array):
                dtype, shape = self._types[name]
                raise UsageError(
                    f"The input {name!r} of {self.path.name} is {dtype}{shape}, "
                    f"but got {array.dtype}{list(array.shape)}."
                )

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Noise that is not fed is that of verification."""
        arrays = {name: np.asarray(array, order="C") for name, array in feed.items()}
        for noise, shape in self.noise.items():
            if noise.name not in arrays:
                arrays[noise.name] = fixed_noise(noise.draw, noise.distribution, shape)
        with self._without_tf32():
            raw = dict(zip(self.output_names, self.runtime.run(None, arrays), strict=True))
        narrowed = self.manifest.narrowed if self.manifest else []
        return {name: array.astype(np.int64) if name in narrowed else array for name, array in raw.items()}


def _dtype(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return _DTYPES.get(name, name)


def _source(model: ModelProto, path: Path, names: Sequence[str], options: Any) -> str | bytes:
    """The path, or the model with `names` as further outputs and with the links to its weights resolved."""
    files = checked_data_files(model, path)
    if not names and all(file == path.parent.resolve() / location for location, file in files.items()):
        return str(path)
    folder = Path(os.path.commonpath([file.parent for file in files.values()] or [path.parent]))
    for tensor in external_tensors(model):
        set_entries(tensor, location=files[entries_of(tensor)["location"]].relative_to(folder).as_posix())
    made = {name for node in model.graph.node for name in node.output} - {output.name for output in model.graph.output}
    for name in names:
        if name in made:
            model.graph.output.add().name = name
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    serialised: bytes = model.SerializeToString()
    return serialised


@functools.cache
def newest_opset() -> int:
    """The newest opset that both onnx knows and onnxruntime loads."""
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for opset in range(defs.onnx_opset_version(), 18, -1):
        imports = [helper.make_opsetid("", opset)]
        graph = helper.make_graph([], "probe", [value], [value])
        with contextlib.suppress(Exception):
            model = helper.make_model(graph, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports))
            ort.InferenceSession(model.SerializeToString(), options, [_NAMES["cpu"]], enable_fallback=False)
            return opset
    return 18
