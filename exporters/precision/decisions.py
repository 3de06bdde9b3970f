"""Checks that an approximate file decides as the verified float32 one would, on the values of its own network."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from stillgraph._runtime.providers import Session
from stillgraph._sources.cases import Case
from stillgraph._verification.compare import tolerance
from stillgraph._verification.reports.report import VerificationError
from stillgraph.exporters.to_onnx import model as onnx_model
from stillgraph.exporters.to_onnx.assembly import Assembled
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import make, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.legalize.precision.border import Border
from stillgraph.rewrites.legalize.precision.conversion import Converted


def require_exact_decisions(
    border: Border,
    converted: Converted,
    assembled: Assembled,
    path: Path,
    cases: Iterable[Case],
    assemble: Callable[[Program, Sequence[str]], Assembled],
) -> None:
    """`assemble` makes a model of a float32 program, with these names for its inputs."""
    program, names = border.program, [assembled.inner[node] for node in converted.network_values.values()]
    fed = {
        node: make(prims.INPUT, [], node.shape, node.dtype, place=place)
        for place, node in enumerate(converted.network_values, len(program.inputs))
    }
    decisions = program.mapped(transform(program.roots, given=fed))
    decisions = dataclasses.replace(decisions, inputs=[*program.inputs, *fed.values()])
    reference_path = path.with_name(f"{path.name}.decisions")
    onnx_model.write(
        assemble(decisions, [f"in_{at}" for at in range(len(decisions.inputs))]).model, reference_path, None
    )
    file, reference = Session(path, inner=names), Session(reference_path)
    for case in cases:
        feed = dict(zip(file.inputs, case.inputs, strict=True))
        got, given = file.run(feed), list(file.feeder.completed(feed).values())[: len(program.inputs)]
        values = [*given, *(got[name].reshape(node.dims) for name, node in zip(names, fed, strict=True))]
        want = reference.run(dict(zip(reference.inputs, values, strict=True)))
        for name, array in want.items():
            is_status = name in (assembled.manifest.exact, assembled.manifest.needed)  # the file has one more limit
            if (
                name in got
                and not is_status
                and not tolerance.agree(np.asarray(array), got[name], tolerance.default_for([array]))
            ):
                raise VerificationError(
                    f"The export failed its check. On {case.name}, {name} is not what the decisions give in float32 "
                    "on the values of the file's own network."
                )
