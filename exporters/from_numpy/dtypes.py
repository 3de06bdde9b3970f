"""NumPy's dtypes, and the tensors that hold them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported

DType: TypeAlias = np.dtype[Any]

OBJECT = np.dtype(object)  # of Python's floats only
# torch has these dtypes, and hardly an operator for them. A uint64 from 2**63 on is flagged.
UNSIGNED = {np.dtype("u2"): torch.uint16, np.dtype("u4"): torch.uint32, np.dtype("u8"): torch.uint64}
_SHARED = {np.dtype(code): torch.from_numpy(np.zeros(0, code)).dtype for code in "?bBhiqefd"}
_HELD_AS = {**_SHARED, **dict(zip(UNSIGNED, (torch.int32, torch.int64, torch.int64), strict=True))}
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
