"""The record of a capture's runs, which `dump` writes. It tells why an export took as many as it did."""

from __future__ import annotations

from collections import Counter, defaultdict

from stillgraph._base.lines import SourceLine

_COLUMNS = ("runs", "forks", "joins")


class Journal:
    """What was new in each run, by the user's line, and why the capture started again."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._runs = 0
        self._events: Counter[tuple[str, SourceLine]] = Counter()  # of the run in progress
        self._totals: dict[SourceLine, Counter[str]] = defaultdict(Counter)
        self._obstacles: dict[SourceLine, str] = {}

    def begin_run(self) -> None:
        self._runs += 1
        self._text.append(f"run {self._runs}")

    def note_start(self, line: SourceLine, side: bool | None) -> None:
        """Where the run leaves the known paths: on a side of that fork, or at a join point after it."""
        purpose = "what follows a join after" if side is None else f"the {str(side).lower()} side at"
        self._text[-1] += f", for {purpose} {_name(line)}"
        self._totals[_users(line)]["runs"] += 1

    def note(self, event: str, line: SourceLine, obstacle: str = "") -> None:
        self._events[event, _users(line)] += 1
        self._totals[_users(line)][event] += 1
        self._obstacles |= {_users(line): obstacle} if obstacle else {}

    def end_run(self, outcome: str) -> None:
        for (event, line), times in self._events.items():
            self._text.append(f"  {event} at {line.short}{f', {times} times' if times > 1 else ''}")
        self._text.append(f"  {outcome}")
        self._events.clear()

    def note_restart(self, topic: str, reason: str) -> None:
        self._text.append(f"start again, adding to {topic}: {reason}")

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
