"""Arithmetic on sizes, in a normal form: `(n * 6) // 2` and `n + 2 * n` are the same node."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, current, make, remake, scalar
from stillgraph.rewrites.ir.primitives.record import Primitive

Terms = dict[tuple[Node, ...], int]  # a product of nodes, and its coefficient
_ARITHMETIC = (prims.POLYNOMIAL, prims.MINIMUM, prims.MAXIMUM, prims.DIV, prims.MOD, prims.WHERE, prims.BRANCH)
_DEEPEST_CAP = 12  # steps; a counter of a loop has one for each turn


def node(size: Size) -> Node:
    return scalar(size, torch.int64) if isinstance(size, int) else size


def low(size: Size) -> int:
    return bounds.of(size)[0]


def high(size: Size) -> int:
    return bounds.of(size)[1]


def terms_of(size: Size) -> Terms:
    size = as_size(size)
    if isinstance(size, int):
        return {(): size} if size else {}
    if size.op is not prims.POLYNOMIAL:
        return {(size,): 1}
    return {tuple(size.inputs[i] for i in factors): c for c, factors in size.attrs["terms"]}


def _from_terms(terms: Terms) -> Size:
    terms = {factors: c for factors, c in terms.items() if c}
    atoms = sorted({atom for factors in terms for atom in factors}, key=lambda atom: atom.serial)
    if not atoms:
        return terms.get((), 0)
    if terms == {(atoms[0],): 1}:
        return atoms[0]
    place = {atom: index for index, atom in enumerate(atoms)}
    listed = [(c, tuple(sorted(place[atom] for atom in factors))) for factors, c in terms.items()]
    listed.sort(key=lambda term: term[1])
    return as_size(make(prims.POLYNOMIAL, atoms, (), torch.int64, terms=tuple(listed)))


def _plus(a: Terms, b: Terms, times: int = 1) -> Terms:
    result = dict(a)
    for factors, c in b.items():
        factors = tuple(sorted(factors, key=lambda atom: atom.serial))
        result[factors] = result.get(factors, 0) + times * c
    return {factors: c for factors, c in result.items() if c}


def total(sizes: Iterable[Size]) -> Size:
    return _from_terms(functools.reduce(_plus, map(terms_of, sizes), {}))


def add(a: Size, b: Size) -> Size:
    return a + b if isinstance(a, int) and isinstance(b, int) else total([a, b])


def sub(a: Size, b: Size) -> Size:
    return add(a, mul(b, -1))


def mul(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    result: Terms = {}
    for left, c in terms_of(a).items():
        result = _plus(result, {left + right: d for right, d in terms_of(b).items()}, c)
    return _from_terms(result)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = mul(result, size)
    return result


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, where the form of both shows that nothing remains."""
    top, bottom = terms_of(a), terms_of(b)
    if not bottom:
        return None
    if not top:
        return 0
    lead = max(bottom, key=len)
    quotient: Terms = {}
    for factors, c in top.items():
        rest = list(factors)
        if all(rest.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                rest.remove(atom)
            quotient[tuple(rest)] = c // bottom[lead]
    found = _from_terms(quotient)
    return found if mul(found, b) == a else None


def _binary(op: Primitive, a: Size, b: Size) -> Size:
    return as_size(make(op, [node(a), node(b)], (), torch.int64))


def floor_div(a: Size, b: Size) -> Size:
    """Python's `a // b`. Whoever divides by what may be zero adds the check."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if low(b) >= 0:
        b = maximum(b, 1)
    if isinstance(b, int) and -bounds.UNBOUNDED < low(a) < 0 < b:  # shifted up, it keeps its bounds
        shift = -(low(a) // b)
        return sub(_binary(prims.DIV, add(a, shift * b), b), shift)
    return _binary(prims.DIV, a if low(a) >= 0 and low(b) > 0 else sub(a, mod(a, b)), b)


def mod(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return 0 if exact_quotient(a, b) is not None else _binary(prims.MOD, a, maximum(b, 1) if low(b) >= 0 else b)


def _ordered(a: Size, b: Size) -> list[Size]:
    return sorted([a, b], key=lambda size: size.serial if isinstance(size, Node) else float("inf"))


def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _binary(prims.MINIMUM, *_ordered(a, b))


def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else _binary(prims.MAXIMUM, *_ordered(a, b))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is proven."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    found = current().is_at_most
    if (a, b) not in found:
        found[a, b] = high(a) <= low(b) or _is_nonnegative(_plus(terms_of(b), terms_of(a), -1), depth=4)
    return found[a, b]


def _is_nonnegative(terms: Terms, depth: int) -> bool:
    if bounds.of_terms((c, [atom.bounds for atom in factors]) for factors, c in terms.items())[0] >= 0:
        return True
    if depth == 0 or len(terms) > 4:
        return False
    for factors, c in terms.items():
        if len(factors) != 1:
            continue
        atom, rest = factors[0], _plus(terms, {factors: c}, -1)
        either, both = (prims.MINIMUM, prims.MAXIMUM) if c < 0 else (prims.MAXIMUM, prims.MINIMUM)
        stand_ins: tuple[Size, ...] = atom.inputs if atom.op in (either, both) else ()
        if c < 0 and atom.op in (prims.COUNT, prims.NMS_COUNT):
            stand_ins = (atom.inputs[0].shape[0],)
        holds = (_is_nonnegative(_plus(rest, terms_of(size), c), depth - 1) for size in stand_ins)
        if all(holds) if atom.op is both else any(holds):
            return True
    return False


def _truth(value: bool) -> Node:
    return scalar(value, torch.bool)


def less_equal(a: Size, b: Size) -> Node:
    if at_most(a, b) or at_most(add(b, 1), a):
        return _truth(at_most(a, b))
    return make(prims.LE, [node(a), node(b)], (), torch.bool)


def less(a: Size, b: Size) -> Node:
    return less_equal(add(a, 1), b) if isinstance(a, int) else less_equal(a, sub(b, 1))


def equal(a: Size, b: Size) -> Node:
    if a == b or at_most(add(a, 1), b) or at_most(add(b, 1), a):
        return _truth(a == b)
    return make(prims.EQ, [node(size) for size in _ordered(a, b)], (), torch.bool)


def as_range(condition: Node) -> tuple[Node, int, int]:
    """A condition as "this integer lies between these numbers"."""
    if condition.op in (prims.EQ, prims.LE, prims.LT) and not condition.inputs[0].is_float:
        (a, b), gap = condition.inputs, int(condition.op is prims.LT)
        if b.is_constant:
            return a, b.bounds[0] if condition.op is prims.EQ else a.bounds[0], b.bounds[0] - gap
        if a.is_constant:
            return b, a.bounds[0] + gap, a.bounds[0] if condition.op is prims.EQ else b.bounds[1]
    return condition, 1, 1


def ceiling(condition: Node, side: bool) -> tuple[Node, int] | None:
    """A size that this side of a condition keeps well below its own bound, and the most that it can be there.

    A shortcut for a single entry or for none does not count, since it is best computed along with the other side.
    """
    subject, least, most = as_range(condition)
    most = most if side else least - 1 if most >= subject.bounds[1] else subject.bounds[1]
    is_worthwhile = subject.dtype == torch.int64 and max(subject.bounds[0], 1) < most <= subject.bounds[1] * 3 // 4
    return (subject, most) if is_worthwhile else None


def capped(size: Size, subject: Node, most: int, depth: int = _DEEPEST_CAP) -> Size:
    """`size`, in a form that has the bounds that it has where `subject` is at most `most`."""
    if size is subject:
        return minimum(size, most)
    if isinstance(size, int) or not depth or size.shape or size.dtype != torch.int64 or size.op not in _ARITHMETIC:
        return size
    if size.op is prims.MINIMUM and subject in size.inputs and high(size) <= most:
        return size

    def rebuilt() -> Size:
        return as_size(
            remake(
                size,
                [node(capped(x, subject, most, depth - 1)) if x.dtype == size.dtype else x for x in size.inputs],
                (),
            )
        )

    found: Size = current().analysed.get((capped, size, subject, most, depth), rebuilt)
    return found


def _on_side(condition: Node, side: bool, size: Size) -> Size:
    found = ceiling(condition, side)
    return capped(size, *found) if found else size


def choose(condition: Node, a: Size, b: Size, op: Primitive = prims.WHERE) -> Size:
    if a == b or condition.is_constant:
        return a if a == b or condition.value else b
    a, b = _on_side(condition, True, a), _on_side(condition, False, b)
    return as_size(make(op, [condition, node(a), node(b)], (), torch.int64))
