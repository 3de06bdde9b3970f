"""Finds where a failed export went wrong, by checking the result of each stage and each pass in turn."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from stillgraph._base.errors import first_line
from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import Array
from stillgraph._base.refusals import Unsupported
from stillgraph._onnx.files import read_model
from stillgraph._runtime.providers import Session
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._sources.onnx_file import OnnxFile
from stillgraph._sources.samples import Input
from stillgraph._verification.checker import Checker
from stillgraph._verification.compare.comparison import compare
from stillgraph._verification.references.eager import eager_case
from stillgraph._verification.references.schedule import made_from
from stillgraph._verification.reports.report import Report
from stillgraph.exporters.diagnosis.recording import Recorder, array_of, differ
from stillgraph.exporters.from_torch.hooks import patching, registry
from stillgraph.exporters.jobs.session import Fitted
from stillgraph.exporters.to_onnx import model as onnx_model
from stillgraph.exporters.to_onnx.assembly import assemble
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.verifier import IllFormed
from stillgraph.rewrites.manager import Step
from stillgraph.rewrites.planning.limits import PlannedLimit


@dataclass
class Evidence:
    fitted: Fitted
    steps: list[Step]
    limits: list[PlannedLimit]
    folder: Path


def _at(what: str, line: SourceLine | None) -> str:
    return f" The first tensor that differs is {what}" + (f", from\n{line.show()}" if line else ".")


def _is_near_tie(keys: Array, want: Array, got: Array, axis: int) -> bool:
    """Whether the places `got` are distinct, and hold keys that rounding cannot tell from those at `want`."""
    if want.shape != got.shape or got.min() < 0 or got.max() >= keys.shape[axis]:
        return False
    wanted, taken = (np.take_along_axis(keys, places, axis) for places in (want, got))
    return bool(np.diff(np.sort(got, axis), axis=axis).all()) and not differ(wanted, taken)


class _Diagnosis:
    def __init__(self, evidence: Evidence, report: Report, path: Path) -> None:
        self._evidence, self._job, self._path = evidence, evidence.fitted.job, path
        failed = next(sample for sample in report.samples if sample.status == "fail")
        self._provider = failed.provider
        first = self._job.inputs[0]
        varied = [Input.of(name, call) for name, call, _ in made_from(first.name, first.load(), self._job.variation)]
        self._given = next(given for given in (*self._job.inputs, *varied) if given.name == failed.name)
        self._case = eager_case(self._job.source, failed.name, self._given.load())
        self._evaluator = evidence.fitted.evaluator(self._given.load(), pads=True)

    def _is_wrong(self, got: Sequence[Array]) -> bool:
        return compare(self._case, got, self._job.criteria.tolerance).status == "fail"

    def _values(self, nodes: Iterable[Node], evaluator: Evaluator | None = None) -> dict[Node, Array]:
        nodes = list(nodes)
        values = (evaluator or self._evaluator)(*nodes)
        return {node: array_of(value) for node, value in zip(nodes, values, strict=True) if value is not None}

    def hook(self) -> str | None:
        for entry in registry.registered():
            if entry.target in self._evidence.fitted.fired and not entry.is_built_in:
                with patching.applied([entry], lambda: True):
                    hooked = eager_case(self._job.source, "", self._given.load())
                if bool(hooked.raised) != bool(self._case.raised) or self._is_wrong(hooked.outputs):
                    code = getattr(entry.replacement, "__code__", None)
                    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
                    return f"The fault is in a hook: {entry.name}{where} gives other results than {entry.target}."
        return None

    def capture(self) -> str | None:
        if self._is_right(self._evidence.fitted.program):
            return None
        if isinstance(self._job.source, OnnxFile):
            return self._reading(self._job.source)
        session, in_eager, in_capture = self._evidence.fitted.session, Recorder(), Recorder()
        eager_case(in_eager.around(self._job.source), "", self._given.load())
        session.capture(in_capture.around(self._job.source), [session.sample(self._given, 0)], max_paths=0)
        captured = (node for node in in_capture.results.values() if isinstance(node, Node))
        nodes = self._values(captured, session.evaluator(self._given, pads=True))
        found = "The fault is in the capture: the model does something else during an export, or a lowering is wrong."
        for step, want in in_eager.results.items():
            got = in_capture.results.get(step)
            got = array_of(got) if isinstance(got, torch.Tensor) else nodes.get(got) if got else None
            if got is not None and "empty" not in step[1] and differ(array_of(want), got):
                return found + _at(f"the result of {step[1]}", step[0])
        lines = {line for line, _, _ in in_eager.results}
        other = next((line for line, _, _ in in_capture.results if line not in lines), None)
        return found + (f" Only the capture ran\n{other.show()}" if other else "")

    def _reading(self, original: OnnxFile) -> str:
        session, found = self._evidence.fitted.session, "The fault is in the reading of the file."
        tensors = session.capture(original, session.samples, 0)[0].tensors
        got = self._values(tensors.values(), session.evaluator(self._given, pads=True))
        want = original.file.inner_tensors(
            dict(zip(original.file.inputs, self._case.inputs, strict=True)), list(tensors)
        )
        differing = (
            name for name, node in tensors.items() if name in want and node in got and differ(want[name], got[node])
        )
        return found + next((_at(name, tensors[name].line) for name in differing), "")

    def _is_right(self, program: Program) -> bool | None:
        """None where it cannot be run on this sample."""
        values, status = self._values(program.results), program.status
        if any(values.get(failed) for failed in program.failures.values()):
            return bool(self._case.raised)
        if len(values) < len(set(program.results)):
            return None
        if self._case.raised:
            return not values[status.exact] if status else False
        got = [values[output] for output in program.outputs]
        if status:
            ends = [[None if n is None else int(values[status.counts[n]][0]) for n in axes] for axes in status.axes]
            padded, got = got, [np.asarray(x[tuple(map(slice, end))]) for x, end in zip(got, ends, strict=True)]
            if list(map(np.count_nonzero, padded)) != list(map(np.count_nonzero, got)):
                return False
        return not self._is_wrong(self._as_returned(got))

    def _as_returned(self, got: list[Array]) -> list[Array]:
        """Those outputs that are present, in eager's dtypes."""
        returned = self._evidence.fitted.returned
        if not any(x.flag is not None or x.other_dtypes for x in returned):
            return got
        present = [
            y for x, y in zip(returned, got, strict=False) if x.flag is None or got[len(returned) + x.flag].item()
        ]
        pairs = zip(present, self._case.outputs, strict=False)
        return [array.astype(want.dtype) for array, want in pairs] + present[len(self._case.outputs) :]

    def _first_departure(self, program: Program, held: Mapping[Node, Array]) -> tuple[str, list[Node]]:
        """The first captured node whose holder in `program` has other real entries, and the near ties before it.

        At a top-k whose entries all but tie, the search goes on with the holder's choice.
        """
        holders, evaluator, ties = program.holders or {}, self._evaluator, list[Node]()
        for node in order(self._evidence.fitted.program.roots):
            if holders.get(node) not in held or (want := self._values([node], evaluator).get(node)) is None:
                continue
            got = np.asarray(held[holders[node]][tuple(map(slice, want.shape))])
            if differ(want, got):
                keys = self._values(node.inputs[:1], evaluator)[node.inputs[0]] if node.op is prims.TOPK else None
                if keys is None or not _is_near_tie(keys, want, got, node.attrs["axis"]):
                    return _at(f"the result of {node.op}", node.line), ties
                evaluator = evaluator.assuming(node, torch.tensor(got))
                ties.append(node)
        return "", ties

    def passes(self) -> str | None:
        suspects = []  # since the last graph that was seen to be right
        for step in self._evidence.steps[1:]:
            if not step.has_changed:
                continue
            suspects.append(step.name)
            try:
                step.verify(self._job.target)
            except IllFormed as fault:
                return f"The fault is in the pass {step.name}. {fault}"
            is_right = self._is_right(step.program)
            if is_right is False:
                held = self._values((step.program.holders or {}).values())
                where, _ = self._first_departure(step.program, held)
                return f"The fault is in the pass {' or '.join(suspects)}.{where}"
            if is_right:
                suspects = []
        return None

    def _fails(self, path: Path, optimise: bool) -> bool:
        checker = Checker(path, ["cpu"], self._job.criteria, optimise)
        return checker.check_all([self._case]).verdict == "fail"

    def _tensors(self, path: Path, provider: str = "cpu") -> dict[str, Array]:
        names = [name for node in read_model(path).graph.node for name in node.output]
        session = Session(path, provider, names, optimise=False)
        raw = session.run(dict(zip(session.inputs, self._case.inputs, strict=True)))
        return {name: raw[name] for name in names if name in raw}

    def file(self) -> str:
        evidence, plain = self._evidence, self._evidence.folder / "unsimplified.onnx"
        static, fitted = evidence.steps[-1].program, evidence.fitted
        unsimplified = dataclasses.replace(fitted.job.options, simplify=False)
        options = dataclasses.replace(fitted.file_options, given=unsimplified, is_batched=False)
        assembled = assemble(static, evidence.limits, fitted.input_names, fitted.output_names, options)
        onnx_model.write(assembled.model, plain, "unsimplified.data")
        if self._fails(plain, optimise=False):
            tensors = self._tensors(plain)
            held = {node: tensors[name] for node, name in assembled.tensor_names.items() if name in tensors}
            where, ties = self._first_departure(static, held)
            if ties and not where:
                return (
                    "Scores all but tie in a top-k, and the file ranks them otherwise than eager. With that ranking, "
                    "every tensor agrees. Export with another sample"
                    + (f". The top-k is at\n{ties[0].line.show()}" if ties[0].line else ".")
                )
            return f"The fault is in the translation to ONNX.{where}"
        if self._job.variation.is_batched and self._provider == "cpu":
            return "The file is right without dynamic_batch, so the fault is in the mapping over the batch."
        if self._fails(self._path, optimise=False):
            found, want, got = (
                "the simplifier; simplify=False avoids it",
                self._tensors(plain),
                self._tensors(self._path),
            )
        elif self._provider in TOOLCHAINS:
            way_out = "" if self._job.target.name == self._provider else f" Export with the target {self._provider}."
            return f"The fault is in {self._provider}: the file is right in onnxruntime.{way_out}"
        elif self._provider == "cpu":
            return "The fault is in the provider cpu: the file is right when onnxruntime's graph optimisations are off."
        else:
            found, want, got = (
                f"the provider {self._provider}",
                self._tensors(self._path),
                self._tensors(self._path, self._provider),
            )
        lines = {name: node.line for node, name in assembled.tensor_names.items()}
        first = next((name for name in got if name in want and differ(want[name], got[name])), None)
        return f"The fault is in {found}." + (_at(first, lines.get(first)) if first else "")


def diagnose(evidence: Evidence, report: Report, path: Path) -> str:
    if evidence.fitted.ports.state:  # the search runs one call alone
        return "The calls ran as one stream. To have a faulty step named, export with stateful=False."
    try:
        diagnosis = _Diagnosis(evidence, report, path)
        return diagnosis.hook() or diagnosis.capture() or diagnosis.passes() or diagnosis.file()
    except (Exception, Unsupported) as error:  # the failed check is what the user must hear of
        return f"The search for the cause failed too ({first_line(error)})."
