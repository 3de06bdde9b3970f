"""Describes any ONNX file. Needs no torch."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import KEY, RUNTIME_SITE, Array, Manifest
from stillgraph._base.targets import Target
from stillgraph._base.text import printable
from stillgraph._onnx.declared import declared_type
from stillgraph._onnx.files import Fault, all_nodes, fix_batch, read_model, static_faults
from stillgraph._onnx.low_precision import conversion_fault
from stillgraph._onnx.restrictions import target_faults
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._runtime.placement import lines_of
from stillgraph._runtime.providers import Session
from stillgraph._runtime.timing import times_by_line
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._tools.advice import advice_for
from stillgraph._tools.building import ask
from stillgraph._verification.reports.formats import Table, precision_lines

_MOST_FAULTS = 40
_MOST_LINES = 20


@dataclass
class Profile:
    macs: int
    csv: str


def profile(path: Path) -> Profile:
    """onnx-tool's count, which includes elementwise work. It guesses at dynamic shapes, so the graph must be static."""
    import onnx_tool

    model = read_model(path, weights=True)
    fix_batch(model, 1)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            np.errstate(all="ignore"),
            tempfile.TemporaryDirectory() as folder,
        ):
            graph = onnx_tool.Model(model).graph
            graph.shape_infer()
            graph.profile()
            graph.print_node_map(f"{folder}/profile.csv")
            return Profile(int(graph.macs[0]), Path(folder, "profile.csv").read_text(encoding="utf-8"))
    except Exception as error:
        raise UsageError(f"onnx-tool cannot profile {path.name} ({first_line(error)}).") from error


def made_up(session: Session) -> dict[str, Array]:
    """Noise at the full capacities, and zeros for integers, since these may be indices."""
    feed, generator = {}, np.random.default_rng(0)
    for name in session.inputs:
        dtype, shape = session.feeder.padded[name]
        if not all(isinstance(size, int) for size in shape):
            raise UsageError(f"The input {name} of {session.path.name} is {dtype}{shape}. --time needs fixed shapes.")
        feed[name] = np.asarray(generator.random(shape)).astype(dtype)
    return feed


def time_table(path: Path) -> str:
    lines = times_by_line(path, made_up)
    rows = [
        [f"{1e3 * x.seconds:.3g}", f"{x.share:.0%}", x.line, ", ".join(x.operators[:4])] for x in lines[:_MOST_LINES]
    ]
    title = f"Time: {1e3 * sum(x.seconds for x in lines):.3g} ms in onnxruntime's kernels on the CPU, on made-up inputs"
    return printable("\n".join([title, Table("", ["ms", "share", "line", "operators"], rows).as_text()]))


def _typed(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(str(d.dim_value) if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim)
    return f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]" if tensor.elem_type else "not a tensor"


def _listed(faults: list[Fault]) -> list[str]:
    """Control flow first: one `If` among hundreds of `NonZero` must not be cut off."""
    totals = Counter(fault.operator for fault in faults)
    shown = sorted(faults, key=lambda fault: totals[fault.operator])[:_MOST_FAULTS]
    summary = ", ".join(f"{operator} x{count}" for operator, count in totals.most_common())
    return [
        *(f"  {fault}" for fault in shown),
        *([f"  ... in all: {summary}"] if len(faults) > len(shown) else []),
    ]


