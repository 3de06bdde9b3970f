"""The table of what differs between the versions of CPython. No other module asks for the version."""

from __future__ import annotations

import dataclasses
import sys

from stillgraph._base.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Version:
    """The traits of one version. The defaults are those of 3.11."""

    slots_at: int = 72  # the offset of `localsplus` in `_PyInterpreterFrame`
    function_at: int = 0  # and of `f_func`, later `f_funcobj`
    jump_if: str = "POP_JUMP_FORWARD_IF_"
    has_precall: bool = True  # a call is two instructions, each with half of its effect on the stack
    handlers_come_last: bool = False  # after all other instructions, and they jump back from there
    compensates_sums: bool = False  # `sum` of floats
    has_to_bool: bool = False  # a jump needs a bool, and a comparison can make one by itself
    null_follows_callee: bool = False
    locals_write_through: bool = False  # `f_locals`
    tests_while_once: bool = False  # else the test stands before the body and again after it
    iterator_slots: int = 1  # on the stack. With two, a loop over a list holds the list and a tagged index


_TABLE = {(3, 11): Version()}
for _minor, _changes in (
    (12, {"function_at": 16, "jump_if": "POP_JUMP_IF_", "has_precall": False}),
    (12, {"handlers_come_last": True, "compensates_sums": True}),
    (13, {"has_to_bool": True, "null_follows_callee": True, "locals_write_through": True}),
    (14, {"slots_at": 80, "tests_while_once": True}),
    (15, {"iterator_slots": 2}),
):
    _TABLE[3, _minor] = dataclasses.replace(_TABLE[max(_TABLE)], **_changes)

PYTHON = _TABLE.get(sys.version_info[:2], _TABLE[max(_TABLE)])


def is_known() -> bool:
    return sys.implementation.name == "cpython" and sys.version_info[:2] in _TABLE


def require_known() -> None:
    if not is_known():
        raise UsageError(
            f"stillgraph follows a model through its bytecode, and knows that of CPython 3.{min(_TABLE)[1]} to "
            f"3.{max(_TABLE)[1]}. This is {sys.implementation.name} {sys.version.split()[0]}. "
            "Export with one of those, or upgrade stillgraph; `load` and saved references work on any."
        )
