"""Explores the paths through a model, and folds them into one program.

The samples' paths come first. Then each fork's other side is run, from the last fork backward.
A fork whose state matches a solved one borrows that one's result, so n independent branches cost
about n runs and not 2^n. A path beyond the budget clears `exact`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from stillgraph._errors import first_line
from stillgraph.exporters._capture import frames, state
from stillgraph.exporters._capture.merge import Outcome, failure, merge
from stillgraph.exporters._capture.oracle import Fact
from stillgraph.exporters._capture.runs import End, Fork, Policy, Stretch, signature
from stillgraph.rewrites._evaluate import Evaluator
from stillgraph.rewrites._graph import Node, Program, current, transform
from stillgraph.rewrites._ops import TRANSPARENT
from stillgraph.rewrites._sites import Reason, Unsupported


@dataclass
class Sample:
    evaluator: Callable[[], Evaluator]
    runs_in_eager: Callable[[], bool]  # always true for the first


@dataclass
class Captured:
    program: Program
    names: list[str]
    runs: int
    numbers_returned: bool


class Explorer:
    def __init__(self, run: Callable[[Policy], list[Stretch]], budget: int) -> None:
        self._run_model, self._budget, self._runs = run, budget, 0
        self._root: Stretch | None = None
        self._first: End | None = None
        self._solved: dict[Hashable, list[Fork]] = {}
        self._last_answers: dict[Hashable, bool] = {}
        self._before: Counter[Node] = Counter()
        self._facts: dict[Node, bool] = {}

    def explore(self, inputs: list[Node], samples: Iterable[Sample]) -> Captured:
        for sample in samples:
            end = self._follow(sample.evaluator())
            if end.error is not None and sample.runs_in_eager():
                raise _as_refusal(end.error)
            self._first = self._first or end
        assert self._root and self._first
        result = self._solve_stretch(self._root)
        assert result.outputs is not None
        program = Program(inputs, result.outputs, result.failures)
        return Captured(program, self._first.names, self._runs, self._first.numbers_returned)

    def _follow(self, sample: Evaluator) -> End:
        def answer(fork: Fork) -> bool:
            return bool(sample(fork.condition)[0])

        stretch = self._root
        while stretch is not None and isinstance(stretch.end, Fork):
            stretch = stretch.end.sides.get(answer(stretch.end))
        if stretch is not None and isinstance(stretch.end, End):
            return stretch.end

        def policy(fork: Fork, take_state: Callable[[], state.State]) -> bool:
            fork.state = take_state()
            return answer(fork)

        return self._run(policy)

    def _run(self, policy: Policy) -> End:
        """Runs the model and adds what is new of its path to the tree."""
        self._runs += 1
        stretches = self._run_model(policy)
        self._root = known = self._root or stretches[0]
        for stretch in stretches:
            if not isinstance(fork := stretch.end, Fork):
                break
            ((answer, following),) = fork.sides.items()
            self._last_answers[fork.place] = answer
            if not isinstance(known.end, Fork) or known.end.condition is not fork.condition:
                raise Unsupported(
                    "The model asked another question here when it was run again on the same path.",
                    "It keeps state outside its modules, or draws random numbers: remove that, or hook it.",
                    fork.site,
                )
            known = known.end.sides.setdefault(answer, following)
        assert isinstance(stretches[-1].end, End)
        return stretches[-1].end

    def _run_script(self, script: Sequence[bool], place: Hashable = None) -> None:
        """Follows `script`, then a solved fork's path once it meets one. A loop at `place` keeps going."""
        plan, answers = list(script), {**self._last_answers, place: script[-1]}

        def policy(fork: Fork, take_state: Callable[[], state.State]) -> bool:
            turn = len(fork.script)
            if turn >= len(plan):
                fork.state = take_state()
                twin = next(self._twins(fork), None)
                plan.extend(twin[2] if twin else [answers.get(fork.place, False)])
            return plan[turn]

        self._run(policy)

    def _solve_stretch(self, stretch: Stretch) -> Outcome:
        if isinstance(stretch.end, End):
            return self._accepted(stretch.end).after(stretch.failures)
        self._before.update(stretch.built)
        result = self._borrow(stretch) or self._solve_fork(stretch.end)
        self._before -= Counter(stretch.built)
        return result.after(stretch.failures)

    def _accepted(self, end: End) -> Outcome:
        assert self._first
        if end.error is None and signature(end) != signature(self._first):
            problem = "this path returns other outputs (in number, dtype or rank) than the example's"
            end.outcome, end.names = failure(Reason("branch", current().site, problem)), []
            end.error = Unsupported(problem)
        return end.outcome

    def _solve_fork(self, fork: Fork) -> Outcome:
        results = {}
        for side in [*fork.sides, *({True, False} - set(fork.sides))]:
            following = fork.sides.get(side)
            if following and isinstance(following.end, Fork) and following.end.state is None:
                del fork.sides[side]  # run only to test a match that then failed
            if side not in fork.sides and self._runs < self._budget:
                self._run_script((*fork.script, side), fork.place)
            self._facts[fork.condition], current().site = side, fork.site
            if side in fork.sides:
                results[side] = self._solve_stretch(fork.sides[side])
            else:
                problem = f"its other side is not in the graph, for max_paths={self._budget} was used up"
                results[side] = failure(Reason("branch", fork.site, problem))
        del self._facts[fork.condition]
        current().site = fork.site
        fork.result = merge(fork.condition, results[True], results[False], self._before)
        if fork.state and fork.result.outputs is not None:
            self._solved.setdefault(fork.state.key, []).append(fork)
        return fork.result

    def _twins(self, fork: Fork) -> Iterator[tuple[Fork, dict[Node, Node], list[bool]]]:
        """Solved forks in a matching state, each with the partners of its values and one whole path."""
        for twin in self._solved.get(fork.state.key, ()) if fork.state else ():
            assert twin.state and fork.state
            partners = state.correspondence(twin.state, fork.state)
            if partners is not None and (answers := _path_to_outputs(twin)):
                yield twin, partners, answers

    def _borrow(self, stretch: Stretch) -> Outcome | None:
        fork = stretch.end
        assert isinstance(fork, Fork)
        for twin, partners, answers in self._twins(fork):
            future = _future(twin)
            changed = {a for a, b in partners.items() if a is not b and a.op not in TRANSPARENT}
            if any(changed & later.built for later in future):
                continue  # it computes such a value anew, and that use must not be replaced
            if _trace(fork, answers) is None and self._runs < self._budget:
                self._run_script((*fork.script, *answers))
            # The stack of an expression is out of sight, so one whole path has to agree as well.
            theirs, ours = _trace(twin, answers), _trace(fork, answers)
            assert theirs is not None and twin.result is not None
            asked = {later.end.condition for later in future if isinstance(later.end, Fork)} | {twin.condition}
            relied: set[Fact] = {fact for later in future for fact in later.relied if fact[0] not in asked}
            new = transform([*theirs, *twin.result.nodes, *(c for c, _ in relied)], given=partners)
            if ours == [new[x] for x in theirs] and all(self._facts.get(new[c]) is side for c, side in relied):
                made = {b for a, b in new.items() if a not in partners}
                fork.borrowed = Stretch([], made, {(new[c], side) for c, side in relied}, End(twin.result))
                return twin.result.mapped(new)
        return None


