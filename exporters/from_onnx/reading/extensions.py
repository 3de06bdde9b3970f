"""Rules for operators outside ONNX's standard. A rule's signature says what it follows, and the rest is refused."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering.common import Decline

R = TypeVar("R", bound=Callable[..., Any])
_WAY_OUT = "Start from a file in which that part is in standard operators."


@dataclass(frozen=True)
class Extension:
    rule: Callable[..., Any]  # takes the step, the node's inputs in order, and its attributes by name
    only: Mapping[str, object]  # further attributes, each with the one value that is followed

    def results(self, step: Operation) -> list[Value]:
        given = {name: x.value for name, x in step.attributes.items() if self.only.get(name, x) != x.value}
        inputs, signature = list(step.inputs), inspect.signature(self.rule)
        while inputs and inputs[-1] is None:
            inputs.pop()
        takes_any = any(x.kind == x.VAR_KEYWORD for x in signature.parameters.values())
        for name in (name for name in given if name in self.only or not (name in signature.parameters or takes_any)):
            raise not_followed(step, f"{name} = {given[name]}")
        try:
            signature.bind(step, *inputs, **given)
        except TypeError:
            raise not_followed(step, f"{len(inputs)} inputs and these attributes") from None
        try:
            made = self.rule(step, *inputs, **given)
        except Decline:
            raise not_followed(step, "these inputs and attributes") from None
        found: list[Value] = list(made) if isinstance(made, (list, tuple)) else [made]
        for place in (place for place in range(len(step.node.outputs)) if step.wants(place)):
            if place >= len(found) or found[place] is None:
                raise not_followed(step, f"output {place}")
        return found


EXTENSIONS: dict[tuple[str, str], Extension] = {}


def writes_out(domain: str, names: str, **only: object) -> Callable[[R], R]:
    def register(rule: R) -> R:
        EXTENSIONS.update({(domain, name): Extension(rule, only) for name in names.split()})
        return rule

    return register


def not_followed(step: Operation, what: str) -> Unsupported:
    return Unsupported(f"A {step.op} with {what} cannot be written out.", _WAY_OUT)
