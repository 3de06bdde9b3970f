"""Every error that stillgraph raises on purpose."""

from __future__ import annotations

import os


class StillgraphError(Exception):
    """Base of every refusal and failed verification."""


class UsageError(StillgraphError):
    """A wrong call or a bad input file."""


class RefusalError(StillgraphError):
    """The model holds code that has no exact static form."""


class InexactError(StillgraphError):
    """A file's `exact` output was false for an input."""


def wants_debug() -> bool:
    return bool(os.environ.get("STILLGRAPH_DEBUG"))


def first_line(error: BaseException) -> str:
    """An error as one short line, for quoting inside a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
