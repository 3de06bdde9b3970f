"""Makes a stand-in's class pass for the class that eager has, however the model asks for it."""

from __future__ import annotations

import sys
from typing import Any

from stillgraph._torch.frames import owner


def is_asked_by_model(depth: int = 2) -> bool:
    """torch and we must see the real class."""
    return owner(sys._getframe(depth).f_code.co_filename) not in ("ours", "torch")


class Disguised(type):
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
