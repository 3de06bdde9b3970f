"""NumPy's dtypes, and the tensors that hold them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported

DType: TypeAlias = np.dtype[Any]

OBJECT = np.dtype(object)  # of Python's floats only
# torch has these dtypes, and hardly an operator for them. A uint64 from 2**63 on is flagged.
UNSIGNED: dict[DType, torch.dtype] = {np.dtype(f"uint{bits}"): getattr(torch, f"uint{bits}") for bits in (16, 32, 64)}
_SHARED: dict[DType, torch.dtype] = {np.dtype(code): torch.from_numpy(np.zeros(0, code)).dtype for code in "?bBhiqefd"}
_HELD_AS = _SHARED | {dtype: torch.int32 if dtype.itemsize == 2 else torch.int64 for dtype in UNSIGNED}
_HELD_AS[OBJECT] = torch.float64
_OF_TORCH = {held: dtype for dtype, held in (_SHARED | UNSIGNED).items()}


def is_held(dtype: DType) -> bool:
    return dtype in _HELD_AS and dtype != OBJECT


def held_as(dtype: DType) -> torch.dtype:
    if dtype not in _HELD_AS:
        raise Unsupported(f"An array of {dtype} depends on the data here, and only real numbers and booleans can.")
    return _HELD_AS[dtype]


def of_torch(dtype: torch.dtype) -> DType:
    return _OF_TORCH[dtype]


def range_of(dtype: DType) -> tuple[int, int]:
    """Of an integer dtype, as far as int64 goes."""
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
