"""Finds the stage at which a failed export went wrong, by checking each stage's result in turn."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stillgraph._errors import first_line
from stillgraph._manifest import Array
from stillgraph._onnx_files import read_model
from stillgraph._providers import Session
from stillgraph._verification import tolerance
from stillgraph._verification.checker import Checker
from stillgraph._verification.compare import compare
from stillgraph._verification.eager import eager_case
from stillgraph._verification.report import Report
from stillgraph.exporters import _hooks
from stillgraph.exporters._assembly import assemble
from stillgraph.exporters._capture import oracle
from stillgraph.exporters._capture.frames import current_site
from stillgraph.exporters._capture.paths import Captured
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.exporters._onnx import model as onnx_model
from stillgraph.exporters._session import CaptureSession
from stillgraph.rewrites._graph import Node, order
from stillgraph.rewrites._sites import Site, Unsupported
from stillgraph.rewrites._static import StaticProgram

_Step = tuple[Site, str, int]  # a line, a torch function, and which call of it there


@dataclass
class Stages:
    session: CaptureSession
    captured: Captured
    static: StaticProgram
    fired: list[str]
    input_names: list[str]
    folder: Path


class _Recorder(TorchFunctionMode):
    """Notes the result of each torch function that a model calls."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[_Step, Any] = {}
        self._calls: Counter[tuple[Site, str]] = Counter()

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run, model)

    def _run(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.results, self._calls = {}, Counter()
        with self:
            return model(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            place = current_site(), getattr(func, "__name__", str(func))
            self._calls[place] += 1
            with oracle.building() if oracle.is_capturing() else contextlib.nullcontext():
                self.results[*place, self._calls[place]] = (
                    result.stands_for.node if isinstance(result, Traced) else result.clone()
                )
        return result


def _array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()


def _differ(want: Array, got: Array) -> bool:
    return not tolerance.agree(want, got, tolerance.default_for([want]))


def _at(what: str, site: Site | None) -> str:
    return f" The first tensor that differs is {what}" + (f", from\n{site.show()}" if site else ".")


class _Diagnosis:
    def __init__(self, stages: Stages, report: Report, path: Path) -> None:
        self._stages, self._job, self._path = stages, stages.session.job, path
        failed = next(sample for sample in report.samples if sample.status == "fail")
        self._provider = failed.provider
        self._place = next(place for place, given in enumerate(self._job.inputs) if given.name == failed.name)
        self._given = self._job.inputs[self._place]
        self._case = eager_case(self._job.model, failed.name, self._given.load())
        self._evaluator = stages.session.evaluator(self._given)

    def _is_wrong(self, got: Sequence[Array]) -> bool:
        return compare(self._case, got, self._job.rules.tolerance).status == "fail"

    def _values(self, nodes: Iterable[Node]) -> dict[Node, Array]:
        nodes = list(nodes)
        return {n: _array(value) for n, value in zip(nodes, self._evaluator(*nodes), strict=True) if value is not None}

    def hook(self) -> str | None:
        for entry in _hooks.registered():
            if entry.target in self._stages.fired and not entry.is_built_in:
                with _hooks.applied([entry], lambda: True):
                    hooked = eager_case(self._job.model, "", self._given.load())
                if bool(hooked.raised) != bool(self._case.raised) or self._is_wrong(hooked.outputs):
                    code = getattr(entry.replacement, "__code__", None)
                    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
                    return f"The fault is in a hook: {entry.name}{where} gives other results than {entry.target}."
        return None

    def capture(self) -> str | None:
        outputs = self._stages.captured.program.outputs
        values = self._values(outputs)
        if not self._case.raised and not self._is_wrong([values[node] for node in outputs if node in values]):
            return None
        session, in_eager, in_capture = self._stages.session, _Recorder(), _Recorder()
        eager_case(in_eager.around(self._job.model), "", self._given.load())
        session.capture(in_capture.around(self._job.model), [session.samples[self._place]], max_paths=0)
        nodes = self._values(node for node in in_capture.results.values() if isinstance(node, Node))
        found = "The fault is in the capture: the model does something else during an export, or a lowering is wrong."
        for step, want in in_eager.results.items():
            got = in_capture.results.get(step)
            got = _array(got) if isinstance(got, torch.Tensor) else nodes.get(got) if got else None
            if got is not None and "empty" not in step[1] and _differ(_array(want), got):
                return found + _at(f"the result of {step[1]}", step[0])
        lines = {site for site, _, _ in in_eager.results}
        other = next((site for site, _, _ in in_capture.results if site not in lines), None)
        return found + (f" Only the capture ran\n{other.show()}" if other else "")

    def _first_departure(self, held: Mapping[Node, Array]) -> str:
        """The first captured node whose static counterpart has other real entries."""
        holders = self._stages.static.holders
        nodes = [node for node in order(self._stages.captured.program.roots) if holders.get(node) in held]
        for node, want in self._values(nodes).items():
            if _differ(want, np.asarray(held[holders[node]][tuple(map(slice, want.shape))])):
                return _at(f"the result of {node.op}", node.site)
        return ""

    def padding(self) -> str | None:
        static = self._stages.static
        values = self._values(static.roots)
        got = [
            np.asarray(values[x][tuple(slice(None if a is None else int(values[static.counts[a]][0])) for a in axes)])
            for x, axes in zip(static.outputs, static.axes, strict=True)
        ]
        if not self._is_wrong(got):
            return None
        return "The fault is in the padding." + self._first_departure(self._values(static.holders.values()))

    def _fails(self, path: Path, optimise: bool) -> bool:
        checker = Checker(path, ["cpu"], self._job.rules, optimise)
        return checker.check_all([self._case]).verdict == "fail"

    def _tensors(self, path: Path, provider: str = "cpu") -> dict[str, Array]:
        names = [name for node in read_model(path).graph.node for name in node.output]
        session = Session(path, provider, names, optimise=False)
        raw = session.run(dict(zip(session.inputs, self._case.inputs, strict=True)))
        return {name: raw[name] for name in names if name in raw}

    def file(self) -> str:
        stages, plain = self._stages, self._stages.folder / "unsimplified.onnx"
        assembled = assemble(self._job, stages.static, stages.input_names, stages.captured.names, simplify=False)
        onnx_model.write(assembled.model, plain, "unsimplified.data")
        if self._fails(plain, optimise=False):
            tensors = self._tensors(plain)
            held = {node: tensors[name] for node, name in assembled.tensor_names.items() if name in tensors}
            return "The fault is in the translation to ONNX." + self._first_departure(held)
        if self._fails(self._path, optimise=False):
            found, want, got = (
                "the simplifier; simplify=False avoids it",
                self._tensors(plain),
                self._tensors(self._path),
            )
        elif self._provider == "cpu":
            return "The fault is in the provider cpu: the file is right when onnxruntime's graph optimisations are off."
        else:
            found, want, got = (
                f"the provider {self._provider}",
                self._tensors(self._path),
                self._tensors(self._path, self._provider),
            )
        sites = {name: node.site for node, name in assembled.tensor_names.items()}
        first = next((name for name in got if name in want and _differ(want[name], got[name])), None)
        return f"The fault is in {found}." + (_at(first, sites.get(first)) if first else "")


def diagnose(stages: Stages, report: Report, path: Path) -> str:
    try:
        diagnosis = _Diagnosis(stages, report, path)
        return diagnosis.hook() or diagnosis.capture() or diagnosis.padding() or diagnosis.file()
    except (Exception, Unsupported) as error:  # the failed check is what the user must hear of
        return f"The search for the cause failed too ({first_line(error)})."
