"""The tensors and NumPy arrays inside a model's arguments and results, and their names.

They are in pytree order. Those inside any other object follow the order of its attributes.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import re
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Array
from stillgraph._heap import parts
from stillgraph._heap.heap import ARGUMENTS
from stillgraph._heap.parts import is_stand_in
from stillgraph._torch.private import pytree

ShapeOf = Callable[[int, torch.Tensor], Sequence[object]]  # gets a tensor and its place in a call

_OPENED: tuple[type, ...] = (object, types.SimpleNamespace, dict, OrderedDict, defaultdict, list, tuple)


class _Attribute(str):
    """Tells an attribute's name from a key of the same object."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return type(other) is _Attribute and str(self) == str(other)

    __hash__ = str.__hash__


def _is_struct(value: Any) -> bool:
    """As `torch.max` returns. pytree does not keep its field names."""
    return isinstance(value, tuple) and hasattr(value, "n_fields")


def has_entries(value: Any) -> bool:
    """Whether it is a tensor, or a NumPy array of real numbers, or a stand-in for either."""
    if not isinstance(value, np.ndarray):
        return isinstance(value, torch.Tensor) or (is_stand_in(value) and type(value).is_array)
    if value.dtype == object:
        return all(isinstance(entry, (int, float, np.integer, np.floating)) for entry in value.flat)
    return value.dtype.kind in "biuf" and value.itemsize <= 8


def as_tensor(value: Any) -> torch.Tensor:
    """Of what `has_entries`. An array of Python's numbers gives float64."""
    if not isinstance(value, np.ndarray):
        tensor: torch.Tensor = value if isinstance(value, torch.Tensor) else value.as_tensor()
        return tensor
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray | np.matrix):
        raise UsageError(f"A file cannot take or give a NumPy {type(value).__name__}. Use plain arrays in its place.")
    dtype = np.float64 if value.dtype == object else value.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(value, dtype, order="C"))


