"""Operators that write in place, and those that give a view or a copy as the layout decides."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._torch import private
from stillgraph._torch.private import Operator, pytree
from stillgraph.exporters.from_torch.values import layouts, sharing, views
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import View
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import broadcast_shape, expand_to, is_nan
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, scalar

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.dispatch.tracer import Tracer

aten: Any = torch.ops.aten

_MAY_COPY = ("reshape", "flatten", "contiguous")
_RETURN_THEIR_ARGUMENT = ("contiguous", "flatten", "positive", "resolve_conj", "resolve_neg", "lift_fresh", "dropout")


def view_or_copy(base: View, chain: Node, func: Operator, kwargs: dict[str, Any], original: torch.Tensor) -> Any:
    """A view of `base`, or the copy that eager would make instead."""
    name = private.schema(func).name.partition("::")[2]
    wanted = kwargs.get("memory_format") or torch.contiguous_format
    if wanted != torch.contiguous_format or not views.is_plain(base.chain, base.memory):
        is_fixed = base.chain.is_static and base.memory.value.is_static
        if name == "view" and is_fixed and layouts.reshape_copies(base, chain.shape):
            raise RuntimeError("view size is not compatible with input tensor's size and stride")
        if name in _MAY_COPY and (copies := _copies(name, base, chain, wanted)) is not False:
            copy = Traced.holding(
                views.read(chain, base.memory.current()), original.device, layouts.CHANNELS_LAST.get(wanted)
            )
            conditions = [sizes.equal(size, 1) for size in base.chain.shape if isinstance(size, Node)]
            for shared in conditions if copies else [scalar(True, torch.bool)]:
                base.memory.pair_with(copy.stands_for.memory, shared)
            return copy
    if name.endswith(_RETURN_THEIR_ARGUMENT) and chain is base.chain:
        return original
    return Traced.over(base.memory, chain, original.device)


def broadcast_views(tracer: Tracer, tensors: Sequence[torch.Tensor]) -> list[Traced]:
    bases = [tracer.real.lift(tensor).stands_for for tensor in tensors]
    shape = broadcast_shape([base.chain.shape for base in bases])
    return [
        Traced.over(base.memory, expand_to(base.chain, shape), x.device) for base, x in zip(bases, tensors, strict=True)
    ]


def pair_up(tracer: Tracer, results: Any, arguments: Any) -> None:
    """Eager gave a view of an argument, and the lowering a copy. That is the same as long as neither is written to."""
    made, given = (
        [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in (results, arguments)
    )
    for result, argument in itertools.product(made, given):
        tracer.real.lift(argument).stands_for.memory.pair_with(
            tracer.real.lift(result).stands_for.memory, scalar(True, torch.bool)
        )


def _copies(name: str, base: View, chain: Node, wanted: torch.memory_format) -> bool | None:
    if name != "contiguous":
        return chain is not base.chain and layouts.reshape_copies(base, chain.shape)
    return None if base.memory.layout == "unknown" else not layouts.shadow(base).is_contiguous(memory_format=wanted)


def out_names(func: Operator) -> list[str]:
    return [argument.name for argument in private.schema(func).arguments if argument.is_out]


def _parameters(func: Operator) -> list[tuple[str, bool]]:
    return [(str(x.type), x.kwarg_only) for x in private.schema(func).arguments if not x.is_out]


@functools.cache
def functional_form(func: Operator) -> Any:
    """The overload that takes the same and writes nothing. Else its whole family, in which torch then chooses."""
    namespace, own = private.schema(func).name.split("::")
    name = own.replace("__i", "__", 1) if own.startswith("__i") else own if out_names(func) else own.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None or (name == own and not out_names(func)):
        return None
    forms = [getattr(packet, overload) for overload in packet.overloads()]
    pure = (form for form in forms if not private.schema(form).is_mutable)
    return next((form for form in pure if _parameters(form) == _parameters(func)), packet)


def in_place(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the operator's functional form, and writes its result."""
    name, outs = private.schema(func).name.partition("::")[2], out_names(func)
    if name in ("set_", "resize_", "resize_as_"):
        return _moved(tracer, name, *args)
    if (functional := functional_form(func)) is None:
        return NotImplemented
    inputs = args, {key: value for key, value in kwargs.items() if key not in outs}
    with tracer:
        result = functional(*inputs[0], **inputs[1])
    targets = pytree.tree_leaves([kwargs[key] for key in outs]) or [args[0]]
    with oracle.building():
        if torch.Tag.inplace_view in func.tags:
            if not isinstance(args[0], Traced):
                func(*args, **kwargs)  # its own sizes are those that the model sees
                tracer.note_moved(args[0])
            tracer.real.rebind(args[0], result)
            return args[0]
    read = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    written = stored(tracer, targets, pytree.tree_leaves(result), read, is_out=bool(outs))
    return written if private.schema(func).returns else None


