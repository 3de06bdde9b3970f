"""The JSON in a file's `metadata_props["stillgraph"]`, and the raw outputs that it explains."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from stillgraph._base.errors import UsageError
from stillgraph._base.generation import Generation
from stillgraph._base.noise import Distribution
from stillgraph._base.records import record_from, value_from
from stillgraph._base.refusals import LimitKind

KEY = "stillgraph"
BATCH = "batch"  # the name of the axis that a file may leave open
FORMAT = 4  # the latest; a file has the lowest that describes it

Array = NDArray[Any]
Calls = Literal["all", "first", "later"]  # of a stream
Place = Literal["device", "host"]
T = TypeVar("T")

_SUBJECTS = {"nms": "boxes for NMS", "rounds": "rounds of NMS", "kept": "survivors of NMS", "turns": "turns"}
_SUBJECTS["assignment"] = "steps of an assignment"
_COUNTED_UP_TO_CAPACITY = (LimitKind.ROUNDS, LimitKind.TURNS, LimitKind.ASSIGNMENT)
_HEADROOM = 2
_ONLY_IF_USED = "noise narrowed precision decides_in_16_bits state reset batch batch_added tiers".split()
_ONLY_IF_USED += ["first_call", "renews_arguments", "classes", "later_graphs", "generation", "parts", "batch_shared"]
RUNTIME_SITE = "runtime"  # the test of the runtime's floats; the names of its other tests start so too


@dataclass(frozen=True)
class Limit:
    site: str
    capacity: int
    kind: LimitKind = LimitKind.SIZE
    source: str = ""
    origin: str = ""
    message: str = ""
    macs: int = 0  # of the products and convolutions that run on its slots

    @property
    def is_capacity(self) -> bool:
        return self.kind.has_capacity

    @property
    def tests_runtime(self) -> bool:
        return self.site.startswith(RUNTIME_SITE)

    def explain(self, needed: int) -> str:
        """What went wrong when an input asked for `needed`."""
        where = f"{self.site} ({self.source})" if self.source else self.site
        if self.kind == LimitKind.CHECK:
            return f"the original would raise at {where}: {self.message}"
        if self.kind == LimitKind.RANGE:
            return f"the graph cannot follow the original at {where}: {self.message}"
        if self.kind == LimitKind.BRANCH:
            return f"the input takes a missing branch at {where}: {self.message}"
        where = f"{where} ({self.message})" if self.kind == LimitKind.STATE else where
        amount = f"more than {self.capacity}" if self.kind in _COUNTED_UP_TO_CAPACITY else needed
        subject = _SUBJECTS.get(self.kind, "entries")
        return f"{where} has a capacity of {self.capacity}, and the input needs {amount} {subject}"


def causes(limits: Sequence[Limit], demands: Mapping[str, int]) -> list[str]:
    """Why `exact` is false. What follows an overflow or a missing branch may only be its effect."""
    passed = sorted(
        (x for x in limits if demands[x.site] > x.capacity), key=lambda limit: limit.kind == LimitKind.CHECK
    )
    return [limit.explain(demands[limit.site]) for limit in passed]


def with_way_out(problem: str, limits: Sequence[Limit], demands: Mapping[str, int]) -> str:
    """Adds one option that mends all overflows, and what it costs."""
    larger = _larger_capacities(limits, demands)
    if not larger:
        return problem
    by_site = {limit.site: capacity for limit, capacity in larger.items()}
    growth = max(capacity / max(limit.capacity, 1) for limit, capacity in larger.items())
    macs = sum(limit.macs * (capacity / max(limit.capacity, 1) - 1) for limit, capacity in larger.items())
    return (
        f"{problem}. For that with headroom, export with --capacity {','.join(f'{s}={n}' for s, n in by_site.items())} "
        f"(in Python, capacity={by_site}). The steps on those slots grow up to {growth:.3g} times"
        + (f", by {macs / 1e9:.2g} GMAC in products and convolutions" if macs else "")
    )


def _larger_capacities(limits: Sequence[Limit], demands: Mapping[str, int]) -> dict[Limit, int]:
    needs: dict[Limit, float] = {}
    for limit in limits:
        if limit.is_capacity and (needed := demands[limit.site]) > limit.capacity:
            needs[limit] = 2 * limit.capacity if limit.kind in _COUNTED_UP_TO_CAPACITY else needed
    # A step behind an overflow saw only the entries that fitted, so it may need as many times more.
    unseen = max((need / max(limit.capacity, 1) for limit, need in needs.items()), default=0)
    for limit in limits:
        if limit.is_capacity and limit.origin != "proven" and demands[limit.site] * unseen > limit.capacity:
            needs.setdefault(limit, demands[limit.site] * unseen)
    return {limit: math.ceil(_HEADROOM * need) for limit, need in needs.items()}


@dataclass(frozen=True)
class Output:
    name: str
    counts: list[str | None]
    _: KW_ONLY
    present: str | None = None  # the output that tells whether the result has this tensor
    dtypes: list[str] = field(default_factory=list)  # others that eager gives it on some paths
    place: str | None = None  # in the result, as in `[0].boxes`; only where some output has one of the above

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key == "counts" or value not in (None, [])}


@dataclass(frozen=True)
class WrittenOutput(Output):
    """What the call left in a tensor among its arguments."""

    argument: str  # the name of that input
    path: str  # as in `cache.layers[0].keys`


@dataclass(frozen=True)
class Noise:
    name: str
    distribution: Distribution
    draw: int = 0  # which of a call's draws it is; the sides of a branch may each have an input for one


@dataclass(frozen=True)
class StatePair:
    input: str
    output: str | None = None  # the next call's input; None if the graph keeps it as it is
    axis: int | None = None  # if the output holds new entries only, the axis that they are added to
    count: str | None = None  # and the input that tells at which place

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Tier:
    """A file beside this one, on the same weights: with smaller capacities, or for later calls."""

    file: str
    capacity: dict[str, int]
    checksum: str


@dataclass(frozen=True)
class Part:
    """A plain file beside this one, with a share of its nodes. Its tensors have the names that they have here."""

    file: str
    runs_on: Place
    checksum: str


@dataclass(frozen=True)
class HandedOver:
    """An inner tensor that two tiers compute alike."""

    source: str  # its name in the smaller tier
    name: str  # in the larger one
    dtype: int  # as ONNX numbers them
    shape: list[int | None]  # None for a size that follows the batch


@dataclass(frozen=True)
class Cut:
    """Where a larger tier can go on from a smaller one. They are numbered from 0, and the file itself is the last."""

    smaller: int
    larger: int
    tensors: list[HandedOver]


@dataclass(frozen=True)
class KeptLayer:
    source: str
    weights: str
    kept_as: str
    bytes: int  # that it adds to the file
    macs: int


@dataclass(frozen=True)
class Precision:
    """Of a file whose network is approximate."""

    name: str
    min_agreement: float
    agreement: float | None = None  # None if the file was not verified
    calibrated_on: int = 0  # samples
    held_out: int = 0
    logits: list[int] = field(default_factory=list)  # the places of those outputs
    kept: list[KeptLayer] = field(default_factory=list)  # in higher precision

    def __str__(self) -> str:
        found = "not measured" if self.agreement is None else f"{self.agreement:.3f}"
        if not self.calibrated_on:
            return f"{self.name}, agreement on the next token {found} (at least {self.min_agreement:g})"
        unseen = f" and judged on {self.held_out} more" if self.held_out else ""
        return (
            f"{self.name}, agreement {found} (at least {self.min_agreement:g}), "
            f"calibrated on {self.calibrated_on} samples{unseen}"
        )


@dataclass(frozen=True)
class Manifest:
    """`counts` are those of one item here. As stored, they also have an entry for an added batch axis."""

    outputs: list[Output]  # the results, and then those that are stored apart as `written`
    limits: list[Limit]
    exact: str = "exact"
    needed: str = "needed"
    branches: list[str] = field(default_factory=list)  # their sources
    sides_taken: str | None = None  # an inner tensor [branches, 2]: whether each side was taken
    image: dict[str, Any] | None = None
    inputs: list[Output] = field(default_factory=list)  # the call's own, where the file has others too
    noise: list[Noise] = field(default_factory=list)
    narrowed: list[str] = field(default_factory=list)  # outputs that the model gives as int64, and the file as int32
    precision: Precision | None = None
    decides_in_16_bits: bool = False  # or in 8, since the model does
    state: list[StatePair] = field(default_factory=list)
    reset: str | None = None
    batch: str | None = None
    batch_added: list[str] = field(default_factory=list)  # in other tensors, the batch replaces an axis of size 1
    batch_shared: list[int] = field(default_factory=list)  # the places of the inputs that the model takes once a batch
    tiers: list[Tier] = field(default_factory=list)  # the smallest first
    cuts: list[Cut] | None = None  # None without tiers, and in the files of version 0.2.0
    first_call: bool = False  # it was asked to start each call from the state at export
    renews_arguments: bool = False  # its state holds nothing of objects among the arguments
    classes: list[str] = field(default_factory=list)  # the names of the labels
    calls: Calls = "all"  # that this graph serves
    later_graphs: list[Tier] = field(default_factory=list)  # for the calls after a first, the smallest first
    generation: Generation | None = None
    parts: list[Part] = field(default_factory=list)  # in the order in which they run

    @property
    def written(self) -> list[WrittenOutput]:
        return [output for output in self.outputs if isinstance(output, WrittenOutput)]

    @property
    def stands_alone(self) -> bool:
        """Else it serves only some calls of a stream, and does not list the graphs for the others."""
        return self.calls == "all" or self.generation is not None

    @property
    def beside(self) -> list[Tier | Part]:
        """The other graphs of its export."""
        return [*self.tiers, *self.later_graphs, *self.parts]

    @property
    def flags(self) -> list[str]:
        """The outputs that tell whether others are present."""
        return list(dict.fromkeys(output.present for output in self.outputs if output.present))

    def to_json(self) -> str:
        is_plain = not (self.noise or self.state or self.batch or any(any(x.counts) for x in self.inputs))
        unused = [key for key in _ONLY_IF_USED if not getattr(self, key)] + (["inputs"] if is_plain else [])
        unused += ["cuts"] * (self.cuts is None) + ["calls"] * (self.calls == "all")
        entries = {key: [x.stored() for x in getattr(self, key)] for key in ("outputs", "inputs", "state")}
        stored = {key: value for key, value in (asdict(self) | entries).items() if key not in unused}
        for output in stored["outputs"]:
            output["counts"] = [None] * (output["name"] in self.batch_added) + output["counts"]
        if written := len(self.written):
            stored |= {"outputs": stored["outputs"][:-written], "written": stored["outputs"][-written:]}
        image = self.image or {}
        is_prepared = image.get("fit") in ("crop", "processor") or "mean" in image or "fill" in image
        version = 4 if self.calls != "all" else 3 if self.flags or is_prepared else 1 if is_plain else 2
        return json.dumps({"format": version, **stored})

    @classmethod
    def read(cls, metadata: Mapping[str, str], file: object) -> Manifest | None:
        """Checks its form. `manifest_of` also checks it against the graph."""
        if KEY not in metadata:
            return None
        try:
            stored = value_from(dict[str, Any], json.loads(metadata[KEY]), "it")
            if (version := value_from(int, stored.get("format"), "format")) > FORMAT:
                raise UsageError(f"{file} has manifest format {version}. Upgrade stillgraph to read it.")
            manifest = record_from(cls, stored)
            written = value_from(list[WrittenOutput], stored.get("written", []), "written")
        except (json.JSONDecodeError, RecursionError) as error:
            raise damaged(file, f"it is not JSON ({error})") from error
        except ValueError as error:
            raise damaged(file, str(error)) from error
        outputs = [replace(x, counts=x.counts[x.name in manifest.batch_added :]) for x in (*manifest.outputs, *written)]
        return replace(manifest, outputs=outputs)

    def real_part(self, output: Output, raw: Mapping[str, Array]) -> tuple[slice, ...]:
        return tuple(slice(None if count is None else int(raw[count].item())) for count in output.counts)

    def trim(self, raw: Mapping[str, Array]) -> list[Array]:
        return [np.asarray(raw[output.name][self.real_part(output, raw)]) for output in self.outputs]

    def results(self, raw: Mapping[str, Array]) -> list[Array | None]:
        """Trimmed, and None for those that are not present."""
        pairs = zip(self.outputs, self.trim(raw), strict=True)
        return [array if not output.present or raw[output.present].item() else None for output, array in pairs]

    def state_after(self, raw: Mapping[str, Array]) -> dict[str, Array]:
        return {pair.input: raw[pair.output or pair.input] for pair in self.state}

    def demands(self, raw: Mapping[str, Array]) -> dict[str, int]:
        return {limit.site: int(needed) for limit, needed in zip(self.limits, raw[self.needed], strict=True)}


def damaged(file: object, problem: str) -> UsageError:
    return UsageError(f"The manifest of {file} is damaged: {problem}. Export it again.")


def known_fields(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Builds a dataclass, and ignores keys that a later release added."""
    return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})  # type: ignore[arg-type]
