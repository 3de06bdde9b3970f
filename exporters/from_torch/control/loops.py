"""Counts the turns of the loops that a run is in.

Rewritten code reports each turn of a `while`. A `for` over something of data-dependent length counts its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import FrameType

from stillgraph._base import scoped
from stillgraph._base.lines import SourceLine
from stillgraph._python.flow import while_loops, while_loops_around
from stillgraph._python.origins import current_line, line_from, outward, owner
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.turns import LoopLimits, StateSummary, Trend
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.graph import Node, current


@dataclass
class ActiveLoop:
    """One loop, from where the run entered it."""

    line: SourceLine
    is_bounded: bool = False
    turn: int = 0
    nodes_before: int = 0
    macs_before: int = 0
    trend: Trend = field(default_factory=Trend)
    sides: dict[Hashable, bool] = field(default_factory=dict)  # taken in this turn, by the fork's call stack


class Loops:
    """The loops that one run is in, with their turns."""

    def __init__(self, limits: LoopLimits, staying: dict[Hashable, bool]) -> None:
        """`staying` learns the sides after which a loop went on."""
        self.limits, self._staying = limits, staying
        self.turns: dict[SourceLine, int] = {}  # the latest that each has begun since the last point
        self._whiles: dict[tuple[int, int], ActiveLoop] = {}  # by the id of the frame, and the number of the line
        self._fors: dict[SourceLine, ActiveLoop] = {}
        self.latest_state: StateSummary | None = None
        self._nodes = self._macs = self._counted = 0

    def enter_while(self, frame: FrameType, number: int) -> ActiveLoop:
        line = line_from(frame)  # for a loop of ours, the model's line that led there
        is_ours = owner(frame.f_code.co_filename) == "ours"
        loop = self._whiles[id(frame), number] = ActiveLoop(line if is_ours else line._replace(number=number))
        return loop

    def while_at(self, frame: FrameType, number: int) -> ActiveLoop:
        return self.known_while(frame, number) or self.enter_while(frame, number)

    def known_while(self, frame: FrameType, number: int) -> ActiveLoop | None:
        return self._whiles.get((id(frame), number))

    def used_up_at(self, frame: FrameType, index: int) -> ActiveLoop | None:
        """The loop whose body begins at this instruction, if its capacity allows no further turn."""
        loops = (self.known_while(frame, loop.number) for loop in while_loops(frame.f_code) if loop.body == index)
        return next((loop for loop in loops if loop and self.limits.is_past_capacity(loop.line, loop.turn + 1)), None)

    def around(self) -> list[ActiveLoop]:
        """The `while` loops that the run stands in, the innermost first."""
        return [
            self._whiles[id(frame), loop.number]
            for frame in (outward(sys._getframe()) if self._whiles else ())
            for loop in while_loops_around(frame)
            if (id(frame), loop.number) in self._whiles
        ]

    def turns_after_leaving(self, frame: FrameType, lines: Iterable[int]) -> list[int]:
        """Of the loops around, but for those of this frame that stand on these lines."""
        left = [self.known_while(frame, number) for number in lines]
        return [loop.turn for loop in self.around() if all(loop is not other for other in left)]

    def note_question(self) -> list[ActiveLoop]:
        """The loops around a question about the data are loops on data. Gives them."""
        around = self.around()
        for loop in reversed(around):
            self.limits.note_on_data(loop.line)
        return around

    def note_side(self, stack: Hashable, side: bool) -> None:
        for loop in self.around()[:1]:
            loop.sides[stack] = side

    def note_way_out(self, stack: Hashable, side: bool) -> None:
        """This side of the fork leaves a loop, even if one around that goes on."""
        self._staying[stack] = not side
        for loop in self.around()[:1]:
            loop.sides.pop(stack, None)

    def begin_turn(self, loop: ActiveLoop) -> None:
        self._count(current().built)
        if loop.turn:
            self.limits.note_cost(loop.line, self._macs - loop.macs_before)
        else:
            loop.nodes_before = self._nodes
        self._staying |= loop.sides
        loop.turn, loop.macs_before, loop.sides = loop.turn + 1, self._macs, {}
        self.turns[loop.line] = max(self.turns.get(loop.line, 0), loop.turn)
        loop.trend.note(self.latest_state)
        self.limits.admit(loop.line, loop.turn, self._nodes - loop.nodes_before, loop.trend, loop.is_bounded)

    def begin_counted_turn(self, line: SourceLine, turn: int) -> None:
        loop = self._fors[line] = self._fors.get(line) or ActiveLoop(line, is_bounded=True)
        loop.turn = turn - 1
        self.begin_turn(loop)

    def saved(self) -> Callable[[], None]:
        """Gives a function that puts each `while` back to its present turn."""
        turns = [(key, loop, loop.turn, dict(loop.sides)) for key, loop in self._whiles.items()]

        def undo() -> None:
            for key, loop, turn, sides in turns:
                self._whiles[key], loop.turn, loop.sides = loop, turn, sides

        return undo

    def pass_point(self, built: list[Node]) -> dict[SourceLine, int]:
        """Gives the turns since the last point. `built` is what was built since then."""
        self._count(built)
        turns, self.turns, self._counted = self.turns, {}, 0
        return turns

    def _count(self, built: list[Node]) -> None:
        new, self._counted = built[self._counted :], len(built)
        self._nodes += len(new)
        self._macs += sum(macs for macs in map(macs_of, new) if macs < UNBOUNDED)


@entries.entry
def _begin_turn(loop: ActiveLoop) -> None:
    scoped.get(Loops).begin_turn(loop)


def on_while_entered(number: int) -> None:
    if oracle.is_capturing():
        scoped.get(Loops).enter_while(sys._getframe(2), number)


def on_while_turn(number: int) -> None:
    if oracle.is_capturing():
        _begin_turn(scoped.get(Loops).while_at(sys._getframe(2), number))


def count_own_turn(is_first: bool) -> None:
    """For the only `while` of a hook of ours, since our code is not rewritten."""
    frame, loops = sys._getframe(1), scoped.get(Loops)
    (loop,) = while_loops(frame.f_code)
    _begin_turn(loops.enter_while(frame, loop.number) if is_first else loops.while_at(frame, loop.number))


@entries.entry
def begin_counted_turn(turn: int, most: int) -> None:
    loops, line = scoped.get(Loops), current_line()
    loops.limits.note_on_data(line)
    if most > oracle.MAX_VALUES:
        loops.limits.require_capacity(line)
    loops.begin_counted_turn(line, turn)
