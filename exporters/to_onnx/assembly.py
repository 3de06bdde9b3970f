"""Names a static program's inputs and outputs, writes its manifest, and makes it an ONNX model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.manifest import BATCH, KEY, Limit, Manifest, Noise, Output, Precision, StatePair, WrittenOutput
from stillgraph._base.options import Options
from stillgraph._base.targets import Target
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources.trees import unique_names
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.to_onnx import model as onnx_model
from stillgraph.exporters.to_onnx.builder import OpsetTooLow
from stillgraph.exporters.to_onnx.simplifying import simplified
from stillgraph.rewrites.batching.over_batch import over_batch
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit
from stillgraph.rewrites.planning.ports import Port, Ports, Returned, WrittenArgument

_MOST_NODES_TO_SIMPLIFY = 20_000  # beyond, onnx-simplifier takes minutes and gigabytes for a few percent of the nodes


@dataclass(frozen=True)
class FileOptions:
    """All that goes into a file beside its graph."""

    given: Options  # by the user
    opset: int
    target: Target
    image: ImageSpec | None
    drops_surplus_names: bool = False
    may_raise_opset: bool = False  # a script asked for it, for the dynamic file that it used to write
    precision: Precision | None = None
    float32_program: Program | None = None  # before it got that precision
    ports: Ports | None = None  # None if all inputs are the call's own
    is_batched: bool = False
    shared: frozenset[int] = frozenset()  # of a batch, the places of the inputs without an axis for it
    renews_arguments: bool = False
    returned: Sequence[Returned] = ()  # the first of the outputs, which their flags follow
    written: Sequence[WrittenArgument] = ()  # the last of the outputs
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of the file that it was made from
    classes: Sequence[str] = ()


@dataclass
class Assembled:
    model: ir.Model
    manifest: Manifest
    tensor_names: dict[Node, str]
    lines: dict[str, SourceLine]  # by the name of each ONNX node
    warnings: list[str]
    inner: dict[Node, str]


def _overridden(names: Sequence[str], given: Sequence[str], kind: str, drops_surplus: bool) -> list[str]:
    given = given[: len(names)] if drops_surplus else given
    if len(given) > len(names) or len(set(given)) < len(given):
        raise UsageError(f"{kind}_names must be distinct, and at most {len(names)}; got {list(given)}.")
    return [*given, *unique_names(names, given)[len(given) :]]


def _result_names(names: Sequence[str], options: FileOptions) -> list[str]:
    """The user's names go to the tensors that the example shows, unless there are more names."""
    given, shown = options.given.output_names, [at for at, x in enumerate(options.returned) if x.is_in_example]
    if len(shown) == len(options.returned) or len(given) > len(shown):
        return _overridden(names, given, "output", options.drops_surplus_names)
    named = dict(zip(shown, _overridden(given, given, "output", options.drops_surplus_names), strict=False))
    return [named.get(at, name) for at, name in enumerate(unique_names(names, given))]


def _described_results(outputs: Sequence[Output], returned: Sequence[Returned], flags: Sequence[str]) -> list[Output]:
    if not any(x.flag is not None or x.other_dtypes for x in returned):
        return list(outputs)
    return [
        dataclasses.replace(
            output,
            present=None if x.flag is None else flags[x.flag],
            place=x.place,
            dtypes=[str(dtype).removeprefix("torch.") for dtype in x.other_dtypes],
        )
        for output, x in zip(outputs, returned, strict=True)
    ]


def _has_few_bits(x: Node) -> bool:
    layer = str(x.attrs["call"]) if x.op is prims.LAYER else ""
    quantises = x.op is prims.QUANTIZE or "Quantize" in layer or layer == "integer_product"
    return quantises or (x.is_float and x.dtype.itemsize == 2)


def _state_names(ports: Ports, taken: Sequence[str]) -> tuple[list[StatePair], str | None]:
    """The last pair tells whether a call of the stream has been inexact. Then comes the name of `reset`."""
    if not ports.is_stream:
        return [], None
    *names, reset = unique_names([*(x.name for x in ports.state), "state_is_lost", "reset"], taken)
    following = unique_names([f"{name}_next" for name in names], [*taken, *names, reset])
    pairs, counts = list(map(StatePair, names, following)), dict[object, str]()
    counts.update(zip((x.counts for x in ports.state), names, strict=False))
    for place, carried in enumerate(ports.state):
        if carried.is_kept:
            pairs[place] = StatePair(names[place])
        elif (axis := carried.appended_along) is not None:
            pairs[place] = StatePair(names[place], following[place], axis, counts[carried.port.shape[axis]])
    return pairs, reset if ports.calls == "all" else None


def _written_outputs(
    outputs: Sequence[Output], written: Sequence[WrittenArgument], inputs: Sequence[str]
) -> list[WrittenOutput]:
    """Each goes by the name of its input, if it has one."""
    added = iter(unique_names([x.name for x in written if x.place is None], inputs))
    return [
        WrittenOutput(output.name, output.counts, next(added) if x.place is None else inputs[x.place], x.path)
        for output, x in zip(outputs, written, strict=True)
    ]


