"""The tensors and numbers inside the objects that one call of `forward` hands to the next, such as a KV cache."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stillgraph._base.errors import RefusalError
from stillgraph._base.generation import CONTEXT, SOURCE
from stillgraph._heap.parts import is_stand_in, is_value
from stillgraph._sources.trees import built_like, fields_of, step_to


class Lengths(NamedTuple):
    """Of the tokens before a call, and of the encoder's input. In a capture they are stand-ins."""

    context: Any
    source: Any


@dataclass(frozen=True)
class Extent:
    """A size or a counter: the length that `follows` names, up to `most`. Without that, it is always `most`."""

    follows: str | None
    most: int | None = None

    def at(self, lengths: Lengths) -> Any:
        if self.follows is None:
            return self.most
        length = getattr(lengths, self.follows)
        return length if self.most is None else torch.sym_min(length, self.most)


class TensorForm(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


Outline = dict[str, Any]  # by its path, each part: a `TensorForm`, an int, or a text that stands for anything else


def _fields(value: Any) -> dict[Any, Any] | None:
    is_leaf = isinstance(value, torch.Tensor) or is_value(value) or hasattr(type(value), "from_pretrained")
    return None if is_leaf else fields_of(value)


def parts_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    def walk(value: Any, path: str, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if id(value) in around:
            raise RefusalError(f"generate hands on {path}, which holds itself. Only a tree of objects can be carried.")
        if (fields := _fields(value)) is None:
            yield path, value
        for key, held in (fields or {}).items():
            yield from walk(held, path + step_to(key), (*around, id(value)))

    return dict(part for name, value in objects.items() for part in walk(value, name, ()))


def copied(objects: Mapping[str, Any], new: Callable[[str, Any], Any]) -> dict[str, Any]:
    """New objects, around what `new` gives for each part and its path."""

    def copy(value: Any, path: str) -> Any:
        if (fields := _fields(value)) is None:
            return new(path, value)
        return built_like(value, {key: copy(held, path + step_to(key)) for key, held in fields.items()})

    return {name: copy(value, name) for name, value in objects.items()}


def cloned(objects: Mapping[str, Any]) -> dict[str, Any]:
    return copied(objects, lambda path, x: x.clone() if isinstance(x, torch.Tensor) else x)


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorForm(value.dtype, tuple(value.shape))
    if type(value) is int:
        return value
    is_plain = is_value(value) or isinstance(value, (enum.Enum, type, torch.dtype, torch.device))
    return repr(value) if is_plain else f"a {type(value).__name__}"


def outline_of(objects: Mapping[str, Any]) -> Outline:
    return {path: described(value) for path, value in parts_of(objects).items()}


@dataclass(frozen=True)
class HeldTensor:
    path: str
    dtype: torch.dtype
    shape: tuple[Extent, ...]

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "_", self.path).strip("_")


class Holdings:
    """What all calls after the first were seen to start from. A capture proves that each call keeps this form."""

    def __init__(self, like: Mapping[str, Any], seen: Sequence[tuple[Lengths, Outline]]) -> None:
        self._like, first = like, seen[0][1]
        for _, outline in seen:
            if odd := outline.keys() ^ first.keys():
                raise _irregular(min(odd), "comes and goes")
        self.tensors, self._counters, self._others = list[HeldTensor](), dict[str, Extent](), dict[str, Any]()
        lengths = [each for each, _ in seen]
        for path, part in first.items():
            parts = [outline[path] for _, outline in seen]
            kinds = {
                (x.dtype, len(x.shape)) if isinstance(x, TensorForm) else int if type(x) is int else x for x in parts
            }
            if len(kinds) > 1:
                raise _irregular(path, "changes its value or its type")
            if isinstance(part, TensorForm):
                axes = zip(*(x.shape for x in parts), strict=True)
                self.tensors.append(HeldTensor(path, part.dtype, tuple(_extent(path, lengths, n) for n in axes)))
            elif type(part) is int:
                self._counters[path] = _extent(path, lengths, parts)
            else:
                self._others[path] = part

    def built(self, tensors: Sequence[torch.Tensor], lengths: Lengths) -> dict[str, Any]:
        """An axis with a window may have more slots than entries."""
        parts = {path: extent.at(lengths) for path, extent in self._counters.items()}
        for held, tensor in zip(self.tensors, tensors, strict=True):
            for axis, extent in enumerate(held.shape):
                if extent.follows and extent.most is not None:
                    tensor = tensor.narrow(axis, 0, extent.at(lengths))
            parts[held.path] = tensor
        return copied(self._like, parts.get)

    def taken_apart(self, objects: Mapping[str, Any], lengths: Lengths) -> tuple[list[torch.Tensor], list[Any]]:
        """Their tensors, and by how much each size and counter differs from its extent."""
        parts = parts_of(objects)
        expected = {*self._others, *self._counters, *(held.path for held in self.tensors)}
        changed = [
            path for path, x in self._others.items() if is_stand_in(parts.get(path)) or described(parts.get(path)) != x
        ]
        if odd := [*sorted(parts.keys() ^ expected), *changed]:
            raise ValueError(f"{odd[0]} is not as it was in the calls of generate")
        tensors = [parts[held.path] for held in self.tensors]
        drift = [parts[path] - extent.at(lengths) for path, extent in self._counters.items()]
        for held, tensor in zip(self.tensors, tensors, strict=True):
            drift += [size - extent.at(lengths) for size, extent in zip(tensor.shape, held.shape, strict=True)]
        return tensors, drift


def _extent(path: str, lengths: Sequence[Lengths], values: Sequence[int]) -> Extent:
    for extent in (Extent(None, values[0]), Extent(CONTEXT), Extent(SOURCE), Extent(CONTEXT, max(values))):
        if all(extent.at(each) == value for each, value in zip(lengths, values, strict=True)):
            return extent
    raise _irregular(path, "has a size that follows neither the number of tokens nor a window of them")


def _irregular(path: str, how: str) -> RefusalError:
    return RefusalError(
        f"generate cannot be followed: from one token to the next, {path} {how}. "
        "Export one step of the model with its state instead, as serving.md shows."
    )
