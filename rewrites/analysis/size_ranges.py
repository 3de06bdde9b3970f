"""The exact range of a size that is computed from a few others, found by trying all of their values.

The bounds of each step alone cannot tell that `round(h * min(640 / h, 640 / w))` is at most 640.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.graph import Node, compute, current, order
from stillgraph.rewrites.ir.primitives.record import Trait

_MOST_STEPS = 256
_MOST_TRIALS = 1 << 26  # two sides of up to 8,192
_TRIALS_AT_ONCE = 1 << 17


def _is_arithmetic(node: Node) -> bool:
    return not node.shape and (node.has(Trait.POINTWISE) or node.op in (prims.POLYNOMIAL, prims.BRANCH, prims.SIZE))


def _steps(size: Node, through_sizes: bool = False) -> list[Node]:
    """The arithmetic behind a number. None of it, if there is much."""
    found, todo = dict[Node, None](), [size]
    while todo and len(found) <= _MOST_STEPS:
        node = todo.pop()
        if node not in found and _is_arithmetic(node) and (through_sizes or node.op is not prims.SIZE):
            found[node] = None
            todo += node.inputs
    return [] if todo else list(found)


def has_ratio(size: Node) -> bool:
    """Whether it passes through a float, or divides by a size."""
    return any(x.is_float or (x.op is prims.DIV and not x.inputs[1].is_constant) for x in _steps(size))


def may_cancel(size: Node) -> bool:
    """Whether it is a sum in which one term may fall as another rises, as a size and its padding do."""
    if size.op is not prims.POLYNOMIAL or sum(bool(factors) for _, factors in size.attrs["terms"]) < 2:
        return False
    steps = _steps(size)
    terms = (term for x in steps if x.op is prims.POLYNOMIAL for term in x.attrs["terms"])
    return any(x.op is prims.MOD for x in steps) or any(factor < 0 and atoms for factor, atoms in terms)


def _variables(number: Node) -> set[Node] | None:
    """The integers of small range that decide it, as early in the graph as there are any."""
    steps, found = set(_steps(number, through_sizes=True)), dict[Node, set[Node] | None]()

    def of(x: Node) -> set[Node] | None:
        is_small = not x.is_float and not x.shape and x.bounds[1] - x.bounds[0] < _MOST_TRIALS
        return found.get(x) or (set() if x.is_constant else {x} if is_small else None)

    for step in sorted(steps, key=lambda step: step.serial):
        parts = list(map(of, step.inputs))
        found[step] = None if None in parts else set().union(*filter(None, parts))
    return found.get(number)


def range_of(size: Node, facts: Mapping[Node, bool] | None = None) -> Range | None:
    """Where the `facts` hold and no NaN or infinity is made an int. None if there are too many values to try."""
    variables = _variables(size)
    if not variables or math.prod(x.bounds[1] - x.bounds[0] + 1 for x in variables) > _MOST_TRIALS:
        return None
    known = {fact: side for fact, side in (facts or {}).items() if (own := _variables(fact)) and own <= variables}
    ordered = sorted(variables, key=lambda x: x.serial)
    found: Range | None = current().analysed.get((size, *known.items()), lambda: _tried(size, known, ordered))
    return found


def _trials(variables: Sequence[Node]) -> Iterator[dict[Node, torch.Tensor]]:
    """Each variable has an axis of its own."""
    first, *others = (
        torch.arange(x.bounds[0], x.bounds[1] + 1).to(x.dtype).view(-1, *[1] * (len(variables) - 1 - axis))
        for axis, x in enumerate(variables)
    )
    for part in first.split(max(_TRIALS_AT_ONCE // math.prod(map(len, others)), 1)):
        yield dict(zip(variables, (part, *others), strict=True))


def _tried(size: Node, facts: Mapping[Node, bool], variables: Sequence[Node]) -> Range | None:
    steps, ends = order([size, *facts], set(variables)), list[int]()
    for values in _trials(variables):
        is_possible = torch.tensor(True)
        for step in steps:
            given = [values[x] for x in step.inputs]
            if step.op is prims.CAST and step.inputs[0].is_float and not step.is_float:
                is_possible = is_possible & given[0].isfinite()
            try:
                values[step] = _on_all_trials(step, given)
            except RuntimeError:  # an integer is divided by zero
                return None
        for fact, side in facts.items():
            is_possible = is_possible & (values[fact] == side)
        if (possible := values[size].masked_select(is_possible)).numel():
            ends += map(int, possible.aminmax())
    return (min(ends), max(ends)) if ends else None


def _on_all_trials(step: Node, given: Sequence[torch.Tensor]) -> torch.Tensor:
    if step.is_constant:
        return step.value
    if step.op is prims.POLYNOMIAL:
        terms = (math.prod((given[x] for x in atoms), start=factor) for factor, atoms in step.attrs["terms"])
        return torch.as_tensor(sum(terms))
    if step.op is prims.BRANCH:
        condition, then, otherwise = given
        return torch.where(condition, then, otherwise)
    return compute(step, (), given)
