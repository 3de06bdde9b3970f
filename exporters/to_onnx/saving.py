"""Puts a model at its path so that the path never holds less than a whole file, also with weights beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import KEY, Manifest, Part, Tier
from stillgraph._base.staging import alone_beside, publish, require_plain_file, staging, writing
from stillgraph._onnx.common_work import find_cuts
from stillgraph._onnx.external_data import checksum_of, data_files, point_at
from stillgraph._onnx.files import metadata_of, read_model
from stillgraph._onnx.parts import Piece
from stillgraph.exporters.to_onnx import model as onnx_model
from stillgraph.exporters.to_onnx.shared_weights import SharedWeights


def data_path(target: Path) -> Path:
    """Where the weights go, if they get a file of their own. A link's target gives the name."""
    return target.resolve().with_name(f"{target.resolve().name}.data")


_KINDS = TIER, LATER, _DEVICE, _HOST = "tier", "later", "device", "host"  # of the graphs beside a file
Beside = Sequence[tuple[Path, Mapping[str, int]]]  # graphs, each with its own capacities


def path_beside(target: Path, kind: str, number: int) -> Path:
    is_numbered = number > 1 or kind not in (_DEVICE, _HOST)
    return target.resolve().with_suffix(f".{kind}{number if is_numbered else ''}{target.resolve().suffix}")


@dataclass
class Staged:
    target: Path
    folder: Path
    _checksum: str | None = None  # of the weights, if they have a file of their own
    _beside: Sequence[Path] = ()
    _weights: SharedWeights | None = None

    @property
    def _graph(self) -> Path:
        return self.folder / self.target.name

    @property
    def _data(self) -> Path:
        return self.folder / data_path(self.target).name

    def write(self, model: ir.Model, external_data: bool) -> Path:
        """Writes beside the target, under the same name."""
        is_split = external_data or onnx_model.weight_bytes(model) > onnx_model.MAX_INLINE_BYTES
        if is_split:
            require_plain_file(data_path(self.target))
        with writing(self.target):
            onnx_model.write(model, self._graph, self._data.name if is_split else None)
            if is_split and self._data.exists():
                self._checksum = checksum_of(self._data)
                self._write_graph(self._graph, self._data.name)
        return self._graph

    def apart(self) -> Staged:
        """For a file that is not published as it is."""
        with writing(self.target):
            return Staged(self.target, Path(tempfile.mkdtemp(dir=self.folder)))

    def write_sharing(self, model: ir.Model | Path, kind: str | None = None, number: int = 0) -> Path:
        """One of several graphs on the same weights. That of no `kind` goes to the target. `link` comes last."""
        path = self.folder / path_beside(self.target, kind, number).name if kind else self._graph
        for own in (self._data, path) if kind else (self._data,):
            require_plain_file(self.target.resolve().with_name(own.name))
        with writing(self.target):
            self._weights = self._weights or SharedWeights(self._data)
            self._weights.write(ir.load(model, format="protobuf") if isinstance(model, Path) else model, path)
        return path

    def link(self, manifest: Manifest, tiers: Beside, later: Beside) -> tuple[Path, Manifest]:
        """Lists the other graphs in the target's manifest."""
        self._beside = [path for path, _ in (*tiers, *later)]
        with writing(self.target):
            self._checksum = checksum_of(self._data) if self._data.stat().st_size else None
            for path in (self._graph, *self._beside) if self._checksum else ():
                self._write_graph(path, self._data.name, path)
            smaller, following = (
                [Tier(x.name, dict(own), checksum_of(x)) for x, own in each] for each in (tiers, later)
            )
            model = read_model(self._graph)
            cuts = find_cuts([*(read_model(path) for path, _ in tiers), model]) if tiers else None
            manifest = dataclasses.replace(manifest, tiers=smaller, cuts=cuts, later_graphs=following)
            self._write_manifest(model, manifest)
        return self._graph, manifest

    def write_parts(self, manifest: Manifest, pieces: Sequence[Piece]) -> Manifest:
        """Each holds its own weights. The target stays whole, and lists them."""
        parts, numbers = [], Counter[str]()
        for piece in pieces:
            numbers[piece.runs_on] += 1
            path = self.folder / path_beside(self.target, piece.runs_on, numbers[piece.runs_on]).name
            require_plain_file(self.target.resolve().with_name(path.name))
            with writing(self.target):
                path.write_bytes(piece.model.SerializeToString())
            parts.append(Part(path.name, piece.runs_on, checksum_of(path)))
        self._beside, manifest = [self.folder / x.file for x in parts], dataclasses.replace(manifest, parts=parts)
        with writing(self.target):
            self._write_manifest(read_model(self._graph), manifest)
        return manifest

    def _write_manifest(self, model: onnx.ModelProto, manifest: Manifest) -> None:
        onnx.helper.set_model_props(model, {**metadata_of(model), KEY: manifest.to_json()})
        self._graph.write_bytes(model.SerializeToString())

    def _write_graph(self, path: Path, location: str, source: Path | None = None) -> None:
        assert self._checksum
        model = read_model(source or self._graph)
        point_at(model, location, self._checksum)
        path.write_bytes(model.SerializeToString())

    def publish(self) -> None:
        """It takes several renames, and those of another export must not come between them."""
        with alone_beside(self.target):
            self._publish_all()

    def _publish_all(self) -> None:
        data, outdated = data_path(self.target), _own_data_files(self.target)
        outdated |= _own_graphs(self.target) | _left_by_a_kill(self.target)
        if self._checksum:
            if data in outdated:
                outdated.add(self._publish_under_a_spare_name(data))
            self._publish_data(self._data, data)
            outdated.discard(data)
        for tier in self._beside:
            self._publish_data(tier, data.with_name(tier.name))
            outdated.discard(data.with_name(tier.name))
        publish(self._graph, self.target)
        for file in sorted(outdated, reverse=True):  # what is left of the tiers still starts at the first
            with contextlib.suppress(OSError):
                file.unlink()

    def _publish_under_a_spare_name(self, data: Path) -> Path:
        """Two files cannot be replaced at once. Meanwhile the path holds the new model with a copy of its weights."""
        assert self._checksum
        spare = _spare_path(data, self._checksum)
        with writing(self.target):
            shutil.copyfile(self._data, self.folder / spare.name)
            self._write_graph(self.folder / f"{spare.name}.onnx", spare.name)
        self._publish_data(self.folder / spare.name, spare)
        publish(self.folder / f"{spare.name}.onnx", self.target)
        return spare

    def _publish_data(self, staged: Path, data: Path) -> None:
        with writing(self.target):
            if data.is_symlink():  # what it leads to may serve other models
                os.unlink(data)
        publish(staged, data)


