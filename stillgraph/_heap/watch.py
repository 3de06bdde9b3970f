"""Notes each function that a model enters, before it runs."""

from __future__ import annotations

import contextlib
import enum
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stillgraph._base.errors import UsageError
from stillgraph._heap.differences import holds_stand_in
from stillgraph._heap.effects import changes_unseen_state, enters_unseen_state
from stillgraph._heap.heap import Heap
from stillgraph._heap.parts import attributes_of
from stillgraph._python.origins import code_owner, owner

_NOTHING = contextlib.nullcontext()
_IMPORT = "_find_and_load"
_REPORTING = (logging.Logger.handle.__code__, warnings.showwarning.__code__)


class Watcher:
    """Python's profiling hook for this thread. Imports and log handlers are not the model, and go unwatched."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.calls = 0  # of the model's own functions
        self.unseen_changes = 0  # its calls that may have changed what the heap does not show
        self.was_displaced = False  # by a profiler that the model starts, or by an error inside the hook
        self.on_entry: dict[int, Callable[[FrameType], None]] = {}  # by the id of the code
        self.on_new_code: Callable[[FrameType], None] = lambda frame: None
        self.on_new_library_code: Callable[[FrameType], None] = lambda frame: None
        self.on_native_call: Callable[[FrameType, Any], None] = lambda frame, function: None
        self._is_model: dict[int, bool] = {}
        self._hashing: set[int] = set()  # the ids of `__hash__` methods
        self._codes: list[object] = []  # keeps their ids taken
        self._muted = contextlib.ExitStack()
        self._muting: FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _profiling(self._on_event), self._muted:
            try:
                yield
            finally:
                self.was_displaced |= getattr(sys.getprofile(), "__self__", None) is not self

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            code = id(frame.f_code)
            if code not in self._is_model:
                self._meet(frame)
            self.calls += self._is_model[code]
            if code in self.on_entry:
                self.on_entry[code](frame)
        elif event == "return":
            if self._hashing and id(frame.f_code) in self._hashing:
                self._on_hash(frame)
        elif event == "c_call":
            self.on_native_call(frame, argument)
            self.unseen_changes += self._is_model.get(id(frame.f_code), False) and changes_unseen_state(argument)

    def _meet(self, frame: FrameType) -> None:
        code = frame.f_code
        self._codes.append(code)
        self._is_model[id(code)] = code_owner(code, frame.f_globals) in ("user", "package")
        if code.co_name == "__hash__" and code.co_argcount and owner(code.co_filename) not in ("ours", "torch"):
            self._hashing.add(id(code))
        if code in _REPORTING or (code.co_name == _IMPORT and owner(code.co_filename) == "python"):
            self.on_entry[id(code)] = self._mute
        elif self._is_model[id(code)]:
            self.heap.enter(code, frame.f_globals)
            self.on_new_code(frame)
        elif enters_unseen_state(frame):
            self.on_entry[id(code)] = self._on_unseen_state
        elif owner(code.co_filename) == "python":
            self.on_new_library_code(frame)

    def _on_hash(self, frame: FrameType) -> None:
        """A dict or a set keeps the hash out of sight, and it may follow from values that a join would merge."""
        key = frame.f_locals.get(frame.f_code.co_varnames[0])
        is_new = key not in self.heap and not issubclass(type(key), enum.Enum)
        self.unseen_changes += is_new or holds_stand_in(attributes_of(key))

    def note_unseen_change(self) -> None:
        self.unseen_changes += 1

    def _on_unseen_state(self, frame: FrameType) -> None:
        self.unseen_changes += frame.f_back is not None and self._is_model.get(id(frame.f_back.f_code), False)

    def _mute(self, frame: FrameType) -> None:
        self._muting = frame
        if frame.f_code.co_name == _IMPORT:
            self._muted.enter_context(self.heap.accepting())
        sys.setprofile(self._while_muted)

    def _while_muted(self, frame: FrameType, event: str, argument: Any) -> None:
        if frame is self._muting and event == "return":
            self._muting = None
            self._muted.close()
            sys.setprofile(self._on_event)


@contextlib.contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    earlier: Any = sys.getprofile()
    if not (earlier is None or callable(earlier) or hasattr(earlier, "enable")):
        raise UsageError(
            "A profiler holds Python's profiling hook, which stillgraph needs and could not give back to it. "
            "Call stillgraph outside the profiler, or pass with_stack=False to torch's."
        )
    sys.setprofile(hook)
    try:
        yield
    finally:
        if earlier is None or callable(earlier):
            sys.setprofile(earlier)
        else:  # cProfile's hook is in C, and only it can set that
            sys.setprofile(None)
            earlier.enable()


def unwatched() -> contextlib.AbstractContextManager[None]:
    """For our own work inside a watched run."""
    is_watched = isinstance(getattr(sys.getprofile(), "__self__", None), Watcher)
    return _profiling(None) if is_watched else _NOTHING
