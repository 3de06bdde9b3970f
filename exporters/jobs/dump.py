"""The option `dump`: a folder with the capture's runs, the graph after each pass that changed it, and the times."""

from __future__ import annotations

import re
from pathlib import Path

from stillgraph._base.errors import UsageError
from stillgraph._base.staging import writing
from stillgraph.rewrites.ir.graph import order
from stillgraph.rewrites.ir.printer import as_text
from stillgraph.rewrites.manager import CAPTURE, Step

_HEADER = "# stillgraph:"
_TIMES, _RUNS = "times.txt", "runs.txt"
_OWN_NAMES = re.compile(rf"\d\d-\w+\.txt|{_TIMES}|{_RUNS}")


def _is_ours(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(_HEADER)) == _HEADER.encode()


class Dump:
    """Writes each step at once, so that a failed export leaves those before the failure."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and a dump needs a folder. Name another.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._times: list[str] = []
        if foreign := [file for file in self._earlier() if not _is_ours(file)]:
            raise UsageError(f"{foreign[0]} is named like a dump's files, but is none. Name another folder.")

    def _earlier(self) -> list[Path]:
        return [file for file in sorted(self._folder.iterdir()) if _OWN_NAMES.fullmatch(file.name)]

    def write_runs(self, journal: object) -> None:
        with writing(self._folder):
            self._save(_RUNS, "the runs of the capture", str(journal))

    def clear(self) -> None:
        """The files of an earlier export would pass for this one's."""
        with writing(self._folder):
            for file in filter(_is_ours, self._earlier()):
                file.unlink()

    def write(self, step: Step) -> None:
        with writing(self._folder):
            self._times = [] if step.name == CAPTURE else self._times
            name, nodes = f"{len(self._times):02}-{step.name}", len(order(step.program.roots))
            if step.has_changed:
                self._save(f"{name}.txt", f"after {step.name} (stage: {step.stage})", as_text(step.program))
            seconds = "" if step.name == CAPTURE else f"{step.seconds:.3f} s"
            self._times.append(f"{name:<28}{seconds:>10}{nodes:>9,} nodes{'' if step.has_changed else ', unchanged'}\n")
            self._save(_TIMES, "the time of each pass", "".join(self._times))

    def _save(self, name: str, title: str, text: str) -> None:
        (self._folder / name).write_text(f"{_HEADER} {title}\n{text}", encoding="utf-8")
