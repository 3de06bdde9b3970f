"""Opens a file in onnxruntime or a toolchain. A provider that is missing or fails is an error, not a run on the CPU."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from stillgraph._base import scoped
from stillgraph._base.errors import InexactError, UsageError, first_line
from stillgraph._base.manifest import Array, HandedOver
from stillgraph._base.options import is_positive
from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph._onnx import one_session
from stillgraph._onnx.common_work import start_at
from stillgraph._onnx.external_data import checked_data_files, entries_of, external_tensors, set_entries
from stillgraph._onnx.files import PathLike, existing_file, fix_batch, read_model
from stillgraph._onnx.low_precision import conversion_fault
from stillgraph._runtime import beside, built
from stillgraph._runtime.feeding import Feed, Feeder
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._runtime.placement import Placement, line_named_in, lines_of
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._runtime.toolchains.process import Built, Partition, ToolchainError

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
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# The first takes five times as long as the two kernels that it replaces. The second rounds weights that are floats.
_SLOW_OR_LOSSY = "SkipLayerNormFusion;WeightBiasQuantization"
_EXACT_KERNELS = {
    "session.qdq_matmulnbits_accuracy_level": "1",  # else what meets quantised weights is rounded to 8 bits
    "session.disable_double_qdq_remover": "1",  # else two grids become a third
}
_GPU_BUILD = "pip install --force-reinstall --no-deps onnxruntime-gpu"
_NONE: Mapping[str, Any] = MappingProxyType({})
_DTYPES = {"float": "float32", "double": "float64"}
_name_of = functools.cache(str)  # NumPy takes long to name a dtype, beside a small model's call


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
    if toolchain := TOOLCHAINS.get(provider):
        if not toolchain.runs:
            raise UsageError(f"{provider} builds files here, and does not run them. Use `inspect --target {provider}`.")
        if not toolchain.is_installed:
            raise UsageError(f"The provider {provider} is not available. {toolchain.way_to_install}")
        return provider
    if provider not in (*_NAMES, "gpu"):
        names = [*_NAMES, "gpu", *(name for name, toolchain in TOOLCHAINS.items() if toolchain.runs)]
        raise UsageError(f"There is no provider {provider!r}. Choose from {', '.join(names)}.")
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
    """The runtime does not take this file."""


@dataclass(frozen=True)
class Tuning:
    """What a user may set for onnxruntime."""

    threads: int | None = None
    options: Any = None

    def __post_init__(self) -> None:
        if self.threads is not None and not is_positive(self.threads):
            raise UsageError(f"threads is a whole number above 0; got {self.threads!r}.")
        if self.options is not None and not isinstance(self.options, ort.SessionOptions):
            raise UsageError(f"options is an onnxruntime.SessionOptions; got {type(self.options).__name__}.")

    @classmethod
    def profiling(cls, folder: str) -> Tuning:
        options = _options(optimise=True)
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/run"
        return cls(options=options)

    @classmethod
    def sparing_memory(cls) -> Tuning:
        """Products read their weights from the mapped file, and get no repacked copy."""
        options = _options(optimise=True)
        options.add_session_config_entry("session.disable_prepacking", "1")
        return cls(options=options)

    @classmethod
    def as_written(cls, optimise: bool = True) -> Tuning:
        """For a reference: quantisers and the operators between them are not fused into integer kernels."""
        options = _options(optimise)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return cls(options=options)

    def session_options(self, provider: str, optimise: bool = True) -> Any:
        options = self.options or _options(optimise)
        if provider == "cpu":
            _configure(options, "optimization.disable_specified_optimizers", _SLOW_OR_LOSSY, is_default=True)
        else:
            _configure(options, "session.record_ep_graph_assignment_info", "1")
        if self.threads:
            options.intra_op_num_threads = int(self.threads)
        return options


UNTUNED = Tuning()


def declared_types(session: Any) -> dict[str, tuple[str, list[Any]]]:
    """Of the inputs of an `InferenceSession`."""
    return {value.name: (_dtype(value.type), value.shape) for value in session.get_inputs()}


class _InOnnxRuntime:
    def __init__(self, source: str | bytes, options: Any, provider: str) -> None:
        self._provider = provider
        self._session = self._open(source, options)
        self._session._model_bytes = None  # it is kept to open the model on other providers, and may hold weights
        if _NAMES[provider] not in self._session.get_providers():
            raise UsageError(f"The provider {provider} is installed but did not start. Check its driver and libraries.")
        self.inputs = declared_types(self._session)
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def _open(self, source: str | bytes, options: Any) -> Any:
        if self._provider == "webgpu":
            if not options.has_providers():
                options.add_provider_for_devices(_webgpu_devices(), {})
            return ort.InferenceSession(source, options, enable_fallback=False)
        if self._provider != "cpu":
            ort.preload_dlls()
        if self._provider == "tensorrt":
            with contextlib.suppress(ImportError):  # then the libraries are the system's
                import_module("tensorrt")  # onnxruntime does not find those of the wheel by itself
        with self._without_tf32():
            return ort.InferenceSession(
                source, options, [*_CHAINS[self._provider], _NAMES["cpu"]], enable_fallback=False
            )

    def _without_tf32(self) -> contextlib.AbstractContextManager[None]:
        """TensorRT has no option for it, and reads this variable when it builds and when it runs."""
        is_needed = self._provider == "tensorrt"
        return scoped.environment_default("NVIDIA_TF32_OVERRIDE", "0") if is_needed else contextlib.nullcontext()

    @property
    def partitions(self) -> list[Partition]:
        parts = [] if self._provider == "cpu" else self._session.get_provider_graph_assignment_info()
        return [Partition(x.ep_name != _NAMES["cpu"], [(n.name, n.op_type) for n in x.get_nodes()]) for x in parts]

    def run(self, feed: Mapping[str, Array], names: Sequence[str] | None = None) -> list[Array]:
        with self._without_tf32():
            outputs: list[Array] = self._session.run(names, feed)
        return outputs

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


class SharedSession:
    """One session on the CPU for the graphs of all tiers, so that it holds their weights once."""

    def __init__(self, tuning: Tuning) -> None:
        self.options, self._models = tuning.session_options("cpu"), list[ModelProto]()
        self._blanks: dict[str, Array] = {}

    def add(self, model: ModelProto) -> _InSharedSession:
        self._models.append(model)
        return _InSharedSession(self, len(self._models) - 1, model)

    def open(self, path: Path) -> None:
        folder = Path(self.options.get_session_config_entry(_WEIGHTS_FOLDER))
        whole, self._models = one_session.side_by_side(self._models, folder), []
        for value in whole.graph.input:
            dtype, shape = _declared(value)
            self._blanks[value.name] = np.zeros([1 if size is None else size for size in shape], dtype)
        with _loading(path, "cpu"):
            serialised = whole.SerializeToString()
            del whole
            self._runtime = _InOnnxRuntime(serialised, self.options, "cpu")

    def run(self, part: int, feed: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        return self._runtime.run({**self._blanks, one_session.CHOICE: np.array(part, np.int64), **feed}, names)


class _InSharedSession:
    partitions: Sequence[Partition] = ()

    def __init__(self, shared: SharedSession, part: int, model: ModelProto) -> None:
        self._shared, self._part = shared, part
        self.inputs = {value.name: _declared(value) for value in model.graph.input}
        self.output_names = [value.name for value in model.graph.output]
        self._names = [one_session.output_in(part, name) for name in self.output_names]

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        named = {one_session.name_in(self._part, name): array for name, array in feed.items()}
        return self._shared.run(self._part, named, self._names)


@contextlib.contextmanager
def _loading(path: Path, provider: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, ToolchainError):
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        raise LoadError(f"onnxruntime cannot load {path.name} on {provider} ({first_line(error)}).") from error


class _InToolchain:
    def __init__(self, model: ModelProto, path: Path, provider: str, build: built.Build | None) -> None:
        checked_data_files(model, path)
        fix_batch(model, 1)
        stored = {tensor.name for tensor in model.graph.initializer}
        self.inputs = {value.name: _declared(value) for value in model.graph.input if value.name not in stored}
        self._outputs = [_declared(value) for value in model.graph.output]
        self.output_names = [value.name for value in model.graph.output]
        toolchain = TOOLCHAINS[provider]
        self._built = Built(toolchain, path / build.file, build.chip, "load") if build else Built(toolchain, path)
        self.partitions = self._built.partitions

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        """Toolchains narrow types, and add or drop axes of size 1."""
        outputs = self._built.run({name: feed[name] for name in self.inputs})
        return [
            (array.reshape(shape) if None not in shape else array).astype(dtype, copy=False)
            for array, (dtype, shape) in zip(outputs, self._outputs, strict=True)
        ]


class _InParts:
    """The device's parts run on the provider, and the host's on the CPU.

    The file's tests of its runtime see only the host, so float16's range is looked after here.
    """

    def __init__(self, model: ModelProto, sessions: Sequence[Session]) -> None:
        for session in (x for x in sessions if x.computes_in_float16):
            stored = map(numpy_helper.to_array, read_model(session.path).graph.initializer)
            if any(x.dtype.kind == "f" and (np.abs(x) > LARGEST_FLOAT16).any() for x in stored):
                raise UsageError(
                    f"{session.path.name} has a constant beyond float16, in which {session.provider} computes. "
                    f"Export with the target {session.provider}."
                )
        self._sessions = sessions
        self.inputs = {value.name: _declared(value) for value in model.graph.input}
        self.output_names = [value.name for value in model.graph.output]
        self.partitions = [partition for session in sessions for partition in session.partitions]

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        tensors = dict(feed)
        for session in self._sessions:
            tensors |= (made := session.run({name: tensors[name] for name in session.inputs}))
            if session.computes_in_float16 and not all((np.abs(x) < LARGEST_FLOAT16).all() for x in made.values()):
                raise InexactError(
                    f"A value of {session.path.name} is beyond float16, in which {session.provider} computes."
                )
        return [tensors[name] for name in self.output_names]


class Session:
    def __init__(
        self,
        path: PathLike,
        provider: str = "cpu",
        inner: Sequence[str] = (),
        optimise: bool = True,
        with_sides: bool = False,
        given: Sequence[HandedOver] = (),
        model: ModelProto | None = None,
        tuning: Tuning = UNTUNED,
        shared: SharedSession | None = None,
        in_parts: bool = False,
    ) -> None:
        """`inner` names tensors to return besides the file's outputs; `with_sides` adds the sides of branches taken.

        Tensors that are `given` are fed, and not computed. A toolchain gets the file as it is, and does none of that.
        A `model` is run in the place of the file, with the file's weights. A `shared` session must be opened later.
        `in_parts` runs the parts of a file that is split. A folder that `build` wrote runs in its own toolchain.
        """
        self.build = built.build_in(path)
        self.path = Path(path) if self.build else existing_file(path, "an ONNX file")
        self.provider = resolve(self.build.provider_for(provider) if self.build else provider)
        self.computes_in_float16 = self.provider in TOOLCHAINS and TOOLCHAINS[self.provider].computes_in_float16
        is_other = model is not None
        model = built.model_at(self.path) if model is None else ModelProto.FromString(model.SerializeToString())
        self.manifest, lines = manifest_of(model, self.path), lines_of(model)
        self.conversion_fault = conversion_fault(model, self.manifest)
        if with_sides and self.manifest and self.manifest.sides_taken:
            inner = [*inner, self.manifest.sides_taken]
        self._runtime: _InOnnxRuntime | _InSharedSession | _InToolchain | _InParts
        self.parts = beside.parts(self.path, self.manifest) if in_parts else []
        try:
            with _loading(self.path, self.provider):
                if self.manifest and self.parts:
                    places = [self.provider if part.runs_on == "device" else "cpu" for part in self.manifest.parts]
                    pairs = zip(self.parts, places, strict=True)
                    self._runtime = _InParts(model, [Session(*x, optimise=optimise, tuning=tuning) for x in pairs])
                elif self.provider in TOOLCHAINS:
                    self._runtime = _InToolchain(model, self.path, self.provider, self.build)
                elif shared:
                    _prepare(model, self.path, inner, given, shared.options)
                    self._runtime = shared.add(model)
                else:
                    options = tuning.session_options(self.provider, optimise)
                    for key, value in {} if self.manifest and self.manifest.precision else _EXACT_KERNELS.items():
                        _configure(options, key, value, is_default=True)
                    source = _source(model, self.path, inner, given, options, is_other)
                    del model  # it holds a copy of the weights
                    self._runtime = _InOnnxRuntime(source, options, self.provider)
        except ToolchainError as error:
            line = line_named_in(str(error), lines)
            raise LoadError(
                f"{self.provider} does not take {self.path.name}{f', at {line}' if line else ''} ({error})."
            ) from error
        takes_int64 = self.provider not in TOOLCHAINS or TOOLCHAINS[self.provider].takes_int64_inputs
        self.output_names = self._runtime.output_names
        self.feeder = Feeder(self.manifest, self._runtime.inputs, takes_int64)
        self.noise = self.feeder.noise
        fed_apart = {tensor.name for tensor in given}
        self.inputs = {name: kind for name, kind in self.feeder.inputs.items() if name not in fed_apart}

    @property
    def partitions(self) -> Sequence[Partition]:
        return self._runtime.partitions

    def placement(self) -> Placement | None:
        return Placement.of(self.partitions) if self.partitions else None

    def end_profiling(self) -> Path:
        assert isinstance(self._runtime, _InOnnxRuntime)
        return self._runtime.end_profiling()

    def _type_of(self, name: str) -> tuple[str, list[Any]]:
        return self.inputs.get(name) or self.feeder.padded[name]

    def accepts(self, name: str, array: Array) -> bool:
        dtype, shape = self._type_of(name)
        if _name_of(array.dtype) != dtype or (shape and len(shape) != array.ndim):
            return False
        return all(size == given for size, given in zip(shape, array.shape, strict=False) if isinstance(size, int))

    def check(self, feed: Feed) -> None:
        for name, array in feed.items():
            if not self.accepts(name, array):
                dtype, shape = self._type_of(name)
                raise UsageError(
                    f"The input {name!r} of {self.path.name} is {dtype}{shape}, "
                    f"but got {array.dtype}{list(array.shape)}."
                )

    def run(self, feed: Feed) -> dict[str, Array]:
        """One call, and of a batch one item."""
        return self.feeder.item(self.run_batch([feed]), 0)

    def run_batch(self, feeds: Sequence[Feed], with_junk: bool = False, given: Feed = _NONE) -> dict[str, Array]:
        """The file's own outputs. `given` has the inner tensors that it starts from."""
        items = [self.feeder.completed(feed, with_junk) for feed in feeds]
        if isinstance(self._runtime, _InToolchain) and len(items) > 1:
            each = [self._runtime.run(self.feeder.stacked([item])) for item in items]
            arrays = [np.concatenate(parts) for parts in zip(*each, strict=True)]
        else:
            arrays = self._runtime.run({**self.feeder.stacked(items), **given})
        narrowed = self.manifest.narrowed if self.manifest else []
        pairs = zip(self.output_names, arrays, strict=True)
        raw = {name: array.astype(np.int64) if name in narrowed else array for name, array in pairs}
        is_later = self.manifest and self.manifest.calls == "later"
        return raw | self.feeder.whole_state(items[0], raw) if is_later else raw


