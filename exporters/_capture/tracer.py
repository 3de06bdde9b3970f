"""Turns each torch operator that the model calls into nodes.

In order of preference: run it for real if no input depends on the data; use our lowering; use
torch's decomposition; hand it to torch's ONNX exporter, if all its sizes are fixed; refuse.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stillgraph._errors import first_line
from stillgraph.exporters import _lowering as lowering
from stillgraph.exporters import _torch_private as private
from stillgraph.exporters._capture import numbers, oracle, subscripts, views
from stillgraph.exporters._capture.memory import RealTensors
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.exporters._lowering.common import Decline, Number, expand_to
from stillgraph.exporters._lowering.foreign import foreign
from stillgraph.exporters._lowering.registry import Lowering
from stillgraph.exporters._torch_private import Operator, pytree
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, as_size
from stillgraph.rewrites._sites import Unsupported

aten: Any = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_PYTHON_METHODS = set("tolist numpy item __array__ __int__ __float__ __index__ __iter__ __deepcopy__".split())
_KEEPS_LAYOUT = ("conv", "batch_norm", "pool", "upsample", "clone", "_to_copy", "_like", "where")
_CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}
_MAY_BE_RANDOM = ("dropout", "attention", "lstm", "gru", "rnn", "rrelu")


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _leaves(value)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        else:
            yield value


class Tracer(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.real = RealTensors()
        self.refusal: Unsupported | None = None  # kept, in case a bare `except` swallows it

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = _TRACER.set(self)
        try:
            with torch.no_grad(), private.whole_operators(), _PythonMethods(self), self:
                yield
        finally:
            _TRACER.reset(token)

    def depends_on_data(self, values: Any) -> bool:
        return any(
            self.real.is_traced(value) if isinstance(value, torch.Tensor) else isinstance(value, numbers.SYMBOLIC)
            for value in _leaves(values)
        )

    def __torch_dispatch__(self, func: Operator, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Unsupported as refusal:
            self.refusal = refusal
            raise
        except (
            TypeError,
            AttributeError,
            KeyError,
            AssertionError,
        ) as error:  # ours, not what eager would raise
            self.refusal = Unsupported(
                f"The operator {func.name()} has no rule for these arguments ({first_line(error)})."
            )
            raise self.refusal from error

    def _call(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        schema, name = private.schema(func), func.name()
        if torch.Tag.nondeterministic_seeded in func.tags and not any(part in name for part in _MAY_BE_RANDOM):
            raise Unsupported(
                f"{name} draws random numbers, so no file can equal eager.",
                "Pass the noise as an input, or replace the function with a hook.",
            )
        written = [
            kwargs.get(argument.name, args[place] if place < len(args) else None)
            for place, argument in enumerate(schema.arguments if schema.is_mutable else ())
            if argument.alias_info and argument.alias_info.is_write
        ]
        if not self.depends_on_data((args, list(kwargs.values()))) and all(
            self.real.is_born(tensor) or torch.Tag.inplace_view in func.tags
            for tensor in _leaves(written)
            if tensor is not None
        ):
            result = func(*args, **kwargs)
            source = args[0] if args and isinstance(args[0], torch.Tensor) and "lift_fresh" not in name else None
            self.real.note(result, source, lambda base: self._again(func, (base, *args[1:]), kwargs))
            return result
        with oracle.building():
            for rule in lowering.rules_for(func):
                with contextlib.suppress(Decline):
                    return self._lowered(rule, func, args, kwargs)
        if written and (result := self._in_place(func, args, kwargs)) is not NotImplemented:
            return result
        return self._decomposed(func, args, kwargs)

    def _again(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        with private.traced_again():
            return self._call(func, args, kwargs)

    def argument(self, value: Any, is_size: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return self.real.node(value)
        if isinstance(value, (list, tuple)):
            return [self.argument(item, is_size) for item in value]
        if isinstance(value, numbers.SYMBOLIC):
            node = numbers.value_of(value)
            return node.value.item() if node.is_constant else as_size(node) if is_size else Number(node)
        return value

    def _lowered(self, rule: Lowering, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        given = rule.bind(func, args, kwargs)
        base = self.real.lift(args[0]) if rule.is_view else None
        values = {
            name: base.chain if base is not None and name == "x" else self.argument(value, is_size)
            for name, (value, is_size) in given.items()
        }
        result = rule.function(**values)
        if base is not None:
            return pytree.tree_map(lambda chain: self._view(base, chain, func, kwargs, args[0]), result)
        tensors = [value for value in _leaves(args) if isinstance(value, torch.Tensor)]
        device = kwargs.get("device") or next((t.device for t in tensors if t.dim()), None)
        device = torch.device(device or (tensors[0].device if tensors else "cpu"))

        def wrap(value: Any) -> Any:
            if isinstance(value, Node):
                return Traced.holding(value, device, self._layout(func, value, tensors, kwargs))
            return numbers.number_of(value.node) if isinstance(value, Number) else value

        return type(result)(map(wrap, result)) if isinstance(result, (list, tuple)) else wrap(result)

    def _layout(self, func: Operator, value: Node, tensors: list[torch.Tensor], kwargs: Kwargs) -> Any:
        """Eager's order of axes in memory, which decides whether a later `reshape` is a copy."""
        wanted = kwargs.get("memory_format")
        if wanted not in (None, torch.preserve_format):
            return _CHANNELS_LAST.get(wanted)
        if value.rank > 1 and (torch.Tag.pointwise in func.tags or any(p in func.name() for p in _KEEPS_LAYOUT)):
            for tensor in tensors:
                if tensor.dim() == value.rank:
                    layout = self.real.layout(tensor)
                    inherits = torch.Tag.pointwise in func.tags or "_like" in func.name() or "copy" in func.name()
                    return layout if inherits or layout in _CHANNELS_LAST.values() else None
        return None

    def _view(self, base: Traced, chain: Node, func: Operator, kwargs: Kwargs, original: torch.Tensor) -> Any:
        """A view of `base`, or the copy that eager would make instead."""
        name, wanted = private.schema(func).name, kwargs.get("memory_format") or torch.contiguous_format
        may_copy = name in ("aten::reshape", "aten::flatten", "aten::contiguous")
        if may_copy and (wanted != torch.contiguous_format or not views.is_plain(base.chain, base.memory)):
            shadow = views.shadow(base.chain, base.memory)
            if name == "aten::contiguous":
                copies = not shadow.is_contiguous(memory_format=wanted)
            else:
                copies = views.viewed_as(shadow, views.stand_in(chain.shape)) is None
            if copies:
                copy = Traced.holding(views.read(chain, base.memory.value), base.device, _CHANNELS_LAST.get(wanted))
                for size in base.chain.shape:
                    if isinstance(size, Node):
                        copy.memory.twins.append((weakref.ref(base.memory), sizes.equal(size, 1)))
                        base.memory.twins.append((weakref.ref(copy.memory), sizes.equal(size, 1)))
                return copy
        return original if name == "aten::contiguous" else Traced.over(base.memory, chain, base.device)

    def _in_place(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        schema = private.schema(func)
        namespace, name = schema.name.split("::")
        outs = [argument.name for argument in schema.arguments if argument.is_out]
        packet = getattr(getattr(torch.ops, namespace), name if outs else name[:-1], None)
        if packet is None or not (outs or name.endswith("_")):
            return NotImplemented
        functional = packet if outs else getattr(packet, private.overload_name(func), packet)
        with self:
            result = functional(*args, **{key: value for key, value in kwargs.items() if key not in outs})
        targets = [kwargs[key] for key in outs] or [args[0]]
        with oracle.building():
            if torch.Tag.inplace_view in func.tags:
                if not isinstance(args[0], Traced):
                    raise Unsupported(f"{func.name()} on this tensor has no rule.", f"Use {name[:-1]} instead.")
                private.adopt_sizes(args[0], result)
                args[0].chain, args[0]._read = result.chain, None
                return args[0]
            for target, source in zip(targets, pytree.tree_leaves(result), strict=True):
                value, traced = self.real.node(source), self.real.lift(target)
                traced.memory.write(traced.chain, expand_to(ops.cast(value, traced.dtype), traced.chain.shape))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _decomposed(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = [value for value in _leaves((args, list(kwargs.values()))) if isinstance(value, Traced)]
        is_fixed = all(tensor.chain.is_static for tensor in tensors) and not any(
            isinstance(value, numbers.SYMBOLIC) for value in _leaves(args)
        )
        failure: BaseException | None = None
        for decomposition in [] if is_fixed and lowering.has_native_form(func) else private.decompositions(func):
            try:
                with self:
                    result = decomposition(*args, **kwargs)
                if result is not NotImplemented:
                    self.refusal = None
                    return result
            except (Exception, Unsupported) as error:
                failure = failure or error
        if is_fixed and not private.schema(func).is_mutable:
            with oracle.building(), contextlib.suppress(Decline):
                nodes = foreign(
                    func, self.argument(args, False), {k: self.argument(v, False) for k, v in kwargs.items()}
                )
                self.refusal = None
                device = tensors[0].device if tensors else torch.device("cpu")
                return pytree.tree_map_only(Node, lambda node: Traced.holding(node, device), nodes)
        if isinstance(failure, Unsupported) or (is_fixed and isinstance(failure, (RuntimeError, IndexError))):
            raise failure
        where = "" if is_fixed else " on a data-dependent axis"
        cause = f" ({first_line(failure)})" if failure else ""
        raise Unsupported(f"The operator {func.name()} has no rule{where}{cause}.")


_TRACER: ContextVar[Tracer] = ContextVar("stillgraph tracer")


def on_nodes(function: Callable[..., Node | None], first: torch.Tensor, *args: Any) -> Any:
    """For our own hooks: calls a builder of nodes on tensors."""
    with oracle.building():
        result = function(*_TRACER.get().argument([first, *args], is_size=False))
        return result and Traced.holding(result, first.device)


class _PythonMethods(TorchFunctionMode):
    """Catches what never reaches the dispatcher: subscripts, `torch.tensor`, `tolist` and the like."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        name, kwargs, tracer = getattr(func, "__name__", ""), kwargs or {}, self._tracer
        if name in ("__getitem__", "__setitem__") and tracer.depends_on_data(args):
            return subscripts.get(*args) if name == "__getitem__" else subscripts.put(*args)
        if name in _PYTHON_METHODS and tracer.depends_on_data(args[:1]):
            with oracle.building():
                traced = tracer.real.lift(args[0])
            return getattr(traced, name)(*args[1:], **kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and args:
            data = args[-1] if name == "new_tensor" else args[0]
            if not isinstance(data, torch.Tensor) and tracer.depends_on_data([data]):
                return subscripts.tensor_from(
                    data, kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None)
                )
        if func is torch.numel and isinstance(args[0], Traced):
            return args[0].numel()
        return func(*args, **kwargs)
