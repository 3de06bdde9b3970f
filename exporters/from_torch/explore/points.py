"""The paths that have been run: a graph of forks, of join points where paths may join, and of ends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason, Unsupported
from stillgraph._sources.trees import Outline
from stillgraph.exporters.from_torch.explore.choices import Choices, Chooser, Outcome
from stillgraph.rewrites.ir.graph import Node


@dataclass(eq=False)
class Edge:
    """An edge of the graph of paths: what a run does between two points."""

    source: Point
    side: bool
    target: Point
    built: set[Node]
    failures: list[tuple[Reason, Node]]
    values: tuple[Node, ...] = ()  # those of the state in which it arrives at a join point
    facts: Mapping[Node, bool] = field(default_factory=dict)
    turns: Mapping[SourceLine, int] = field(default_factory=dict)  # the latest that each loop began on it
    stops: int = 0  # that the run comes to on it


@dataclass(eq=False, kw_only=True)
class Point:
    """A node of the graph of paths. Only a fork has a False side."""

    arrivals: list[Edge] = field(default_factory=list)
    sides: dict[bool, Edge] = field(default_factory=dict)
    depth: int = 0  # the length of the longest way here, so above that of all earlier points


@dataclass(eq=False)
class Fork(Point):
    """A question about the data, whose answer the path does not know."""

    condition: Node
    line: SourceLine
    stack: tuple[Hashable, ...]  # the code and the line of each frame
    obstacle: str = ""  # why no paths can join here
    raising_side: bool | None = None  # the one whose code goes straight to a `raise`

    def chooser(self, choices: Choices) -> Chooser:
        """Of each value on the True side and its peer on the False side, it makes one."""
        return choices.between(self.condition, self.line, self.depth)


@dataclass(eq=False)
class JoinPoint(Point):
    """One state of the model, in which any number of paths may arrive."""

    key: Hashable
    kind: Literal["fork", "exit", "stop"] = "fork"  # before a fork, after one that leaves a loop, or at a stop
    joined: tuple[list[Node], dict[Node, bool]] | None = None  # the values and facts that serve all arrivals


@dataclass(eq=False)
class End(Point):
    """Where the model has returned or raised."""

    outcome: Outcome
    outline: Outline | None = None
    error: BaseException | None = None
    cut: Unsupported | None = None  # where a loop ran out of turns

    @staticmethod
    def at_capacity(cut: Unsupported) -> End:
        return End(Outcome(None, {}), cut=cut)


def arrive(edge: Edge) -> None:
    edge.source.sides[edge.side] = edge
    edge.target.arrivals.append(edge)
    edge.target.depth = max(edge.target.depth, edge.source.depth + 1)


def drop_future(join_point: JoinPoint) -> Iterator[Point]:
    """What followed was run on other values. Yields the join points that remain, which must be run anew."""
    todo: list[Point] = [join_point]
    while todo:
        point = todo.pop()
        for edge in point.sides.values():
            edge.target.arrivals.remove(edge)
            todo.append(edge.target)
        point.sides = {}
        if isinstance(point, JoinPoint):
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
    return _reached([point], lambda later: (edge.source for edge in later.arrivals))


def following(point: Point) -> list[Point]:
    """`point` and all after it, the latest first."""
    return _reached([point], lambda earlier: (edge.target for edge in earlier.sides.values()))


def way_to(point: Point) -> dict[Point, bool]:
    sides = {}
    while point.arrivals:
        edge = point.arrivals[0]
        sides[point := edge.source] = edge.side
    return sides


def choices_among(points: Iterable[Point]) -> Choices:
    """`points` has the latest first."""
    first_built: dict[Node, int] = {}
    for point in points:
        for edge in point.arrivals:
            first_built.update(dict.fromkeys(edge.built, point.depth))
    return Choices(first_built)


def joined_values(join_point: JoinPoint) -> list[Node]:
    """Each value as a choice between its arrivals', made by the conditions that lead to them."""
    points = leading_to(join_point)
    choices, values = choices_among(points), dict[Point, list[Node]]()
    for point in points[1:]:
        sides = {
            side: list(edge.values) if edge.target is join_point else values[edge.target]
            for side, edge in point.sides.items()
            if edge.target is join_point or edge.target in values
        }
        values[point] = next(iter(sides.values()))
        if isinstance(point, Fork) and len(sides) == 2 and sides[True] is not sides[False]:
            values[point] = point.chooser(choices)(sides[True], sides[False])
    return values[points[-1]]


def not_behind(joiner: list[JoinPoint], point: Point) -> list[JoinPoint]:
    """Those that do not lead to `point`. Depths grow along a path, so the search need not go far back."""
    earliest = min((join_point.depth for join_point in joiner), default=point.depth)
    behind = set(
        _reached([point], lambda later: (way.source for way in later.arrivals if way.source.depth >= earliest))
    )
    return [join_point for join_point in joiner if join_point not in behind]
