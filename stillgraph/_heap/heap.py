"""All objects that were there before a run, and that the model's code can reach.

An object is recorded before any code that can reach it runs: from the model and its arguments at the start,
and from a function's globals when that function is entered. So what a run changed can be told, and undone.
torch, NumPy and Python's own library are trusted to keep no state that a result depends on.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import importlib.util
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from stillgraph._heap import iterators, parts
from stillgraph._heap.effects import is_of_extension
from stillgraph._heap.parts import Parts, is_stand_in
from stillgraph._heap.records import Contents, Namespace, Pool, Record, TensorRecord, entry_path, variable_of
from stillgraph._heap.threads import OtherThreads
from stillgraph._python.names import names_of
from stillgraph._python.origins import code_owner, is_our_class, module_owner
from stillgraph._torch.private import OPERATOR_NAMESPACE, storage_key, untraced

_Found = tuple[Any, str, bool]  # an object, its path, and whether a variable holds it directly
ARGUMENTS = "the arguments"  # the root that holds those of a call
_ENVIRONMENT = {"environ", "getenv"}


class Heap:
    """The objects from before a run, each with a record of what it held."""

    def __init__(self, roots: Mapping[str, Any], *, is_eager: bool) -> None:
        """An eager run writes to tensors for real. It also fills packages' lazy tables, which must stay filled."""
        self._is_eager = is_eager
        self._owners = ("user",) if is_eager else ("user", "package")
        self._known: dict[int, Any] = {}
        self._restorable, self._lasting = Pool(), Pool()
        self._stamps: dict[Record, Hashable] = {}  # when this run last changed a lasting object
        self._left_changed: dict[str, tuple[Any, Any]] = {}  # what was there, and what is
        self._contents: dict[int, Contents] = {}
        self._tallies: dict[int, Record] = {}
        self._unread: dict[Namespace, set[str]] = {}  # globals that no code has named yet
        self._namespaces: dict[int, Namespace] = {}
        self._trusted: set[Namespace] = set()
        self._mentioned: set[str] = set()
        self._reads_any_name = False
        self._empty_caches: set[int] = set()
        self._classes: list[Namespace] = []
        self._threads = OtherThreads()
        self._foreign: set[Record] = set()  # that other threads write to
        self._threads.look()
        self.read: set[str] = set()
        self.storage_paths: dict[int, str] = {}
        self.entered: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.functions: dict[int, list[FunctionType]] = {}  # by the id of their code
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.generators: list[Any] = []
        self.opaque: list[str] = []  # objects that may change unseen
        self._extension_functions: set[str] = set()  # the names under which they are held
        self._rewinders: dict[Record, iterators.Rewind | None] = {}
        self._unseen_iterators: list[Record] = []
        self.is_stale = False  # a tally turned out to be read, after runs that added to it
        self._arguments = roots.get(ARGUMENTS, ())
        with untraced():
            self._walk([(value, name, False) for name, value in {**roots, "builtins": builtins}.items()])

    def __contains__(self, value: object) -> bool:
        return id(value) in self._known

    def __len__(self) -> int:
        return len(self._known)

    def tensor_bytes(self) -> int:
        return sum(x.numel() * x.element_size() for x in self._known.values() if issubclass(type(x), torch.Tensor))

    def classes(self) -> set[type]:
        """Of the known objects."""
        return set(map(type, self._known.values()))

    def held_once(self, value: Any) -> list[Any]:
        """A tuple or a tensor that only one known object holds, with those inside it of which that is true too."""
        is_tensor = isinstance(value, torch.Tensor)
        if not is_tensor and not isinstance(value, (tuple, list)):
            return []
        if value not in self:  # the items of a list
            return [part for item in value for part in self.held_once(item)]
        holders = (holder for holder in gc.get_referrers(value) if holder in self)
        if isinstance(value, list) or sum(part is value for x in holders for part in gc.get_referents(x)) > 1:
            return []
        if not is_tensor:
            return [value, *self.held_once(list(value))]
        tensors = (other for other in self._known.values() if isinstance(other, torch.Tensor) and other is not value)
        return [] if value.numel() and any(storage_key(x) == storage_key(value) for x in tensors) else [value]

    def include(self, ours: Any) -> None:
        """An object of ours that all runs share, and that equals only itself."""
        self._known[id(ours)] = ours

    def holders_of(self, value: Any) -> list[Any]:
        """The known objects that refer to it, and the namespaces of the classes that do."""
        holders = [x for x in self._known.values() if any(part is value for part in gc.get_referents(x))]
        return holders + [space for space in self._classes if any(part is value for part in space.value.values())]

    def is_only_in_arguments(self, value: Any) -> bool:
        """Whether it is plain data that the caller passes, and that the model itself does not hold."""
        inside = {id(part) for part in parts.reachable(self._arguments, callable) if not callable(part)}
        todo, seen = [value], {id(value)}
        while todo and seen <= inside:
            holders = [holder for holder in self.holders_of(todo.pop()) if id(holder) not in seen]
            todo += holders
            seen.update(map(id, holders))
        return seen <= inside

    def restore_arguments(self) -> None:
        """As if the caller passed them anew."""
        for record in self.changed() if self._arguments else ():
            if self.is_only_in_arguments(record.value):
                record.restore()

    def holds_stand_in(self, value: Any) -> bool:
        return any(map(is_stand_in, parts.reachable(value, lambda part: part in self or is_stand_in(part))))

    def enter(self, code: CodeType, variables: dict[str, Any]) -> None:
        """Records what `code` can reach through its globals."""
        self.entered[id(code)] = code, variables
        names, source = names_of(code), code_owner(code, variables)
        self._mentioned |= names.mentioned
        self.read |= names.read
        self._reads_any_name |= names.may_read_any_name and source == "user"
        found: list[_Found] = []
        if source in self._owners:
            space = self._namespace(variables, "", is_trusted=False)
            space.names = None if names.uses_reflection else space.names
            found += [(module, "", False) for module in _imported(names.imported, variables)]
        if names.mentioned & _ENVIRONMENT and source in self._owners and os.environ not in self:
            self._known[id(os.environ)] = os.environ
            self._lasting.add(Record(vars(os.environ)["_data"], "os.environ"))
        with untraced():
            self._walk(found)
        if names.hands_on_functions and (handed := names.read & self._extension_functions):
            self.opaque.append(f"{min(handed)}, a function of an extension")  # no hook sees a call from C
        for record in [record for record in self._tallies.values() if not self._is_tally(record.path)]:
            self._stop_sparing(record)
        for space in self._namespaces.values():
            if read := {name for name in space.spared if not self._is_tally(name)}:
                self.is_stale, space.spared = True, space.spared - read
        self._restorable.forget()
        self._lasting.forget()

    def _is_tally(self, name: str) -> bool:
        """A counter or a log, which the model adds to and never reads. Those keep what the runs put in."""
        return name.isidentifier() and name not in self.read and not self._reads_any_name

    def _stop_sparing(self, record: Record) -> None:
        self.is_stale |= record.change() is not None
        self._restorable.add(self._tallies.pop(id(record.value)))

    def _namespace(self, variables: dict[str, Any], path: str, is_trusted: bool) -> Namespace:
        if id(variables) not in self._namespaces:
            space = self._namespaces[id(variables)] = Namespace(variables, path)
            self._known[id(variables)] = variables
            space.names, self._unread[space] = self._mentioned, set(variables)
            if is_trusted:  # it may have set something up, so that going back would break it
                self._lasting.add(space)
                self._trusted.add(space)
            else:
                self._restorable.add(space)
        return self._namespaces[id(variables)]

    def _named_globals(self) -> Iterator[_Found]:
        for space, unread in list(self._unread.items()):
            named = sorted(unread if space.names is None else unread & self._mentioned)
            unread.difference_update(named)
            for name in named:
                value = space.entries[name]
                if type(value) in (int, float) and self._is_tally(name):
                    space.spared.add(name)
                elif space in self._trusted and not isinstance(value, (ModuleType, type)):
                    self._watch_shallowly(value, f"{space.path}{name}")
                elif not name.startswith("__"):
                    yield value, f"{space.path}{name}", True

    def _watch_shallowly(self, value: Any, path: str) -> None:
        """For what the model may have put into a trusted module, or onto one of its functions."""
        held = vars(value) if type(value) is FunctionType else value
        if type(held) in (dict, list, set, SimpleNamespace) and held is not sys.modules and held not in self:
            self._known[id(held)] = held
            self._lasting.add(Record(vars(held) if type(held) is SimpleNamespace else held, path))

    def _walk(self, found: list[_Found]) -> None:
        todo = deque(found)  # breadth first, so that each object gets its shortest path
        while todo := todo or deque(self._named_globals()):
            value, path, is_variable = todo.popleft()
            if id(value) in self._tallies and path != self._tallies[id(value)].path:
                self._stop_sparing(self._tallies[id(value)])
            if id(value) not in self._known and not parts.is_value(value):
                self._known[id(value)] = value
                todo.extend(self._visit(value, path, is_variable))

    def _visit(self, value: Any, path: str, is_variable: bool) -> list[_Found]:
        kind = type(value)
        if kind in (dict, OrderedDict, set) and not value:  # most of a module's tables
            self._restorable.add(Record(value, path))
            return []
        if issubclass(kind, type):
            return self._visit_class(value)
        if issubclass(kind, ModuleType):
            self._visit_module(value)
            return []
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(value, path)
        if issubclass(kind, parts.AroundModel):
            return [(value.model, "self", False)]
        if is_our_class(kind) or parts.is_inert(value) or (kind is FunctionType and self._is_trusted(value)):
            return []
        if is_of_extension(value):
            self._extension_functions.add(variable_of(path))
        elif kind is functools.partial and is_of_extension(value.func):
            self.opaque.append(f"{path}, which calls an extension")
        if issubclass(kind, parts.GENERATORS):
            self.generators.append(value)
            return []
        record = Record(value, path)
        if record.before is None:
            self.opaque.append(f"{path}, a {kind.__qualname__}")
            self._unseen_iterators += [record] if hasattr(kind, "__next__") else []
            return []
        if parts.is_iterator(value):
            self._lasting.add(record)
            self._rewinders[record] = iterators.rewinder_of(value)
        elif is_variable and self._is_tally(path) and _can_tally(value):
            self._tallies[id(value)] = record
        elif parts.is_restorable(value):
            self._restorable.add(record)
        if issubclass(kind, np.ndarray):
            self.arrays.append(value)
        elif kind is parts.CACHE and not value.cache_info().currsize:
            self._empty_caches.add(id(value))
        elif kind is FunctionType:
            self.functions.setdefault(id(value.__code__), []).append(value)
        return _labelled(value, path, record.before, is_variable)

    def _is_trusted(self, function: FunctionType) -> bool:
        """A decorator of torch's or Python's still leads to the function inside it."""
        source = code_owner(function.__code__, function.__globals__)
        return source == "ours" or (source not in self._owners and not function.__closure__)

    def _visit_class(self, kind: type) -> list[_Found]:
        if not parts.is_python_class(kind):
            return []
        source = module_owner(sys.modules.get(kind.__module__))
        (attributes,) = gc.get_referents(vars(kind))
        space = Namespace(attributes, f"{kind.__name__}.", kind)
        relatives: list[_Found] = [(other, "", False) for other in (*kind.__bases__, type(kind))]
        if source not in self._owners:
            space.names = self._mentioned
            self._lasting.add(space)
            return relatives
        self._restorable.add(space)
        self._classes.append(space)
        return [*relatives, *((held, f"{space.path}{name}", False) for name, held in attributes.items())]

    def _visit_module(self, module: ModuleType) -> None:
        source = module_owner(module)
        if source != "ours" and type(module) is not OPERATOR_NAMESPACE:
            space = self._namespace(vars(module), f"{module.__name__}.", is_trusted=source not in self._owners)
            space.names = None if source == "user" else space.names

    def _visit_tensor(self, tensor: torch.Tensor, path: str) -> list[_Found]:
        if torch.nn.parameter.is_lazy(tensor):
            return []
        self._restorable.add(TensorRecord(tensor, path))
        self.storage_paths.setdefault(storage_key(tensor), path)
        has_bytes = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested
        if self._is_eager and has_bytes and storage_key(tensor) not in self._contents:
            with contextlib.suppress(RuntimeError):  # a wrapper subclass keeps its entries in its attributes
                self._contents[storage_key(tensor)] = Contents(tensor, path)
        return [(vars(tensor), f"{path}.", False)]

    def changed(self) -> list[Record]:
        """The restorable objects that are not as they were."""
        if self._is_eager:  # it may have moved a tensor, which no batch sees
            self._restorable.forget()
        found = self._restorable.changed()
        if found and self._threads.look():
            found = [record for record in found if not self._is_left_to_others(record)]
        return found

    def _is_left_to_others(self, record: Record) -> bool:
        """Finds the parts of a changed object that other threads write to. Tells whether no other has changed."""

        def is_theirs(key: Any, now: Any) -> bool:
            model = (code for code, _ in self.entered.values())
            is_stored = self._threads.have_stored(record.value, variable_of(record.path), key, model)
            return is_stored and not self.holds_stand_in(now)

        if (keys := record.changed_keys()) is None:
            if record not in self._foreign and is_theirs(None, record.change()):
                self._foreign.add(record)
            return record in self._foreign
        for key in keys:
            if is_theirs(key, record.value.get(key)):
                record.leave_to_others(key)
        return bool(record.foreign) and record.change() is None

    def look_again(self) -> None:
        """After a tensor was moved in place."""
        self._restorable.forget()

    def stamps(self, now: Hashable) -> list[tuple[int, Hashable]]:
        """For what cannot be put back: when this run last changed it. Call it at every `now`."""
        for record in self._lasting.changed():
            self._stamps[record] = now
            for path, old, new in record.differences():
                self._left_changed[path] = self._left_changed.get(path, (old,))[0], new
            self._lasting.accept(record)
        return [(id(record), stamp) for record, stamp in self._stamps.items()]

    def differences(self) -> list[tuple[str, Any, Any]]:
        """Each change since the last `restore`, by its path, with what was there and what is."""
        with untraced():
            found = [difference for record in self.changed() for difference in record.differences()]
            found += [(path, parts.MISSING, new) for path, new in self.lasting_changes().items()]
            return found + [(c.path, parts.MISSING, c.copy()) for c in self._contents.values() if c.has_changed]

    def lasting_changes(self) -> dict[str, Any]:
        """Those of the differences that cannot be put back."""
        with untraced():
            self.stamps(True)
        changes = ((path, new) for path, (old, new) in self._left_changed.items() if not parts.is_same(old, new))
        return {path: new for path, new in changes if not isinstance(new, ModuleType)}

    def advanced_iterators(self) -> dict[Record, iterators.Rewind | None]:
        """Those that the runs since the last `restore` have taken items from, or may have."""
        self.lasting_changes()
        unseen = dict.fromkeys(self._unseen_iterators if "next" in self.read else ())
        paths = {record.path for record in self._rewinders if record in self._stamps}  # one may lie inside another
        return {record: rewind for record, rewind in self._rewinders.items() if record.path in paths} | unseen

    def restore(self) -> None:
        with untraced(), torch.no_grad():
            for tally in self._tallies.values():
                self._drop_stand_ins(tally)
            for record in self.changed():
                if type(record.value) is parts.CACHE:  # it can only be emptied, which would lose the user's entries
                    if not self._is_eager or id(record.value) in self._empty_caches:
                        record.restore()
                    record.accept()
                else:
                    record.restore()
                if type(record) is TensorRecord:
                    self.look_again()
            for contents in self._contents.values():
                if contents.has_changed:
                    contents.restore()
            self.stamps(True)
            self._stamps.clear()
            self._left_changed.clear()
            self.is_stale = False

    def _drop_stand_ins(self, tally: Record) -> None:
        """They mean nothing outside their run."""
        assert tally.before is not None
        if type(tally.value) is list and not self._is_eager:
            for index in reversed(range(len(tally.before) - 2, len(tally.value))):
                if self.holds_stand_in(tally.value[index]):
                    del tally.value[index]

    def saved(self) -> Callable[[], None]:
        """Gives a function that puts the restorable objects back to what they are now."""
        present = {record: record.of_now() for record in self.changed()}

        def undo() -> None:
            for record in {**dict.fromkeys(self.changed()), **present}:
                if (wanted := present.get(record, record)).change() is not None:
                    wanted.restore()
                    if type(wanted) is TensorRecord:
                        self.look_again()

        return undo

    @contextlib.contextmanager
    def accepting(self) -> Iterator[None]:
        """What changes inside, as an import fills registries, is taken to have been so from the start."""
        with untraced():
            earlier = set(self.changed())
        yield
        with untraced():
            for record in set(self.changed()) - earlier:
                self._restorable.accept(record)


