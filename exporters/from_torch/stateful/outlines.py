"""Takes a value of the state apart into its tensors and numbers, and all else, which is its outline."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._heap import parts
from stillgraph._heap.parts import is_stand_in
from stillgraph._sources import trees
from stillgraph.exporters.from_torch.stateful.unread import is_unread, read
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.sharing import root_of
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array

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

    def __init__(
        self, stays: Callable[[Any], bool], depends_on_data: Callable[[torch.Tensor], bool], numpy_paths: set[str]
    ) -> None:
        """What `stays` was there before the run, and is known by its identity.

        `numpy_paths` learns where NumPy holds data. Its arrays and scalars elsewhere stay the real ones.
        """
        self._stays, self._depends_on_data, self._numpy_paths = stays, depends_on_data, numpy_paths
        self._memories: dict[int, Any] = {}  # the real arrays that own the memory of those so far
        self._copied: set[int] = set()  # the ids of those for which a leaf has a copy
        self._seen: dict[int, tuple[Any, StateOutline | None]] = {}
        self.leaves: dict[LeafKey, Any] = {}

    def of(self, value: Any, path: str) -> StateOutline:
        kind = numbers.numpy_kind(value)
        if is_data_array(value) or (kind and is_stand_in(value)):
            self._numpy_paths.add(path)
        if type(value) in (bool, int, float) or numbers.is_symbolic(value) or (kind and path in self._numpy_paths):
            if (node := numbers.node_of(value)) is None:
                raise NotCarriable(path, "it is beyond int64")
            leaf = self._leaf((path, node.dtype, None), value)
            return (
                StateOutline((leaf.key, kind), lambda made: numbers.of_kind(leaf.build(made), kind)) if kind else leaf
            )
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
        if isinstance(value, torch.Tensor) and _can_be_input(value):
            found = self._leaf((path, value.dtype, value.dim()), value)
        else:
            found = self._array(value, path) or self._container(value, path)
        self._seen[id(value)] = value, found
        return found

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def _leaf(self, key: LeafKey, value: Any) -> StateOutline:
        while key in self.leaves:
            key = f"{key[0]}'", *key[1:]
        self.leaves[key] = value
        return StateOutline(key, lambda made: made[key])

    def _array(self, value: Any, path: str) -> StateOutline | None:
        if type(value) is np.ndarray and path in self._numpy_paths:
            root = root_of(value)
            if root.base is not None or self._stays(root) or (value := scoped.get(NumPy).array_for(value)) is None:
                return None
            self._note_memory(root, path, is_copied=True)
        if not is_data_array(value):
            return None
        leaf, dtype = self._leaf((path, value.tensor.dtype, value.ndim), value.tensor), value.dtype
        key = leaf.key, dtype
        return StateOutline(
            key, lambda made: made.setdefault(key, scoped.get(NumPy).array_over(leaf.build(made), dtype))
        )

    def _note_memory(self, root: Any, path: str, is_copied: bool) -> None:
        if id(root) in (self._memories if is_copied else self._copied):
            raise NotCarriable(path, "it shares its memory with another array", way_out="Keep a copy().")
        self._memories[id(root)] = root
        self._copied |= {id(root)} if is_copied else set()

    def _constant(self, value: Any, path: str) -> StateOutline:
        """An object that cannot be built anew, such as an array or a function. It serves for as long as it is equal."""
        key = self._fingerprint(value, path)
        for part in parts.reachable(value, lambda part: self._stays(part) or is_stand_in(part)):
            if isinstance(part, np.ndarray):
                self._note_memory(root_of(part), path, is_copied=False)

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
