"""Inputs whose class derives from `Tensor`. The capture gives the model plain ones, so the class must not matter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import CodeType
from typing import Any

import torch
from torchvision import tv_tensors

from stillgraph._base.refusals import Refused
from stillgraph._python.names import names_of
from stillgraph._python.origins import code_owner

_OF_EVERY_CLASS = {"__module__", "__doc__", "__dict__", "__new__", "__init__", "__repr__", "__annotations__"}
_OF_EVERY_CLASS |= {"__firstlineno__", "__static_attributes__", "__deepcopy__", "__reduce_ex__", "__weakref__"}


def require_plain_behaviour(
    inputs: Mapping[str, torch.Tensor], entered: Collection[tuple[CodeType, dict[str, Any]]]
) -> None:
    """`entered` is the code of all runs, each with its globals."""
    for name, kind in ((name, type(x)) for name, x in inputs.items() if type(x) is not torch.Tensor):
        own = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
        # torchvision's transforms take a plain tensor for an image, and its base class only hands results on.
        askers = ("user",) if kind is tv_tensors.Image else ("user", "package")
        overridden = {key for base in own if base is not tv_tensors.TVTensor for key in vars(base)} - _OF_EVERY_CLASS
        read = {x for code, variables in entered if code_owner(code, variables) in askers for x in names_of(code).read}
        if any(hasattr(torch.Tensor, key) for key in overridden) or any(base.__name__ in read for base in own):
            raise Refused(
                f"The input {name} has the class {kind.__name__}, which may change what the model does.",
                f"Pass {name}.as_subclass(torch.Tensor). A file takes plain arrays.",
            )