def _can_tally(value: Any) -> bool:
    held = gc.get_referents(value)[0] if type(value) is CellType and gc.get_referents(value) else None
    return type(value) is list or type(held) in (int, float)


def _imported(imports: tuple[tuple[str, int], ...], variables: dict[str, Any]) -> Iterator[ModuleType]:
    for name, dots in imports:
        with contextlib.suppress(ImportError, KeyError):
            yield sys.modules[importlib.util.resolve_name("." * dots + name, variables.get("__package__"))]


def _labelled(value: Any, path: str, held: Parts, is_variable: bool) -> list[_Found]:
    """The parts of `value`, each with its own path."""
    kind, attributes, *rest = held
    found: list[_Found] = [(kind, "", False), (attributes, f"{path}.", False)]
    found += [(part, f"{path}.{slot.__name__}", False) for slot, part in zip(parts.slots_of(kind), rest, strict=False)]
    if kind is FunctionType:
        cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
        found += [(cell, name, True) for cell, name in cells]
        return found + [(defaults, f"the defaults of {value.__name__}", False) for defaults in rest[:2]]
    if issubclass(kind, dict):
        found += [(entry, entry_path(path, key), False) for key, entry in dict.items(value)]
    elif issubclass(kind, (list, tuple)):
        found += [(item, f"{path}[{place}]", False) for place, item in enumerate(rest) if not parts.is_value(item)]
    return found + [(part, path, is_variable and kind is CellType) for part in rest if not parts.is_value(part)]
