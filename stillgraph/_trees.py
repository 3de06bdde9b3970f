"""The tensors inside a model's arguments and results, and their names."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._errors import UsageError
from stillgraph.exporters._torch_private import pytree


def _is_struct(value: Any) -> bool:
    """As `torch.max` returns. pytree does not keep its field names."""
    return isinstance(value, tuple) and hasattr(value, "n_fields")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a container that pytree does not know."""
    if _is_struct(value):
        return dict(zip(value.__match_args__, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _walk(tree: Any, name: str, outer: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...], torch.Tensor]]:
    """Each tensor with its nearest key, and the path of the container that holds it."""
    try:
        leaves = pytree.tree_flatten_with_path(tree, is_leaf=_is_struct)[0]
    except ValueError:  # a registered container without keys
        leaves = [((), leaf) for leaf in pytree.tree_leaves(tree)]
    for path, leaf in leaves:
        keys = [getattr(step, "key", getattr(step, "name", None)) for step in path]
        own = next((key for key in reversed(keys) if isinstance(key, str) and key), name)
        if isinstance(leaf, torch.Tensor):
            yield own, (*outer, *map(str, path[:-1])), leaf
        elif (fields := _fields(leaf)) is not None:
            yield from _walk(dict(fields), own, (*outer, *map(str, path)))


def named_tensors(result: Any, default: str = "output") -> list[tuple[str, torch.Tensor]]:
    """The tensor leaves in pytree order, each with its nearest dict key or field name."""
    return [(name, tensor) for name, _, tensor in _walk(result, default)]


def containers(result: Any) -> list[int]:
    """For each tensor leaf, a number that those in the same container share."""
    paths = [path for _, path, _ in _walk(result, "")]
    return [paths.index(path) for path in paths]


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
    """The arguments of one call of a model."""

    leaves: list[Any]
    spec: Any

    @classmethod
    def of(cls, args: Any, kwargs: Mapping[str, Any] | None = None) -> Call:
        leaves, spec = pytree.tree_flatten((args if isinstance(args, tuple) else (args,), dict(kwargs or {})))
        return cls(leaves, spec)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return args, kwargs

    def replaced(self, tensors: Sequence[torch.Tensor]) -> Call:
        return Call.of(*self.with_tensors(tensors))

    def names(self, model: Callable[..., Any]) -> list[str]:
        """A name for each tensor, after the model's parameters."""
        args, kwargs = self.with_tensors(self.tensors)
        try:
            parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
            positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        except (TypeError, ValueError):
            positional = []
        named = [*zip([*positional, *["input"] * len(args)], args, strict=False), *kwargs.items()]
        names = [re.sub(r"\W", "_", own) for name, value in named for own, _ in named_tensors(value, name)]
        return names if len(names) == len(self.tensors) else ["input"] * len(self.tensors)

    def check_like(self, first: Call, label: str) -> None:
        """A file has one shape for each input, and the first call's other arguments are part of it."""
        ours, theirs = _outline(self), _outline(first)
        if ours != theirs:
            raise UsageError(
                f"{label} is ({', '.join(ours)}), but the example is ({', '.join(theirs)}). "
                "A static graph takes one shape and dtype for each tensor, and fixes all other arguments."
            )


def describe(array: torch.Tensor | np.ndarray[Any, Any]) -> str:
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def _outline(call: Call) -> list[str]:
    plain = (int, float, str, bool, type(None))
    return [
        describe(leaf)
        if isinstance(leaf, torch.Tensor)
        else repr(leaf)
        if isinstance(leaf, plain)
        else type(leaf).__name__
        for leaf in call.leaves
    ]
