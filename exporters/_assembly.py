"""Names a static program's inputs and outputs, writes its manifest, and makes it an ONNX model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stillgraph import _manifest
from stillgraph._errors import UsageError, first_line
from stillgraph._manifest import Limit, Manifest, Output
from stillgraph._trees import unique_names
from stillgraph.exporters._job import Job
from stillgraph.exporters._onnx import model as onnx_model
from stillgraph.rewrites._graph import Node
from stillgraph.rewrites._sites import Site
from stillgraph.rewrites._static import StaticProgram


@dataclass
class Assembled:
    model: ir.Model
    manifest: Manifest
    tensor_names: dict[Node, str]
    warnings: list[str]


def _source(site: Site) -> str:
    """Without folders: a file that is passed on should not tell where it was made."""
    return f"{os.path.basename(site.file)}:{site.line}"


def _overridden(names: Sequence[str], given: Sequence[str], kind: str) -> list[str]:
    if len(given) > len(names) or len(set(given)) < len(given):
        raise UsageError(f"{kind}_names must be distinct, and at most {len(names)}; got {list(given)}.")
    return [*given, *unique_names(names, given)[len(given) :]]


def assemble(
    job: Job, static: StaticProgram, inputs: Sequence[str], outputs: Sequence[str], simplify: bool
) -> Assembled:
    outputs = _overridden(outputs, job.output_names, "output")
    counts = unique_names(["count"] * len(static.counts), outputs)
    exact, needed, sides = unique_names(["exact", "needed", "/sides_taken"], outputs)
    results = dict(zip([*outputs, *counts, exact, needed], static.roots, strict=True))
    inputs = unique_names(_overridden(inputs, job.input_names, "input"), results)
    manifest = Manifest(
        [
            Output(name, [None if axis is None else counts[axis] for axis in axes])
            for name, axes in zip(outputs, static.axes, strict=True)
        ],
        [Limit(x.name, x.capacity, x.kind, _source(x.site), x.origin, x.message) for x in static.limits],
        exact,
        needed,
        [_source(site) for site in static.branches],
        sides if static.sides_taken else None,
        dataclasses.asdict(job.image) if job.image else None,
    )
    results |= {sides: static.sides_taken} if static.sides_taken else {}
    model, tensor_names = onnx_model.translate(
        dict(zip(inputs, static.inputs, strict=True)), results, job.opset, job.target
    )
    warnings = []
    if simplify and onnx_model.weight_bytes(model) <= onnx_model.MAX_INLINE_BYTES:
        try:
            model = onnx_model.simplified(model, any(node.attrs.get("name") == "foreign" for node in tensor_names))
        except Exception as error:
            warnings.append(f"onnx-simplifier failed, so the graph is not simplified ({first_line(error)})")
    if static.sides_taken:  # it stays in the graph, for verification to ask for
        model.graph.outputs.pop()
    model.metadata_props.clear()  # of the simplifier's notes
    model.metadata_props[_manifest.KEY] = manifest.to_json()
    return Assembled(model, manifest, tensor_names, warnings)
