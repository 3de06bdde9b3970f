"""Export ordinary PyTorch models as static ONNX graphs, and prove them right."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from stillgraph._errors import InexactError, StillgraphError, VerificationError

if TYPE_CHECKING:
    from stillgraph import testing
    from stillgraph._export import export
    from stillgraph._result import ExportResult
    from stillgraph._runtime import load
    from stillgraph._static_export import static_export
    from stillgraph._verification.report import Report
    from stillgraph._verify import verify
    from stillgraph.exporters._hooks import hook

__all__ = [
    "ExportResult",
    "InexactError",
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

# Imported on first use, so that `load` needs no torch and the command line starts at once.
_HOMES = {
    "ExportResult": "_result",
    "Report": "_verification.report",
    "export": "_export",
    "hook": "exporters._hooks",
    "load": "_runtime",
    "static_export": "_static_export",
    "verify": "_verify",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("stillgraph.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'stillgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stillgraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