def _is_leaf(value: Any) -> bool:
    return _is_struct(value) or is_stand_in(value)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The parts of an object that pytree does not know. Modules, functions and classes have none."""
    kind = type(value)
    if _is_struct(value):
        return dict(zip(map(_Attribute, value.__match_args__), value, strict=True))
    if kind is types.MappingProxyType:
        return dict(value)
    if kind is np.ndarray and value.dtype == object and any(map(has_entries, value.flat)):
        return dict(enumerate(value.flat))
    if callable(value) or parts.native_base(kind) not in _OPENED or parts.is_inert(value) or is_stand_in(value):
        return None
    if isinstance(value, (enum.Enum, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return None
    items = dict(
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()
    )
    slots = {slot.__name__: parts.slot_value(slot, value) for slot in _slots_in_order(kind)}
    attributes = {
        _Attribute(name): held
        for name, held in {**slots, **(parts.attributes_of(value) or {})}.items()
        if held is not parts.MISSING and not str(name).startswith("__") and items.get(name, parts.MISSING) is not held
    }
    return items | attributes


def _slots_in_order(kind: type) -> list[Any]:
    written = [name for base in reversed(kind.__mro__) for name in vars(base).get("__slots__", ())]
    return sorted(
        parts.slots_of(kind), key=lambda slot: written.index(slot.__name__) if slot.__name__ in written else -1
    )


def _blank_like(value: Any) -> Any:
    """An object of the same class, made without running any of its code. None if it is immutable."""
    kind: Any = type(value)
    if isinstance(value, (tuple, types.MappingProxyType)):
        return None
    if kind is np.ndarray:
        return np.empty_like(value)
    base: Any = parts.native_base(kind)
    blank = base.__new__(kind)
    if isinstance(value, defaultdict):
        blank.default_factory = value.default_factory
    return blank


def _filled(blank: Any, like: Any, fields: dict[Any, Any]) -> Any:
    kind: Any = type(like)
    base: Any = parts.native_base(kind)
    if _is_struct(like) or kind is types.MappingProxyType:
        return kind(fields.values() if _is_struct(like) else fields)
    items = {key: held for key, held in fields.items() if type(key) is not _Attribute}
    made = tuple.__new__(kind, items.values()) if blank is None else blank
    for key, held in items.items() if isinstance(made, (dict, np.ndarray)) else ():
        base.__setitem__(made, np.unravel_index(key, made.shape) if kind is np.ndarray else key, held)
    if isinstance(made, list):
        list.extend(made, items.values())
    for slot in parts.slots_of(kind):
        if _Attribute(slot.__name__) in fields:
            slot.__set__(made, fields[_Attribute(slot.__name__)])
    attributes = parts.attributes_of(like)
    if attributes is like:
        made.__dict__ = made
    for name, held in (attributes or {}).items():  # one that is no field is hidden, or doubles an item
        vars(made)[name] = fields.get(_Attribute(name), items.get(name, held))
    return made


def built_like(like: Any, fields: dict[Any, Any]) -> Any:
    return _filled(_blank_like(like), like, fields)


def step_to(key: Any) -> str:
    """The text that leads from an object to that one of its fields."""
    return f".{key}" if type(key) is _Attribute else f"[{key!r}]"


class Leaf(NamedTuple):
    value: Any
    name: str  # the nearest key or attribute
    path: tuple[str, ...]


@dataclasses.dataclass
class _Tree:
    """A pytree whose leaves may be objects that hold further trees."""

    spec: Any
    children: list[Leaf | _Object]

    @classmethod
    def of(cls, tree: Any, name: str, path: tuple[str, ...], around: tuple[int, ...], opens_all: bool) -> _Tree:
        try:
            found, spec = pytree.tree_flatten_with_path(tree, is_leaf=_is_leaf)
        except ValueError:  # a registered container without keys
            leaves, spec = pytree.tree_flatten(tree, is_leaf=_is_leaf)
            found = [((pytree.SequenceKey(place),), leaf) for place, leaf in enumerate(leaves)]
        children: list[Leaf | _Object] = []
        for steps, value in found:
            keys = [getattr(step, "key", getattr(step, "name", None)) for step in steps]
            own = next((str(key) for key in reversed(keys) if isinstance(key, str) and key), name)
            leaf = Leaf(value, own, (*path, *map(_step_text, steps, keys)))
            fields = None if id(value) in around or parts.is_value(value) else fields_of(value)
            inner = fields and cls.of(fields, own, leaf.path, (*around, id(value)), opens_all)
            is_opened = inner and (opens_all or any(has_entries(x.value) for x in inner.leaves()))
            children.append(_Object(value, inner) if inner and is_opened else leaf)
        return cls(spec, children)

    def leaves(self) -> Iterator[Leaf]:
        for child in self.children:
            yield from child.fields.leaves() if isinstance(child, _Object) else [child]

    def built(self, values: Iterator[Any], copies: Mapping[int, Any]) -> Any:
        """`copies` has the new objects around this tree, for the parts that point back to them."""
        children = []
        for child in self.children:
            if isinstance(child, _Object):
                blank = _blank_like(child.like)
                inner = copies if blank is None else {**copies, id(child.like): blank}
                children.append(_filled(blank, child.like, child.fields.built(values, inner)))
            else:
                children.append(copies.get(id(value := next(values)), value))
        return pytree.tree_unflatten(children, self.spec)


@dataclasses.dataclass
class _Object:
    like: Any
    fields: _Tree


def _step_text(step: Any, key: Any) -> str:
    return f".{key}" if type(key) is _Attribute else str(step)


def leaves_of(tree: Any, default: str = "output") -> list[Leaf]:
    return list(_Tree.of(tree, default, (), (), opens_all=False).leaves())


def argument_leaves(name: str, value: Any) -> list[Leaf]:
    """Their paths start with the argument's name."""
    return [leaf._replace(path=(name, *leaf.path)) for leaf in leaves_of(value, name.partition("[")[0])]


