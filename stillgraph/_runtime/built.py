"""A folder that `stillgraph build` wrote: a toolchain's own file, and the manifest as JSON. Needs no torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import KEY, damaged
from stillgraph._base.records import record_from, value_from
from stillgraph._onnx.external_data import checksum_of
from stillgraph._onnx.files import PathLike, read_model
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class Build:
    target: str
    chip: str
    file: str  # the one to open
    checksums: dict[str, str]  # of all files that the toolchain wrote
    inputs: list[str]  # in the order in which it takes them
    outputs: list[str]
    has_network: bool  # layers with learned weights

    def provider_for(self, asked: str) -> str:
        if asked not in ("cpu", self.target):
            raise UsageError(f"This folder was built for {self.target}, so it does not run on {asked}.")
        if obstacle := TOOLCHAINS[self.target].obstacle_to_running(self.chip):
            raise UsageError(
                f"{self.file} cannot be run here, since {obstacle}. Use the ONNX file that it was built from."
            )
        return self.target


def _stored(folder: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = value_from(dict[str, Any], json.loads((folder / MANIFEST).read_bytes()), "it")
    except ValueError as error:
        raise damaged(folder, str(error)) from error
    return stored


def listed_in(folder: Path) -> Build | None:
    """What its manifest says, whether or not the files are as it says."""
    if not (folder / MANIFEST).is_file():
        return None
    try:
        build = record_from(Build, _stored(folder).get("build"), "build")
    except ValueError as error:
        raise damaged(folder, str(error)) from error
    if build.target not in TOOLCHAINS or build.file not in build.checksums:
        raise damaged(folder, f"build names the target {build.target!r} and the file {build.file!r}")
    return build


def build_in(path: PathLike) -> Build | None:
    """None for anything but such a folder."""
    build = listed_in(folder := Path(path))
    for name, checksum in build.checksums.items() if build else ():
        if not (folder / name).is_file() or checksum_of(folder / name) != checksum:
            raise UsageError(f"{folder / name} is missing, or is not the file that was built. Build it again.")
    return build


def model_at(path: PathLike) -> onnx.ModelProto:
    """An ONNX file, or for such a folder a model with its inputs, outputs and manifest, and no nodes."""
    if (build := listed_in(folder := Path(path))) is None:
        return read_model(path)
    stored = _stored(folder)
    try:
        tensors = value_from(dict[str, Tensor], stored.get("tensors"), "tensors")
        kinds = {name: helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)) for name, x in tensors.items()}
        inputs, outputs = (
            [helper.make_tensor_value_info(name, kinds[name], tensors[name].shape) for name in names]
            for names in (build.inputs, build.outputs)
        )
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(folder, f"its tensors do not describe the build ({error})") from error
    model = helper.make_model(helper.make_graph([], "built", inputs, outputs))
    if stored.keys() - {"tensors", "build"}:  # else it is a part of a split
        helper.set_model_props(model, {KEY: json.dumps(stored)})
    return model