def _options(optimise: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors are raised; logging them too would print them twice
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _configure(options: Any, key: str, value: str, is_default: bool = False) -> None:
    with contextlib.suppress(RuntimeError):  # it is not set. Setting it twice would be logged
        if options.get_session_config_entry(key) == value or is_default:
            return
    options.add_session_config_entry(key, value)


def _declared(value: ValueInfoProto) -> tuple[str, list[Any]]:
    tensor = value.type.tensor_type
    shape = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    return str(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape


def _dtype(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return _DTYPES.get(name, name)


def _source(
    model: ModelProto, path: Path, names: Sequence[str], given: Sequence[HandedOver], options: Any, is_other: bool
) -> str | bytes:
    """The path, if the file will do as it is."""
    if not (names or given or is_other):
        files = checked_data_files(model, path)
        if all(file == path.parent.resolve() / location for location, file in files.items()):
            return str(path)
    _prepare(model, path, names, given, options)
    serialised: bytes = model.SerializeToString()
    return serialised


def _prepare(model: ModelProto, path: Path, names: Sequence[str], given: Sequence[HandedOver], options: Any) -> None:
    """Makes `names` further outputs and those `given` inputs, and resolves the links to the weights."""
    files = checked_data_files(model, path)
    if given:
        start_at(model, given)
    folder = Path(os.path.commonpath([file.parent for file in files.values()] or [path.parent]))
    for tensor in external_tensors(model):
        set_entries(tensor, location=files[entries_of(tensor)["location"]].relative_to(folder).as_posix())
    made = {name for node in model.graph.node for name in node.output} - {output.name for output in model.graph.output}
    for name in names:
        if name in made:
            model.graph.output.add().name = name
    _configure(options, _WEIGHTS_FOLDER, str(folder))


def run_alone(model: bytes) -> Callable[[Sequence[Array]], list[Array]]:
    """For a small model that has no file. Its errors are `RuntimeError`s."""
    options = _options(optimise=False)
    options.intra_op_num_threads = 1  # many of these may be open
    opened = functools.cache(lambda: ort.InferenceSession(model, options, [_NAMES["cpu"]]))

    def run(arrays: Sequence[Array]) -> list[Array]:
        try:
            return list(opened().run(None, {x.name: a for x, a in zip(opened().get_inputs(), arrays, strict=True)}))
        except Exception as error:  # onnxruntime's errors have no common base
            raise RuntimeError(first_line(error)) from error

    return run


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
