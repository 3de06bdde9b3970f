"""Notes the result of each torch function that a model calls, so that two runs can be compared line by line."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import Array
from stillgraph._python.origins import current_line
from stillgraph._sources.source import Source
from stillgraph._verification.compare import tolerance
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle

CallAtLine = tuple[SourceLine, str, int]  # a line, a torch function, and which call of it there


class Recorder(TorchFunctionMode):
    """Holds the last run."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[CallAtLine, Any] = {}
        self._calls: Counter[tuple[SourceLine, str]] = Counter()

    def around(self, source: Source) -> Source:
        recorded = copy.copy(source)
        recorded.model = functools.partial(self._run, source.model)
        return recorded

    def _run(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.results, self._calls = {}, Counter()
        with self:
            return model(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            place = current_line(), getattr(func, "__name__", str(func))
            self._calls[place] += 1
            with oracle.building() if oracle.is_capturing() else contextlib.nullcontext():
                self.results[*place, self._calls[place]] = (
                    result.stands_for.node if isinstance(result, Traced) else result.clone()
                )
        return result


def array_of(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()


def differ(want: Array, got: Array) -> bool:
    return not tolerance.agree(want, got, tolerance.default_for([want]))
