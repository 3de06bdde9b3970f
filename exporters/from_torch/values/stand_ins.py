"""What all stand-ins have in common: a class that passes for eager's, and one interface for those that handle them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from stillgraph._heap.parts import StandInClass
from stillgraph._python.origins import owner
from stillgraph.rewrites.ir.graph import Node


def is_asked_by_model(depth: int = 2) -> bool:
    """torch and we must see the real class."""
    return owner(sys._getframe(depth).f_code.co_filename) not in ("ours", "torch")


class Disguised(StandInClass):
    """The metaclass that makes a stand-in's class pass for `plain`, however the model asks for it."""

    plain: type

    def __eq__(cls, other: object) -> bool:
        return cls is other or (is_asked_by_model() and cls.plain is undisguised(other))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain(*args, **kwargs) if is_asked_by_model() else super().__call__(*args, **kwargs)

    def __hash__(cls) -> int:
        return hash(cls.plain)

    def __repr__(cls) -> str:
        return repr(cls.plain)

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.plain.__name__


def undisguised(value: Any) -> Any:
    return value.plain if isinstance(value, Disguised) else value


@property  # type: ignore[misc]
def apparent_class(stand_in: Any) -> type:
    """For `__class__`, on which `isinstance` and `match` fall back."""
    kind: type = type(stand_in).plain if is_asked_by_model() else type(stand_in)
    return kind


class StateBuilder(Protocol):
    """Takes the description of a state. Paths join where the keys are equal, and then their values are merged."""

    def add_key(self, *parts: Hashable) -> None: ...

    def add_value(self, value: Node, setter: Callable[[Node], None], has_any_size: bool = False) -> None:
        """`setter` gets the choice between the values of all paths."""


class StandIn(metaclass=Disguised):
    """An object in the place of one that depends on the data. Where a method gives None, it is taken as any other."""

    __slots__ = ()
    plain: ClassVar[type] = object

    def describe_in(self, state: StateBuilder) -> Sequence[Any] | None:
        """Adds its own keys and values, and gives the objects that it holds."""
        return None

    def held_items(self) -> list[Any] | None:
        """The list in which it holds objects, each of which may be given a stand-in."""
        return None

    def saved(self) -> Callable[[], None] | None:
        """Gives a function that puts it back to what it is now."""
        return None

    def length_from_data(self) -> Any:
        """What `len` gives in rewritten code."""
        return None

    def as_subscript(self) -> Any:
        return self

    def as_tensor(self) -> Any:
        """For an array: its entries, as a file takes and gives them."""
        return None

    def as_columns(self) -> Any:
        """For a list: an item whose numbers and arrays are each a `Column` of those of all items."""
        return None

    def call_with(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call of torch's in which it is an argument. Only a container is asked."""
        raise NotImplementedError

    def require_returnable(self) -> None:
        """It is among the model's results."""


@dataclass(frozen=True)
class Column:
    """The numbers or arrays that stand in one place of all items of a list."""

    entries: Any  # a tensor, with an axis for the items unless `is_ragged`
    dtype: Any  # NumPy's
    is_ragged: bool = False  # they differ in length, and lie end to end


ADOPTED: dict[type, type[StandIn]] = {}  # torch's symbolic numbers, which act as ours do


def stand_in_class(value: Any) -> type[StandIn] | None:
    kind: Any = type(value)
    return kind if isinstance(kind, Disguised) else ADOPTED.get(kind)  # type: ignore[return-value]


def is_data_list(value: Any) -> bool:
    """Whether it stands for a list whose length depends on the data."""
    return isinstance(type(value), Disguised) and type(value).plain is list and value.held_items() is not None


def is_data_array(value: Any) -> bool:
    """Whether it stands for a NumPy array."""
    return isinstance(type(value), Disguised) and type(value).is_array


def class_names() -> set[str]:
    """As an error from C spells them."""
    kinds: list[Any] = [StandIn, *ADOPTED]
    for kind in kinds:
        kinds += [] if kind in ADOPTED else kind.__subclasses__()
    return {vars(type)["__name__"].__get__(kind) for kind in kinds}


@dataclass(frozen=True)
class IdentityGuard:
    """Provided while plain objects may have given way to stand-ins. It refuses the questions that would show that."""

    on_is: Callable[[Any, Any], None]
    on_id: Callable[[Any], None]
