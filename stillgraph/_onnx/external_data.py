"""Weights that a model keeps in files of their own: where they are, and whether they are its own. Needs no torch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import onnx

from stillgraph._base.errors import UsageError

_CHECKSUM = "checksum"  # ONNX's own key: the SHA-1 of the whole file


def _stored(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for inner in (attribute.g, *attribute.graphs) if attribute.type in (attribute.GRAPH, attribute.GRAPHS) else ():
            yield from _stored(inner)


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in _stored(model.graph) if tensor.data_location == tensor.EXTERNAL]


def entries_of(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def set_entries(tensor: onnx.TensorProto, **new: str) -> None:
    entries = entries_of(tensor) | new
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)


def checksum_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()


def data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    """By location. If `path` is a link, a file lies beside its target or, as in a hub's cache, beside the link."""
    found = {}
    for location in {entries_of(tensor).get("location", "") for tensor in external_tensors(model)}:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise UsageError(f"{path} names weights outside its folder ({location}). Those are not read.")
        beside_target, beside_link = path.resolve().parent / location, path.parent / location
        found[location] = (
            beside_link if beside_link.exists() and not beside_target.exists() else beside_target
        ).resolve()
    return found


def checked_data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    files = data_files(model, path)
    checksums = {(e["location"], e[_CHECKSUM]) for e in map(entries_of, external_tensors(model)) if _CHECKSUM in e}
    for file in files.values():
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file}, which does not exist. Copy both files together.")
    for location, checksum in checksums:
        if checksum_of(files[location]) != checksum.lower():
            raise UsageError(
                f"{files[location]} is damaged, or holds the weights of another export than {path}. "
                "Keep each export's two files together, in a folder of their own."
            )
    return files


def load_weights(model: onnx.ModelProto, path: Path) -> None:
    files = checked_data_files(model, path)
    for tensor in external_tensors(model):
        entries = entries_of(tensor)
        with files[entries["location"]].open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            tensor.raw_data = file.read(int(entries.get("length", -1)))
        if len(tensor.raw_data) < int(entries.get("length", 0)):
            raise UsageError(f"{files[entries['location']]}, which holds the weights of {path}, is cut short.")
        tensor.data_location = tensor.DEFAULT
        del tensor.external_data[:]


def point_at(model: onnx.ModelProto, location: str, checksum: str) -> None:
    for tensor in external_tensors(model):
        set_entries(tensor, location=location, **{_CHECKSUM: checksum})
