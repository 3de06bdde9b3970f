"""What differs between releases and builds of torch, found by trying the one that is installed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph._torch.private import untraced


def _runs(on_empty: Callable[[torch.Tensor], object]) -> bool:
    with untraced():
        try:
            on_empty(torch.zeros(0, dtype=torch.float32, device="cpu"))
        except RuntimeError:
            return False
    return True


@functools.cache
def transforms_empty_batches() -> bool:
    """Whether `torch.fft` takes a tensor with no rows."""
    return _runs(lambda x: torch.fft.fft(x.view(0, 4)))


@functools.cache
def adds_norm_in_blocks(order: float) -> bool:
    """Whether a long 1-norm or 2-norm keeps its digits, as `sum` does. Term by term, this one loses 1e-4 and more."""
    with untraced():
        x = torch.full((1 << 18,), 0.3, dtype=torch.float32, device="cpu")
        narrow, wide = (torch.linalg.vector_norm(terms, order) for terms in (x, x.double()))
        return bool((narrow / wide - 1).abs() < 1e-6)


@functools.cache
def normalises_no_positions() -> bool:
    """Whether `group_norm` takes an image with no pixels."""
    return _runs(lambda x: torch.group_norm(x.view(1, 2, 0), 1))
