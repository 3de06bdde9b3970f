"""Writes files so that a path holds either what it held before or the whole new content."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stillgraph._errors import UsageError


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder on the target's file system. A failure to write in it is told as the target's."""
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name a file.")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".stillgraph-", dir=target.resolve().parent)
    with scratch as folder:
        yield Path(folder)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror or error}. Nothing there was changed.") from error


def publish(staged: Path, target: Path) -> None:
    with writing(target):
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(staged, target.resolve())


def write_text(target: Path, text: str) -> None:
    with staging(target) as folder:
        with writing(target):
            (folder / "text").write_text(text, encoding="utf-8", errors="backslashreplace")
        publish(folder / "text", target)
