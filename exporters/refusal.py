"""A refusal as the user reads it: the problem, the line, and the way out."""

from __future__ import annotations

import pkgutil
import re
from types import FunctionType

from torch.overrides import resolve_name

from stillgraph._base.errors import RefusalError
from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import line_of, owner

_COMPREHENSIONS = re.compile(r"(\.<locals>)?\.<(listcomp|setcomp|dictcomp|genexpr)>")
_USUAL_WAY_OUT = "Write it with other operators, or replace it with a hook."
_WITHOUT_A_NAME = "A hook needs a function that its module names, so move this code into one."


def as_refusal(error: Unsupported) -> RefusalError:
    line = error.line or line_of(error)
    way_out = error.way_out or _USUAL_WAY_OUT
    if line.node and way_out.endswith("hook."):
        way_out = "Write that part of the file with other operators, or export the model that the file came from."
    if way_out.endswith("hook."):
        called = None if error.way_out else _called(error.called, line)
        target = next(filter(_can_be_hooked, [error.target, called or "", *_functions_around(line)]), None)
        way_out = f"{way_out[:-1]}: @stillgraph.hook({target!r})." if target else f"{way_out} {_WITHOUT_A_NAME}"
    return RefusalError("\n".join(filter(None, [error.problem, _shown(line), way_out])))


def _shown(line: SourceLine) -> str:
    if line == NOWHERE:
        return ""
    return f"  in torch's {line.qualified_name}" if owner(line.file) == "torch" else line.show()


def _called(function: object, line: SourceLine) -> str | None:
    """A hook reaches a C function only where it is looked up anew for each call."""
    name: str | None = resolve_name(function) if callable(function) else None
    if name is None or isinstance(function, FunctionType):
        return name
    return name if f".{name.rpartition('.')[2]}(" in line.code else None


def _functions_around(line: SourceLine | None) -> list[str]:
    if line is None:
        return []
    if owner(line.file) == "torch" and line.function != "forward":
        return []
    return [f"{line.module}.{_COMPREHENSIONS.sub('', line.qualified_name)}", *_functions_around(line.caller)]


def _can_be_hooked(target: str) -> bool:
    try:
        return callable(pkgutil.resolve_name(target))
    except (ImportError, AttributeError, ValueError):
        return False
