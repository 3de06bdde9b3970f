"""The dtypes that a primitive takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Kind:
    """A set of dtypes. Unless it `varies`, all places of one kind in a node have the same."""

    name: str
    has: Callable[[torch.dtype], bool]
    varies: bool = False


ANY = Kind("any", lambda dtype: True)
OTHER = Kind("other", lambda dtype: True, varies=True)
BOOL = Kind("bool", lambda dtype: dtype == torch.bool)
NUMBER = Kind("number", lambda dtype: dtype != torch.bool)
FLOAT = Kind("float", lambda dtype: dtype.is_floating_point)
INTEGER = Kind("integer", lambda dtype: dtype != torch.bool and not dtype.is_floating_point)
INDEX = Kind("index", lambda dtype: dtype in (torch.int32, torch.int64), varies=True)
INT64 = Kind("int64", lambda dtype: dtype == torch.int64)


@dataclass(frozen=True)
class Types:
    inputs: tuple[Kind, ...]
    result: Kind
    optional: Kind | None = None  # of one more input
    repeated: Kind | None = None  # of any number of further ones

    def __str__(self) -> str:
        names = [kind.name for kind in self.inputs]
        if self.optional:
            names.append(f"[{self.optional.name}]")
        if self.repeated:
            names.append(f"{self.repeated.name}...")
        return f"{', '.join(names) or '()'} → {self.result.name}"

    def accept(self, inputs: Sequence[torch.dtype], result: torch.dtype) -> bool:
        kinds, further = list(self.inputs), len(inputs) - len(self.inputs)
        if self.repeated:
            kinds += [self.repeated] * further
        elif self.optional and further == 1:
            kinds.append(self.optional)
        if len(kinds) != len(inputs):
            return False
        taken: dict[Kind, torch.dtype] = {}
        places = zip((*kinds, self.result), (*inputs, result), strict=True)
        return all(
            kind.has(dtype) and (kind.varies or taken.setdefault(kind, dtype) == dtype) for kind, dtype in places
        )
