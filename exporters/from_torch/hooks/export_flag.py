"""The option `in_onnx_export`."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from stillgraph._python.origins import call_model, outward
from stillgraph.exporters.from_torch.hooks import patching, registry


@contextlib.contextmanager
def export_flag(is_set: bool) -> Iterator[None]:
    """Makes `torch.onnx.is_in_onnx_export()` true for the models that this thread runs, in eager and in a capture."""
    thread = threading.get_ident()

    def is_asked_by_model() -> bool:
        *_, outermost = outward(sys._getframe())
        caller = outermost.f_back
        return threading.get_ident() == thread and caller is not None and caller.f_code is call_model.__code__

    hooks = [registry.Hook("torch.onnx.is_in_onnx_export", lambda original: True)] if is_set else []
    with patching.applied(hooks, is_asked_by_model):
        yield
