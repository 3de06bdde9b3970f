"""Asks eager what a lowering does not know: how an operator lays out its results, and whether it takes these types.

The operator is run on blank tensors with the dtypes and strides of the real arguments, once for each such call.
"""

from __future__ import annotations

import copy
import functools
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stillgraph._torch import private
from stillgraph._torch.private import Operator, pytree, schema, storage_key
from stillgraph.exporters.from_torch.values import numbers, views
from stillgraph.exporters.from_torch.values.complex_tensor import TracedComplex
from stillgraph.exporters.from_torch.values.layouts import layout_of, shadow
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.views import Layout
from stillgraph.rewrites.ir.graph import Size

_ANY_SIZE = 3  # in the place of a data-dependent one
_MOST_ELEMENTS = 1 << 25
_COSTLY = re.compile(r"conv|linear|matmul|mm$|pool|norm|upsample|softmax")  # contiguous in, contiguous out
_ON_GOOD_VALUES = ("pack_padded", "pad_packed", "fused_moving", "grouped_mm", "embedding_bag", "quantized")
_ABOUT_TYPES = re.compile(r"not implemented for '|dtype|scalar type|[bB]ool(ean)? tensor|without overflow")


@dataclass(frozen=True)
class _Blank:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if contiguous

    def filled(self, integers: int) -> torch.Tensor:
        value = 1 if self.dtype.is_floating_point or self.dtype in (torch.bool, torch.uint8) else integers
        if self.strides is None:
            return torch.full(self.shape, value, dtype=self.dtype)
        reach = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.full([reach], value, dtype=self.dtype).as_strided(self.shape, self.strides)

    def shrunk(self) -> _Blank:
        """A pointwise operator looks only at the order of the strides."""
        ranks = sorted({0, *(self.strides or ())})
        strides = self.strides and tuple([(1 << ranks.index(stride)) >> 1 for stride in self.strides])
        return _Blank(self.dtype, tuple([min(size, 2) for size in self.shape]), strides)


@dataclass(frozen=True)
class _Literal:
    """1, 1.0 and True are equal, but not to torch."""

    text: str
    value: Any


@dataclass(frozen=True)
class Answer:
    """What eager does for one kind of call: its error, or the layout of its result."""

    layouts: Sequence[Layout] = ()  # of the tensors in the result
    otherwise: Layout = None
    error: Exception | None = None
    always_raises: bool = False  # whatever the data
    shares_memory: bool = False  # a result with an argument
    shape: tuple[int, ...] | None = None  # of the first result, where the blanks have the real sizes

    def layout(self, index: int) -> Layout:
        return self.layouts[index] if index < len(self.layouts) else self.otherwise

    def exception(self) -> Exception:
        assert self.error
        return copy.copy(self.error)


def _small(shape: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else _ANY_SIZE for size in shape]


class _Question:
    def __init__(self, real: RealTensors, is_pointwise: bool) -> None:
        self._real, self._is_pointwise = real, is_pointwise
        self.blanks: list[_Blank] = []
        self.is_fixed = self.is_known = self.is_on_cpu = True

    def frozen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            blank = self._blank(value)
            self.blanks.append(blank.shrunk() if self._is_pointwise else blank)
            return self.blanks[-1]
        if isinstance(value, (list, tuple)):
            return tuple([self.frozen(item) for item in value])
        if isinstance(value, numbers.SYMBOLIC):
            self.is_fixed = False
            value = _ANY_SIZE if isinstance(value, torch.SymInt) else 1.0 if isinstance(value, torch.SymFloat) else True
        value = torch.device("cpu") if isinstance(value, torch.device) else value
        return _Literal(repr(value), value)

    def _blank(self, tensor: torch.Tensor) -> _Blank:
        if type(tensor) is TracedComplex:
            part = self._blank(tensor.parts.real)
            return _Blank(tensor.dtype, part.shape, part.strides and tuple([step // 2 for step in part.strides]))
        self.is_on_cpu &= tensor.is_cpu
        if self._real.is_traced(tensor):
            view = self._real.lift(tensor).stands_for
            self.is_fixed &= view.chain.is_static
            self.is_known &= view.memory.layout != "unknown"
            if not self.is_known or views.is_plain(view.chain, view.memory):
                return _Blank(tensor.dtype, tuple(_small(view.chain.shape)), None)
            like = shadow(view, _small)
        else:
            like = tensor
        return _Blank(tensor.dtype, tuple(like.shape), None if like.is_contiguous() else like.stride())


def ask(
    func: Operator, args: Sequence[Any], kwargs: dict[str, Any], real: RealTensors, in_doubt: bool = False
) -> Answer:
    """A costly operator on contiguous floats is asked only `in_doubt`."""
    namespace, name = schema(func).name.split("::")
    if namespace != "aten" or name.startswith(_ON_GOOD_VALUES):  # these may read out of bounds on made-up indices
        return Answer()
    if private.overload_name(func) == "data":  # a recurrent layer on a packed sequence, likewise
        return Answer()
    is_pointwise = torch.Tag.pointwise in func.tags
    question = _Question(real, is_pointwise and not in_doubt)
    frozen = question.frozen(args), tuple([(key, question.frozen(value)) for key, value in kwargs.items()])
    blanks = question.blanks
    is_contiguous = question.is_known and not any(blank.strides for blank in blanks) and "memory_format" not in kwargs
    otherwise: Layout = None if is_contiguous else "unknown"
    is_usual = is_contiguous and _COSTLY.search(name) and all(blank.dtype == torch.float32 for blank in blanks)
    if not question.is_known or (is_usual and not in_doubt) or any(math.prod(b.shape) > _MOST_ELEMENTS for b in blanks):
        return Answer(otherwise=otherwise)
    found = _result(func, *frozen)
    if not isinstance(found, Exception):
        has_real_sizes = question.is_fixed and not is_pointwise and torch.Tag.dynamic_output_shape not in func.tags
        return found if has_real_sizes else replace(found, shape=None)
    reads_values = any(not blank.dtype.is_floating_point for blank in blanks) and not is_pointwise
    if isinstance(found, torch.linalg.LinAlgError):  # type: ignore[attr-defined]  # a matrix of ones is singular
        return Answer(otherwise="unknown")
    is_sure = bool(_ABOUT_TYPES.search(str(found))) or (question.is_fixed and not reads_values)
    return Answer((), otherwise, found if question.is_fixed or is_sure else None, is_sure and question.is_on_cpu)


def _thawed(value: Any, integers: int) -> Any:
    if isinstance(value, tuple):
        return [_thawed(item, integers) for item in value]
    return value.filled(integers) if isinstance(value, _Blank) else value.value


@functools.lru_cache(maxsize=1 << 14)
def _result(func: Operator, args: Any, kwargs: Any) -> Answer | Exception:
    """Zeros are good indices, and ones are good divisors."""
    errors = []
    for integers in (1, 0) if "nonzero" in func.name() else (0, 1):
        try:
            given = _thawed(args, integers), {key: _thawed(value, integers) for key, value in kwargs}
            with warnings.catch_warnings(action="ignore"):
                result = func(*given[0], **given[1])
            results, arguments = (
                [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in (result, given)
            )
            shares_memory = not {*map(storage_key, results)}.isdisjoint(map(storage_key, arguments))
            shape = tuple(results[0].shape) if results else None
            return Answer(list(map(layout_of, results)), shares_memory=shares_memory, shape=shape)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            errors.append(error.with_traceback(None))
    return errors[0]
