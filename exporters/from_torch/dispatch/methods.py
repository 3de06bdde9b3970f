"""Catches what never reaches the dispatcher: subscripts, `torch.tensor`, `tolist`, `.data =` and the like."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.private import Operator, active_modes, are_subclasses_asked, schema
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.dispatch import pieces
from stillgraph.exporters.from_torch.values import layouts, numbers, subscripts, views
from stillgraph.exporters.from_torch.values.complex_tensor import TracedComplex
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array, is_data_list
from stillgraph.exporters.from_torch.values.tensor import Traced, is_subclass_stand_in
from stillgraph.exporters.from_torch.values.views import View
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir.graph import Shape

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.dispatch.tracer import Tracer

_OF_THE_STAND_IN = {
    *"tolist numpy item __array__ __int__ __float__ __index__ __iter__ __deepcopy__ __repr__ __format__".split(),
    *"__len__ __dlpack__ __reduce_ex__ size numel stride is_contiguous".split(),
    *"data_ptr untyped_storage storage storage_offset is_set_to".split(),
}
_TO_NUMPY = ("numpy", "__array__")
_VIEWING = (torch.Tensor.view, torch.Tensor.view_as)
TRUTH_TESTS = {
    getattr(owner, name): getattr(torch.ops.aten, name).default
    for name in ("equal", "allclose", "is_nonzero")
    for owner in (torch, torch.Tensor)
}


def _require_view(base: View, shape: Shape) -> None:
    """With fixed sizes, the operator itself has raised."""
    if not (base.chain.is_static and base.memory.value.is_static) and not views.is_plain(base.chain, base.memory):
        with oracle.building():
            oracle.require(layouts.can_be_viewed(base, shape), "a view does not fit the tensor's strides; use reshape")


def _has_varying_steps(start: Any = None, end: Any = None, steps: Any = None, **options: Any) -> bool:
    return numbers.is_symbolic(steps) and options.get("out") is None


def _linspace_for(start: Any, end: Any, *_: Any, **__: Any) -> Operator:
    kinds = "_".join("Tensor" if isinstance(x, torch.Tensor) else "Scalar" for x in (start, end))
    found: Operator = getattr(torch.ops.aten.linspace, kinds, torch.ops.aten.linspace.default)
    return found


def _from_array(function: Any, array: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    is_copied = function is torch.tensor or bool(options.get("copy"))
    return array.for_torch().to(device or torch.get_default_device(), dtype, copy=is_copied)


class PythonMethods(TorchFunctionMode):
    """The function mode of a run."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @entry
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(map(is_subclass_stand_in, types)) and are_subclasses_asked():
            return NotImplemented  # the class comes first, and its own call of `func` leads here again
        gradients, kwargs = self._tracer.gradients, kwargs or {}
        gradients.note_call(func)
        with gradients.around(func):
            return self._call(gradients.in_place_of(func, args, kwargs), args, kwargs)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tracer = getattr(func, "__name__", ""), self._tracer
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], subscripts.as_key(args[1]), *args[2:])
        elif lists := [value for value in (*args, *kwargs.values()) if is_data_list(value)]:
            with self:
                return lists[0].call_with(func, args, kwargs)
        if name in ("__getitem__", "__setitem__") and tracer.depends_on_data(args):
            return subscripts.get(*args) if name == "__getitem__" else subscripts.put(*args)
        if name in _OF_THE_STAND_IN and args and type(args[0]) is TracedComplex and name in vars(TracedComplex):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name in _OF_THE_STAND_IN and args and isinstance(args[0], torch.Tensor):
            if tracer.real.is_traced(args[0]):
                with oracle.building():
                    traced = tracer.real.lift(args[0])
                return getattr(traced, name)(*args[1:], **kwargs)
            if name in _TO_NUMPY:
                return self._to_numpy(func, args, kwargs)
        if name == "__set__" and func.__self__ is torch.Tensor.data:
            return self._set_data(func, *args)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and args:
            data = args[-1] if name == "new_tensor" else args[0]
            if is_data_array(data) and name != "new_tensor":
                return _from_array(func, *args, **kwargs)
            if not isinstance(data, torch.Tensor) and tracer.depends_on_data([data]):
                dtype = kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None)
                device = kwargs.get("device") or (args[0].device if name == "new_tensor" else None)
                return subscripts.tensor_from(data, dtype).to(torch.get_default_device() if device is None else device)
        if func in TRUTH_TESTS and self._only_we_would_see(TRUTH_TESTS[func], args, kwargs):
            return tracer.call_directly(TRUTH_TESTS[func], args, kwargs)
        if func is torch.linspace and _has_varying_steps(*args, **kwargs):
            options = {name: value for name, value in kwargs.items() if name != "requires_grad"}
            return tracer.call_directly(_linspace_for(*args, **kwargs), args, options)
        if func in pieces.CUTS and tracer.depends_on_data(args):
            with self:
                if found := pieces.for_a_loop(func, args, kwargs):
                    return found
        try:
            result = numbers.adopted(func(*args, **kwargs))
        except Unsupported as refusal:
            refusal.called = func
            raise
        if func in _VIEWING and isinstance(args[0], Traced) and isinstance(result, Traced):
            _require_view(args[0].stands_for, result.stands_for.chain.shape)
        return result

    def _only_we_would_see(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether torch, which has checked the arguments, would hand them to the tracer as they are."""
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        return (
            len(tensors) == sum(str(argument.type) == "Tensor" for argument in schema(operator).arguments)
            and all(type(x) in (torch.Tensor, torch.nn.Parameter) or issubclass(type(x), Traced) for x in tensors)
            and all(type(x) in (int, float, bool) for x in (*args[len(tensors) :], *kwargs.values()))
            and self._tracer.depends_on_data(tensors)
            and active_modes() == [self._tracer]
        )

    def _to_numpy(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        array = func(*args, **kwargs)
        if not self._tracer.real.is_born(args[0]) and not array.flags.owndata:
            array.flags.writeable = False  # a write would reach the user's own tensor, and every later run
        return array

    def _set_data(self, setter: Any, tensor: torch.Tensor, source: torch.Tensor) -> None:
        tracer = self._tracer
        tracer.writes += 1
        with oracle.building():
            if isinstance(tensor, Traced) or tracer.real.is_traced(source):
                tracer.real.rebind(tensor, tracer.real.lift(source))
            else:
                setter(tensor, source)
                tracer.note_moved(tensor)
