"""The options of an export, as the user gave them. Each default stands here, and `stillgraph.export` explains them."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stillgraph._base.errors import UsageError

USUAL_OPSET = 18
OPSET_WITH_4_AND_16_BITS = 21
_USUAL_AGREEMENT = 0.9
_USUAL_AGREEMENT_ON_TOKENS = 0.7  # in open text, several tokens are often about as likely as the best


def is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


@dataclass(frozen=True)
class Options:
    """Those that need no model to be checked are checked here, and the others when a job is made of them."""

    kwargs: Mapping[str, Any] | None = None
    samples: Any = ()
    capacity: int | Sequence[int] | Mapping[str, int | Sequence[int]] | None = None
    opset: int | None = None
    providers: str | Sequence[str] = ("cpu",)
    simplify: bool = True
    verify: bool = True
    tolerance: float | None = None
    target: str | None = None
    precision: str = "float32"
    min_agreement: float | None = None
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None
    dynamic_batch: bool = False
    any_photo: Sequence[int] | None = None
    boxes: str | Sequence[str] = ()
    stateful: bool | None = None
    generate: bool = False
    split: bool = False
    max_paths: int = 512
    max_seconds: float = 600
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    external_data: bool = False
    in_onnx_export: bool = False
    dump: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not is_positive(self.max_paths):
            raise UsageError(f"max_paths is a whole number above 0; got {self.max_paths!r}.")
        if (
            isinstance(self.max_seconds, bool)
            or not isinstance(self.max_seconds, numbers.Real)
            or not self.max_seconds > 0
        ):
            raise UsageError(f"max_seconds is a number above 0; got {self.max_seconds!r}.")
        if self.precision not in ("float32", "float16", "int8", "w8a16", "int4"):
            raise UsageError(f"The precision is float32, float16, int8, w8a16 or int4; got {self.precision!r}.")
        if not isinstance(self.least_agreement, numbers.Real) or not 0 <= float(self.least_agreement) <= 1:
            raise UsageError(f"min_agreement is a number from 0 to 1; got {self.min_agreement!r}.")
        if self.dump is not None and not (isinstance(self.dump, (str, os.PathLike)) and os.fspath(self.dump)):
            raise UsageError(f"dump is a folder, as a str or a Path; got {self.dump!r}.")
        self._check_photo()
        self._check_generate()
        if self.split and self.dynamic_batch:
            raise UsageError(
                "A device's file has fixed shapes, so a split has no free batch. Leave out one of the two."
            )

    def _check_generate(self) -> None:
        if self.precision == "int4" and not self.generate:
            raise UsageError("int4 is judged by the next token, so it needs generate=True. For other models, use int8.")
        if self.generate and self.precision not in ("float32", "int4"):
            raise UsageError(f"With generate=True, the precision is float32 or int4; got {self.precision!r}.")
        others = ("dynamic_axes", "dynamic_batch", "any_photo", "split", "input_names", "output_names")
        given = [name for name in others if getattr(self, name)] + ["stateful"] * (self.stateful is not None)
        if self.generate and given:
            raise UsageError(f"generate=True chooses the inputs, outputs and state itself. Leave out {given[0]}.")

    def _check_photo(self) -> None:
        sides = self.any_photo
        if sides is None and self.boxes:
            raise UsageError("boxes gives outputs in the pixels of a photo, so it needs any_photo=(height, width).")
        if sides is not None and not (isinstance(sides, Sequence) and len(sides) == 2 and all(map(is_positive, sides))):
            raise UsageError(f"any_photo is the largest height and width, as in (1080, 1920); got {sides!r}.")
        if sides is not None and self.dynamic_batch:
            raise UsageError("A file with any_photo takes one photo. Leave out dynamic_batch.")

    @property
    def is_quantised(self) -> bool:
        """Whether the activations are, by the ranges of the samples."""
        return self.precision in ("int8", "w8a16")

    @property
    def least_agreement(self) -> float:
        usual = _USUAL_AGREEMENT_ON_TOKENS if self.precision == "int4" else _USUAL_AGREEMENT
        return usual if self.min_agreement is None else self.min_agreement

    @property
    def is_first_call(self) -> bool:
        """Whether each call is to start from the state at export."""
        return self.stateful is not None and not self.stateful
