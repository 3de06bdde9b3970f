"""Refuses a dynamic batch for a model whose items affect each other, since the file runs each item alone.

The model is captured once more, on a batch of two. That graph shows what each output rests on, whatever the values.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind, Refused, Unsupported
from stillgraph._sources.trees import Call
from stillgraph.exporters.batches import trial
from stillgraph.exporters.from_torch.capture import Entered
from stillgraph.exporters.from_torch.dispatch.assumptions import FunctionsOf, TwoItems
from stillgraph.exporters.jobs.session import CaptureSession, Fitted
from stillgraph.exporters.lowering.captured import Sample
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.batching.mixing import Ownership
from stillgraph.rewrites.batching.owners import PLACE, Owners, are_shared, of_items
from stillgraph.rewrites.batching.shared_decisions import DISPUTED, Trend, trends
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, make, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning import boundary
from stillgraph.rewrites.planning.ports import Axis, Port, Ports

_MOST_ITEMS = 1 << 16
_FEWEST_CALLS, _MOST_CALLS = 4, 40  # of a model with state, which gets another while its state takes new forms


def shared_decisions(fitted: Fitted, entered: Entered) -> dict[SourceLine, Trend]:
    """The branches that eager takes for a whole batch at once. Any other effect between items is refused."""
    first, second = trial.two_items(fitted.job)
    if not trial.takes_batch(fitted.job, first):
        return {}
    fitted.job.progress.enter("capture a batch")
    pair, found = _Pair.of(fitted, first, entered), dict[SourceLine, set[Trend]]()
    sides: dict[SourceLine, dict[Node, bool]] = defaultdict(dict)  # that a batch of equal items takes at first
    for other in (first, second):
        for call, ownership in enumerate(pair.stream([first, other], fills_lists=other is second)):
            trend = trends(ownership.owners)
            for branch, side in ownership.shared_decisions.items():
                found.setdefault(branch.line, set()).add(trend(branch.inputs[0]))
                sides[branch.line] |= {branch.inputs[0]: side} if other is first and not call else {}
    alone = _sides_alone(fitted, first)
    for line in sorted(found.keys() - alone.keys(), key=str):
        raise trial.refusal(line)
    if not any(node.op is prims.NOISE for node in order(fitted.program.roots)):
        trial.require_equal_answers(fitted.job, pair.cut_by_size)
        if pair.is_counted or pair.cut_by_size:
            macs = sum(map(macs_of, order(fitted.program.roots)))
            trial.require_equal_in_a_large_batch(fitted.job, macs, pair.cut_by_size)
    # Where the two graphs ask the opposite question, a trend of one says nothing of the other.
    return {
        line: x.pop() if len(x) == 1 and _in_order(sides[line]) == alone[line] else None for line, x in found.items()
    }


def _in_order(sides: dict[Node, bool]) -> list[bool]:
    return [sides[condition] for condition in sorted(sides, key=lambda condition: condition.serial)]


def _sides_alone(fitted: Fitted, item: Call) -> dict[SourceLine, list[bool]]:
    sides: dict[SourceLine, dict[Node, bool]] = defaultdict(dict)
    branches = [node for node in order(fitted.program.outputs) if node.op is prims.BRANCH]
    for branch, side in zip(branches, fitted.evaluator(item)(*(x.inputs[0] for x in branches)), strict=True):
        sides[branch.line][branch.inputs[0]] = bool(side)
    return {line: _in_order(taken) for line, taken in sides.items()}


def require_undisputed_samples(fitted: Fitted) -> None:
    disputes = {why: failed for why, failed in fitted.program.failures.items() if why.message == DISPUTED}
    for given, evaluator in zip(fitted.job.inputs, fitted.evaluators, strict=True) if disputes else ():
        for why, failed in zip(disputes, evaluator()(*disputes.values()), strict=True):
            if failed is None or failed:
                raise trial.refusal(why.line, f"on {given.name}, {DISPUTED}")


def _items() -> Node:
    count = make(prims.INPUT, [], (), torch.int64, place="items")
    return make(prims.SIZE, [ops.minimum(ops.maximum(count, 2), _MOST_ITEMS)], (), torch.int64, given="items")


@dataclass(frozen=True)
class _BatchPort(Port):
    """An input with two items. Where their number is left open, the graph shows what depends on it."""

    is_open: bool
    is_shared: bool  # then it is as it is for one item

    @property
    def node(self) -> Node:
        shape = [size.size if isinstance(size, Axis) else size for size in self.shape]
        shape = shape if self.is_shared else [_items() if self.is_open else 2, *shape[1:]]
        return make(prims.INPUT, [], shape, self.dtype, place=f"{self.place} twice")

    @property
    def real(self) -> Node:
        return self.node


@dataclass
class _Pair:
    """The model on a batch of two."""

    program: Program
    ports: Ports
    missing: list[tuple[SourceLine, Node]]  # the sides that it lacks, each with when it is due
    is_counted: bool  # the model has the number of items as a plain int

    @classmethod
    def of(cls, fitted: Fitted, item: Call, entered: Entered) -> _Pair:
        try:
            return cls._captured(fitted, item, entered, is_open=True)
        except Unsupported as refusal:
            if isinstance(refusal, Refused) and "dynamic_batch" in refusal.way_out:
                raise
        return cls._captured(fitted, item, entered, is_open=False)

    @classmethod
    def _captured(cls, fitted: Fitted, item: Call, entered: Entered, is_open: bool) -> _Pair:
        session: CaptureSession = fitted.session
        shared, own = fitted.job.variation.shared, session.ports.tensors
        ports = Ports(tuple(_BatchPort(x.place, x.dtype, x.shape, is_open, x.place in shared) for x in own))
        carrier, values = session.new_carrier() if fitted.ports.is_stream else None, _values(ports, [item, item])
        state = carrier.first_call if carrier else None
        sample = Sample(lambda: Evaluator(list(values), list(values.values()), later_inputs=state), lambda: True)
        subject = session.subject(ports, carrier, two := TwoItems(_items()))
        room = {site: 2 * capacity for site, capacity in fitted.job.capacity.items()}
        program = session.capture_of(subject, [sample], fitted.job.options.max_paths, entered, room)[0].program
        program, ports = boundary.without_unread_state(program, Ports(ports.tensors, carrier.state if carrier else ()))
        missing = {why: due for why, due in program.failures.items() if why.kind == LimitKind.BRANCH}
        for why in missing.keys() - fitted.program.failures.keys():
            problem = f"The export cannot tell whether the items of a batch affect each other: {why.message}"
            raise Unsupported(problem, "Export without dynamic_batch, once for each batch size.", why.line)
        return cls(program, ports, [(why.line, due) for why, due in missing.items()], two.is_counted or not is_open)

    @functools.cached_property
    def cut_by_size(self) -> SourceLine | None:
        """A line such as `y[8:] += x[:-8]`, which may do nothing to two items."""
        sizes, steps = FunctionsOf(_items()), (prims.MINIMUM, prims.MAXIMUM, prims.DIV, prims.MOD)
        nodes = order(self.program.outputs, [_items()])
        return next((node.line for node in nodes if node.op in steps and not node.rank and node in sizes), None)

    def stream(self, items: Sequence[Call], fills_lists: bool) -> Iterator[Ownership]:
        """Calls on one batch, until the state has shown all of its forms."""
        given, forms = _values(self.ports, items), set[int]()
        owners = {node: np.zeros((1,) * node.rank, np.uint8) for node in given} | {_items(): np.array(PLACE, np.uint8)}
        owners |= {port.node: of_items(0, len(port.shape)) for port in self.ports.tensors if not _is_shared(port)}
        state: Sequence[tuple[torch.Tensor | None, Owners | None]] = [(x.initial, None) for x in self.ports.state]
        for call in range(_MOST_CALLS):
            self._put_state(state, given, owners)
            ownership = Ownership(given, owners, fills_lists)
            values = ownership(*self.program.outputs, *(due for _, due in self.missing))
            returned = len(self.program.outputs) - len(self.ports.state)
            self._require_own(ownership, returned)
            yield ownership
            following = list(zip(values[returned:], self.program.outputs[returned:], strict=False))
            state = [(value, ownership.owners[node]) for value, node in following]
            form = {
                int(x)
                for (x, _), carried in zip(state, self.ports.state, strict=True)
                if carried.name == "phase" and x is not None
            }
            if not state or (call + 1 >= _FEWEST_CALLS and form <= forms):
                return
            forms |= form

    def _put_state(
        self,
        state: Sequence[tuple[torch.Tensor | None, Owners | None]],
        values: dict[Node, torch.Tensor],
        owners: dict[Node, Owners],
    ) -> None:
        for carried, (value, own) in zip(self.ports.state, state, strict=True):
            port, real = carried.port, carried.counts.size if carried.counts else carried.port.real
            if value is None:
                value, own = torch.zeros(port.dims, dtype=port.dtype), None
            own = np.zeros((1,) * value.dim(), np.uint8) if own is None else own
            padding = [(0, room - size) for room, size in zip(port.dims, value.shape, strict=True)]
            if padding and all(after >= 0 for _, after in padding):  # a slice of it reads the input itself
                values[port.node] = port.padded(value)
                owners[port.node] = np.pad(np.broadcast_to(own, value.shape), padding)
            values[real], owners[real] = (value.reshape(()), own.reshape(())) if carried.counts else (value, own)

    def _require_own(self, ownership: Ownership, returned: int) -> None:
        for output in self.program.outputs[:returned]:
            if (line := ownership.fault(output)) is not None:
                raise trial.refusal(line)
        for line, due in self.missing:
            conditions = [due, *(x.inputs[0] for x in order([due]) if x.op is prims.BRANCH)]
            if any(are_shared(ownership.owners.get(x, np.uint8(0))).any() for x in conditions):
                raise trial.refusal(line)


def _is_shared(port: Port) -> bool:
    return isinstance(port, _BatchPort) and port.is_shared


def _values(ports: Ports, items: Sequence[Call]) -> dict[Node, torch.Tensor]:
    columns = zip(ports.tensors, zip(*(item.tensors for item in items), strict=True), strict=True)
    pairs = [(port, (parts[0] if _is_shared(port) else torch.cat(parts)).detach().cpu()) for port, parts in columns]
    sizes = {
        size: n for port, x in pairs for size, n in zip(port.shape, x.shape, strict=True) if isinstance(size, Axis)
    }
    counts = {_items(): 2, **{axis.size: n for axis, n in sizes.items()}}
    return {port.node: x for port, x in pairs} | {node: torch.tensor(n) for node, n in counts.items()}
