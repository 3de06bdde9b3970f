"""Takes a value of the state apart into its tensors and numbers, and all else, which is its outline."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._heap import parts
from stillgraph._heap.parts import is_stand_in
from stillgraph._sources import trees
from stillgraph.exporters.from_torch.stateful.unread import is_unread, read
from stillgraph.exporters.from_torch.values import numbers

LeafKey = tuple[str, torch.dtype, int | None]  # its path, its dtype, and its rank unless it is a Python number


class NotCarriable(Unsupported):
    """State that no input of a graph can hold."""

    def __init__(
        self, path: str, why: str, is_from_stand_in: bool = False, way_out: str = "Keep that state in a tensor."
    ) -> None:
        super().__init__(
            f"The model keeps {path.rstrip('.')} for its next call, and {why}.",
            f"{way_out} Or pass stateful=False (--no-stateful), if each call is to start from the state at export.",
        )
        self.path, self.is_from_stand_in = path, is_from_stand_in


@dataclass(frozen=True)
class StateOutline:
    """A value without its tensors and numbers. Equal outlines differ in nothing but those."""

    key: Hashable
    build: Callable[[dict[Hashable, Any]], Any] = field(compare=False)  # gets the leaves, and adds what it makes


class Outliner:
    """Outlines all places of one state, so that an object that two of them hold stays one."""

    def __init__(self, stays: Callable[[Any], bool], depends_on_data: Callable[[torch.Tensor], bool]) -> None:
        """What `stays` was there before the run, and is known by its identity."""
        self._stays, self._depends_on_data = stays, depends_on_data
        self._seen: dict[int, tuple[Any, StateOutline | None]] = {}
        self.leaves: dict[LeafKey, Any] = {}

    def of(self, value: Any, path: str) -> StateOutline:
        if type(value) in (bool, int, float) or numbers.is_symbolic(value):
            if (node := numbers.node_of(value)) is None:
                raise NotCarriable(path, "it is beyond int64")
            return self._leaf((path, node.dtype, None), value)
        if is_unread(value):  # it has been put in another place
            read(value)
        if parts.is_value(value):
            return StateOutline(("value", repr(value)), lambda _: value)
        if value is parts.MISSING or self._stays(value):
            return StateOutline(("object", id(value)), lambda _: value)
        if id(value) in self._seen:
            if (known := self._seen[id(value)][1]) is None:
                raise NotCarriable(path, "it holds itself")
            return known
        self._seen[id(value)] = value, None
        is_tensor = isinstance(value, torch.Tensor) and _can_be_input(value)
        found = self._leaf((path, value.dtype, value.dim()), value) if is_tensor else self._container(value, path)
        self._seen[id(value)] = value, found
        return found

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def _leaf(self, key: LeafKey, value: Any) -> StateOutline:
        while key in self.leaves:
            key = f"{key[0]}'", *key[1:]
        self.leaves[key] = value
        return StateOutline(key, lambda made: made[key])

    def _constant(self, value: Any, path: str) -> StateOutline:
        """An object that cannot be built anew, such as an array or a function. It serves for as long as it is equal."""
        key = self._fingerprint(value, path)

        def build(made: dict[Hashable, Any]) -> Any:
            if self._fingerprint(value, path) != key:
                raise NotCarriable(path, f"it changes a {type(value).__qualname__}, for which no tensor can stand")
            return value

        return StateOutline((path, key), build)

    def _fingerprint(self, whole: Any, path: str) -> Hashable:
        inside = list(parts.reachable(whole, lambda part: self._stays(part) or is_stand_in(part)))
        indices, found = {id(part): index for index, part in enumerate(inside)}, list[Hashable]()
        for part in inside:
            kind = type(part)
            if self._stays(part) or parts.is_inert(part) or issubclass(kind, (type, ModuleType)):
                found.append(id(part))
            elif issubclass(kind, torch.Tensor) and not self._depends_on_data(part):
                found.append(_bytes_of(part))
            elif is_stand_in(part) or parts.is_iterator(part) or (held := parts.parts_of(part)) is None:
                raise NotCarriable(path, f"no tensor can stand for a {type(whole).__qualname__}", is_stand_in(whole))
            else:
                code = part.__code__.co_qualname if kind is FunctionType else None
                found.append((code, *(repr(x) if parts.is_value(x) else indices.get(id(x)) for x in held)))
        return tuple(found)

    def _container(self, value: Any, path: str) -> StateOutline:
        is_deque = type(value) is deque
        fields = dict(enumerate(value)) if is_deque or type(value) is torch.Size else trees.fields_of(value)
        if fields is None or not all(isinstance(name, str) or parts.is_value(name) for name in fields):
            return self._constant(value, path)
        inner = {name: self.of(held, f"{path}{trees.step_to(name)}") for name, held in fields.items()}
        key = path, id(type(value)), is_deque and value.maxlen, tuple(inner.items())

        def assembled(held: Mapping[Any, Any]) -> Any:
            if type(value) is torch.Size:
                return torch.Size(list(held.values()))
            return deque(held.values(), value.maxlen) if is_deque else trees.built_like(value, dict(held))

        def build(made: dict[Hashable, Any]) -> Any:
            if key not in made:
                made[key] = assembled({name: outline.build(made) for name, outline in inner.items()})
            return made[key]

        return StateOutline(key, build)


def _can_be_input(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_meta or tensor.is_quantized)


def _bytes_of(tensor: torch.Tensor) -> Hashable:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense().resolve_conj()
    entries = b"" if plain.is_meta else plain.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), entries
