"""File locks between threads and processes. The system frees them when their holder dies."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[bool]:
    """Tells whether it got the lock: some file systems have none. `file` exists only while it is held."""
    while sys.platform != "win32":
        with contextlib.ExitStack() as stack:
            descriptor = _opened(file)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                break
            except OSError:
                _remove(file)
                break
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork
            if _is_at(descriptor, file):  # else the holder that we waited for has removed it
                stack.callback(_remove, file)
                yield True
                return
    yield False


def _opened(file: Path) -> int:
    try:
        return os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)  # NFS locks only what is open for writing
    except PermissionError:  # another user's
        return os.open(file, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _is_at(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
