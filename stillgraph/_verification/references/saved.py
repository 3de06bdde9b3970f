"""A saved reference: inputs, eager's outputs and its replays, for machines without torch or the model.

It is a zip of `.npy` arrays and one `reference.json`. Nothing in it is pickled.
"""

from __future__ import annotations

import contextlib
import functools
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array, known_fields
from stillgraph._base.staging import publish, staging, writing
from stillgraph._onnx.files import PathLike, existing_file
from stillgraph._sources.cases import Case, Replay
from stillgraph._verification.compare import tolerance

FORMAT = 1
_INDEX = "reference.json"
_PLAIN_FIELDS = ("name", "input_names", "derived", "output_names", "tables", "places", "raised")
_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError, OSError)


def _put(archive: zipfile.ZipFile, array: Array) -> str:
    name = f"{len(archive.filelist)}.npy"
    with archive.open(name, "w", force_zip64=True) as file:
        np.lib.format.write_array(file, array, allow_pickle=False)
    return name


def _store(archive: zipfile.ZipFile, case: Case) -> dict[str, Any]:
    entry = {field: getattr(case, field) for field in _PLAIN_FIELDS}
    entry["inputs"], entry["outputs"] = ([_put(archive, a) for a in arrays] for arrays in (case.inputs, case.outputs))
    entry |= {"replays": []} | ({"continues": True} if case.continues else {})
    for replay in case.replays():
        # An output that a replay left as it was is stored once.
        same = [
            np.array_equal(a, b) or (replay.margin > 0 and tolerance.agree(a, b, tolerance.FULL / 100))
            for a, b in zip(case.outputs, replay.outputs, strict=False)
        ]
        if len(replay.outputs) != len(case.outputs):
            names = [_put(archive, array) for array in replay.outputs]
            entry["replays"].append({"outputs": names, "margin": replay.margin, "flipped": replay.flipped})
        elif not all(same):
            names = [
                n if kept else _put(archive, a)
                for n, a, kept in zip(entry["outputs"], replay.outputs, same, strict=True)
            ]
            entry["replays"].append({"outputs": names, "margin": replay.margin, "flipped": replay.flipped})
    return entry


def saving(cases: Iterable[Case], target: Path) -> Iterator[Case]:
    """Passes the cases on. After the last, they are at `target`."""
    with staging(target) as folder:
        index = []
        with (
            writing(target),
            zipfile.ZipFile(folder / "reference", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for case in cases:
                index.append(_store(archive, case))
                yield case
            archive.writestr(_INDEX, json.dumps({"format": FORMAT, "cases": index}))
        publish(folder / "reference", target)


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is not a whole saved reference ({first_line(error)}). Make one with --save-reference.")


def read(path: PathLike) -> Iterator[Case]:
    file = existing_file(path, "a saved reference")

    def arrays(names: list[str]) -> list[Array]:
        try:
            return [np.lib.format.read_array(archive.open(name), allow_pickle=False) for name in names]
        except _DAMAGE as error:
            raise _damaged(file, error) from error

    def replays(entries: list[dict[str, Any]]) -> Iterator[Replay]:
        return (known_fields(Replay, entry | {"outputs": arrays(entry["outputs"])}) for entry in entries)

    try:
        with zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] > FORMAT:
                raise UsageError(f"{file} has reference format {index['format']}. Upgrade stillgraph to read it.")
            for entry in index["cases"]:
                loaded = {"inputs": arrays(entry["inputs"]), "outputs": arrays(entry["outputs"])}
                yield known_fields(Case, entry | loaded | {"replays": functools.partial(replays, entry["replays"])})
    except _DAMAGE as error:
        raise _damaged(file, error) from error


def is_one(path: PathLike) -> bool:
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
        return _INDEX in archive.namelist()
    return False
