"""Walks an ONNX graph, and builds the nodes of each step."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind, Reason, Refused, Unsupported
from stillgraph._onnx.domains import is_standard
from stillgraph.exporters.from_onnx.reading import fallback
from stillgraph.exporters.from_onnx.reading.entries import SizeFinder
from stillgraph.exporters.from_onnx.reading.extensions import EXTENSIONS
from stillgraph.exporters.from_onnx.reading.intervals import Intervals
from stillgraph.exporters.from_onnx.reading.step import RULES, Operation
from stillgraph.exporters.from_onnx.reading.turns import Turns
from stillgraph.exporters.from_onnx.reading.values import Value, stored
from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.oracle import Oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, at, constant, current, order, scalar

_ERRORS = (RuntimeError, IndexError, ValueError)  # as the lowerings raise them for operands that do not fit


@dataclass
class Scope:
    opset: int
    values: ChainMap[ir.Value, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, ir.Attr] | None = None  # inside ONNX's definition of an operator, those of its node
    turns: tuple[int, ...] = ()  # of the loops around it


def _refuse_fork(condition: Node) -> bool:
    raise Unsupported("The number of axes or of pieces here depends on the data.")


class Reader:
    def __init__(self, file: str, turns: Turns, is_batched: bool) -> None:
        self.file, self.turns, self.is_batched = file, turns, is_batched
        self.entries, self.oracle = SizeFinder(), Oracle(_refuse_fork, lambda: None)
        self.intervals = Intervals()
        self.conditions: list[Node] = []  # all hold where the step at hand counts
        self.masks: dict[tuple[Node, ...], Node] = {}  # by the coordinates of their true entries
        self.first_copies: dict[object, SourceLine] = {}
        self._stored: dict[ir.Value, Value] = {}
        self._lines: dict[ir.Node, SourceLine] = {}
        self._from_data: set[Node] = set()

    def run(self, graph: ir.Graph | ir.Function, inputs: Sequence[Value], outer: Scope) -> list[Value]:
        values = outer.values.new_child(dict(zip(graph.inputs, inputs, strict=False)))
        return self.run_in(graph, replace(outer, values=values))

    def run_in(self, graph: ir.Graph | ir.Function, scope: Scope) -> list[Value]:
        for node in _needed(graph):
            with at(current().line if scope.attributes is not None else self._line_of(node)):
                results = self.results(self._step(node, scope))
                tidy = [self.entries.simplified(x) if isinstance(x, Node) else x for x in results]
            scope.values.update(zip(node.outputs, tidy, strict=False))
            current().built.clear()
        return [self._value(value, scope) for value in graph.outputs]

    def _line_of(self, node: ir.Node) -> SourceLine:
        name = node.name or next(filter(None, (value.name for value in node.outputs)), node.op_type)
        return self._lines.setdefault(node, SourceLine(self.file, len(self._lines) + 1, node.op_type, node=name))

    def _value(self, value: ir.Value | None, scope: Scope) -> Value:
        if value is None or value in scope.values or value.const_value is None:
            return None if value is None else scope.values.get(value)
        if value not in self._stored:
            self._stored[value] = stored(value.const_value)
        return self._stored[value]

    def _step(self, node: ir.Node, scope: Scope) -> Operation:
        attributes = {}
        for name, attribute in node.attributes.items():
            if (
                given := (scope.attributes or {}).get(attribute.ref_attr_name or "")
                if attribute.is_ref()
                else attribute
            ):
                attributes[name] = ir.Attr(name, given.type, given.value)
        return Operation(node, [self._value(value, scope) for value in node.inputs], attributes, scope, self)

    def results(self, step: Operation) -> Sequence[Value]:
        node = step.node
        try:
            if not is_standard(node.domain, node.op_type, step.scope.opset):
                return EXTENSIONS[node.domain, node.op_type].results(step)
            with contextlib.suppress(Decline):
                if rule := RULES.get(node.op_type):
                    found = rule(step)
                    return found if isinstance(found, (list, tuple)) else [found]  # type: ignore[list-item]
            return fallback.results(step)
        except Unsupported as error:
            error.line = error.line or current().line
            raise
        except _ERRORS as error:
            raise CannotRun(f"This {node.op_type} cannot run on its inputs: {error}.", line=current().line) from error

    def folded(self, x: Node) -> Node:
        """A constant, if no input leads to `x`."""
        if x.is_constant or x in self._from_data:
            return x
        for node in order([x], self._from_data):
            if node.op in (prims.INPUT, prims.NOISE) or not self._from_data.isdisjoint(node.needs):
                self._from_data.add(node)
        (value,) = [None] if x in self._from_data else Evaluator([], [])(x)
        return x if value is None else constant(value)

    def only_if(self, condition: Node, build: Callable[[], list[Value]]) -> list[Value] | None:
        """What `build` gives, which counts only where the condition holds. None if it can give nothing there."""
        with self._assuming(condition):
            try:
                return build()
            except Refused:
                raise
            except Unsupported as error:
                kind, prefix = (
                    (LimitKind.CHECK, "")
                    if isinstance(error, CannotRun)
                    else (LimitKind.BRANCH, "this is not in the graph. ")
                )
                reason = Reason(kind, error.line or current().line, f"{prefix}{error.problem}")
                self.oracle.failures.append((reason, scalar(True, torch.bool)))
                if self.turns.is_reached(self.conditions):
                    raise
                return None

    @contextlib.contextmanager
    def _assuming(self, condition: Node) -> Iterator[None]:
        oracle = self.oracle
        outer, facts, oracle.failures = oracle.failures, dict(oracle.facts), []
        is_negated = condition.op is prims.NOT
        oracle.know_only(facts | {condition.inputs[0] if is_negated else condition: not is_negated})
        self.conditions.append(condition)
        try:
            yield
        finally:
            self.conditions.pop()
            passed = scalar(False, torch.bool)
            outer += [(reason, ops.branch(condition, failed, passed)) for reason, failed in oracle.failures]
            oracle.failures = outer
            oracle.know_only(facts)


class CannotRun(Unsupported):
    """The original fails there too."""


def _needed(graph: ir.Graph | ir.Function) -> list[ir.Node]:
    """Without the nodes that nothing reads, which runtimes drop too."""
    return [node for node in graph if any(value.uses() or value.is_graph_output() for value in node.outputs)]
