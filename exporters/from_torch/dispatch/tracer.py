"""Turns each torch operator that the model calls into nodes.

In order of preference: run it for real if no input depends on the data; use our lowering; use
torch's decomposition; hand it to torch's ONNX exporter, if all its sizes are fixed; refuse.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Refused, Unsupported
from stillgraph._heap.heap import Heap
from stillgraph._heap.watch import unwatched
from stillgraph._torch import private
from stillgraph._torch.draws import generator_state
from stillgraph._torch.private import Operator, pytree
from stillgraph.exporters import lowering
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.dispatch import complex_calls, kernels, noise, probes
from stillgraph.exporters.from_torch.dispatch.gradients import Gradients
from stillgraph.exporters.from_torch.dispatch.methods import TRUTH_TESTS, PythonMethods
from stillgraph.exporters.from_torch.dispatch.writes import broadcast_views, in_place, pair_up, view_or_copy
from stillgraph.exporters.from_torch.values import numbers, strides
from stillgraph.exporters.from_torch.values.complex_tensor import TracedComplex
from stillgraph.exporters.from_torch.values.memory import QUANTISED, RealTensors
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Layout
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import Decline, Number
from stillgraph.exporters.lowering.composing import TooLarge
from stillgraph.exporters.lowering.domains import add_domain_checks
from stillgraph.exporters.lowering.foreign import foreign
from stillgraph.exporters.lowering.registry import Lowering
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node, as_size

aten: Any = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_MAY_BE_RANDOM = ("dropout", "attention", "lstm", "gru", "rnn", "rrelu")
_OBSERVING = "fused_moving_avg_obs_fake_quant"  # it writes to its arguments, and its schema does not say so
_QUANTISED = ("quantized::", "_quantized::", "aten::quantize")
_WITHOUT_STATE = ("aten::", "prim::", "prims::", "profiler::", "torchvision::", *_QUANTISED)
_EAGER_ERRORS = (RuntimeError, IndexError, ValueError)
_OUR_ERRORS = (TypeError, AttributeError, KeyError, AssertionError)


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _leaves(value)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        else:
            yield value


class Tracer(private.TorchDispatchMode):
    """The dispatch mode under which one run of the model is made."""

    def __init__(self, heap: Heap, complex_memory: complex_calls.ComplexMemory, gradients: Gradients) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.real, self.heap, self.complex_memory = RealTensors(), heap, complex_memory
        self.gradients, self.writes = gradients, 0
        self.overwritten_choices: list[Node] = []  # values from joins, in whose memory the model has written
        self.on_unseen_change: Callable[[], None] = lambda: None
        self.modes: list[Any] = [PythonMethods(self), self]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with torch.no_grad(), private.whole_operators(), self.modes[0], self:
            yield

    @contextlib.contextmanager
    def composing(self) -> Iterator[None]:
        """For our own code on tensors, inside an operator."""
        with oracle.tracing_again(), self:
            yield

    def depends_on_data(self, values: Any) -> bool:
        return any(
            type(value) is TracedComplex or self.real.is_traced(value)
            if isinstance(value, torch.Tensor)
            else numbers.is_symbolic(value) or is_data_array(value)
            for value in _leaves(values)
        )

    def __torch_dispatch__(self, func: Operator, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        with unwatched(), entries.keeping_refusal():
            result = self._call(func, args, kwargs or {})
            self.writes += private.schema(func).is_mutable
            return (
                numbers.plain(result) if type(result) is numbers.DataBool and func in TRUTH_TESTS.values() else result
            )

    def call_directly(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Where the dispatcher would need a plain number, and so a path for each value: as a result or an argument."""
        with unwatched():
            return self._call(func, args, kwargs)

    def _call(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        schema, name = private.schema(func), func.name()
        if torch.Tag.nondeterministic_seeded in func.tags and not any(part in name for part in _MAY_BE_RANDOM):
            return noise.call(self, func, args, kwargs)
        leaves = list(_leaves((args, list(kwargs.values()))))
        written = [
            kwargs.get(argument.name, args[index] if index < len(args) else None)
            for index, argument in enumerate(schema.arguments if schema.is_mutable else ())
            if argument.alias_info and argument.alias_info.is_write
        ]
        if self._is_for_real(func, leaves, written):
            return self._for_real(func, args, kwargs)
        if name.startswith(_QUANTISED) and not lowering.rules_for(func):
            raise Unsupported(*QUANTISED)
        if kernels.is_custom(func) and not private.decompositions(func):
            scoped.get(kernels.Kernels).follow(func, args, kwargs)
        if func is aten.view.default and self.gradients.are_taken:  # autograd makes one of each `reshape`
            func = aten.reshape.default
        try:
            if complex_calls.is_involved(func, leaves):
                return complex_calls.call(self, func, args, kwargs)
            if any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in leaves):
                return self._on_sparse(func, args, kwargs)
            return self._traced(func, args, kwargs, bool(written))
        except _OUR_ERRORS as error:
            raise Unsupported(f"The operator {name} has no rule for these arguments.") from error
        except _EAGER_ERRORS as error:
            if written or any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in leaves):
                raise
            with oracle.building():
                answer = probes.ask(func, args, kwargs, self.real, in_doubt=True)
            if answer.error is None:
                entries.mark_unconfirmed(error)
                raise
            raise answer.exception() from error

    def _is_for_real(self, func: Operator, leaves: list[Any], written: list[Any]) -> bool:
        if self.depends_on_data(leaves) or _OBSERVING in func.name():
            return False
        if self.complex_memory.is_traced and complex_calls.makes_memory(func, leaves):
            return False
        return torch.Tag.inplace_view in func.tags or all(
            self.real.is_born(x) for x in _leaves(written) if x is not None
        )

    def _for_real(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        name = func.name()
        state = generator_state(_device(args, kwargs)) if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **kwargs)
        if not name.startswith(_WITHOUT_STATE):
            self.on_unseen_change()
        if state is not None and not torch.equal(state, generator_state(_device(args, kwargs))):
            raise Unsupported(f"{name} draws random numbers although the model is in eval mode.", "Turn it off there.")
        if torch.Tag.inplace_view in func.tags:
            self.note_moved(args[0])
        elif "empty" in name and result.layout == torch.strided and not result.is_quantized:
            result.zero_()  # every run must see the same
        source = args[0] if args and isinstance(args[0], torch.Tensor) and "lift_fresh" not in name else None
        self.real.note(result, source, lambda base: self._again(func, (base, *args[1:]), kwargs))
        return result

    def note_moved(self, tensor: torch.Tensor) -> None:
        self.real.note_moved(tensor)
        if tensor in self.heap:
            self.heap.look_again()

    def _traced(self, func: Operator, args: Args, kwargs: Kwargs, writes: bool) -> Any:
        with oracle.building():
            if func is aten.broadcast_tensors.default:
                return broadcast_views(self, args[0])
            if func is aten.as_strided.default:
                base = self.real.lift(args[0]).stands_for
                chain = strides.as_strided(base, *self.argument([*args[1:], *kwargs.values()], is_size=True))
                return Traced.over(base.memory, chain, args[0].device)
        for rule in lowering.rules_for(func):
            with contextlib.suppress(Decline), self.composing() if rule.is_composed else oracle.building():
                return (self._composed if rule.is_composed else self._lowered)(rule, func, args, kwargs)
        if writes and (result := in_place(self, func, args, kwargs)) is not NotImplemented:
            return result
        return self._decomposed(func, args, kwargs)

    def _composed(self, rule: Lowering, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        result = rule.on_tensors(func, args, kwargs)
        if private.schema(func).is_mutable:
            return result
        with oracle.building():
            answer = probes.ask(func, args, kwargs, self.real)
            if answer.always_raises:
                raise answer.exception()
            return self._in_new_memory(result, answer)

    def _on_sparse(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        for rule in lowering.rules_for(func, "sparse"):
            with contextlib.suppress(Decline), self.composing():
                result = rule.on_tensors(func, args, kwargs)
                with oracle.building():
                    return self._in_new_memory(result, probes.Answer())
        return self._traced(func, args, kwargs, private.schema(func).is_mutable)

    def _in_new_memory(self, result: Any, answer: probes.Answer) -> Any:
        indices = itertools.count()
        return pytree.tree_map_only(
            torch.Tensor, lambda x: _holding(self.real.node(x), x.device, answer.layout(next(indices))), result
        )

    def _again(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        with oracle.tracing_again():
            return self._call(func, args, kwargs)

    def argument(self, value: Any, is_size: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return self.real.node(value)
        if isinstance(value, (list, tuple)):
            return [self.argument(item, is_size) for item in value]
        if numbers.is_symbolic(value):
            node = numbers.value_of(value)
            return node.value.item() if node.is_constant else as_size(node) if is_size else Number(node)
        return value

    def _lowered(self, rule: Lowering, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        given = rule.bind(func, args, kwargs)
        base = self.real.lift(args[0]).stands_for if rule.is_view else None
        values = {
            name: base.chain if base is not None and name == "x" else self.argument(value, is_size)
            for name, (value, is_size) in given.items()
        }
        result = rule.function(**values)
        if base is not None:
            return pytree.tree_map(lambda chain: view_or_copy(base, chain, func, kwargs, args[0]), result)
        answer = probes.ask(func, args, kwargs, self.real)
        if answer.always_raises:
            raise answer.exception()
        wrapped = _wrapped(result, _device(args, kwargs), answer)
        if answer.shares_memory:
            pair_up(self, wrapped, (args, kwargs))
        return wrapped

    def _decomposed(self, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = [value for value in _leaves((args, list(kwargs.values()))) if isinstance(value, Traced)]
        is_fixed = all(tensor.stands_for.chain.is_static for tensor in tensors) and not any(
            map(numbers.is_symbolic, _leaves(args))
        )
        with oracle.building():
            add_domain_checks(func, lambda index, is_size=False: self.argument(args[index], is_size))
        failure: BaseException | None = None
        for decomposition in private.decompositions(func):
            try:
                with entries.forgiving(), self:
                    result = decomposition(*args, **kwargs)
                if result is not NotImplemented:
                    return result if private.is_composite(func) else self._as_from_kernel(result, func, args, kwargs)
            except (Refused, TooLarge):
                raise
            except (Exception, Unsupported) as error:
                failure = failure or error
        if is_fixed and not private.schema(func).is_mutable:
            with oracle.building(), contextlib.suppress(Decline):
                nodes = foreign(
                    func, self.argument(args, False), {k: self.argument(v, False) for k, v in kwargs.items()}
                )
                return _wrapped(nodes, _device(args, kwargs), probes.ask(func, args, kwargs, self.real))
        if isinstance(failure, Unsupported) or (is_fixed and isinstance(failure, (RuntimeError, IndexError))):
            raise failure
        where = "" if is_fixed else " on a data-dependent axis"
        raise Unsupported(f"The operator {func.name()} has no rule{where}.") from failure

    def _as_from_kernel(self, result: Any, func: Operator, args: Args, kwargs: Kwargs) -> Any:
        """A decomposition gives the values of eager's kernel, but not always in new memory of the same layout."""
        schema = private.schema(func)
        if schema.is_mutable or any(returned.alias_info for returned in schema.returns):
            return result
        with oracle.building():
            answer = probes.ask(func, args, kwargs, self.real)
            return self._in_new_memory(self._in_eagers_shape(result, answer.shape, func), answer)

    def _in_eagers_shape(self, result: Any, shape: tuple[int, ...] | None, func: Operator) -> Any:
        """Some decompositions keep an axis of size 1 that the kernel drops."""
        leaves, spec = pytree.tree_flatten(result)
        if shape is None or not isinstance(leaves[0], torch.Tensor):
            return result
        first = self.real.node(leaves[0])
        if not first.is_static or first.shape == shape:
            return result
        if [size for size in first.shape if size != 1] != [size for size in shape if size != 1]:
            raise Unsupported(f"The operator {func.name()} has no rule for these arguments.")
        return pytree.tree_unflatten([Traced.holding(ops.reshape(first, shape), leaves[0].device), *leaves[1:]], spec)


def _device(args: Args, kwargs: Kwargs) -> torch.device:
    tensors = [value for value in _leaves(args) if isinstance(value, torch.Tensor)]
    device = kwargs.get("device") or next((tensor.device for tensor in tensors if tensor.dim()), None)
    found = torch.device(device or (tensors[0].device if tensors else "cpu"))
    return found if found.type == "cpu" or found.index is not None else torch.empty(0, device=found).device


def _holding(value: Node, device: torch.device, layout: Layout) -> Traced:
    has_order = sum(size != 1 for size in value.shape) > 1 and (layout == "unknown" or len(layout or ()) == value.rank)
    return Traced.holding(value, device, layout if has_order else None)


def _wrapped(result: Any, device: torch.device, answer: probes.Answer) -> Any:
    indices = itertools.count()

    def wrap(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [wrap(item) for item in value] if isinstance(value, list) else tuple(map(wrap, value))
        if isinstance(value, Node):
            return _holding(value, device, answer.layout(next(indices)))
        return numbers.number_of(value.node) if isinstance(value, Number) else value

    return wrap(result)


@entries.entry
def on_nodes(function: Callable[..., Node | None], first: torch.Tensor, *args: Any) -> Any:
    """For our own hooks: calls a builder of nodes on tensors."""
    with oracle.building():
        result = function(*scoped.get(Tracer).argument([first, *args], is_size=False))
        return result and Traced.holding(result, first.device)
