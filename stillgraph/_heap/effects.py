"""Calls that may change what no record shows: files, the settings of Python and torch, and an extension's own state."""

from __future__ import annotations

import sys
import warnings
from types import BuiltinFunctionType, ClassMethodDescriptorType, FrameType, MethodDescriptorType, ModuleType
from typing import Any

from stillgraph._python.origins import code_owner

# All that these keep is in the objects that they are given, or is never read back.
_WITHOUT_STATE = set(
    """abc _abc array bisect _bisect builtins collections _collections _collections_abc contextlib contextvars
    _contextvars copy copyreg dataclasses datetime _datetime enum fractions functools _functools genericpath heapq
    _heapq importlib _frozen_importlib inspect itertools json _json logging math numbers numpy operator _operator
    posixpath ntpath pprint re _sre statistics string struct _struct textwrap time types typing _weakref""".split()
)
_HARMLESS = {"warn", "getenv", "fspath", "__getitem__", "_getframe", "exc_info", "get_ident", "__enter__", "__exit__"}
_TRUSTED_CLASSES = ("str.", "bytes.", "bytearray.", "TensorBase.", "_TensorBase.", "_VariableFunctionsClass.")
_NATIVE_METHODS = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)
_TORCHS_SETTERS = ("set_", "use_", "register_module_", "__setattr__", "__set__")


def is_trusted_package(module: object) -> bool:
    """Whether all calls by which its C code changes hidden state are listed here."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "torch", "torchvision")


def is_of_extension(function: Any) -> bool:
    """Whether it is a C function or method of any other package, or of none that can be told."""
    if not issubclass(type(function), BuiltinFunctionType):
        return False
    holder = function.__self__
    if function.__module__ or isinstance(holder, ModuleType):
        return not is_trusted_package(function.__module__ or holder.__name__)
    if holder is None:  # a static method, which does not know its class
        return not function.__qualname__.startswith(_TRUSTED_CLASSES)
    classes = (*(holder.__mro__ if issubclass(type(holder), type) else ()), *type(holder).__mro__)
    native = (kind for kind in classes if type(vars(kind).get(function.__name__)) in _NATIVE_METHODS)
    return not is_trusted_package(next(native, type(holder)).__module__)


def _is_stateful(module: object, name: str) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names and package not in _WITHOUT_STATE and name not in _HARMLESS


def enters_unseen_state(frame: FrameType) -> bool:
    """For a function of Python's or torch's that is written in Python."""
    module, code = frame.f_globals.get("__name__"), frame.f_code
    if code_owner(code, frame.f_globals) == "torch":
        return code.co_name.startswith(_TORCHS_SETTERS) and not code.co_qualname.startswith("Module.")
    return _is_stateful(module, code.co_name) and code is not warnings.catch_warnings.__init__.__code__


def changes_unseen_state(function: Any) -> bool:
    """For a function in C. A trusted method's effect is on its object, which is looked at."""
    module, name = function.__module__, function.__name__
    is_setter = module == "torch" and name.startswith(_TORCHS_SETTERS)
    return is_setter or _is_stateful(module, name) or is_of_extension(function)