def _manifest_lines(manifest: Manifest) -> list[str]:
    counted = [f"{o.name} by {', '.join(filter(None, o.counts))}" for o in manifest.outputs if any(o.counts)]
    rows = [
        [
            x.site,
            str(x.capacity),
            x.source,
            f"flags if: {x.message}" if x.message and not x.is_capacity else x.message or x.origin,
        ]
        for x in manifest.limits
    ]
    return [
        "",
        f"Manifest: {'trim ' + '; '.join(counted) if counted else 'no output is padded'}",
        *(f"Optional: {o.name} is None unless {o.present} is true" for o in manifest.outputs if o.present),
        *([f"Image: {manifest.image}"] if manifest.image else []),
        *([f"Batch: any size, on the axis {manifest.batch!r}; MACs are for one item"] if manifest.batch else []),
        *([f"State: {', '.join(pair.input for pair in manifest.state)}"] if manifest.state else []),
        *(f"Tier: {tier.file}, with {tier.capacity}" for tier in manifest.tiers),
        *(f"Later calls: {graph.file}, with {graph.capacity}" for graph in manifest.later_graphs),
        *(f"Part: {part.file}, for the {part.runs_on}" for part in manifest.parts),
        *([f"Generates: in a context of {manifest.generation.context}"] if manifest.generation else []),
        *precision_lines(manifest.precision),
        *([Table("", ["limit", "capacity", "source", "note"], rows).as_text()] if rows else []),
    ]


@dataclass
class Inspection:
    text: str
    is_fit: bool  # static, and taken whole by the toolchain, or else within the target's rules
    profile: Profile | None


def manifest_json(path: Path) -> str:
    """As it is stored, and under `tensors` the dtype and the shape of each input and output."""
    model = read_model(path)
    if manifest_of(model, path) is None:
        raise UsageError(f"{path} has no manifest, since stillgraph did not write it. Export it first.")
    stored = json.loads(next(entry.value for entry in model.metadata_props if entry.key == KEY))
    declared = {value.name: declared_type(value) for value in (*model.graph.input, *model.graph.output)}
    tensors = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in declared.items()}
    return json.dumps(stored | {"tensors": tensors}, indent=1)


def inspect_file(path: Path, target: Target | None, needs_profile: bool) -> Inspection:
    model = read_model(path)
    graph, manifest, faults = model.graph, manifest_of(model, path), static_faults(model)
    found, macs = None, "not counted, since the graph is not static"
    try:
        if not faults:
            found = profile(path)
            macs = f"{found.macs:,} (onnx-tool)"
    except UsageError as error:
        if needs_profile:
            raise
        macs = f"not counted: {error}"
    operators, stored = (
        Counter(node.op_type for node in all_nodes(graph)),
        {t.name for t in graph.initializer},
    )
    constants = [a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute if a.name == "value"]
    values = [["input", v.name, _typed(v)] for v in graph.input if v.name not in stored]
    values += [["output", v.name, _typed(v)] for v in graph.output]
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    lines = [
        f"{path}: opset {opset}, {operators.total():,} nodes",
        f"Parameters: {sum(math.prod(tensor.dims) for tensor in (*graph.initializer, *constants)):,}",
        f"MACs: {macs}",
        f"Operators: {', '.join(f'{operator} x{count}' for operator, count in operators.most_common())}",
        "",
        Table("", ["", "name", "type"], values).as_text(),
    ]
    if manifest:
        lines += _manifest_lines(manifest)
    if converted := conversion_fault(model, manifest):
        lines += ["", f"Converted: {converted}."]
    lines += ["", f"Static: no, for {len(faults)} reasons" if faults else "Static: yes", *_listed(faults)]
    broken = target_faults(model, target) if target else []
    is_taken = not broken
    if target:
        sources = lines_of(model)
        limits = manifest.limits if manifest and target.computes_in_float16 else []
        flags = [
            f"exact will be false there, at {x.source or 'no line'}: {x.message}"
            for x in limits
            if x.site == RUNTIME_SITE
        ]
        problems = [f"{len(broken)} nodes break a rule"] * bool(broken) + flags
        lines += [
            f"Target {target.name}: {'; '.join(problems) or 'no rule is broken'}",
            *_listed([dataclasses.replace(fault, line=sources.get(fault.node, "")) for fault in broken]),
        ]
        if target.name in TOOLCHAINS:
            answer = ask(TOOLCHAINS[target.name], path, sources)
            lines += answer.lines
            is_taken = is_taken if answer.is_whole is None else answer.is_whole
        is_taken &= not flags
    if faults and not manifest:
        lines += ["", *advice_for(model, path)]
    return Inspection(printable("\n".join(lines)), not faults and not converted and is_taken, found)
