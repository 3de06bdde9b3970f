"""The JSON in a file's `metadata_props["stillgraph"]`, and the raw outputs that it explains."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.noise import Distribution

KEY = "stillgraph"
FORMAT = 2  # the latest; a file has the lowest that describes it

Array = NDArray[Any]
T = TypeVar("T")

_SUBJECTS = {"nms": "boxes for NMS", "rounds": "rounds of NMS", "kept": "survivors of NMS", "turns": "turns"}
_COUNTED_UP_TO_CAPACITY = ("rounds", "turns")


@dataclass(frozen=True)
class Limit:
    site: str
    capacity: int
    kind: str = "size"
    source: str = ""
    origin: str = ""
    message: str = ""

    @property
    def is_capacity(self) -> bool:
        return self.kind not in ("check", "range", "branch")

    def explain(self, needed: int) -> str:
        """What went wrong when an input asked for `needed`, and the way out."""
        where = f"{self.site} ({self.source})" if self.source else self.site
        if self.kind == "check":
            return f"eager PyTorch would raise at {where}: {self.message}"
        if self.kind == "range":
            return f"the graph cannot follow eager PyTorch at {where}: {self.message}"
        if self.kind == "branch":
            return f"the input takes a missing branch at {where}: {self.message}"
        amount = f"more than {self.capacity}" if self.kind in _COUNTED_UP_TO_CAPACITY else needed
        enough = 4 * self.capacity if self.kind in _COUNTED_UP_TO_CAPACITY else needed
        return (
            f"{where} has a capacity of {self.capacity}, and the input needs {amount} "
            f"{_SUBJECTS.get(self.kind, 'entries')}; export with capacity={{'{self.site}': {enough}}} "
            f"or --capacity {self.site}={enough}, or more"
        )


@dataclass(frozen=True)
class Output:
    name: str
    counts: list[str | None]


@dataclass(frozen=True)
class Noise:
    name: str
    distribution: Distribution
    draw: int = 0  # which of a call's draws it is; the sides of a branch may each have an input for one


@dataclass(frozen=True)
class Manifest:
    outputs: list[Output]
    limits: list[Limit]
    exact: str = "exact"
    needed: str = "needed"
    branches: list[str] = field(default_factory=list)  # their sources
    sides_taken: str | None = None  # an inner tensor [branches, 2]: whether each side was taken
    image: dict[str, Any] | None = None
    inputs: list[Output] = field(default_factory=list)  # the call's own, where the file has others too
    noise: list[Noise] = field(default_factory=list)

    def to_json(self) -> str:
        if self.noise:
            return json.dumps({"format": 2, **asdict(self)})
        return json.dumps(
            {"format": 1, **{key: x for key, x in asdict(self).items() if key not in ("inputs", "noise")}}
        )

    @classmethod
    def read(cls, metadata: Mapping[str, str], file: object) -> Manifest | None:
        if KEY not in metadata:
            return None
        try:
            stored = json.loads(metadata[KEY])
            if stored["format"] > FORMAT:
                raise UsageError(f"{file} has manifest format {stored['format']}. Upgrade stillgraph to read it.")
            stored["outputs"] = [known_fields(Output, output) for output in stored["outputs"]]
            stored["inputs"] = [known_fields(Output, given) for given in stored.get("inputs", ())]
            stored["noise"] = [known_fields(Noise, noise) for noise in stored.get("noise", ())]
            stored["limits"] = [known_fields(Limit, limit) for limit in stored["limits"]]
            return known_fields(cls, stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"The manifest of {file} is damaged ({first_line(error)}). Export it again.") from error

    def real_part(self, output: Output, raw: Mapping[str, Array]) -> tuple[slice, ...]:
        return tuple(slice(None if count is None else int(raw[count].item())) for count in output.counts)

    def trim(self, raw: Mapping[str, Array]) -> list[Array]:
        return [np.asarray(raw[output.name][self.real_part(output, raw)]) for output in self.outputs]

    def demands(self, raw: Mapping[str, Array]) -> dict[str, int]:
        return {limit.site: int(needed) for limit, needed in zip(self.limits, raw[self.needed], strict=True)}

    def causes(self, demands: Mapping[str, int]) -> list[str]:
        """Why `exact` is false. What follows an overflow or a missing branch may only be its effect."""
        passed = [limit for limit in self.limits if demands[limit.site] > limit.capacity]
        passed.sort(key=lambda limit: limit.kind == "check")
        return [limit.explain(demands[limit.site]) for limit in passed]


def known_fields(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Builds a dataclass, and ignores keys that a later release added."""
    return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})  # type: ignore[arg-type]
