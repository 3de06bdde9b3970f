"""The graph: immutable nodes of a few primitive operators, whose sizes may be nodes themselves.

Equal nodes are one object, so common work is shared and `is` tells that two sizes are equal.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import infer
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.node import Node as Node
from stillgraph.rewrites.ir.node import Shape as Shape
from stillgraph.rewrites.ir.node import Size as Size
from stillgraph.rewrites.ir.primitives.record import Primitive

# Constants up to this many elements are stored whole; larger ones are not made by folding.
SMALL = 4096


@dataclass
class Workspace:
    """The nodes of one export, and where new ones come from."""

    line: SourceLine = NOWHERE
    built: list[Node] = field(default_factory=list)  # every request, also for a node that existed
    nodes: dict[tuple[Any, ...], Node] = field(default_factory=dict)
    constants: dict[tuple[Any, ...], list[Node]] = field(default_factory=dict)
    constant_bytes: int = 0
    is_at_most: dict[tuple[Size, Size], bool] = field(default_factory=dict)  # what `sizes.at_most` has found
    analysed: Memo = field(default_factory=Memo)  # what analyses have found of nodes
    check_time: Callable[[], None] = lambda: None  # all long work asks for nodes, so it can be stopped there


_CURRENT: ContextVar[Workspace] = scoped.variable("workspace")  # so that builders need no argument for it
_SERIALS = itertools.count()


def current() -> Workspace:
    return _CURRENT.get()


def has_workspace() -> bool:
    return _CURRENT.get(None) is not None


def workspace() -> contextlib.AbstractContextManager[Workspace]:
    return scoped.value(_CURRENT, Workspace())


@contextlib.contextmanager
def at(line: SourceLine) -> Iterator[None]:
    """Nodes that are first built inside come from this line."""
    space = current()
    outer, space.line = space.line, line
    try:
        yield
    finally:
        space.line = outer


def _new(op: Primitive, inputs: tuple[Node, ...], shape: Shape, dtype: torch.dtype, attrs: dict[str, Any]) -> Node:
    node = Node()
    node.op, node.inputs, node.shape, node.dtype, node.attrs = op, inputs, shape, dtype, attrs
    node.needs = inputs + tuple([size for size in shape if isinstance(size, Node)])
    node.line, node.serial = current().line, next(_SERIALS)
    return node


def as_size(size: Size) -> Size:
    """A size that can have one value only is that number."""
    return size.bounds[0] if isinstance(size, Node) and size.bounds[0] == size.bounds[1] else size


def make(op: Primitive, inputs: Sequence[Node], shape: Iterable[Size], dtype: torch.dtype, **attrs: Any) -> Node:
    """The node with these parts, or a constant where its value is known."""
    space = current()
    space.check_time()
    inputs, shape = tuple(inputs), tuple([as_size(size) for size in shape])
    key = (op, inputs, shape, dtype, tuple(attrs.items()))
    node = space.nodes.get(key)
    if node is None:
        node = space.nodes[key] = _folded(_new(op, inputs, shape, dtype, attrs))
    space.built.append(node)
    return node


def _folded(node: Node) -> Node:
    if not node.is_float:
        node.bounds = infer(node)
    if node.op.kernel is None or not node.op.is_foldable or not node.is_static:
        return node
    count = math.prod(node.dims)
    if count == 0:
        return constant(torch.empty(node.dims, dtype=node.dtype))
    if not node.is_float and node.bounds[0] == node.bounds[1] and count <= SMALL:
        return constant(torch.full(node.dims, node.bounds[0], dtype=node.dtype))
    if node.inputs and all(x.is_constant or (x.op is prims.IOTA and x.is_static) for x in node.inputs):
        given = sum(x.value.numel() for x in node.inputs if x.is_constant)
        if count <= max(given, SMALL):
            values = [x.value if x.is_constant else torch.arange(x.dims[0]) for x in node.inputs]
            # An index may be out of range on a path where a check has failed: leave that node be.
            with contextlib.suppress(RuntimeError, IndexError):
                return constant(compute(node, node.dims, values).reshape(node.dims))
    return node


def compute(node: Node, shape: Sequence[int], values: Sequence[torch.Tensor]) -> torch.Tensor:
    assert node.op.kernel is not None
    return node.op.kernel(list(shape), *values, **node.attrs).to(node.dtype)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(same_width[tensor.element_size()])


def constant(value: torch.Tensor) -> Node:
    """A node for `value`, which nobody may change afterwards."""
    value = value.detach().cpu()
    shape, bits = tuple(value.shape), _bits(value)
    if value.numel() > SMALL:
        if 0 in value.stride():
            core = value[tuple(slice(1) if step == 0 else slice(None) for step in value.stride())]
            if core.numel() < value.numel():
                return make(prims.EXPAND, [constant(core)], shape, value.dtype)
        first = (0,) * value.dim()
        if bits[first] == bits[(-1,) * value.dim()] and bool((bits == bits[first]).all()):
            return make(prims.EXPAND, [constant(value[first].clone())], shape, value.dtype)
    few = bits if value.numel() <= 16 else bits.take(torch.arange(16) * (value.numel() - 1) // 15)
    alike = current().constants.setdefault((value.dtype, shape, *few.flatten().tolist()), [])
    for node in alike:
        shared = node.value.data_ptr() == value.data_ptr() and node.value.stride() == value.stride()
        if value.numel() <= 16 or shared or torch.equal(_bits(node.value), bits):
            return node
    node = _new(prims.CONSTANT, (), shape, value.dtype, {})
    node.value = value
    if not node.is_float:
        node.bounds = (int(value.numpy().min()), int(value.numpy().max())) if value.numel() else (0, 0)
    alike.append(node)
    current().constant_bytes += value.nbytes
    return node


def scalar(value: float, dtype: torch.dtype) -> Node:
    known = current().nodes
    key = ("scalar", repr(value), dtype)
    if key not in known:
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        known[key] = constant(exact.to(dtype))
    return known[key]


def order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """All that `roots` need, short of `known` nodes, each after what it needs itself."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack.extend([(need, False) for need in reversed(node.needs)])
    return list(done)


def remake(node: Node, inputs: Sequence[Node], shape: Iterable[Size]) -> Node:
    """`node`'s operator on other inputs and sizes."""
    if node.op in (prims.CONSTANT, prims.INPUT):
        return node
    return make(node.op, inputs, shape, node.dtype, **node.attrs)


def rebuilt(node: Node, new: Mapping[Node, Node]) -> Node:
    """`node`'s operator on what has taken the place of its inputs and sizes."""
    if tuple([new[need] for need in node.needs]) == node.needs:
        current().built.append(node)
        return node
    shape = [new[size] if isinstance(size, Node) else size for size in node.shape]
    return remake(node, [new[x] for x in node.inputs], shape)


def transform(
    roots: Iterable[Node],
    replace: Callable[[Node], Node] = lambda node: node,
    given: Mapping[Node, Node] | None = None,
) -> dict[Node, Node]:
    """Rebuild a graph from its inputs on. Returns the new node for each old one."""
    new, space = dict(given or {}), current()
    with at(space.line):
        for node in order(roots, new):
            space.line = node.line
            new[node] = replace(rebuilt(node, new))
    return new


def users(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {}
    for node in order(roots):
        found[node] = []
        for need in node.needs:
            found[need].append(node)
    return found