def named_leaves(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Leaf]:
    pairs = zip(names, (*args, *kwargs.values()), strict=True)
    return [leaf for name, value in pairs for leaf in argument_leaves(name, value)]


def path_text(leaf: Leaf) -> str:
    return "".join(leaf.path)


def named_tensors(result: Any, default: str = "output") -> list[tuple[str, torch.Tensor]]:
    """The tensors in order, each with its nearest dict key or field name."""
    return [(leaf.name, as_tensor(leaf.value)) for leaf in leaves_of(result, default) if has_entries(leaf.value)]


def tensor_paths(result: Any) -> list[tuple[str, ...]]:
    return [leaf.path for leaf in leaves_of(result) if has_entries(leaf.value)]


@dataclasses.dataclass(frozen=True)
class Outline:
    """All of a result but its tensors' values and sizes."""

    names: list[str]
    tensor_paths: list[tuple[str, ...]]
    others: dict[tuple[str, ...], str]  # by path
    containers: str
    has_data_numbers: bool

    @classmethod
    def of(cls, result: Any) -> tuple[Outline, list[Any]]:
        """Also gives all leaves."""
        tree = _Tree.of(result, "output", (), (), opens_all=True)
        leaves = list(tree.leaves())
        tensors = [leaf for leaf in leaves if has_entries(leaf.value)]
        others = {leaf.path: leaf.value for leaf in leaves if not has_entries(leaf.value)}
        outline = cls(
            [leaf.name for leaf in tensors],
            [leaf.path for leaf in tensors],
            {path: _shown(value) for path, value in others.items()},
            repr([tree.spec, *((type(x.like), x.fields.spec) for x in _objects(tree))]),
            any(map(is_stand_in, others.values())),
        )
        return outline, [leaf.value for leaf in leaves]

    def value_in_place_of(self, other: Outline) -> str | None:
        """Tells of a number or a text that stands where the other has tensors."""
        for path, shown in self.others.items():
            if shown != "None" and any(own[: len(path)] == path for own in other.tensor_paths):
                return f"result{''.join(path)} is {shown[:60]}"
        return None

    def other_difference(self, other: Outline) -> str | None:
        """Where their tensors differ too, a None or a container comes and goes with those."""
        has_same_tensors = self.tensor_paths == other.tensor_paths
        for path in {**self.others, **other.others}:
            ours, theirs = (outline.others.get(path, "nothing") for outline in (self, other))
            if ours != theirs and (has_same_tensors or {ours, theirs} != {"None", "nothing"}):
                return f"result{''.join(path)} is {ours[:60]} or {theirs[:60]}"
        return "the result has other containers" if has_same_tensors and self.containers != other.containers else None


