"""Tells the errors that only a stand-in causes from those that eager raises too."""

from __future__ import annotations

import re

from stillgraph._base import scoped
from stillgraph._base.errors import first_line
from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import line_of, owner
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import IdentityGuard, class_names
from stillgraph.exporters.lowering.oracle import AlwaysFails

_OF_STAND_INS = ("symbolic", "during an export", "read-only")  # in the errors of torch, of ours, and of NumPy
_AS_FOR_ANY_NUMBER = re.compile(r"not (iterable|subscriptable|callable)|has no len|non-iterable|not supported between")


def may_differ_in_eager(error: Exception) -> bool:
    """Eager raises no error here, or perhaps one of another class."""
    return isinstance(error, AlwaysFails) or entries.is_unconfirmed(error) or is_from_stand_in(error)


def is_from_stand_in(error: Exception) -> bool:
    if scoped.find(IdentityGuard) and isinstance(error, (TypeError, AttributeError, SystemError)):
        return True  # as C code raises when it gets no real list or number
    message = " ".join(part for part in error.args if isinstance(part, str))
    if any(word in message for word in (*_OF_STAND_INS, *class_names())):
        return not _AS_FOR_ANY_NUMBER.search(message)
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if step is None or not isinstance(error, TypeError) or owner(step.tb_frame.f_code.co_filename) != "python":
        return False
    return any(map(numbers.is_symbolic, step.tb_frame.f_locals.values()))


def as_refusal(error: BaseException) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    refusal = Unsupported(
        f"This line runs in eager, but not on the stand-ins of an export ({first_line(error)}).",
        line=line_of(error),
    )
    refusal.__cause__ = error
    return refusal
