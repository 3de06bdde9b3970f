"""One run of the model along one path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from stillgraph._errors import first_line
from stillgraph._trees import Call, named_tensors
from stillgraph.exporters._capture import frames, numbers, oracle, state
from stillgraph.exporters._capture.memory import layout_of
from stillgraph.exporters._capture.merge import Outcome, failure
from stillgraph.exporters._capture.oracle import Fact, Oracle
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.exporters._capture.tracer import Tracer
from stillgraph.exporters._torch_private import pytree
from stillgraph.rewrites._graph import Node, current
from stillgraph.rewrites._sites import Reason, Site, Unsupported

MAX_TURNS = 1024  # how often one run may ask at the same place


class EndlessLoop(Unsupported):
    """Refused on whichever path it is found."""


@dataclass(eq=False)
class Stretch:
    """What happens between one open question and the next, or the end."""

    failures: list[tuple[Reason, Node]]
    built: set[Node]
    relied: set[Fact]
    end: Fork | End


@dataclass(eq=False)
class Fork:
    condition: Node
    site: Site
    place: Hashable  # the whole call stack
    script: tuple[bool, ...]  # the answers that lead here
    state: state.State | None
    sides: dict[bool, Stretch] = field(default_factory=dict)
    result: Outcome | None = None
    borrowed: Stretch | None = None  # stands for its whole future, where it took another fork's result


@dataclass(eq=False)
class End:
    outcome: Outcome
    names: list[str] = field(default_factory=list)
    error: BaseException | None = None
    numbers_returned: bool = False


# Gets a new fork and a way to take its state; gives the side to take.
Policy = Callable[[Fork, Callable[[], state.State]], bool]


def run(model: Callable[..., Any], call: Call, inputs: list[Node], policy: Policy) -> list[Stretch]:
    """The stretches of one path. Each fork's only side is the next stretch."""
    space, tracer, history = current(), Tracer(), state.History()
    space.built, space.failures = [], []
    stretches: list[Stretch] = []
    answers: list[bool] = []
    turns: Counter[Hashable] = Counter()

    def close(end: Fork | End) -> None:
        stretch = Stretch(space.failures, set(space.built), asker.relied, end)
        if stretches and isinstance(previous := stretches[-1].end, Fork):
            previous.sides[answers[-1]] = stretch
        stretches.append(stretch)
        space.built, space.failures, asker.relied = [], [], set()

    def choose(condition: Node) -> bool:
        place = tuple([(frame.f_code, frame.f_lasti) for frame in frames.model_frames()])
        turns[place] += 1
        if turns[place] > MAX_TURNS:
            raise EndlessLoop(
                f"This loop depends on the data and has no bound, or one above {MAX_TURNS} turns.",
                "Bound it, as in `for _ in range(16): ... break`, or replace the function with a hook.",
                space.site,
            )
        fork = Fork(condition, space.site, place, tuple(answers), None)
        answer = policy(fork, lambda: state.snapshot(condition, (place, turns[place]), tracer.real, history))
        history.note((place, answer))
        close(fork)
        answers.append(answer)
        return answer

    asker = Oracle(choose)
    with oracle.consulting(asker):
        stand_ins = [Traced.holding(x, t.device, layout_of(t)) for x, t in zip(inputs, call.tensors, strict=True)]
        try:
            with tracer.tracing():
                returned = frames.call_model(model, *call.with_tensors(stand_ins))
                if tracer.refusal:
                    raise tracer.refusal
                with oracle.building():
                    close(_returned(returned, tracer))
        except EndlessLoop:
            raise
        except (Exception, Unsupported) as error:
            close(_raised(error))
    return stretches


def _returned(returned: Any, tracer: Tracer) -> End:
    named = named_tensors(returned)
    outcome = Outcome([tracer.real.node(tensor) for _, tensor in named], {})
    has_numbers = any(isinstance(leaf, numbers.SYMBOLIC) for leaf in pytree.tree_leaves(returned))
    return End(outcome, [name for name, _ in named], numbers_returned=has_numbers)


def _raised(error: BaseException) -> End:
    if isinstance(error, Unsupported):
        error.site = error.site or frames.site_of(error)
        reason = Reason("branch", error.site, f"this path is not in the graph. {error.problem}")
    else:
        reason = Reason("check", frames.site_of(error), f"the model raises {first_line(error)}")
    return End(failure(reason), error=error)


def signature(end: End) -> list[tuple[str, torch.dtype, int]]:
    return [(name, x.dtype, x.rank) for name, x in zip(end.names, end.outcome.outputs or (), strict=True)]
