"""Writes files so that a path holds either what it held before or the whole new content."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from stillgraph._base.errors import UsageError
from stillgraph._base.locks import locked

PathLike = str | os.PathLike[str]

_SCRATCH, _LOCK = ".stillgraph-staging-", ".stillgraph-lock"


def require_plain_file(target: Path) -> None:
    """Or nothing yet."""
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name a file.")
    is_descriptor = os.path.abspath(target).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if is_descriptor or (target.exists() and not target.is_file()):
        raise UsageError(f"{target} is a pipe, a device or a socket, and writing would replace it. Name a plain file.")


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder on the target's file system. A failure to write in it is told as the target's."""
    require_plain_file(target)
    with contextlib.ExitStack() as stack:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        with alone_beside(target) as home:
            _remove_abandoned(home)
            folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=home))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(locked(folder / _LOCK))
        yield folder


@contextlib.contextmanager
def alone_beside(target: Path) -> Iterator[Path]:
    """Gives the folder that `target` really lies in, once no other writer is changing it. Hold it briefly."""
    home = target.resolve().parent
    with writing(target), locked(home / _LOCK):
        yield home


def _remove_abandoned(home: Path) -> None:
    """The scratch folders of writers that were killed."""
    for folder in home.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):  # another user's, or its writer has just ended
            with locked(folder / _LOCK, wait=False) as is_abandoned:
                pass
            if is_abandoned:
                shutil.rmtree(folder)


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


def require_distinct(written: Iterable[PathLike | None], read: Iterable[object]) -> None:
    """An output must not replace an input, or another output. What in `read` is no path is passed over."""
    taken = [Path(path) for path in read if isinstance(path, (str, os.PathLike)) and os.fspath(path)]
    for path in map(Path, filter(None, written)):
        if any(_is_same_file(path, other) for other in taken):
            raise UsageError(f"{path} is named twice, and writing it would destroy the other. Choose another name.")
        taken.append(path)


def _is_same_file(a: Path, b: Path) -> bool:
    if os.path.exists(a) != os.path.exists(b):
        return False
    return os.path.samefile(a, b) if os.path.exists(a) else a.resolve() == b.resolve()
