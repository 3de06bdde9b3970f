"""From Python 3.13 on, one step makes a comparison and tests its result.

That step may as well be comparing two lists, entry by entry, so no paths can join there. In two steps they can.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from bytecode import Compare, Instr

from stillgraph.exporters.from_torch.capture import redirect
from stillgraph.exporters.from_torch.capture.editing import edited
from stillgraph.exporters.from_torch.capture.flow import flow_of

_TESTS_RESULT = 16  # a bit of the step's argument
_HAS_FUSED_STEPS = sys.version_info >= (3, 13)


def with_tests_apart(code: CodeType) -> CodeType:
    def edit(place: int, step: Instr) -> list[Any]:
        if step.name == "COMPARE_OP" and isinstance(step.arg, Compare) and step.arg & _TESTS_RESULT:
            return [("COMPARE_OP", Compare(step.arg - _TESTS_RESULT)), ("TO_BOOL",)]
        return [step]

    return edited(code, edit).to_code() if _HAS_FUSED_STEPS else code


def request_tests_apart(branching: FrameType | None) -> None:
    if _HAS_FUSED_STEPS and branching:
        flow = flow_of(branching.f_code)
        step = flow.steps[flow.place_at(branching.f_lasti)]
        if step.opname == "COMPARE_OP" and (step.arg or 0) & _TESTS_RESULT:
            redirect.edit_running(branching.f_code, with_tests_apart)
