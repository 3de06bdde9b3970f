"""Every use of torch's private interfaces. `tests/_torch/test_private.py` pins each one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import _decomp
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["Operator", "TorchDispatchMode", "pytree"]

Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"
T = TypeVar("T", bound=torch.Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_C: Any = torch._C
GUARD_TYPES = (_C._InferenceMode, torch.autograd.profiler.record_function)
ASSERTIONS = (torch._assert, torch._check)
TensorMeta: Any = _C._TensorMeta
OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
READ_SCALAR: Any = torch.ops.aten._local_scalar_dense.default
SCRIPT_MODULE: Any = _C.ScriptModule
CONVERT: Any = torch.ops.aten._to_copy.default

# Of torchvision.
OPERATOR_NAMESPACE = torch._ops._OpNamespace  # such as `torch.ops.aten`, which keeps the operators that were looked up
FACTORISATIONS = {"_linalg_svd": "svd", "_linalg_eigh": "eigh"}  # the operators behind them
BOX_DECODER = "torchvision.models.detection._utils.BoxCoder.decode"
SHIFTING_NMS = "_batched_nms_coordinate_trick"  # a function whose frame holds `boxes` and `idxs`


def wrapper_tensor(
    cls: type[T], shape: Sequence[Any], dtype: torch.dtype, device: torch.device, strides: Sequence[Any] | None = None
) -> T:
    """A tensor with no data, whose sizes may be symbolic."""
    make: Any = torch.Tensor._make_wrapper_subclass
    tensor: T = make(cls, shape, strides=strides, dtype=dtype, device=device)
    return tensor


@contextlib.contextmanager
def whole_operators() -> Iterator[None]:
    """Skips autograd's layers, so that `linear` or `reshape` reach a dispatch mode undecomposed."""
    keys = DispatchKeySet(DispatchKey.ADInplaceOrView)
    with _C._AutoDispatchBelowAutograd(), _C._ExcludeDispatchKeyGuard(keys):
        yield


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Lifts `whole_operators`. A write to a view is then recorded by its operators, and not by a stand-in's strides."""
    keys = DispatchKeySet(DispatchKey.ADInplaceOrView)
    for key in (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.AutogradNestedTensor):
        keys |= DispatchKeySet(key)
    with (
        _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set() - keys),
        torch.autograd.grad_mode._force_original_view_tracking(True),
    ):
        yield


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Runs real operators on real tensors, whatever modes are on."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def traced_again() -> Iterator[None]:
    """Lifts `untraced`."""
    python = DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.PythonTLSSnapshot)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set() - python):
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Sets all dispatch and function modes aside, so that others can be entered."""
    with without_function_modes(), _disable_current_modes():
        yield


def are_subclasses_asked() -> bool:
    """False while a subclass's `__torch_function__` makes the call itself."""
    return bool(_C._is_torch_function_enabled())


def active_modes() -> list[Any]:
    functions = [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]
    return [*functions, *(_C._get_dispatch_stack_at(place) for place in range(_C._len_torch_dispatch_stack()))]


def adopt_sizes(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives a wrapper tensor the sizes of another."""
    torch.Tensor.data.__set__(tensor, other)  # type: ignore[attr-defined]


def schema(operator: Operator) -> Any:
    return operator._schema


def schema_of_node(node: Any) -> Any:
    """Of the operator that a node of TorchScript calls, or None."""
    return None if node.schema() == "(no schema)" else _C.parse_schema(node.schema())


def is_packed_weight(value: Any) -> bool:
    """Of a quantised layer."""
    is_native = type(value) is torch.ScriptObject
    return is_native and value._type().qualified_name().endswith(("PackedParamsBase", "CellParamsBase"))


def registrations(operator: Operator) -> str:
    """A line for each of its kernels, with the file that registered it."""
    return str(_C._dispatch_dump(operator.name()))


def intercept(
    operator: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]], undo: contextlib.ExitStack
) -> None:
    """Wraps what Python calls for one overload or for a family of them, whichever name a caller has for it."""
    family = getattr(operator, "overloadpacket", operator)
    overloads = [getattr(family, name) for name in family.overloads()]
    for each in [family, *overloads] if operator is family or len(overloads) == 1 else [operator]:
        undo.callback(setattr, each, "_op", each._op)
        each._op = wrap(each._op)


def named_arguments(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = schema(operator).arguments
    given = {argument.name: value for argument, value in zip(arguments, args, strict=False)}
    return {argument.name: argument.default_value for argument in arguments} | given | kwargs


def require(holds: torch.Tensor, failure: str) -> None:
    """Raises in eager, and is a check in a graph."""
    torch._assert_async(holds, failure)


def overload_name(operator: Operator) -> str:
    return operator._overloadname


def storage_key(tensor: torch.Tensor) -> int:
    with _C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def is_composite(operator: Operator) -> bool:
    """Whether eager itself runs it as other operators."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), DispatchKey.CompositeImplicitAutograd))


def decompositions(operator: Operator) -> list[Callable[..., Any]]:
    """torch's own definitions of an operator in terms of others, the one that eager runs first."""
    found: list[Callable[..., Any]] = []
    if is_composite(operator):
        key = DispatchKey.CompositeImplicitAutograd
        found.append(lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs))
    if operator in _decomp.decomposition_table:
        found.append(_decomp.decomposition_table[operator])
    return found
