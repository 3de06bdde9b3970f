"""The reading of a file as a whole, which stands where the capture does for a model."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from stillgraph._base import scoped
from stillgraph._base.refusals import Reason, Unsupported
from stillgraph._sources.onnx_file import OnnxFile
from stillgraph.exporters.from_onnx import rules  # noqa: F401  (they register)
from stillgraph.exporters.from_onnx.reading import ranks
from stillgraph.exporters.from_onnx.reading.extremes import with_checks_of_extremes
from stillgraph.exporters.from_onnx.reading.reader import Reader, Scope
from stillgraph.exporters.from_onnx.reading.turns import MoreTurns, Turns
from stillgraph.exporters.from_onnx.reading.values import Listed, Value
from stillgraph.exporters.lowering.captured import Captured, Sample
from stillgraph.exporters.lowering.oracle import Oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.ports import Ports


def read(
    original: OnnxFile, ports: Ports, samples: Sequence[Sample], capacity: Mapping[str, int], is_batched: bool
) -> Captured:
    turns = Turns(capacity, [sample.evaluator for sample in samples], any(sample.is_real for sample in samples))
    model = original.file.graph_with_weights()
    ranks.note_owners(model.graph)
    while True:
        with contextlib.suppress(MoreTurns):
            return _read(original, model, ports, Reader(str(original.file.path), turns, is_batched))


def _read(original: OnnxFile, model: ir.Model, ports: Ports, reader: Reader) -> Captured:
    by_name = {name: port.real for name, port in zip(original.file.inputs, ports.tensors, strict=True)}
    given: dict[ir.Value, Value] = {x: by_name[x.name] for x in model.graph.inputs if x.name in by_name}
    scope = Scope(original.file.opset, ChainMap(given))
    with scoped.providing({Oracle: reader.oracle}):
        results = reader.run_in(model.graph, scope)
    outputs: dict[str, Node] = {}
    for value, result in zip(model.graph.outputs, results, strict=True):
        outputs |= _tensors_in(value.name or "", result)
    failures: dict[Reason, Node] = {}
    for reason, failed in reader.oracle.failures:
        failures[reason] = ops.either(failures[reason], failed) if reason in failures else failed
    loops = reader.turns.settled()
    program = Program(ports.inputs, list(outputs.values()), failures, [(limit.site, asked) for limit, asked in loops])
    program = with_checks_of_extremes(program, reader.is_batched)
    tensors = {value.name or "": x for value, x in scope.values.items() if isinstance(x, Node)}
    return Captured(program, list(outputs), [], [limit for limit, _ in loops], tensors=tensors)


def _tensors_in(name: str, result: Value) -> dict[str, Node]:
    if isinstance(result, Listed) and isinstance(result.length, int):
        return {f"{name}_{place}": item for place, item in enumerate(result.items[: result.length])}
    if isinstance(result, Node) or result is None:
        return {name: result} if result else {}
    raise Unsupported(f"The output {name} is a sequence whose length depends on the data, or holds no numbers.")