def assemble(
    program: Program,
    limits: Sequence[PlannedLimit],
    inputs: Sequence[str],
    outputs: Sequence[str],
    options: FileOptions,
    inner: Sequence[Node] = (),
) -> Assembled:
    """`inner` nodes stay in the graph under a name, for verification to ask for."""
    status = program.status
    assert status is not None
    ports = options.ports or Ports(tuple(Port(place, x.dtype, x.dims) for place, x in enumerate(program.inputs)))
    first_written = len(outputs) - len(options.written)
    returned = len(options.returned) or first_written
    named_by_user = _result_names(outputs[:returned], options)
    outputs = [*named_by_user, *unique_names(outputs[returned:], named_by_user)]
    counts = unique_names(["count"] * len(status.counts), outputs)
    exact, needed, sides = unique_names(["exact", "needed", "/sides_taken"], outputs)
    own = [*program.outputs[: len(outputs)], *status.counts, status.exact, status.needed]
    results = dict(zip([*outputs, *counts, exact, needed], own, strict=True))
    tensors = unique_names(
        _overridden(inputs, options.given.input_names, "input", options.drops_surplus_names), results
    )
    axes = dict(zip(ports.axes, unique_names([x.name for x in ports.axes], [*tensors, *results]), strict=True))
    state, reset = _state_names(ports, [*tensors, *axes.values(), *results])
    held = [pair.input for pair in state if ports.calls != "first"]
    inputs = [*tensors, *axes.values(), *held, *filter(None, [reset])]
    if state:
        following = [*program.outputs[len(outputs) :], ops.reshape(ops.invert(status.exact), [1])]
        results |= {pair.output: value for pair, value in zip(state, following, strict=True) if pair.output}
    draws = sorted((x for x in order(program.roots) if x.op is prims.NOISE), key=lambda x: x.attrs["draw"])
    noise = dict(zip(unique_names(["noise"] * len(draws), [*inputs, *results]), draws, strict=True))
    described = [
        Output(name, [None if axis is None else counts[axis] for axis in counted])
        for name, counted in zip(outputs, status.axes, strict=False)
    ]
    manifest = Manifest(
        [
            *_described_results(described[:returned], options.returned, outputs[returned:first_written]),
            *_written_outputs(described[first_written:], options.written, tensors),
        ],
        [
            Limit(x.site, x.capacity, x.kind, x.line.short if x.line.number else "", x.origin, x.message, x.macs)
            for x in limits
        ],
        exact,
        needed,
        [line.short for line in status.branches],
        sides if status.sides_taken else None,
        options.image.stored() if options.image else None,
        [
            Output(name, [None if isinstance(size, int) else axes[size] for size in port.shape])
            for name, port in zip(tensors, ports.tensors, strict=True)
        ],
        [Noise(name, x.attrs["distribution"], x.attrs["draw"]) for name, x in noise.items()],
        [name for place in status.narrowed if (name := [*outputs, *(pair.output for pair in state)][place])],
        options.precision,
        any(_has_few_bits(x) for x in order((options.float32_program or program).roots)),
        state,
        reset,
        first_call=options.given.is_first_call,
        renews_arguments=options.renews_arguments,
        classes=list(options.classes),
        calls=ports.calls,
    )
    visible, named = len(results), {node: name for name, node in results.items()}
    inner_names = {node: named.get(node) or f"/network_value_{place}" for place, node in enumerate(inner)}
    results |= {name: node for node, name in inner_names.items()}
    if status.sides_taken:
        results[sides] = status.sides_taken
    fed = dict(zip(inputs, program.inputs, strict=True)) | noise
    if options.is_batched:
        padded = {x.name for x in manifest.outputs if any(x.counts[:1])}
        batched = over_batch(fed, results, {*padded, needed, sides})
        fed, results = batched.inputs, batched.results
        manifest = dataclasses.replace(
            manifest, batch=BATCH, batch_added=batched.added, batch_shared=sorted(options.shared)
        )
    warnings = []
    try:
        model, tensor_names, lines = onnx_model.translate(fed, results, options.opset, options.target)
    except OpsetTooLow as need:
        if not options.may_raise_opset:
            raise
        model, tensor_names, lines = onnx_model.translate(fed, results, need.lowest, options.target)
        warnings.append(f"{need.problem} The file has opset {need.lowest}; say so with opset_version={need.lowest}")
    needs_folding = any(
        isinstance(x.attrs.get("call"), BoundFunction) and x.attrs["name"] == "foreign" for x in tensor_names
    )
    is_worth_it = needs_folding or len(model.graph) <= _MOST_NODES_TO_SIMPLIFY
    if options.given.simplify and is_worth_it and onnx_model.weight_bytes(model) <= onnx_model.MAX_INLINE_BYTES:
        try:
            model = simplified(model, needs_folding)
        except Exception as error:
            warnings.append(f"onnx-simplifier failed, so the graph is not simplified ({first_line(error)})")
    while len(model.graph.outputs) > visible:
        model.graph.outputs.pop()
    for step in model.graph:
        line = lines.get(step.name or "", NOWHERE)
        step.doc_string = None if line == NOWHERE else (line.caller or line).short
    model.metadata_props.clear()  # of the simplifier's notes
    model.metadata_props.update({KEY: manifest.to_json(), **options.metadata})
    return Assembled(model, manifest, tensor_names, lines, warnings, inner_names)
