"""Reads a file's manifest, and makes sure that it describes that file's graph. Needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx

from stillgraph._base.manifest import Manifest, Output, damaged
from stillgraph._base.records import record_from
from stillgraph._onnx.files import metadata_of
from stillgraph._runtime.images import ImageSpec

_TRUTH = (onnx.TensorProto.BOOL,)
_INTEGER = (onnx.TensorProto.INT64, onnx.TensorProto.INT32)


def manifest_of(model: onnx.ModelProto, file: object) -> Manifest | None:
    """None for a file that has none."""
    manifest = Manifest.read(metadata_of(model), file)
    if manifest and (problem := next(_misfits(manifest, model.graph), None)):
        raise damaged(file, problem)
    return manifest


class _Tensors:
    """A graph's inputs, outputs or inner tensors, with the shapes of one item. What it does not declare fits all."""

    def __init__(self, role: str, values: Iterable[onnx.ValueInfoProto], manifest: Manifest) -> None:
        self.types = {value.name: value.type.tensor_type for value in values}
        self._role, self._manifest = role, manifest

    def shape(self, name: str) -> list[int | None] | None:
        if not self.types[name].HasField("shape"):
            return None
        sizes = [size.dim_value if size.HasField("dim_value") else None for size in self.types[name].shape.dim]
        if not self._manifest.batch:
            return sizes
        return sizes[1:] if name in self._manifest.batch_added else [1, *sizes[1:]]

    def misfits(
        self, key: str, name: str, shape: Sequence[int | None] | None = None, dtypes: Sequence[int] = ()
    ) -> Iterator[str]:
        """A size of None in `shape` stands for any."""
        subject = f"{key} names the {self._role} {name!r}"
        if name not in self.types:
            yield f"{subject}, which the graph lacks"
        elif dtypes and self.types[name].elem_type not in dtypes:
            yield f"{subject}, which is not {onnx.TensorProto.DataType.Name(dtypes[0]).lower()}"
        elif shape is not None and (found := self.shape(name)) is not None:
            if len(found) != len(shape):
                yield f"{subject}, which has {len(found)} axes and not {len(shape)}"
            elif any(a != b for a, b in zip(found, shape, strict=True) if a is not None and b is not None):
                yield f"{subject}, whose shape is {found} and not {list(shape)}"

    def counted_misfits(self, key: str, entries: Sequence[Output]) -> Iterator[str]:
        for entry in entries:
            yield from self.misfits(key, entry.name, [None] * len(entry.counts))
            for count in _counts([entry]):
                yield from self.misfits(f"a count in {key}", count, [1], _INTEGER)


def _counts(entries: Sequence[Output]) -> set[str]:
    return {count for entry in entries for count in entry.counts if count is not None}


def _repeated(key: str, names: Iterable[str]) -> Iterator[str]:
    return (f"{key} names {name!r} twice" for name, times in Counter(names).items() if times > 1)


def _misfits(manifest: Manifest, graph: onnx.GraphProto) -> Iterator[str]:
    """Only the first counts: each check relies on those before it."""
    stored = {tensor.name for tensor in graph.initializer}
    inputs = _Tensors("input", (value for value in graph.input if value.name not in stored), manifest)
    outputs = _Tensors("output", graph.output, manifest)
    inner = _Tensors("tensor", (*graph.value_info, *graph.input, *graph.output), manifest)
    yield from _output_misfits(manifest, outputs)
    yield from _input_misfits(manifest, inputs)
    yield from _state_misfits(manifest, inputs, outputs)
    if manifest.sides_taken in inner.types:  # a converter may have dropped it
        yield from inner.misfits("sides_taken", manifest.sides_taken, [len(manifest.branches), 2], _TRUTH)
    yield from _repeated("limits", (limit.site for limit in manifest.limits))
    yield from (f"the capacity of {limit.site} is negative" for limit in manifest.limits if limit.capacity < 0)
    if manifest.precision and not set(manifest.precision.logits) <= set(range(len(manifest.outputs))):
        yield "precision.logits has a place that no output has"
    if manifest.image is not None:
        yield from _image_misfits(manifest.image)


