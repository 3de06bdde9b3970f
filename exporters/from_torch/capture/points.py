"""The paths that have been run: a graph of forks, of meetings where paths may join, and of ends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason, Unsupported
from stillgraph._torch.trees import Outline
from stillgraph.exporters.from_torch.capture.merge import Choices, Outcome
from stillgraph.exporters.from_torch.capture.merging.sketches import Sketch
from stillgraph.rewrites.ir.graph import Node


@dataclass(eq=False)
class Stretch:
    """What a run does between two points."""

    source: Point
    side: bool
    target: Point
    built: set[Node]
    failures: list[tuple[Reason, Node]]
    values: tuple[Node, ...] = ()  # those of the state in which it arrives at a meeting
    facts: Mapping[Node, bool] = field(default_factory=dict)
    turns: Mapping[SourceLine, int] = field(default_factory=dict)  # the latest that each loop began on it
    stops: int = 0  # that the run comes to on it


@dataclass(eq=False, kw_only=True)
class Point:
    """Only a fork has a False side."""

    arrivals: list[Stretch] = field(default_factory=list)
    sides: dict[bool, Stretch] = field(default_factory=dict)
    depth: int = 0  # the length of the longest way here, so above that of all earlier points


@dataclass(eq=False)
class Fork(Point):
    condition: Node
    line: SourceLine
    place: tuple[Hashable, ...]  # the whole call stack
    obstacle: str = ""  # why no paths can join here

    def chooser(self, choices: Choices) -> Callable[[Node, Node], Node]:
        """Of a value on the True side and one on the False side, it makes one."""
        return choices.between(self.condition, self.line, self.depth)


@dataclass(eq=False)
class Meeting(Point):
    key: Hashable
    kind: Literal["fork", "exit", "stop"] = "fork"  # before a fork, after one that leaves a loop, or at a stop
    sketch: Sketch | None = None
    joined: tuple[list[Node], dict[Node, bool]] | None = None  # the values and facts that serve all arrivals


@dataclass(eq=False)
class End(Point):
    outcome: Outcome
    outline: Outline | None = None
    error: BaseException | None = None
    cut: Unsupported | None = None  # where a loop ran out of turns

    @staticmethod
    def at_capacity(cut: Unsupported) -> End:
        return End(Outcome(None, {}), cut=cut)


def arrive(stretch: Stretch) -> None:
    stretch.source.sides[stretch.side] = stretch
    stretch.target.arrivals.append(stretch)
    stretch.target.depth = max(stretch.target.depth, stretch.source.depth + 1)


def drop_future(meeting: Meeting) -> Iterator[Point]:
    """What followed was run on other values. Yields the meetings that remain, which must be run anew."""
    todo: list[Point] = [meeting]
    while todo:
        point = todo.pop()
        for stretch in point.sides.values():
            stretch.target.arrivals.remove(stretch)
            todo.append(stretch.target)
        point.sides = {}
        if isinstance(point, Meeting):
            point.joined = None
            yield point


def _reached(starts: Iterable[Point], neighbours: Callable[[Point], Iterable[Point]]) -> list[Point]:
    found = dict.fromkeys(starts)
    todo = list(found)
    while todo:
        new = [point for point in neighbours(todo.pop()) if point not in found]
        found.update(dict.fromkeys(new))
        todo += new
    return sorted(found, key=lambda point: -point.depth)


def leading_to(point: Point) -> list[Point]:
    """`point` and all before it, the latest first."""
    return _reached([point], lambda later: (stretch.source for stretch in later.arrivals))


def following(point: Point) -> list[Point]:
    """`point` and all after it, the latest first."""
    return _reached([point], lambda earlier: (stretch.target for stretch in earlier.sides.values()))


def way_to(point: Point) -> dict[Point, bool]:
    sides = {}
    while point.arrivals:
        stretch = point.arrivals[0]
        sides[point := stretch.source] = stretch.side
    return sides


def choices_among(points: Iterable[Point]) -> Choices:
    """`points` has the latest first."""
    first_built: dict[Node, int] = {}
    for point in points:
        for stretch in point.arrivals:
            first_built.update(dict.fromkeys(stretch.built, point.depth))
    return Choices(first_built)


def joined_values(meeting: Meeting) -> list[Node]:
    """Each value as a choice between its arrivals', made by the conditions that lead to them."""
    points = leading_to(meeting)
    choices, values = choices_among(points), dict[Point, list[Node]]()
    for point in points[1:]:
        sides = {
            side: list(stretch.values) if stretch.target is meeting else values[stretch.target]
            for side, stretch in point.sides.items()
            if stretch.target is meeting or stretch.target in values
        }
        values[point] = next(iter(sides.values()))
        if isinstance(point, Fork) and len(sides) == 2 and sides[True] is not sides[False]:
            values[point] = list(map(point.chooser(choices), sides[True], sides[False]))
    return values[points[-1]]


def not_behind(meetings: list[Meeting], point: Point) -> list[Meeting]:
    """Those that do not lead to `point`. Depths grow along a path, so the search need not go far back."""
    earliest = min((meeting.depth for meeting in meetings), default=point.depth)
    behind = set(
        _reached([point], lambda later: (way.source for way in later.arrivals if way.source.depth >= earliest))
    )
    return [meeting for meeting in meetings if meeting not in behind]