def stored(tracer: Tracer, targets: list[Any], sources: list[Any], read: list[torch.Tensor], is_out: bool) -> Any:
    """Writes each result. `read` is what the operator reads meanwhile."""
    with oracle.building():
        for target, source in zip(targets, sources, strict=True):
            if not torch.can_cast(source.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {source.dtype} can't be cast to the desired output type {target.dtype}"
                )
            if is_out and _is_resized(tracer, target, source):
                continue
            _write(tracer, target, tracer.real.node(source), [tensor for tensor in read if tensor is not target])
    return targets[0] if len(targets) == 1 else tuple(targets)


def _is_resized(tracer: Tracer, target: torch.Tensor, source: torch.Tensor) -> bool:
    """Eager gives an `out` tensor the result's sizes."""
    have, value = tracer.real.node(target).shape, ops.cast(tracer.real.node(source), target.dtype)
    if 0 in have and have != value.shape:
        tracer.real.rebind(target, Traced.holding(value, target.device))
        return True
    if len(have) != value.rank:
        raise Unsupported("This `out` tensor has other sizes than the result.", "Assign the result instead.")
    for own, size in zip(have, value.shape, strict=True):
        oracle.require(sizes.equal(own, size), "an `out` tensor has other sizes than the result", kind="range")
    return False


def _moved(tracer: Tracer, name: str, tensor: torch.Tensor, other: Any = None, *rest: Any) -> torch.Tensor:
    if name == "set_" and isinstance(other, torch.Tensor) and not rest:
        source = other
    elif name == "set_":
        raise Unsupported("set_ has a rule only for a whole tensor.", "Assign the tensor to a variable instead.")
    else:
        shape = other.shape if name == "resize_as_" else other
        with tracer:
            is_kept = math.prod(shape) == tensor.numel() and tensor.is_contiguous()
            if not is_kept and tensor.numel() != 0:
                raise Unsupported(f"{name} changes the number of entries here.", "Slice or pad the tensor instead.")
            source = aten.view.default(tensor, shape) if is_kept else aten.new_zeros.default(tensor, shape)
    with oracle.building():
        tracer.real.rebind(tensor, tracer.real.lift(source))
    return tensor


def _write(tracer: Tracer, target: torch.Tensor, value: Node, read: list[torch.Tensor]) -> None:
    view = tracer.real.lift(target).stands_for
    if view.memory.mirror is not None and sharing.overlaps(view.memory.mirror, sharing.arrays_in_reach(tracer.heap)):
        raise Unsupported(
            "This writes to a tensor that shares its memory with a NumPy array, which would miss the write.",
            "Give the array or the tensor memory of its own, with copy() or clone().",
        )
    others = [tracer.real.lift(tensor).stands_for for tensor in read if tracer.real.is_traced(tensor)]
    at_risk = [
        (other, other.node)
        for other in others
        if other.memory is view.memory
        and other.chain is not view.chain
        and not views.are_apart(other.chain, view.chain)
    ]
    tracer.overwritten_choices += [view.memory.value] if view.memory.value.op is prims.BRANCH else []
    view.memory.write(view.chain, expand_to(ops.cast(value, target.dtype), view.chain.shape))
    for other, before in at_risk:  # eager raises, or its result depends on the order in which it writes
        same = ops.eq(before, other.node)
        same = ops.either(same, ops.both(is_nan(before), is_nan(other.node))) if before.is_float else same
        oracle.require(
            ops.invert(ops.any_of(ops.invert(same))), "an operator overwrites what it reads; clone() that", "range"
        )
