"""Runs an operator that takes or gives complex numbers on their real and imaginary parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._torch import private
from stillgraph._torch.private import Operator, pytree
from stillgraph.exporters import lowering
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.dispatch import probes, writes
from stillgraph.exporters.from_torch.values.complex_tensor import TracedComplex
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Layout
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import Decline, broadcast_shape, expand_to
from stillgraph.exporters.lowering.complex_numbers import Parts, parts_of
from stillgraph.rewrites.ir import ops

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.dispatch.tracer import Tracer

aten: Any = torch.ops.aten

_MAKING = ("complex", "polar", "view_as_complex", "stft")
_FILLING = ("zeros", "ones", "empty", "full")
_VIEWS = set(
    """alias detach diagonal expand flatten narrow permute reshape select slice split split_with_sizes chunk squeeze t
    transpose unbind unflatten unfold unsqueeze view _unsafe_view""".split()
)
_ON_EACH_PART = set(
    """clone cumsum diag_embed flip gather index index_select masked_select mean neg reflection_pad1d reflection_pad2d
    repeat replication_pad1d replication_pad2d roll sum tril triu""".split()
)
_SHARING = ("_conj", "view_as_real", "contiguous")


@dataclass
class ComplexMemory:
    """Whether a capture traces new complex tensors. They stay real until the model writes data into one."""

    is_traced: bool = False


def _name(func: Operator) -> str:
    return str(private.schema(func).name.partition("::")[2])


def _is_complex(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype.is_complex
    return type(value) is complex or (type(value) is torch.dtype and value.is_complex)


def is_involved(func: Operator, leaves: Iterable[Any]) -> bool:
    name = _name(func)
    return (
        name in _MAKING
        or (name.startswith("fft_") and "shift" not in name and "freq" not in name)
        or any(map(_is_complex, leaves))
    )


def makes_memory(func: Operator, leaves: Iterable[Any]) -> bool:
    return _name(func).removeprefix("new_").removesuffix("_like") in _FILLING and any(map(_is_complex, leaves))


def _split(value: Any) -> Any:
    if type(value) is complex:
        return Parts(value.real, value.imag)
    if type(value) is TracedComplex:
        return value.parts
    if not isinstance(value, torch.Tensor) or not value.is_complex():
        return value
    with oracle.building():
        pairs = torch.view_as_real(value.resolve_conj())
    return Parts(pairs[..., 0], pairs[..., 1])


def _stored(tracer: Tracer, parts: Parts, layout: Layout) -> TracedComplex:
    with oracle.building():
        real, imag = tracer.real.node(parts.real), tracer.real.node(parts.imag)
        dtype, shape = torch.promote_types(real.dtype, imag.dtype), broadcast_shape([real.shape, imag.shape])
        pairs = ops.stack([expand_to(ops.cast(part, dtype), shape) for part in (real, imag)], len(shape))
        if isinstance(layout, tuple):
            layout = (*layout, len(shape)) if len(layout) == len(shape) else "unknown"
        whole = Traced.holding(pairs, parts.real.device, layout)
    return TracedComplex.of(*whole.unbind(-1))  # type: ignore[arg-type]


def _as_result(tracer: Tracer, result: Any, func: Operator, args: Any, kwargs: Any) -> Any:
    """In new memory, laid out as eager's is."""
    with oracle.building():
        answer = probes.ask(func, args, kwargs, tracer.real)
        if answer.always_raises:
            raise answer.exception()
        layout = answer.layouts[0] if answer.layouts else "unknown"
        if not isinstance(result, Parts):
            return Traced.holding(tracer.real.node(result), result.device, layout)
    return _stored(tracer, result, layout)


def _paired(tracer: Tracer, result: Any, source: Parts) -> Any:
    """Eager may give a view here, so that neither may be written to while both live."""
    with oracle.building():
        writes.pair_up(tracer, result.parts.real if type(result) is TracedComplex else result, source.real)
    return result


def _viewed(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = _split(args[0])
    with oracle.building():
        source = source.each(tracer.real.lift)

    def joined(real: Traced, imag: Traced) -> Any:
        if real is source.real:
            return args[0]
        if real.stands_for.memory is imag.stands_for.memory:
            return TracedComplex.of(real, imag)
        return _paired(tracer, _stored(tracer, Parts(real, imag), None), source)

    return pytree.tree_map(joined, *(func(part, *args[1:], **kwargs) for part in (source.real, source.imag)))


def _written(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    functional, outs = writes.functional_form(func), writes.out_names(func)
    if functional is None or len(outs) > 1 or torch.Tag.inplace_view in func.tags:
        raise Decline
    if _name(func) in ("fft_ihfft2", "fft_ihfftn"):
        raise Unsupported(
            "On one axis, eager leaves the `out` of this transform unwritten.", "Assign the result instead."
        )
    target = kwargs[outs[0]] if outs else args[0]
    if target.is_complex() and type(target) is not TracedComplex:
        if tracer.complex_memory.is_traced or not tracer.real.is_born(target):
            raise Unsupported(
                "This writes data into a complex tensor that did not depend on the data.",
                "Assign the result to a variable, or start from torch.zeros().",
            )
        tracer.complex_memory.is_traced = True
        raise Restart(Topic.OBJECTS, "the model writes data into a complex tensor")
    result = functional(*args, **{name: value for name, value in kwargs.items() if name not in outs})
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if outs and result.shape != target.shape:
        raise Unsupported("This `out` tensor has other sizes than the result.", "Assign the result instead.")
    if not target.is_complex():
        return target.copy_(result)
    given = parts_of(_split(result))
    target.parts.real.copy_(given.real)
    target.parts.imag.copy_(given.imag)
    return target


def _by_rule(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name(func)
    if private.schema(func).is_mutable:
        return _written(tracer, func, args, kwargs)
    if name in _VIEWS and func is not aten.view.dtype:
        return _viewed(tracer, func, args, kwargs)
    if name in ("real", "imag"):
        return aten.alias.default(getattr(_split(args[0]), name))
    if name == "view_as_complex":
        _as_result(tracer, args[0], func, args, kwargs)  # for eager's errors
        return TracedComplex.of(*args[0].unbind(-1))
    given, named = pytree.tree_map(_split, (args, kwargs))
    if name == "contiguous":
        return _paired(tracer, _as_result(tracer, given[0], func, args, kwargs), given[0])
    if name in _ON_EACH_PART and isinstance(given[0], Parts) and not kwargs.get("dtype"):
        return _as_result(tracer, given[0].each(lambda part: func(part, *args[1:], **kwargs)), func, args, kwargs)
    for rule in lowering.rules_for(func, "complex"):
        result = _as_result(tracer, rule.on_tensors(func, given, named), func, args, kwargs)
        return _paired(tracer, result, given[0]) if name in _SHARING else result
    raise Decline


def call(tracer: Tracer, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with tracer.composing():
        with contextlib.suppress(Decline):
            return _by_rule(tracer, func, args, kwargs)
        if private.is_composite(func):
            return private.decompositions(func)[0](*args, **kwargs)
    raise Unsupported(
        f"The operator {func.name()} has no rule for complex numbers.",
        "Write it on the parts, `real` and `imag`, or replace the function with a hook.",
    )
