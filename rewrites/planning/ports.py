"""The inputs of a file: the call's tensors, the counts of their varying axes, and the state between calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stillgraph._base.manifest import Calls
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make


@dataclass(frozen=True)
class Axis:
    """An axis that varies from call to call, up to its capacity. Its name is a site."""

    name: str
    capacity: int
    least: int = 0

    @property
    def count(self) -> Port:
        return Port(f"count of {self.name}", torch.int64, (1,))

    @property
    def size(self) -> Node:
        return self.size_for(self.count.node)

    def size_for(self, count: Node) -> Node:
        fitting = ops.minimum(ops.reshape(count, ()), self.capacity)
        fitting = ops.maximum(fitting, self.least) if self.least else fitting
        return make(prims.SIZE, [fitting], (), torch.int64, given=self.name)


@dataclass(frozen=True)
class Port:
    place: int | str  # among the call's tensors, or a description
    dtype: torch.dtype
    shape: tuple[int | Axis, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else size.capacity for size in self.shape)

    @property
    def node(self) -> Node:
        return make(prims.INPUT, [], self.dims, self.dtype, place=self.place)

    @property
    def real(self) -> Node:
        """What the model sees: the input without its padding."""
        shape = [size if isinstance(size, int) else size.size for size in self.shape]
        return self.node if self.shape == self.dims else make(prims.TRIM, [self.node], shape, self.dtype)

    def padded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape == self.dims:
            return tensor
        result = tensor.new_zeros(self.dims)
        result[tuple(map(slice, tensor.shape))] = tensor
        return result

    def resized(self, axes: Mapping[Axis, Axis]) -> Port:
        shape = tuple(size if isinstance(size, int) else axes[size] for size in self.shape)
        return dataclasses.replace(self, shape=shape)


@dataclass(frozen=True, eq=False)
class Carried:
    """One tensor of state, or the count of the axis that it `counts`."""

    name: str
    port: Port
    initial: torch.Tensor | None  # None if a first call does not read it
    counts: Axis | None = None
    source: str = ""  # as the model names it
    bounds: tuple[int, int] | None = None  # that a Python int is taken to stay within
    is_kept: bool = False  # no call of this graph changes it
    appended_along: int | None = None  # the calls only add to this axis, and the program gives what they add


@dataclass(frozen=True)
class Returned:
    """A tensor in a model's result."""

    place: str  # as in `[0].boxes`
    flag: int | None  # if only some paths give it, the number of the flag that tells when
    other_dtypes: tuple[torch.dtype, ...]  # that some paths give it
    is_in_example: bool


@dataclass(frozen=True)
class WrittenArgument:
    """A tensor in the arguments whose value after the call is an output."""

    path: str  # as in `cache.layers[0].keys`
    name: str
    place: int | None  # among the call's tensors; None for one that the call has added


RESET = Port("reset", torch.bool, (1,))
LOST = Port("an earlier call was not exact", torch.bool, (1,))


@dataclass(frozen=True)
class Ports:
    """A program with state gives the next value of each `Carried` after the model's outputs."""

    tensors: tuple[Port, ...]
    state: tuple[Carried, ...] = ()
    may_lose_state: bool = False  # a call that is not exact may leave state that the graph knows nothing of
    calls: Calls = "all"  # that the graph serves. One for first calls takes no state, and one for later ones no reset

    @property
    def is_stream(self) -> bool:
        """Whether a call depends on the earlier ones."""
        return bool(self.state) or self.may_lose_state

    @property
    def axes(self) -> list[Axis]:
        """Of the call's tensors."""
        return list({size: None for port in self.tensors for size in port.shape if isinstance(size, Axis)})

    @property
    def state_axes(self) -> list[Axis]:
        return [carried.counts for carried in self.state if carried.counts]

    @property
    def inputs(self) -> list[Node]:
        takes_state, reset = self.is_stream and self.calls != "first", [RESET] if self.calls == "all" else []
        state = [*(carried.port for carried in self.state), LOST, *reset] if takes_state else []
        return [port.node for port in (*self.tensors, *(axis.count for axis in self.axes), *state)]

    def values(self, tensors: Sequence[torch.Tensor], state: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """One for each of `inputs`. Without a `state`, it is a first call."""
        pairs = list(zip(self.tensors, tensors, strict=True))
        counts = {axis: n for port, x in pairs for axis, n in zip(port.shape, x.shape, strict=True)}
        values = [*(port.padded(x) for port, x in pairs), *(torch.tensor([counts[axis]]) for axis in self.axes)]
        if not self.is_stream:
            return values
        blank = [torch.zeros(carried.port.dims, dtype=carried.port.dtype) for carried in self.state]
        return [*values, *(state or blank), torch.tensor([False]), torch.tensor([not state])][: len(self.inputs)]

    def resized(self, capacities: Mapping[str, int]) -> Ports:
        axes = {x: Axis(x.name, capacities.get(x.name, x.capacity), x.least) for x in (*self.axes, *self.state_axes)}
        state = (
            dataclasses.replace(x, port=x.port.resized(axes), counts=x.counts and axes[x.counts]) for x in self.state
        )
        return dataclasses.replace(self, tensors=tuple(port.resized(axes) for port in self.tensors), state=tuple(state))