def _as_refusal(error: BaseException) -> BaseException:
    if isinstance(error, Unsupported):
        return error
    refusal = Unsupported(
        f"This line runs in eager, but not on the stand-ins of an export ({first_line(error)}).",
        site=frames.site_of(error),
    )
    refusal.__cause__ = error
    return refusal


def _future(fork: Fork) -> list[Stretch]:
    found, todo = [], [fork]
    while todo:
        fork = todo.pop()
        stretches = [fork.borrowed] if fork.borrowed else list(fork.sides.values())
        found += stretches
        todo += [stretch.end for stretch in stretches if isinstance(stretch.end, Fork)]
    return found


def _path_to_outputs(fork: Fork) -> list[bool] | None:
    for side, stretch in fork.sides.items():
        if isinstance(stretch.end, End):
            if stretch.end.error is None:
                return [side]
        elif rest := _path_to_outputs(stretch.end):
            return [side, *rest]
    return None


def _trace(fork: Fork, answers: Sequence[bool]) -> list[Node] | None:
    """All that is asked, checked and returned along `answers`; None if that path has not been run."""
    nodes: list[Node] = []
    end: Fork | End = fork
    for answer in answers:
        if isinstance(end, End):
            return nodes
        if answer not in end.sides:
            return None
        nodes += [end.condition, *(failed for _, failed in end.sides[answer].failures)]
        end = end.sides[answer].end
    return [*nodes, *end.outcome.nodes] if isinstance(end, End) else nodes
