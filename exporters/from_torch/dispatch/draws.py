"""Refuses the draws that no input can stand for: Python's, NumPy's, and torch's where the model seeds them."""

from __future__ import annotations

import os
import random
from types import FrameType
from typing import Any

import numpy as np
import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph._heap.heap import Heap
from stillgraph._python.names import loads_before
from stillgraph._python.origins import current_line, line_in, model_frames, outward, owner
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.dispatch.noise import DRAWS
from stillgraph.exporters.from_torch.values.numbers import number_of
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import make, order
from stillgraph.rewrites.ir.program import Program

_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_DRAWS = {name for kind in (np.random.RandomState, np.random.Generator, random.Random) for name in dir(kind)} | {"rvs"}
_DRAWS -= {"f", "power", "beta", "gamma", "bytes", *dir(object)}  # more often something else
_UNKNOWN, _FIRST_UNKNOWN = "unknown numbers", 1 << 40  # they are numbered past all of torch's draws
_SEEDING = ("manual_seed", "set_state", "set_offset", "graphsafe_set_state")
_HELPERS = (random.__file__, "secrets.py", "uuid.py")


def _position(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return _plain(
        generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.state
    )


def _plain(value: Any) -> object:
    if isinstance(value, dict):
        return [_plain(part) for part in value.values()]
    return value.tobytes() if isinstance(value, np.ndarray) else value


def _refusal(line: SourceLine) -> Refused:
    return Refused(
        "The model draws random numbers from Python or NumPy, so no file can equal eager.",
        "Pass the noise as an input, or replace the function with a hook.",
        line,
    )


@entry
def unknown_number() -> Any:
    """Stands for a float that Python or NumPy would draw. `refuse_unknown_numbers` finds it if it matters."""
    notes = entries.notes()
    notes[_UNKNOWN] = draw = notes.get(_UNKNOWN, _FIRST_UNKNOWN) + 1
    with oracle.building():
        return number_of(
            ops.cast(make(prims.NOISE, [], (), torch.float32, draw=draw, distribution="uniform"), torch.float64)
        )


def refuse_unknown_numbers(program: Program) -> None:
    for node in order(program.roots):
        if node.op is prims.NOISE and _FIRST_UNKNOWN < node.attrs["draw"] < 2 * _FIRST_UNKNOWN:
            raise _refusal(node.line)


class Draws:
    """A call of Python's generators is seen as it is made. NumPy's are compiled, and are seen to have moved."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._positions: dict[Any, object] = {}
        self._line: SourceLine | None = None
        self._seeding: SourceLine | None = None
        self.look()

    def _generators(self) -> list[Any]:
        # Other threads may draw from the global ones, so those count only for a model that can name them.
        is_named = "random" in self._heap.read or self._heap.generators
        return [*self._heap.generators, *_GLOBAL_GENERATORS] if is_named else []

    def look(self) -> None:
        """Notes the generators that have come within the model's reach."""
        for generator in self._generators():
            if generator not in self._positions:
                self._positions[generator] = _position(generator)

    def on_native_call(self, frame: FrameType, function: Any) -> None:
        if type(getattr(function, "__self__", None)) is torch.Generator and function.__name__ in _SEEDING:
            self._seeding = self._seeding or current_line()
        if function is os.urandom or isinstance(getattr(function, "__self__", None), random.Random):
            callers = (caller.f_code.co_filename for caller in outward(frame))
            caller = next((file for file in callers if not file.endswith(_HELPERS)), "")
            if owner(caller) in ("user", "package"):
                self._line = self._line or current_line()

    def check(self) -> None:
        if self._seeding and entries.notes().get(DRAWS):
            raise Refused(
                "The model seeds torch's generator, so its draws are fixed numbers that a file cannot repeat.",
                "Drop this line, and give stillgraph.load() a seed; or draw them once, outside the call.",
                self._seeding,
            )
        if not self._line and any(_position(generator) != at for generator, at in self._positions.items()):
            self._line = self._likely_line()
        if self._line:
            raise _refusal(self._line)

    def _likely_line(self) -> SourceLine:
        """The last line that names a draw: in the running functions, else in those that have returned."""
        running = [(frame.f_code, frame.f_lasti) for frame in model_frames()]
        returned = [(code, len(code.co_code)) for code, _ in reversed(self._heap.entered.values())]
        for code, offset in (*running, *returned):
            for name, number in loads_before(code, offset) if id(code) in self._heap.entered else ():
                if name in _DRAWS:
                    return line_in(code, self._heap.entered[id(code)][1], number)
        return current_line()
