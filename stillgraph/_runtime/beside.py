"""Finds the other graphs of an export, which a file's manifest lists."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Manifest, Part, Tier
from stillgraph._onnx.external_data import checksum_of


def parts(path: Path, manifest: Manifest | None) -> list[Path]:
    """All of them or none. The file itself is whole."""
    listed = manifest.parts if manifest else []
    found = _beside(path, listed, "part", is_needed=False)
    return found if len(found) == len(listed) else []


def smaller_tiers(path: Path, manifest: Manifest | None) -> list[Path]:
    """The file itself is the largest tier and serves all inputs, so it can do without the others."""
    return _beside(path, manifest.tiers if manifest else (), "tier", is_needed=False)


def later_graphs(path: Path, manifest: Manifest | None) -> list[Path]:
    """All of them or none. A file that serves all calls can do without them."""
    if manifest is None:
        return []
    found = _beside(path, manifest.later_graphs, "graph", is_needed=manifest.calls == "first")
    return found if len(found) == len(manifest.later_graphs) else []


def _beside(path: Path, listed: Sequence[Tier | Part], kind: str, is_needed: bool) -> list[Path]:
    found = []
    for tier in listed:
        name = Path(tier.file).name
        beside = (folder / name for folder in (path.resolve().parent, path.parent))
        problem = f"{path.name}: its {kind} {name} is missing, or is from another export"
        if file := next((x for x in beside if x.is_file() and checksum_of(x) == tier.checksum), None):
            found.append(file)
        elif is_needed:
            raise UsageError(f"{problem}. Copy all files of the export into one folder.")
        else:
            warnings.warn(f"stillgraph, {problem}. It is not used.", RuntimeWarning, stacklevel=3)
    return found
