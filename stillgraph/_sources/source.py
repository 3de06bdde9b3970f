"""The interface of what is exported, or what a file is verified against."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillgraph._base.manifest import Array
from stillgraph._sources import sample_files
from stillgraph._sources.trees import Call

Signature = dict[str, tuple[str, Sequence[Any]]]  # the dtype and the shape of each input


class Source:
    """A function of tensors, which is the reference. A kind of source overrides what differs from a torch model."""

    name = "eager"  # in reports
    is_torch = True  # it runs torch's operators, so it may keep state, and its decisions can be replayed
    takes_empty_inputs = True  # whether a check may make some up
    opset = 0  # the lowest that an export of it has by default
    metadata: Mapping[str, str] = {}  # that the exported file keeps
    files: Sequence[Path] = ()  # that it reads, and that no export may write to
    sample_kind = sample_files.PHOTOS
    quantises = False  # it rounds values to levels, where a last bit can decide
    classes: Sequence[str] = ()  # the names of its labels

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = model

    @staticmethod
    def accepts(given: Any) -> bool:
        """Whether the constructor takes what the user has passed as the model."""
        raise NotImplementedError

    def call_of(self, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
        return Call.of(args, kwargs)

    def read_sample(self, path: Path, inputs: Signature, fit: str | None) -> list[Array]:
        return sample_files.read_sample(path, inputs, fit)

    def prepared(self, call: Call) -> Call:
        """A sample as `model` takes it."""
        return call

    def require_fit(self, example: Call) -> None:
        """Raises a `UsageError` if it cannot take these tensors."""

    def input_names(self, call: Call) -> list[str]:
        return call.names(self.model)

    def without_batch_axis(self, example: Call) -> frozenset[int]:
        """The places of the tensors that all items of a batch share, such as a threshold."""
        return frozenset(place for place, x in enumerate(example.tensors) if not x.dim())

    def results_near(self, call: Call, margin: float, seed: int) -> Iterator[Any]:
        """Its results if decisions within `margin` of their threshold went otherwise. Not asked of torch."""
        return iter(())

    def results_in_integer_kernels(self, call: Call) -> Iterator[Any]:
        """If it has quantised layers that a runtime fuses."""
        return iter(())

    def results_with_other_halves(self, call: Call) -> Iterator[Any]:
        """If it computes in float16, with the last bits of that moved. Not asked of torch."""
        return iter(())

    def result_rounded_otherwise(self, call: Call, seed: int) -> Any:
        """Its result if sums moved by their last bit. Not asked of torch."""
        return self.model(*call.tensors)
