"""All references that a running model holds, and which of them can be given another object."""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stillgraph._heap import parts
from stillgraph._heap.records import Record
from stillgraph._python.callers import FrameState
from stillgraph._python.origins import is_looping_builtin, line_from, owner
from stillgraph._torch.private import storage_key
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore import traversal
from stillgraph.exporters.from_torch.explore.states import beside_frames
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.sharing import is_shared_with_numpy, overlaps, root_of
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array, stand_in_class
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Storage

Pattern = tuple[Hashable, ...]  # a variable and the steps from it; all items of a list have one
Put = Callable[[Any], None]

_ITEM = "[]"
_TABLES = (dict, OrderedDict, defaultdict, Counter)
# The items that these lead to can be replaced.
_OVER_LISTS: tuple[type, ...] = (type(iter([])), type(reversed([])), enumerate, zip)


@dataclass(frozen=True)
class Reference:
    """A variable, an item or an attribute, with its value."""

    value: Any
    pattern: Pattern | None  # None inside an object that is not taken apart by name
    put: Put | None


def has_attributes_only(value: Any) -> bool:
    kind = type(value)
    return (
        parts.native_base(kind) in (object, types.SimpleNamespace)
        and not parts.slots_of(kind)
        and parts.attributes_of(value) is not None
    )


def members(value: Any, pattern: Pattern | None) -> list[Reference] | None:
    """The references inside a container. None for one that is not taken apart by name."""

    def inside(step: Hashable) -> Pattern | None:
        return pattern and (*pattern, step)

    kind = type(value)
    if kind is tuple:
        return [Reference(item, inside(index), None) for index, item in enumerate(value)]
    stand_in = stand_in_class(value)
    if (items := value if kind is list else stand_in.held_items(value) if stand_in else None) is not None:
        return [Reference(x, inside(_ITEM), functools.partial(items.__setitem__, i)) for i, x in enumerate(items)]
    if any(kind is table for table in _TABLES) and all(parts.is_value(numbers.settled(key)) for key in value):
        items = [(numbers.settled(key), x) for key, x in dict.items(value)]
        named = [Reference(x, inside(key), functools.partial(value.__setitem__, key)) for key, x in items]
        others = () if kind is dict else (parts.attributes_of(value), getattr(value, "default_factory", None))
        return [*named, *(Reference(held, None, None) for held in others)]
    if kind in _OVER_LISTS and (found := parts.parts_of(value)) is not None:
        return [Reference(part, inside(index), None) for index, part in enumerate(found)]
    if kind is types.CellType:
        put = functools.partial(setattr, value, "cell_contents")
        return [Reference(held, inside("cell"), put) for held in gc.get_referents(value)]
    return [Reference(parts.attributes_of(value), inside("attributes"), None)] if has_attributes_only(value) else None


def variables_of(held: FrameState) -> list[Reference]:
    """Only the model's own can be replaced, and those that `sum` and its like keep for it."""
    code = held.frame.frame.f_code
    function: Hashable = code.co_filename, code.co_firstlineno, code.co_name  # its code may be rewritten again
    if is_looping_builtin(code.co_filename):
        function = function, line_from(held.frame.frame)
    elif owner(code.co_filename) not in ("user", "package"):
        return [Reference(value, None, None) for value in (*held.variables.values(), *held.waiting, *held.operands)]
    return [
        *(
            Reference(x, (function, name), functools.partial(held.frame.assign, name))
            for name, x in held.variables.items()
        ),
        *(Reference(x, (function, index), _put_on_stack(held, index)) for index, x in enumerate(held.waiting)),
        *(Reference(value, None, None) for value in held.operands),
    ]


def _put_on_stack(held: FrameState, index: int) -> Put | None:
    """For the `n` of `n += f(x)`. Other objects there may be the interpreter's own, as a list that it builds is."""
    value = held.waiting[index]
    is_number = type(value) in (bool, int, float, *numbers.NUMPY_KINDS) or numbers.is_symbolic(value)
    can_put = (is_number or type(value) is np.ndarray) and held.frame.can_assign_waiting(index)
    return functools.partial(held.frame.assign_waiting, index) if can_put else None


def entries_of(changed: Mapping[Record, list[Any] | None], planned: Iterable[Pattern]) -> list[Reference]:
    """The attributes, globals and keys of objects from before the run: those that it has set, and those of a plan."""
    indices = [(record, key) for record, keys in changed.items() for key in keys or ()]
    indices += [(first, rest[0]) for first, *rest in planned if isinstance(first, Record) and rest[0] in first.value]
    return [
        Reference(record.value[key], (record, key), functools.partial(record.value.__setitem__, key))
        for record, key in dict.fromkeys(indices)
    ]


