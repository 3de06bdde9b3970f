"""Makes a GPU compute float32 as float32."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits of 23. torch convolves in it by default, and many scripts turn it on for products."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        for setting in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            if torch.cuda.is_initialized() and setting.fp32_precision == "tf32":
                undo.callback(setattr, setting, "fp32_precision", "tf32")
                setting.fp32_precision = "ieee"
        yield
