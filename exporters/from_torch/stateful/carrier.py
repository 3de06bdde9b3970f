"""Puts the state into the model before each run, and takes the next one out after it."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from stillgraph._heap.differences import listed
from stillgraph._heap.heap import Heap
from stillgraph._heap.parts import MISSING
from stillgraph._heap.places import Place, places_holding
from stillgraph._sources.trees import unique_names
from stillgraph.exporters.from_torch.control.restarts import Topic, may_learn
from stillgraph.exporters.from_torch.stateful import unread
from stillgraph.exporters.from_torch.stateful.changes import Changes, refusal, start_again
from stillgraph.exporters.from_torch.stateful.outlines import LeafKey, NotCarriable, Outliner, StateOutline
from stillgraph.exporters.from_torch.stateful.plan import Growing, Left, Phase, StatePlan
from stillgraph.exporters.from_torch.stateful.scratch import Scratch
from stillgraph.exporters.from_torch.stateful.size_caches import SizeCaches
from stillgraph.exporters.from_torch.values import numbers, views
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.sharing import root_of
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, Size, constant
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import EVERY_SITE
from stillgraph.rewrites.planning.ports import Axis, Carried, Port

DEFAULT_CAPACITY = 1024
_MOST_PHASES = 34  # a window of 32 items, the state at export, and one to spare
_HOOKS_IN_A_PHASE = 1 << 20
_COLLECTIONS = (list, tuple, dict)
_PHASE = Port("phase", torch.int64, (1,))


@dataclass
class _State:
    outlines: tuple[StateOutline, ...]
    leaves: dict[LeafKey, Left]

    def apart(self) -> _State:
        """The same in a phase of its own."""
        return _State((*self.outlines, StateOutline("apart", lambda made: None)), self.leaves)


class Carrier:
    """The state of one model, as the inputs and outputs of its graph."""

    def __init__(self, capacities: Mapping[str, int], includes_arguments: bool, axes: Sequence[Axis]) -> None:
        """With `includes_arguments`, objects among the arguments that hold no input may have state too."""
        self._capacities, self._changes = capacities, Changes(includes_arguments)
        self.includes_arguments = includes_arguments
        self._places, self._written = self._changes.places, self._changes.written
        self._owned: set[int] = set()  # values at export that only their place holds, so a stand-in may replace them
        self._scratch, self._numpy_paths = Scratch(), set[str]()
        self._axes: dict[Growing, Axis] = {}
        # Until it turns out otherwise, the first call may just set something up, as when it clamps a weight.
        self._may_settle, self.size_caches = True, SizeCaches(axes)
        self._plan, self._first = StatePlan(self.size_caches.is_of_sizes), _State((), {})
        self._first_hook = RemovableHandle.next_id
        self.state: tuple[Carried, ...] = ()
        self.first_call: dict[Node, torch.Tensor] = {}  # the value of each input of the state
        self.first_call.update({count: torch.tensor([0]) for count in self.size_caches.earlier_counts})

    @property
    def proven(self) -> dict[str, int]:
        """The capacities of the axes that no path takes as far as was assumed."""
        return {axis.name: max(own.most, 1) for own, axis in self._axes.items() if own.most < axis.capacity}

    def install(self, real: RealTensors) -> None:
        self.size_caches.begin_run()
        if not self._changes:
            return
        with oracle.building():
            *earlier, last = self._plan.phases.values()
            number = ops.reshape(_PHASE.node, ())
            at = next((at for at in range(len(earlier)) if oracle.decide(sizes.equal(number, at))), len(earlier))
            phase, copies = [*earlier, last][at], dict[int, Any]()
            # transformers adds hooks on its first call, and their numbers must be the same in each run.
            RemovableHandle.next_id = self._first_hook + (at + 1) * _HOOKS_IN_A_PHASE
            made: dict[Hashable, Any] = {key: self._stand_in(key, phase, real, copies) for key in phase.leaves}
            try:
                values = [outline.build(made) for outline in phase.outlines]
            except NotCarriable as problem:
                raise refusal(problem) from None
            for place, value in zip(self._places.values(), values, strict=False):
                place.put(value)
            for (_, tensor), value in zip(self._written.values(), values[len(self._places) :], strict=False):
                memory = real.lift(tensor).stands_for.memory
                memory.replace(real.node(value))
                memory.was_written = True  # so that a join compares it
            self._changes.logs.hide()

    def _stand_in(self, key: LeafKey, phase: Phase, real: RealTensors, copies: dict[int, Any]) -> Any:
        held = phase.constants.get(key)
        if held and held.real is not None:  # work on it then runs for real, as in the call that made it
            real.note(tensor := copy.deepcopy(held.real, copies), None, lambda view: view)
            return tensor
        if held:
            return self._cached(held) if held.is_of_sizes else _holding(held)
        slot, node = self._plan.slots[key], self._port(key).real
        if slot.bounds:
            node = ops.minimum(ops.maximum(node, slot.bounds[0]), slot.bounds[1])
        return _holding(Left(node, slot.device, slot.is_shared, slot.is_in_order))

    def _cached(self, held: Left) -> Any:
        earlier = self.size_caches.earlier(held.node)
        value = _holding(dataclasses.replace(held, node=earlier))

        def refresh() -> None:
            if held.device is None and numbers.value_of(value) is earlier:
                numbers.replace_value(value, held.node)
            elif held.device is not None and value.stands_for.node is earlier:
                value.become(_holding(held))

        self.size_caches.watch(held.node, refresh)
        return value

    def settled(self, program: Program, heap: Heap) -> Program:
        """Once all paths are in it."""
        if settled := self.size_caches.without_earlier_sizes(program, _PHASE.node):
            return settled
        self._may_settle = False
        self._start_again(heap)

    def end_run(self) -> None:
        """The logs are back where they were, so that only the model's own changes show."""
        self._changes.logs.reveal()

    def note_error(self, error: BaseException) -> None:
        """C code that gets a stand-in for unread state can only raise."""
        for stand_in in (*self._changes.logs.stand_ins, *self._scratch.stand_ins):
            if unread.is_named_in(error, stand_in):
                unread.read(stand_in)

    def _port(self, key: LeafKey) -> Port:
        shape = (size if isinstance(size, int) else self._axes[size] for size in self._plan.slots[key].shape)
        return Port(f"{key[0]} of rank {key[2]}", key[1], tuple(shape))

    def next_state(self, heap: Heap, real: RealTensors) -> list[Node]:
        """One value for each of `state`."""
        self.end_run()
        if self._changes.add(heap, real):
            self._start_again(heap)
        if self._changes.logs.have_other_holders(heap):
            start_again("a log has another name", len(heap))
        try:
            known_paths = len(self._numpy_paths)
            state = self._taken(heap, real, [place.get() for place in self._places.values()])
            if len(self._numpy_paths) > known_paths:
                self._start_again(heap)
            if self._may_settle and state.outlines == self._first.outlines and state != self._first:
                state = state.apart()
            has_grown = bool(self._changes) and self._plan.widen(state.outlines, state.leaves)
            if self._may_settle and self._plan.slots:
                self._may_settle = False
                if self._first.apart().outlines in self._plan.phases or self._plan.has_size_caches:
                    self._start_again(heap)
            if len(self._plan.phases) > _MOST_PHASES:
                most_varied = max(self._places.values(), key=self._forms)
                why = f"that is no tensor or number, and takes more than {_MOST_PHASES} lengths or values"
                raise NotCarriable(most_varied.path, why, way_out="Keep it in a tensor, or in a deque with a maxlen.")
        except NotCarriable as problem:
            self._leave_out(problem)
            self._start_again(heap)
        if has_grown:
            lists = [x for x in self._places.values() if isinstance(x.get(), _COLLECTIONS) and self._forms(x) > 2]
            if [place for place in lists if self._scratch.adopt(place)]:  # each length would cost a phase
                self._start_again(heap)
            self._settle("a call leaves the state in a new form", self._plan)
        return list(self._outputs(state))

    def _forms(self, place: Place) -> int:
        at = list(self._places).index(place.key)
        return len({outlines[at] for outlines in self._plan.phases})

    def _leave_out(self, problem: NotCarriable) -> None:
        holders = [place for place in self._places.values() if problem.path.startswith(place.path)]
        place = max(holders, key=lambda place: len(place.path), default=None)
        if not place or not self._scratch.adopt(place, None if problem.is_from_stand_in else problem):
            # Without the merging of lists, a stand-in may be a plain one.
            raise problem if problem.is_from_stand_in else refusal(problem)

    def _outlines(self, values: list[Any], outliner: Outliner, heap: Heap) -> list[StateOutline]:
        pairs = list(zip(self._places.values(), values, strict=True))
        is_left_out = {
            place: place in self._scratch and value is not place.initial and not _is_singleton(value, heap)
            for place, value in pairs
        }
        carried = {place: outliner.of(value, place.path) for place, value in pairs if not is_left_out[place]}
        for place, value in pairs:
            if is_left_out[place] and outliner.has_seen(value):  # what is added to it would show elsewhere
                self._scratch.note_read(place)
        return [carried.get(place) or self._scratch.outline(place, value, heap) for place, value in pairs]

    def _start_again(self, heap: Heap) -> NoReturn:
        if not may_learn(Topic.STATE):
            paths = self._changes.paths or ["a list"]
            raise refusal(NotCarriable(paths[-1], "each call keeps something in a new place"))
        heap.restore()
        initial = [place.initial for place in self._places.values()]
        self._owned = {id(part) for value in initial for part in heap.held_once(value)}
        self._owned |= {id(x) for place in self._places.values() for x in self._arrays_owned_by(place, heap)}
        self._plan = StatePlan(self.size_caches.is_of_sizes)
        self._first = self._taken(heap, RealTensors(), initial, is_first=True)
        self._settle(f"a call changes {listed(self._changes.paths) or 'a log'}")

    def _arrays_owned_by(self, place: Place, heap: Heap) -> list[Any]:
        """Its first array and that one's base, if it holds data later, and only the state's places reach its memory."""
        array = place.initial
        if type(array) is not np.ndarray or place.path not in self._numpy_paths:
            return []
        root, holders = root_of(array), places_holding(heap, array)
        is_alone = all(other is array or other is root or root_of(other) is not root for other in heap.arrays)
        is_alone &= root is array or not heap.holders_of(root)
        is_held_here = holders and all(holder.key in self._places for holder in holders)
        return [array, root] if is_alone and is_held_here else []

    def _settle(self, reason: str, subject: Hashable = None) -> NoReturn:
        while self._plan.widen(self._first.outlines, self._first.leaves):
            pass
        growing = self._plan.growing
        names = [f"state{at + 1 if at else ''}" for at in range(len(growing))]
        usual = self._capacities.get(EVERY_SITE)
        self._axes = {
            x: Axis(name, self._capacities.get(name) or usual or max(DEFAULT_CAPACITY, x.after_one_call))
            for x, name in zip(growing, names, strict=True)
        }
        self.state = tuple(self._described())
        self.first_call.update({x.port.node: _first_value(x) for x in self.state})
        start_again(reason, subject)

    def _taken(self, heap: Heap, real: RealTensors, values: list[Any], is_first: bool = False) -> _State:
        owned = self._owned if is_first else ()
        outliner = Outliner(lambda value: value in heap and id(value) not in owned, real.is_traced, self._numpy_paths)
        outlines = self._outlines(values, outliner, heap)
        apart = set(outliner.leaves)
        known = {key for key, x in outliner.leaves.items() if key[2] is not None and not real.is_traced(x)}
        for path, tensor in self._written.values():
            outlines.append(outliner.of(Traced.holding(real.node(tensor), tensor.device), f"{path} in place"))
        tensors = {key: real.lift(x) for key, x in outliner.leaves.items() if key[2] is not None}
        memories = [tensor.stands_for.memory for tensor in tensors.values()]
        leaves = {}
        for key, value in outliner.leaves.items():
            if key not in tensors:
                node = numbers.value_of(numbers.stand_in_for(value))
                leaves[key] = Left(node, is_of_sizes=self._is_of_sizes(node))
                continue
            view, is_owned = tensors[key].stands_for, is_first and id(value) in self._owned
            if key in apart and not is_owned and view.memory.origin in self._written:
                raise NotCarriable(key[0], "that is a view of a tensor that it writes to", way_out="Keep a clone().")
            is_private = is_owned or (view.memory.is_private and not view.memory.is_read_only)
            is_shared = not is_private or memories.count(view.memory) > 1 or bool(view.memory.living_twins())
            is_in_order = view.chain.rank < 2 or views.is_plain(view.chain, view.memory)
            is_real = key in known and (is_owned or real.is_born(value)) and value.is_leaf
            is_of_sizes = key in apart and self._is_of_sizes(view.node)
            leaves[key] = Left(view.node, value.device, is_shared, is_in_order, is_of_sizes, value if is_real else None)
        return _State(tuple(outlines), leaves)

    def _is_of_sizes(self, node: Node) -> bool:
        return self._may_settle and self.size_caches.is_of_sizes(node)

    def _described(self) -> Iterator[Carried]:
        slots, first = self._plan.slots, self._first.leaves
        first = {
            key: held for key, held in first.items() if key not in self._plan.phases[self._first.outlines].constants
        }
        names = unique_names([re.sub(r"\W+", "_", _plain_path(key)).removeprefix("self_").strip("_") for key in slots])
        for name, key in zip(names, slots, strict=True):
            (initial,) = Evaluator([], [])(first[key].node) if key in first else (None,)
            yield Carried(name, self._port(key), initial, source=_plain_path(key), bounds=slots[key].bounds)
        for own, axis in self._axes.items():
            source = next(_plain_path(key) for key, slot in slots.items() if own in slot.shape)
            size = self._size_of(own, first)
            yield Carried(axis.name, axis.count, torch.tensor([size]), axis, source)
        if len(self._plan.phases) > 1:
            forms = zip(self._places.values(), zip(*self._plan.phases, strict=True), strict=False)
            varied = [place.path for place, outlines in forms if len(set(outlines)) > 1]
            yield Carried("phase", _PHASE, torch.tensor([0]), source=next(iter(varied or self._changes.paths), ""))

    def _size_of(self, axis: Growing, leaves: Mapping[LeafKey, Left]) -> Size:
        pairs = (zip(self._plan.slots[key].shape, held.node.shape, strict=True) for key, held in leaves.items())
        return next((size for each in pairs for known, size in each if known is axis), 0)

    def _outputs(self, state: _State) -> Iterator[Node]:
        if not self._plan.phases:
            return
        constants = self._plan.phases[state.outlines].constants
        leaves = {key: held for key, held in state.leaves.items() if key not in constants}
        for key, slot in self._plan.slots.items():
            if key not in leaves:
                yield ops.full(
                    [size if isinstance(size, int) else 0 for size in slot.shape], (slot.bounds or [0])[0], key[1]
                )
                continue
            yield leaves[key].node
        for axis in self._axes:
            yield ops.reshape(sizes.node(self._size_of(axis, leaves)), [1])
        if len(self._plan.phases) > 1:
            yield constant(torch.tensor([list(self._plan.phases).index(state.outlines)]))


def _holding(held: Left) -> Any:
    if held.device is None:
        return numbers.number_of(held.node)
    tensor = Traced.holding(held.node, held.device, None if held.is_in_order else "unknown")
    tensor.stands_for.memory.is_overlapped = held.is_shared
    return tensor


def _is_singleton(value: Any, heap: Heap) -> bool:
    """`is` tells it from a stand-in, unseen."""
    return any(value is x for x in (None, True, False, MISSING)) or (value in heap and not unread.is_unread(value))


def _plain_path(key: LeafKey) -> str:
    return key[0].rstrip("'").removesuffix(" in place")


def _first_value(carried: Carried) -> torch.Tensor:
    port, initial = carried.port, carried.initial
    fits = initial is not None and all(size <= room for size, room in zip(initial.shape, port.dims, strict=True))
    return port.padded(initial) if initial is not None and fits else torch.zeros(port.dims, dtype=port.dtype)
