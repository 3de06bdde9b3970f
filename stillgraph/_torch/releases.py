"""What differs between releases and builds of torch, found by trying the one that is installed."""

from __future__ import annotations

import functools

import torch

from stillgraph._torch.private import untraced


@functools.cache
def transforms_empty_batches() -> bool:
    """Whether `torch.fft` takes a tensor with no rows."""
    with untraced():
        try:
            torch.fft.fft(torch.zeros(0, 4, dtype=torch.float32, device="cpu"))
        except RuntimeError:
            return False
    return True


@functools.cache
def adds_norm_in_blocks(order: float) -> bool:
    """Whether a long 1-norm or 2-norm keeps its digits, as `sum` does. Term by term, this one loses 1e-4 and more."""
    with untraced():
        x = torch.full((1 << 18,), 0.3, dtype=torch.float32, device="cpu")
        narrow, wide = (torch.linalg.vector_norm(terms, order) for terms in (x, x.double()))
        return bool((narrow / wide - 1).abs() < 1e-6)