class Survey:
    """All references in a state. One that it does not find is one that the model cannot use."""

    def __init__(
        self, frames: Sequence[FrameState], call: Sequence[Any], tracer: Tracer, planned: Iterable[Pattern]
    ) -> None:
        self.real, self._heap, self._ours = tracer.real, tracer.heap, tracer.modes
        self.roots = [reference for held in frames for reference in variables_of(held)]
        changed = {record: record.keys_set() for record in self._heap.changed()}
        self.entries = entries_of(changed, planned)
        others = [*call, *beside_frames(self._heap, self.real, [x for x, keys in changed.items() if keys is None])]
        self.references: list[Reference] = []
        self._holders: dict[int, list[Reference]] = {}
        self._tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray[Any, Any]] = []  # the real ones
        traversal.walk([*self.roots, *self.entries, *(Reference(x, None, None) for x in others[::-1])], self._visit)

    def is_fixed(self, value: Any) -> bool:
        return traversal.is_fixed(value, self._heap) or any(value is mode for mode in self._ours)

    def _visit(self, reference: Reference) -> list[Reference]:
        self.references.append(reference)
        value, kind = reference.value, type(reference.value)
        if parts.is_value(value):
            return []
        (holders := self._holders.setdefault(id(value), [])).append(reference)
        if len(holders) > 1:
            return []
        if issubclass(kind, torch.Tensor):
            self._tensors.append(value)
        elif issubclass(kind, np.ndarray):
            self.arrays.append(value)
            if not value.dtype.hasobject:  # its base is no reference that the model uses
                return []
        if kind is not tuple and self.is_fixed(value):
            return []
        if (named := members(value, reference.pattern)) is not None:
            return named
        held = vars(value).values() if issubclass(kind, torch.Tensor) else traversal.parts_of(value)
        return [Reference(part, None, None) for part in held]

    def objects(self) -> list[Any]:
        """All that the run has made and can reach, each once."""
        return [holders[0].value for holders in self._holders.values() if not self.is_fixed(holders[0].value)]

    def can_replace(self, value: Any) -> bool:
        """Whether all that hold it can be given another object."""
        return not self.is_fixed(value) and all(holder.put for holder in self.holders(value))

    def holders(self, value: Any) -> list[Reference]:
        return self._holders[id(value)]

    def memory_of(self, tensor: torch.Tensor) -> Storage | int:
        return self.real.lift(tensor).stands_for.memory if self.real.is_traced(tensor) else storage_key(tensor)

    @functools.cached_property
    def _sharers(self) -> Counter[Storage | int]:
        return Counter(map(self.memory_of, self._tensors))

    def shares_memory(self, value: Any) -> bool:
        """For a tensor or an array."""
        if type(value) is np.ndarray:
            return len(self.sharing_with(value)) > 1
        return self._sharers[self.memory_of(value.tensor if is_data_array(value) else value)] > 1

    def sharing_with(self, array: np.ndarray[Any, Any]) -> list[Any]:
        """The real arrays, and the tensors, that lie in the memory of this real one."""
        mirrors = (getattr(self.memory_of(x), "mirror", x) for x in self._tensors)
        pairs = zip(self._tensors, mirrors, strict=True)
        tensors = [
            x for x, real in pairs if real is not None and is_shared_with_numpy(real) and overlaps(real, [array])
        ]
        return [*(x for x in self.arrays if root_of(x) is root_of(array) or np.may_share_memory(x, array)), *tensors]

    def can_copy(self, tensor: Any) -> bool:
        """Whether only the tensors and arrays of this survey reach its memory, and it is nothing but a value."""
        kind = type(tensor)
        if is_data_array(tensor):
            return not tensor.is_read_only and self.can_copy(tensor.tensor)
        if kind is np.ndarray:
            is_alone = root_of(tensor).base is None and root_of(tensor) not in self._heap
            return is_alone and tensor.flags.writeable and not self.shares_memory(tensor)
        is_plain = kind is torch.Tensor or (issubclass(kind, Traced) and kind.plain is torch.Tensor)
        if (
            not is_plain
            or tensor in self._heap
            or vars(tensor)
            or tensor.requires_grad
            or weakref.getweakrefcount(tensor)
        ):
            return False
        memory = self.memory_of(tensor)
        if isinstance(memory, Storage):
            return memory.is_private and memory.mirror is None and not memory.living_twins()
        is_dense = tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_quantized or tensor.is_meta)
        return is_dense and self.real.is_born(tensor) and not is_shared_with_numpy(tensor)
