"""The stand-in for a NumPy array that depends on the model's inputs."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._python.frames import is_called_by, is_looped_over
from stillgraph.exporters.from_numpy import dtypes
from stillgraph.exporters.from_numpy.dtypes import DType
from stillgraph.exporters.from_torch.control import entries, plain_calls, redirect, text
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.stand_ins import StandIn, StateBuilder, apparent_class, is_asked_by_model
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops

CPU = torch.device("cpu")
BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul, "and": np.bitwise_and},
    **{"or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift},
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
OPERATORS: dict[str, Any] = {**BINARY, **COMPARISONS, **UNARY}


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return scoped.get(NumPy).call(function, *args, **kwargs)


class Dispatching:
    """NumPy's protocols, by which its functions hand their arguments to a stand-in."""

    __slots__ = ()

    @entry
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    @entry
    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call(function, *args, **kwargs)


class Array(Dispatching, StandIn):
    """An array without data. Its tensor is a view of the memory that eager's array would share."""

    __slots__ = ("_dtype", "_held", "is_read_only", "reversed_axes")

    plain = np.ndarray
    is_array = True
    __class__ = apparent_class
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        tensor: torch.Tensor,
        dtype: DType | None = None,
        reversed_axes: frozenset[int] = frozenset(),
        is_read_only: bool = False,
    ) -> None:
        """Along `reversed_axes` eager's strides are negative, which a tensor's cannot be."""
        with oracle.building():
            self._held: list[Traced] = [scoped.get(RealTensors).lift(tensor)]
        self._dtype = dtypes.of_torch(tensor.dtype) if dtype is None else dtype
        self.reversed_axes, self.is_read_only = reversed_axes, is_read_only

    @property
    def tensor(self) -> Traced:
        return self._held[0]

    def like(self, tensor: torch.Tensor) -> Array:
        """With its dtype."""
        return Array(tensor, self._dtype, is_read_only=self.is_read_only)

    def describe_in(self, state: StateBuilder) -> Sequence[Any]:
        state.add_key("array", self._dtype, self.reversed_axes, self.is_read_only)
        return self._held

    def held_items(self) -> list[Any]:
        return self._held

    def saved(self) -> Callable[[], None]:
        return functools.partial(self._held.__setitem__, 0, self.tensor)

    def length_from_data(self) -> Any:
        return self.tensor.length_from_data()

    def as_subscript(self) -> Any:
        if self._dtype.kind not in "biu":
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        tensor = self.for_torch() if self._dtype not in dtypes.UNSIGNED else self.tensor
        return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()

    def as_tensor(self) -> torch.Tensor:
        if self._dtype not in dtypes.UNSIGNED:
            return self.tensor
        with oracle.building():
            return Traced.holding(ops.cast(self.tensor.stands_for.node, dtypes.UNSIGNED[self._dtype]), CPU)

    @entry
    def for_torch(self) -> torch.Tensor:
        """What `torch.from_numpy` gives."""
        if self._dtype == dtypes.OBJECT:
            raise TypeError("can't convert np.ndarray of type numpy.object_")
        if self.reversed_axes:
            raise ValueError("At least one stride in the given numpy array is negative")
        if self._dtype in dtypes.UNSIGNED:
            raise Unsupported(f"A tensor is made of an array of {self._dtype}.", "Convert it with astype() first.")
        return self.tensor.detach()

    @entry
    def as_number(self) -> Any:
        """What `int` and `float` read."""
        if self.ndim and not _converts_vectors():
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return self.tensor.item()

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    @shape.setter
    def shape(self, _: Any) -> None:
        raise Unsupported("This gives an array another shape in place.", "Assign the result of reshape() instead.")

    @property
    def ndim(self) -> int:
        return self.tensor.stands_for.chain.rank

    @property
    def size(self) -> Any:
        return self.tensor.numel()

    @property
    def flags(self) -> _Flags:
        return _Flags(self)

    @property
    def data(self) -> Any:
        """Of the buffer, only what tells its layout."""
        is_in_order = self.flags.c_contiguous
        return SimpleNamespace(c_contiguous=is_in_order, contiguous=is_in_order or self.flags.f_contiguous)

    T = property(entry(lambda self: call(np.transpose, self)))
    mT = property(entry(lambda self: call(np.swapaxes, self, -1, -2)))
    real = property(lambda self: self)
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    device = "cpu"

    @entry
    def __getitem__(self, key: Any) -> Any:
        return call(operator.getitem, self, key)

    @entry
    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, self, key, value)

    def __contains__(self, value: Any) -> bool:
        return bool(call(np.any, self == value))

    @entry
    def __len__(self) -> Any:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        plain_calls.avoid_plain_number(sys._getframe(1))  # `torch.FloatTensor` takes it for a sequence
        if numbers.is_symbolic(length := self.shape[0]):
            if (current := entries.current()) and is_called_by(Array.__len__, current.caller):
                return length
            redirect.request()
            scoped.get(NumPy).divert()
        return operator.index(length)

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return _rows(self)

    @entry
    def item(self, *place: Any) -> Any:
        if not place:
            return self.tensor.item()
        key = place[0] if len(place) == 1 else place
        return numbers.as_python(self[key] if type(key) is tuple else call(np.ravel, self)[key])

    def tolist(self) -> Any:
        if self.ndim and is_looped_over(Array.tolist, sys._getframe(1)):
            return _listed_rows(call(np.copy, self))
        return self.tensor.tolist()

    @entry
    def __bool__(self) -> bool:
        if type(self.size) is int and self.size != 1:
            raise ValueError("The truth value of an array with more than one element is ambiguous.")
        return bool(self.tensor)

    @entry
    def __int__(self) -> int:
        scoped.get(NumPy).divert()
        return int(self.as_number())

    @entry
    def __float__(self) -> float:
        scoped.get(NumPy).divert()
        return float(self.as_number())

    @entry
    def __index__(self) -> int:
        scoped.get(NumPy).divert()
        if self.ndim or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.tensor.item())

    @entry
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        scoped.get(NumPy).divert()
        plain_calls.avoid_plain_number(sys._getframe(1))
        raise Unsupported("This code needs the entries of an array that depends on the data.")

    @entry
    def __repr__(self) -> str:
        if not text.is_only_logged():
            raise text.refusal()
        return f"array({text.PLACEHOLDER}, dtype={self._dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.item(), spec)

    def __copy__(self) -> Any:
        return call(np.copy, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return call(np.copy, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    @entry
    def _about_memory(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("The model asks for the bytes of this array or for their place, and a graph has neither.")

    tobytes = tofile = dump = dumps = __reduce_ex__ = _about_memory
    base = ctypes = strides = property(_about_memory)

    def __getattr__(self, name: str) -> Any:
        """Its methods have rules, as functions do."""
        if name == "__array_interface__" and is_asked_by_model():
            return self.__array__()
        method = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if method is None:
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return functools.partial(_method, method, self) if callable(method) else entry(_refuse_attribute)(name)


@entry
def _method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call(method, *args, **kwargs)


def _refuse_attribute(name: str) -> NoReturn:
    raise Unsupported(f"The attribute `{name}` of an array that depends on the data is not followed.")


@functools.cache
def _converts_vectors() -> bool:
    """Up to NumPy 2.3, `float` takes any array of one entry."""
    return np.lib.NumpyVersion(np.__version__) < "2.4.0"


class _Flags:
    """`array.flags`, as far as it is known."""

    __slots__ = ("_array",)

    _array: Array

    def __init__(self, array: Array) -> None:
        object.__setattr__(self, "_array", array)

    def __getattr__(self, name: str) -> Any:
        array = self._array
        if name in ("c_contiguous", "contiguous", "c", "f_contiguous", "f"):
            tensor = array.tensor if name.startswith("c") else array.tensor.permute(list(range(array.ndim))[::-1])
            return not any(array.shape[axis] > 1 for axis in array.reversed_axes) and tensor.is_contiguous()
        if name.startswith("_"):
            raise AttributeError(name)
        return not array.is_read_only if name in ("writeable", "w") else entry(_refuse_attribute)(f"flags.{name}")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())

    def __setattr__(self, name: str, value: Any) -> None:
        entry(_refuse_attribute)(f"flags.{name}")


def _rows(array: Array) -> Iterator[Any]:
    for row in numbers.counting(array.shape[0]):
        yield array[row]


def _listed_rows(array: Array) -> Iterator[Any]:
    for row in array.tensor:
        yield row.tolist()


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return scoped.get(NumPy).operate(name, *(operands[::-1] if is_reflected else operands))

    return entry(method)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Array, other: Any) -> Any:
        return NotImplemented if isinstance(other, torch.Tensor) else call(ufunc, self, other, out=(self,))

    return entry(method)


def add_operators(kind: type) -> None:
    for name in OPERATORS:
        setattr(kind, f"__{name}__", _operator(name))
    for name in BINARY:
        setattr(kind, f"__r{name}__", _operator(name, is_reflected=True))


add_operators(Array)
for _name, _ufunc in BINARY.items():
    setattr(Array, f"__i{_name}__", _in_place(_ufunc))
