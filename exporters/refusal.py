"""A refusal as the user reads it: the problem, the line, and the way out."""

from __future__ import annotations

import inspect
import pkgutil
import re
from types import FunctionType

from torch.overrides import resolve_name

from stillgraph._base.errors import RefusalError
from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.refusals import Unsupported
from stillgraph._heap.parts import is_value
from stillgraph._python.origins import line_of, owner

_COMPREHENSIONS = re.compile(r"(\.<locals>)?\.<(listcomp|setcomp|dictcomp|genexpr)>")
_OPTION = re.compile(r"\w=|--\w|dynamic_|opset|model\b|weights")  # advice that the user can follow from outside
_USUAL_WAY_OUT = "Write it with other operators, or replace it with a hook."
_WITHOUT_A_NAME = "A hook needs a function that its module names, so move this code into one."


def as_refusal(error: Unsupported) -> RefusalError:
    parts = [_explained(error)]
    if error.further:
        parts.append(f"The export went on past that, and found {len(error.further)} more:")
    return RefusalError("\n\n".join([*parts, *map(_explained, error.further)]))


def hook_target(error: Unsupported) -> str | None:
    """What a hook should replace, if one is a way out."""
    line = error.line or line_of(error)
    if line.node or not _way_out(error, line).endswith("hook."):
        return None
    called = None if error.way_out else _called(error.called, line)
    return next(filter(_can_be_hooked, [error.target, called or "", *_functions_around(line)]), None)


def _way_out(error: Unsupported, line: SourceLine) -> str:
    way_out = error.way_out or _USUAL_WAY_OUT
    if line.node and way_out.endswith("hook."):
        return "Write that part of the file with other operators, or export the model that the file came from."
    if owner(line.file) == "package" and not way_out.endswith("hook.") and not _OPTION.search(way_out):
        return "That line is in a library, so replace its function with a hook."
    return way_out


def _explained(error: Unsupported) -> str:
    line = error.line or line_of(error)
    way_out = _way_out(error, line)
    if target := hook_target(error):
        way_out = f"{way_out[:-1]}:\n{_hook_to_paste(target)}"
    elif way_out.endswith("hook."):
        way_out = f"{way_out} {_WITHOUT_A_NAME}"
    return "\n".join(filter(None, [error.problem, _shown(line), way_out]))


def _hook_to_paste(target: str) -> str:
    function, name = pkgutil.resolve_name(target), target.rpartition(".")[2].strip("_")
    try:
        parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
    parameters = [x if x.default is x.empty or is_value(x.default) else x.replace(default=...) for x in parameters]
    bound = ["cls"] * inspect.ismethod(function)
    listed = ", ".join(filter(None, ["original", *bound, str(inspect.Signature(parameters))[1:-1]]))
    body = "...  # the same result, in torch's operators"
    return f"  @stillgraph.hook({target!r})\n  def static_{name}({listed}):\n      {body}"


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