def _spare_path(data: Path, checksum: str) -> Path:
    return data.with_suffix(f".{checksum[:8]}.data")


def _left_by_a_kill(path: Path) -> set[Path]:
    """Spare weights, and tiers on the weights of `path`. Its manifest may list neither."""
    data, found = data_path(path), set()
    for file in data.parent.glob(f"{glob.escape(data.stem)}.{'?' * 8}.data"):
        with contextlib.suppress(OSError):
            if file.is_file() and file == _spare_path(data, checksum_of(file)):
                found.add(file)
    for file in _graphs_beside(path):
        with contextlib.suppress(UsageError):
            if data.name in data_files(read_model(file), file):
                found.add(file)
    return found


def _own_data_files(path: Path) -> set[Path]:
    """The weight files of the model at `path` that are named after it."""
    home, names = path.resolve().parent, {path.name, path.resolve().name}
    own = re.compile(rf"({'|'.join(map(re.escape, names))})(\.[0-9a-f]{{8}})?\.data")
    if not any(own.fullmatch(other.name) for other in home.iterdir()):
        return set()
    try:
        locations = data_files(read_model(path), path)
    except UsageError:
        return set()
    return {home / location for location in locations if own.fullmatch(location)}


def _graphs_beside(path: Path) -> Iterator[Path]:
    for kind in _KINDS:
        yield from itertools.takewhile(Path.is_file, (path_beside(path, kind, n) for n in itertools.count(1)))


def _own_graphs(path: Path) -> set[Path]:
    """Those that the model at `path` lists."""
    if not (beside := list(_graphs_beside(path))):
        return set()
    try:
        manifest = Manifest.read(metadata_of(read_model(path)), path)
    except UsageError:
        return set()
    listed = {x.checksum for x in manifest.beside} if manifest else ()
    return {file for file in beside if checksum_of(file) in listed}


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Staged]:
    with staging(target) as folder:
        yield Staged(target, folder)
