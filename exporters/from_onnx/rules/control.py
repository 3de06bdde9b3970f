"""`If` computes both sides and chooses. `Loop` and `Scan` are unrolled, each turn under "still running"."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch

from stillgraph._base.refusals import Refused, Unsupported
from stillgraph.exporters.from_onnx.reading import idioms, ranks
from stillgraph.exporters.from_onnx.reading.reader import CannotRun
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value, chosen, dtype_of
from stillgraph.exporters.from_onnx.rules.sequences import joined
from stillgraph.exporters.lowering import shapes
from stillgraph.exporters.lowering.common import axis_of, require_equal, with_size
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.turns import PROVEN_TURNS
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.graph import Node, Size, current, scalar

_MOST_NODES, _MOST_PLAIN_TURNS = 1_000_000, 20_000


def _either(condition: Node, a: Value, b: Value) -> Value:
    plain = idioms.empty_anyway(condition, a, b) if isinstance(a, Node) and isinstance(b, Node) else None
    return plain or chosen(condition, a, b)


def _ranks(values: Sequence[Value]) -> list[int]:
    return [x.rank for x in values if isinstance(x, Node)]


def _without_idle_axis(is_blind: bool, x: Value) -> Value:
    """Paddle writes a loop's `break` with a scalar on one side and a `[1]` on the other."""
    return ops.reshape(x, ()) if is_blind and isinstance(x, Node) and x.shape == (1,) else x


@reads("If")
def either_side(step: Operation) -> list[Value]:
    reader, condition = step.reader, ops.reshape(step[0], ())
    sides = [functools.partial(reader.run, step.attr(name), [], step.scope) for name in ("then_branch", "else_branch")]
    if (known := reader.oracle.known(reader.folded(condition))) is not None:
        return sides[not known]()
    first, second = reader.only_if(condition, sides[0]), reader.only_if(ops.invert(condition), sides[1])
    if first is None or second is None:
        if (only := first or second) is None:
            raise Unsupported("Neither side of this If can be read.")
        return only
    if _ranks(first) != _ranks(second):
        is_blind = list(map(ranks.is_blind_to_rank, step.node.outputs))
        first, second = (list(map(_without_idle_axis, is_blind, side)) for side in (first, second))
    if _ranks(first) == _ranks(second):
        return [_either(condition, a, b) for a, b in zip(first, second, strict=True)]
    takes_first = reader.turns.is_reached([*reader.conditions, condition])
    if takes_first and reader.turns.is_reached([*reader.conditions, ops.invert(condition)]):
        raise Unsupported("The samples take both sides of this If, whose results differ in their number of axes.")
    require(condition if takes_first else ops.invert(condition), "this side gives another number of axes", "range")
    return first if takes_first else second


@dataclass
class _Unrolled:
    carried: list[list[Value]]  # before each turn, and after the last
    gathered: list[list[Value]]  # what each turn adds
    running: list[Node]  # whether each turn is taken
    count: Size

    def last(self, place: int) -> Value:
        value = self.carried[-1][place]
        for holds, before in zip(self.running[::-1], self.carried[-2::-1], strict=True):
            value = chosen(holds, value, before[place])
        return value

    def column(self, place: int) -> list[Node]:
        found = [turn[place] for turn in self.gathered]
        return [x for x in found if isinstance(x, Node)]


Turn = Callable[[int, list[Value]], list[Value]]  # gives whether to go on, the carried values, and what it adds


def _ends_by_counter(step: Operation, turn: Turn, start: list[Value], second: list[Value]) -> bool:
    """Whether a late turn would be the last whatever the data, as in `while i < 500 and not done`.

    It is a guess, which only chooses the number of turns. It takes each carried number to go on as it began.
    """
    if any(node.op_type in ("Loop", "Scan") for node in step.attr("body").all_nodes()):
        return False
    late, oracle = list(second), step.reader.oracle
    for place, (a, b) in enumerate(zip(start, second, strict=True)):
        if isinstance(a, Node) and isinstance(b, Node) and a.is_constant and b.is_constant and a.shape == b.shape:
            late[place] = b if a.dtype == torch.bool else ops.add(a, ops.mul(ops.sub(b, a), PROVEN_TURNS - 1))
    failures, oracle.failures = oracle.failures, []
    try:
        again = turn(PROVEN_TURNS - 1, late)[0]
        return isinstance(again, Node) and not again.bounds[1]
    except CannotRun:
        return True
    except Unsupported:
        return False
    finally:
        oracle.failures = failures


