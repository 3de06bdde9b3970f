"""Whose code a frame runs, and which line of the user's has led there."""

from __future__ import annotations

import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, Literal

from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._python import looping_builtins


def _folders(*packages: str) -> tuple[str, ...]:
    """Of those that are installed. They are not imported."""
    specs = map(importlib.util.find_spec, packages)
    return tuple(os.path.dirname(os.path.realpath(spec.origin)) + os.sep for spec in specs if spec and spec.origin)


_OURS = _folders("stillgraph", "stillgraph.exporters", "stillgraph.rewrites")  # in a checkout they lie side by side
_FRAMEWORK = (*_folders("torch"), *(os.path.join(folder, "ops", "") for folder in _folders("torchvision")))
_NUMPY = _folders("numpy")

TRANSLATED_LINES = "__translated_lines__"  # a global of generated code: the file and the line behind each of its own

Owner = Literal["ours", "torch", "python", "package", "user"]


def is_looping_builtin(file: str) -> bool:
    return file == looping_builtins.collected.__code__.co_filename


@functools.cache
def owner(file: str) -> Owner:
    if is_looping_builtin(file):
        return "python"
    real = os.path.realpath(file)
    if real.startswith(_OURS):
        return "ours"
    if real.startswith(_FRAMEWORK):
        return "torch"
    if real.startswith(_NUMPY):
        return "python"
    if any(os.path.abspath(file).startswith(os.path.join(folder, "")) for folder in _package_folders()):
        return "package"
    return "python" if file.startswith((sysconfig.get_path("stdlib"), "<frozen")) else "user"


def _package_folders() -> list[str]:
    """Where this Python installs packages, and the like of other environments that it imports from."""
    own = [*site.getsitepackages(), site.getusersitepackages()]
    names = set(map(os.path.basename, own))
    return [os.path.abspath(folder) for folder in (*own, *sys.path) if os.path.basename(folder) in names]


def module_owner(module: ModuleType | None) -> Owner:
    file = vars(module).get("__file__") if module else None
    if isinstance(file, str):
        return owner(file)
    package = module.__name__.partition(".")[0] if module else ""
    return "python" if package in (*sys.stdlib_module_names, "torch", "numpy") else "user"


def is_our_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == __name__.partition(".")[0]


def code_owner(code: CodeType, variables: dict[str, Any]) -> Owner:
    """Code that was made from a string, as a dataclass's methods are, belongs to the module of its globals."""
    if code.co_filename != "<string>":
        return owner(code.co_filename)
    name = str(variables.get("__name__"))
    return "python" if name.startswith("namedtuple_") else module_owner(sys.modules.get(name))


def call_model(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Marks where the model's own stack begins."""
    return model(*args, **kwargs)


def model_frames() -> Iterator[FrameType]:
    """The frames of the running model, innermost first, without ours."""
    return (frame for frame in outward(sys._getframe(1)) if owner(frame.f_code.co_filename) != "ours")


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, as far as they belong to the running model."""
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back


def line_in(code: CodeType, variables: dict[str, Any], number: int) -> SourceLine:
    number = number or code.co_firstlineno  # the compiler gives some instructions no line
    file = code.co_filename
    if TRANSLATED_LINES in variables:
        file, number = variables[TRANSLATED_LINES][number - 1]
    return SourceLine(file, number, code.co_name, None, variables.get("__name__", ""), code.co_qualname)


def _line(places: Iterator[tuple[FrameType, int]]) -> SourceLine:
    """The innermost line outside torch, and the user's line that led there if it is a package's."""
    found = fallback = None
    for frame, number in places:
        kind = owner(frame.f_code.co_filename)
        if kind == "user" or (kind == "package" and not found):
            here = line_in(frame.f_code, frame.f_globals, number)
            if kind == "user":
                return found._replace(caller=here) if found else here
            found = here
        elif kind == "torch" and not fallback:
            fallback = line_in(frame.f_code, frame.f_globals, number)
    return found or fallback or NOWHERE


def line_from(innermost: FrameType | None) -> SourceLine:
    return _line((frame, frame.f_lineno) for frame in outward(innermost))


def current_line() -> SourceLine:
    return line_from(sys._getframe(1))


def line_of(error: BaseException) -> SourceLine:
    places: list[tuple[FrameType, int]] = []
    step: TracebackType | None = error.__traceback__
    while step is not None:
        places.append((step.tb_frame, step.tb_lineno))
        step = step.tb_next
    return _line(reversed(places))
