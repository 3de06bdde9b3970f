"""Checks for operators whose kernels in torch treat NaN, infinities or an overflow in a way of their own."""

from __future__ import annotations

from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.analysis.magnitudes import magnitude
from stillgraph.rewrites.ir import probes
from stillgraph.rewrites.ir.graph import Node


def require_finite(x: Node, what: str) -> None:
    if not magnitude(x).is_finite:
        require(probes.is_sound(probes.probe(x)), f"{what} is NaN or infinite", "range")


def require_no_infinity(x: Node, what: str) -> None:
    """NaN passes, unless it is in a network."""
    if not magnitude(x).is_moderate:
        require_finite(probes.without_nan(x), what)


def require_no_overflow(x: Node, what: str) -> None:
    """Of the sum of its squares, and so of any product of two such tensors."""
    if not magnitude(x).is_finite:
        require(probes.is_sound(probes.probe(x, "probe_squares")), f"{what} is NaN, infinite or huge", "range")
