"""The record of a capture's runs, which `dump` writes. It tells why an export took as many as it did."""

from __future__ import annotations

from collections import Counter, defaultdict

from stillgraph._base.lines import SourceLine
from stillgraph._base.progress import OutOfTime

_COLUMNS = ("runs", "forks", "joins")


class Journal:
    """What was new in each run, by the user's line, and why the capture started again."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._runs = 0
        self._events: Counter[tuple[str, SourceLine]] = Counter()  # of the run in progress
        self._totals: dict[SourceLine, Counter[str]] = defaultdict(Counter)
        self._own_totals: dict[SourceLine, Counter[str]] = defaultdict(Counter)  # with a library's lines apart
        self._obstacles: dict[SourceLine, str] = {}
        self._differences: dict[SourceLine, str] = {}

    def begin_run(self) -> None:
        self._runs += 1
        self._text.append(f"run {self._runs}")

    def note_start(self, line: SourceLine, side: bool | None) -> None:
        """Where the run leaves the known paths: on a side of that fork, or at a join point after it."""
        purpose = "what follows a join after" if side is None else f"the {str(side).lower()} side at"
        self._text[-1] += f", for {purpose} {_name(line)}"
        self._count("runs", line)

    def _count(self, event: str, line: SourceLine) -> None:
        self._totals[_users(line)][event] += 1
        self._own_totals[line][event] += 1

    def note(self, event: str, line: SourceLine, obstacle: str = "") -> None:
        self._events[event, _users(line)] += 1
        self._count(event, line)
        self._obstacles |= {_users(line): obstacle} if obstacle else {}

    def end_run(self, outcome: str) -> None:
        for (event, line), times in self._events.items():
            self._text.append(f"  {event} at {line.short}{f', {times} times' if times > 1 else ''}")
        self._text.append(f"  {outcome}")
        self._events.clear()

    def note_restart(self, topic: str, reason: str) -> None:
        self._text.append(f"start again, adding to {topic}: {reason}")

    def note_difference(self, line: SourceLine, difference: str) -> None:
        """Between the states of paths that have come to one line."""
        self._differences[_users(line)] = difference

    def so_far(self) -> str:
        line = self.busiest_line()
        return f"{self._runs} runs of the model so far" + (f", most for the branch at {_name(line)}" if line else "")

    def busiest_line(self) -> SourceLine | None:
        """The one for whose sides most runs were made, or else at which most paths have parted."""
        totals = list(self._own_totals.items())  # a copy, since the capture may go on in another thread
        return max(totals, key=lambda entry: (entry[1]["runs"], entry[1]["forks"]), default=[None])[0]

    def why_apart(self) -> str:
        """What keeps the paths of the busiest line from joining, if that is known."""
        reasons, line = self._differences | self._obstacles, self.busiest_line()
        return (line and reasons.get(_users(line))) or next(reversed(reasons.values()), "")

    def explained(self, late: OutOfTime) -> OutOfTime:
        if (line := self.busiest_line()) is None:
            return late
        totals, why = self._own_totals[line], self.why_apart()
        return OutOfTime(
            f"{late.problem} Paths multiply at this line, which has taken {totals['runs']} of {self._runs} runs, "
            f"with {totals['forks']} forks." + (f" They cannot join, since {why}." if why else ""),
            "Give it more with max_seconds (--max-seconds), give a loop a lower capacity, "
            "or replace the function with a hook.",
            line,
        )

    def __str__(self) -> str:
        table = [" ".join(f"{name:>5}" for name in _COLUMNS) + "  line"]
        for line, totals in sorted(self._totals.items(), key=lambda entry: -entry[1]["runs"]):
            table.append(" ".join(f"{totals[name]:>5}" for name in _COLUMNS) + f"  {line.short}: {line.code}")
            table += [f"{'':19}paths cannot join, since {self._obstacles[line]}"] if line in self._obstacles else []
        return "\n".join([*table, f"{self._runs:>5} in all, with the first run of each attempt", "", *self._text, ""])


def _users(line: SourceLine) -> SourceLine:
    return line.caller or line


def _name(line: SourceLine) -> str:
    return f"{line.caller.short} (in {line.short})" if line.caller else line.short