def _unrolled(step: Operation, turn: Turn, start: list[Value], most: Size, goes_on: Node) -> _Unrolled:
    reader, line, loop = step.reader, current().line, _Unrolled([start], [], [], 0)
    is_cut, is_counted, bound = scalar(False, torch.bool), goes_on.is_constant, sizes.high(most)
    for done in itertools.count():
        holds = ops.both(goes_on, sizes.less(done, most))
        if (known := reader.oracle.known(holds)) is False:
            break
        if done > _MOST_PLAIN_TURNS or len(current().nodes) > _MOST_NODES:
            raise Refused(f"After {done:,} turns of this loop the graph is too large to go on.", line=line)
        if done == 1 and bound > PROVEN_TURNS and not known and _ends_by_counter(step, turn, *loop.carried):
            bound = PROVEN_TURNS
        if not known and not reader.turns.admits(line, done, bound, [*reader.conditions, holds]):
            is_cut = holds
            break
        build = functools.partial(turn, done, loop.carried[-1])
        if (results := build() if known else reader.only_if(holds, build)) is None:
            break
        again, *rest = results
        assert isinstance(again, Node)
        loop.carried.append(rest[: len(start)])
        loop.gathered.append(rest[len(start) :])
        loop.running.append(scalar(True, torch.bool) if known else holds)
        goes_on = ops.both(goes_on, ops.reshape(again, ()))
        is_counted &= goes_on.is_constant
    turns = len(loop.running)
    if is_counted or all(holds.is_constant for holds in loop.running):
        loop.count = sizes.minimum(sizes.maximum(most, 0), turns)
    else:
        loop.count = sizes.total(ops.cast(holds, torch.int64) for holds in loop.running)
    if not is_cut.is_constant or not all(holds.is_constant for holds in loop.running):
        reader.turns.note(line, sizes.node(sizes.add(loop.count, ops.cast(is_cut, torch.int64))), reader.conditions)
    return loop


def _stacked(step: Operation, loop: _Unrolled, place: int, declared: ir.Value) -> Node:
    """With no turn, runtimes take the shape of what a turn adds from the file's notes."""
    rows, noted = loop.column(place), [n if isinstance(n, int) else 0 for n in declared.shape or ()]
    if not rows:
        return ops.full((0, *noted), 0, dtype_of(declared.dtype or ir.DataType.FLOAT))
    if declared.shape is None or tuple(noted) != rows[0].shape:
        require(
            sizes.less(0, loop.count), "this loop takes no turn, and the file does not say what it would give", "range"
        )
    return joined([ops.unsqueeze(row, 0) for row in rows], loop.count, 0)


def _appending(body: ir.Graph, place: int) -> ir.Node | None:
    """The `Concat` that does nothing to a carried tensor but add to its end."""
    before, after = body.inputs[2 + place], body.outputs[1 + place]
    node = after.producer()
    if node is None or node.op_type != "Concat" or len(node.inputs) != 2 or node.inputs[0] is not before:
        return None
    is_private = len(before.uses()) == 1 and not after.uses() and not before.is_graph_output()
    return node if is_private and list(body.outputs).count(after) == 1 and "axis" in node.attributes else None


def _appended(step: Operation, loop: _Unrolled, start: Node, axis: int, place: int) -> Node:
    """Each turn's piece is kept apart, since a tensor that grows would cost the square of the turns."""

    def fitted(piece: Node) -> list[Value]:
        for other in set(range(start.rank)) - {axis}:
            piece = with_size(piece, other, start.shape[other], "sizes do not match in Concat")
        return [piece]

    pieces = []
    for holds, piece in zip(loop.running, loop.column(place), strict=True):
        found = fitted(piece) if holds.is_constant else step.reader.only_if(holds, functools.partial(fitted, piece))
        pieces += [x for x in found or [ops.full(start.shape, 0, start.dtype)] if isinstance(x, Node)]
    return shapes.cat([start, joined(pieces, loop.count, axis)], axis) if pieces else start


