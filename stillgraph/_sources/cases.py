"""One input with eager's answer to it, from a live model or from a saved reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from stillgraph._base.manifest import Array

# A margin is a share of the values' magnitude. Each pair of replays pushes opposite ways.
MARGINS = (1e-6, 1e-6, 1e-5, 1e-5, 1e-5, 1e-4)
FLOAT16_MARGINS = (1e-3, 1e-3, 1e-3, 3e-3, 3e-3, 3e-3, 1e-2, 1e-2)
# A replay with this margin touches exact ties only, and puts the lower index first, as ONNX does.
TIES = 1e-300
OPEN_SIGNS = 2e-300  # and one with this margin touches the signs and the basis of singular vectors and eigenvectors
ALL_TIED = "all of its scores tie"
NOISE_RUNS = 3  # replays in which values change in their last bit
NEXT_LEVEL = "a value that is rounded to the next level"
INTEGER_KERNELS = "onnxruntime's integer kernels"
HALF_PRECISION = "the model computes in 16 bits"


@dataclass
class Replay:
    """Eager's outputs once more, with decisions within `margin` of their threshold made at random."""

    outputs: list[Array]
    margin: float  # 0 where no decision was touched, but values moved by a rounding error
    flipped: list[str] = field(default_factory=list)


@dataclass
class Case:
    name: str
    inputs: list[Array]
    input_names: list[str]
    derived: bool = False
    continues: bool = False  # the stream of the case before; else it starts from the state at export
    outputs: list[Array] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)  # outputs with one number share a container
    places: list[str] = field(default_factory=list)  # of the outputs in the result, as in `[0].boxes`
    seconds: float = 0.0  # that eager took, as it was watched
    raised: str | None = None
    error: Exception | None = None
    entered: list[Any] = field(default_factory=list)  # the code that eager ran, each with its globals
    replays: Callable[[], Iterable[Replay]] = list
    probes: Callable[[], Iterable[Replay]] = list  # one of each kind, at its widest margin; never saved
    float16_replays: Callable[[], Iterable[Replay]] | None = None  # for a runtime that rounds to it; never saved
