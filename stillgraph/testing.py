"""Assertions for test suites."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stillgraph._api.verify import verify
from stillgraph._onnx.files import PathLike
from stillgraph._verification.reports.report import Report, VerificationError

__all__ = ["assert_equivalent"]


class _NotEquivalentError(VerificationError, AssertionError):
    """Test runners show it as a failure, not as an error in the test."""


def assert_equivalent(
    model: Callable[..., Any] | PathLike, path: PathLike, samples: Any = (), **options: Any
) -> Report:
    """Like `stillgraph.verify`, but raises an `AssertionError` unless the verdict is "pass"."""
    __tracebackhide__ = True
    report = verify(model, path, samples, **options)
    if not report.passed:
        raise _NotEquivalentError(f"{report.headline}\n\n{report}", report)
    return report