@reads("Loop")
def loop(step: Operation) -> list[Value]:
    body, start, (most,) = step.attr("body"), step.inputs[2:], step.sizes(0) or [UNBOUNDED]
    is_blind = [ranks.is_blind_to_rank(*pair) for pair in zip(body.inputs[2:], step.node.outputs, strict=False)]
    start = list(map(_without_idle_axis, is_blind, start))
    goes_on = step.scalar(1) or scalar(True, torch.bool)
    axes: dict[int, int] = {}  # of the carried tensors that are only added to
    for place, x in enumerate(start):
        if (node := _appending(body, place)) and isinstance(x, Node) and x.rank:
            axis = axis_of(node.attributes["axis"].as_int(), x.rank)
            axes |= {place: axis} if 0 not in ops.replaced(x.shape, axis) else {}
    emptied = {at: ops.narrow(step[2 + at], axis, 0, 0) for at, axis in axes.items()}

    def turn(done: int, carried: list[Value]) -> list[Value]:
        given = [emptied.get(at, x) for at, x in enumerate(carried)]
        own = zip((sizes.node(done), scalar(True, torch.bool)), body.inputs, strict=False)
        counting = [ops.reshape(x, [1] if declared.shape else []) for x, declared in own]
        results = step.reader.run(body, [*counting, *given], replace(step.scope, turns=(*step.scope.turns, done)))
        results[1 : 1 + len(start)] = map(_without_idle_axis, is_blind, results[1:])
        return [*results, *(results[1 + at] for at in axes)]

    unrolled, declared = _unrolled(step, turn, start, most, goes_on), body.outputs[1 + len(start) :]
    grown = {
        at: _appended(step, unrolled, step[2 + at], axes[at], place) for place, at in enumerate(axes, len(declared))
    }
    return [
        *(grown.get(at) or unrolled.last(at) for at in range(len(start))),
        *(
            _stacked(step, unrolled, at, value) if step.wants(len(start) + at) else None
            for at, value in enumerate(declared)
        ),
    ]


def _scanned(step: Operation, inputs: Sequence[Node]) -> list[Value]:
    body, carried = step.attr("body"), len(inputs) - step.attr("num_scan_inputs")
    rows = []
    for at, x in enumerate(inputs[carried:]):
        x = ops.move_axis(x, axis_of(_entry(step, "scan_input_axes", at), x.rank), 0)
        rows.append(
            shapes.flip(x, [0]) if _entry(step, "scan_input_directions", at) or _entry(step, "directions", at) else x
        )
        require_equal(x.shape[0], rows[0].shape[0], "the inputs of a scan differ in length")

    def turn(done: int, state: list[Value]) -> list[Value]:
        given = [*state, *(ops.pick(x, 0, done) for x in rows)]
        return [scalar(True, torch.bool), *step.reader.run(body, given, step.scope)]

    unrolled = _unrolled(step, turn, list(inputs[:carried]), rows[0].shape[0], scalar(True, torch.bool))
    require(sizes.less(0, rows[0].shape[0]), "this scans nothing", "range")
    results = [unrolled.last(at) for at in range(carried)]
    for at, declared in enumerate(body.outputs[carried:]):
        x = _stacked(step, unrolled, at, declared)
        x = shapes.flip(x, [0]) if _entry(step, "scan_output_directions", at) else x
        results.append(ops.move_axis(x, 0, axis_of(_entry(step, "scan_output_axes", at), x.rank)))
    return results


def _entry(step: Operation, attribute: str, place: int) -> int:
    return int(given[place]) if (given := step.attr(attribute)) else 0


@reads("Scan")
def scan(step: Operation) -> list[Value]:
    if step.version > 8:
        return _scanned(step, step.tensors)
    inputs = [step[at] for at in range(1, len(step.inputs))]
    if step.optional(0) or not isinstance(items := inputs[0].shape[0], int):
        raise Unsupported("This Scan of opset 8 has lengths of its own, or a batch that depends on the data.")
    each = [_scanned(step, [ops.pick(x, 0, item) for x in inputs]) for item in range(items)]
    return [ops.stack([x for x in column if isinstance(x, Node)], 0) for column in zip(*each, strict=True)]