def _output_misfits(manifest: Manifest, outputs: _Tensors) -> Iterator[str]:
    if manifest.batch_added and not manifest.batch:
        yield "it has batch_added, but no batch"
    if not set(manifest.batch_shared) <= set(range(len(manifest.inputs))):
        yield "batch_shared has a place that no input has"
    yield from outputs.misfits("exact", manifest.exact, [], _TRUTH)
    yield from outputs.misfits(
        "needed, with an entry for each limit,", manifest.needed, [len(manifest.limits)], _INTEGER
    )
    yield from outputs.counted_misfits("outputs", manifest.outputs)
    for name in manifest.narrowed:
        yield from outputs.misfits("narrowed", name, dtypes=[onnx.TensorProto.INT32])
    for flag in manifest.flags:
        yield from outputs.misfits("present", flag, [1], _TRUTH)
    named = [*(x.name for x in manifest.outputs), *_counts(manifest.outputs), *manifest.flags]
    named += [manifest.exact, manifest.needed]
    yield from _repeated("it", [*named, *(pair.output for pair in manifest.state if pair.output)])
    # An output that someone has added, to look inside the graph, stands after ours.
    own = list(outputs.types)[: list(outputs.types).index(manifest.exact)]
    yield from (f"it does not tell what the output {name!r} is" for name in own if name not in named)


def _input_misfits(manifest: Manifest, inputs: _Tensors) -> Iterator[str]:
    yield from inputs.counted_misfits("inputs", manifest.inputs)
    for noise in manifest.noise:
        yield from inputs.misfits("noise", noise.name)
        if not 0 <= noise.draw < 2**63:
            yield f"{noise.draw} is not the number of a draw"
    for pair in manifest.state if manifest.calls != "first" else ():
        yield from inputs.misfits("state", pair.input)
    if (bool(manifest.state) and manifest.calls == "all") != (manifest.reset is not None):
        yield "it has only one of state and reset"
    named = [*(x.name for x in manifest.inputs), *_counts(manifest.inputs), *(x.name for x in manifest.noise)]
    named += [pair.input for pair in manifest.state]
    if manifest.reset is not None:
        yield from inputs.misfits("reset", manifest.reset, [1], _TRUTH)
        named.append(manifest.reset)
    yield from _repeated("it", named)
    if manifest.inputs:
        yield from (f"it does not tell what the input {name!r} is" for name in inputs.types if name not in named)


def _state_misfits(manifest: Manifest, inputs: _Tensors, outputs: _Tensors) -> Iterator[str]:
    if manifest.generation and not (manifest.later_graphs and manifest.calls == "first"):
        yield "it has generation, but not the graphs for it"
    counts = [pair.input for pair in manifest.state if pair.output and pair.axis is None]
    for pair in manifest.state:
        shape = inputs.shape(pair.input) if manifest.calls != "first" else None
        if manifest.calls != "later" and (pair.output is None or pair.axis is not None):
            yield f"state does not give all of {pair.input!r}"
        elif pair.axis is not None and not (shape and 0 <= pair.axis < len(shape) and pair.count in counts):
            yield f"state does not tell where {pair.input!r} grows"
        elif pair.output is not None:
            free = shape and [None if axis == pair.axis else size for axis, size in enumerate(shape)]
            yield from outputs.misfits("state", pair.output, free)


def _image_misfits(image: object) -> Iterator[str]:
    try:
        spec = record_from(ImageSpec, image, "image")
    except ValueError as error:
        yield str(error)
        return
    if (
        min(spec.height, spec.width) < 1
        or spec.fit not in ("letterbox", "stretch", "crop", "processor")
        or spec.layout not in ("NCHW", "CHW")
    ):
        yield f"no photo can be fitted to {spec.height} by {spec.width}, as {spec.layout!r}, by {spec.fit!r}"
    if not 0 < spec.crop <= 1 or {len(spec.mean), len(spec.std)} not in ({0}, {3}) or 0 in spec.std:
        yield f"no photo can be cropped to {spec.crop}, and normalised by {spec.mean} and {spec.std}"
