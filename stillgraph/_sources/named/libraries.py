"""The table of libraries whose models have names. A package adds one by an entry point."""

from __future__ import annotations

from collections.abc import Callable
from importlib import metadata
from typing import Any

from stillgraph._base.errors import UsageError, first_line

ENTRY_POINT_GROUP = "stillgraph.models"
_BUILT_IN = {"hf": "from_transformers", "timm": "from_timm", "ultralytics": "from_ultralytics"}


def libraries() -> dict[str, metadata.EntryPoint]:
    ours = [metadata.EntryPoint(x, f"{__package__}.{file}:load", ENTRY_POINT_GROUP) for x, file in _BUILT_IN.items()]
    return {entry.name: entry for entry in (*metadata.entry_points(group=ENTRY_POINT_GROUP), *ours)}


def loader(library: str) -> Callable[..., Any]:
    """It is called as `load(name, pretrained, **arguments)`, and gives a `NamedModel` or any other model."""
    try:
        load: Callable[..., Any] = libraries()[library].load()
    except ImportError as error:
        way_out = f'In a clone of stillgraph, run: pip install ".[{library}]"'
        raise UsageError(
            f"{library}:NAME needs a package that does not load ({first_line(error)}). "
            + (way_out if library in _BUILT_IN else "Repair the package that adds it.")
        ) from error
    return load