def _shown(value: Any) -> str:
    if is_stand_in(value):
        return "a number that depends on the data"
    if parts.is_value(value) or isinstance(value, (enum.Enum, np.ndarray, np.generic, set, frozenset, type)):
        return repr(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def unique_names(names: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """A repeated name gets its index; one that is `taken` gets underscores."""
    totals, seen, used = Counter(names), Counter[str](), set(taken)
    result = []
    for name in names:
        new = f"{name}_{seen[name]}" if totals[name] > 1 else name
        seen[name] += 1
        while new in used or (new != name and new in totals):
            new += "_"
        used.add(new)
        result.append(new)
    return result


@dataclasses.dataclass
class Call:
    """The arguments of one call of a model. Each use gets new containers, and new objects around the tensors."""

    leaves: list[Any]
    _tree: _Tree
    written: tuple[str, ...] = ()  # the paths of the tensors in the arguments that count as outputs too
    is_renewed: bool = True  # it gets the objects among its arguments as they were before any call

    @classmethod
    def of(cls, args: Any, kwargs: Mapping[str, Any] | None = None) -> Call:
        both = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
        tree = _Tree.of(both, "input", (), (), opens_all=False)
        return cls([leaf.value for leaf in tree.leaves()], tree)

    @functools.cached_property
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(as_tensor(leaf) for leaf in self.leaves if has_entries(leaf))

    @property
    def tensors(self) -> list[torch.Tensor]:
        """A new list, with one for each array."""
        return list(self._tensors)

    def with_tensors(
        self, tensors: Sequence[torch.Tensor], as_array: Callable[[torch.Tensor], Any] = torch.Tensor.numpy
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Where it has an array, that place gets an array again."""
        rest = iter(tensors)

        def new(leaf: Any) -> Any:
            return next(rest) if isinstance(leaf, torch.Tensor) else as_array(next(rest).cpu())

        args, kwargs = self._tree.built((new(leaf) if has_entries(leaf) else leaf for leaf in self.leaves), {})
        return args, kwargs

    def replaced(self, tensors: Sequence[torch.Tensor]) -> Call:
        other = Call.of(*self.with_tensors(tensors))
        return dataclasses.replace(self, leaves=other.leaves, _tree=other._tree)

    def argument_names(self, model: Callable[..., Any]) -> list[str]:
        """One for each argument, after the model's parameters."""
        args, kwargs = self.with_tensors(self.tensors)
        try:
            parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
            positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        except (TypeError, ValueError):
            positional = []
        return [*positional[: len(args)], *(f"input[{at}]" for at in range(len(positional), len(args))), *kwargs]

    def _named(self, model: Callable[..., Any]) -> list[Leaf]:
        args, kwargs = self.with_tensors(self.tensors)
        return named_leaves(self.argument_names(model), args, kwargs)

    def names(self, model: Callable[..., Any]) -> list[str]:
        """A name for each tensor."""
        names = [re.sub(r"\W", "_", leaf.name) for leaf in self._named(model) if has_entries(leaf.value)]
        return names if len(names) == len(self.tensors) else ["input"] * len(self.tensors)

    def roots(self, model: Callable[..., Any]) -> dict[str, Any]:
        """By name, the objects that every run shares: the model, and the arguments that hold no tensor."""
        around = {id(child.like) for child in _objects(self._tree)}
        shared = [leaf for leaf in self.leaves if not has_entries(leaf) and id(leaf) not in around]
        names = {id(leaf.value): path_text(leaf) for leaf in self._named(model)}
        found = {names.get(id(leaf), "an argument"): leaf for leaf in shared if not parts.is_value(leaf)}
        return {"self": model, **found, ARGUMENTS: tuple(shared)}

    def check_like(self, first: Call, label: str, shape_of: ShapeOf) -> None:
        """A file has one shape for each input, and the first call's other arguments are part of it."""
        ours, theirs = _outline(self, shape_of), _outline(first, shape_of)
        if ours != theirs:
            raise UsageError(
                f"{label} is ({', '.join(ours)}), but the example is ({', '.join(theirs)}). "
                "A static graph takes one shape and dtype for each tensor, and fixes all other arguments. "
                "For a size that varies, pass dynamic_axes or dynamic_batch."
            )


def _objects(tree: _Tree) -> Iterator[_Object]:
    for child in tree.children:
        if isinstance(child, _Object):
            yield child
            yield from _objects(child.fields)


def describe(array: torch.Tensor | np.ndarray[Any, Any]) -> str:
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def _outline(call: Call, shape_of: ShapeOf) -> list[str]:
    plain, places = (int, float, str, bool, type(None)), enumerate(call.tensors)
    return [
        f"{str(leaf.dtype).removeprefix('torch.')}[{', '.join(map(str, shape_of(*next(places))))}]"
        if has_entries(leaf)
        else repr(leaf)
        if isinstance(leaf, plain)
        else type(leaf).__name__
        for leaf in call.leaves
    ]


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        raise UsageError(
            "NumPy and onnxruntime cannot exchange bfloat16. Let the model take and return float32 or float16."
        )
    return tensor.detach().cpu().resolve_conj().numpy().copy()
