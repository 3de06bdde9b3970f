"""Export ordinary PyTorch models as static ONNX graphs, and check them against the original."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from stillgraph._base.errors import InexactError, StillgraphError

if TYPE_CHECKING:
    from stillgraph import testing
    from stillgraph._api.export import export
    from stillgraph._api.static_export import static_export
    from stillgraph._api.verify import verify
    from stillgraph._runtime.load import load
    from stillgraph._sources.named.model import NamedModel
    from stillgraph._verification.reports.report import Report, VerificationError
    from stillgraph.exporters.from_torch.hooks.registry import hook
    from stillgraph.exporters.result import ExportResult

__all__ = [
    "ExportResult",
    "InexactError",
    "NamedModel",
    "Report",
    "StillgraphError",
    "VerificationError",
    "export",
    "hook",
    "load",
    "static_export",
    "testing",
    "verify",
]

if os.path.isfile(os.path.join(__path__[0], "exporters")):  # a clone without links, as on Windows
    __path__.append(os.path.dirname(__path__[0]))

# Imported on first use, so that `load` needs no torch and the command line starts at once.
_HOMES = {
    "ExportResult": "exporters.result",
    "NamedModel": "_sources.named.model",
    "Report": "_verification.reports.report",
    "VerificationError": "_verification.reports.report",
    "export": "_api.export",
    "hook": "exporters.from_torch.hooks.registry",
    "load": "_runtime.load",
    "static_export": "_api.static_export",
    "verify": "_api.verify",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("stillgraph.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'stillgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stillgraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
