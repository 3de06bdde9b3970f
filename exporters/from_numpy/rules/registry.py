"""The table of rules. A rule has those parameters of NumPy's function that it follows. Others are refused."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from stillgraph._base.refusals import Unsupported

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """How one function is followed."""

    function: Callable[..., Any]
    family: str
    gives: Literal["new", "view", "nothing"] = "new"  # a view may be a copy too; "nothing" writes to an argument
    target: int = 0  # the argument that it views or writes to
    keeps_order: bool = True  # from operands in C's order, it makes a result in that order
    gives_scalars: bool = True  # and no arrays without axes
    takes_objects: bool = False
    may_give_tensors: bool = True  # if it gets any
    limit: str = ""


RULES: dict[int, Rule] = {}  # by the id of NumPy's function
NAMES: dict[str, Rule] = {}


def follows(names: str, family: str = "", **traits: Any) -> Callable[[F], F]:
    """For functions such as `sum`, `linalg.inv` or `ndarray.sum`. Those that this NumPy lacks are passed over."""

    def register(function: F) -> F:
        rule = Rule(function, family or getattr(function, "func", function).__module__.rpartition(".")[2], **traits)
        for name in names.split():
            found = functools.reduce(lambda holder, part: getattr(holder, part, None), name.split("."), np)  # type: ignore[arg-type,return-value]
            if found is not None:
                RULES[id(found)] = NAMES[name] = rule
        return function

    return register


def with_methods(names: str) -> str:
    return " ".join(f"{name} ndarray.{name}" for name in names.split())


def only(**choices: tuple[Any, ...]) -> None:
    """Each keyword has the argument, and then the values that are followed."""
    for name, (given, *followed) in choices.items():
        if not any(type(given) is type(value) and given == value for value in followed):
            raise Unsupported(f"This function of NumPy's is followed only with {name}={followed[0]!r}.")
