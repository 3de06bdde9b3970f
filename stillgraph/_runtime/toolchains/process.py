"""A file in a toolchain's own process. Toolchains crash, print and leave files, and none of that reaches the caller."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Array, Manifest
from stillgraph._onnx.files import fix_batch, metadata_of, read_model
from stillgraph._runtime.toolchains.catalogue import Toolchain

_HERE = Path(__file__).parent
_QUIET = {"ORT_DISABLE_TELEMETRY": "1"}


class ToolchainError(UsageError):
    """The toolchain does not take the file, or fails on it."""


@dataclass(frozen=True)
class Partition:
    is_on_device: bool
    nodes: list[tuple[str, str]]  # the name and the operator of each


class Built:
    """`build` makes an ONNX file ready to run, `save` writes the toolchain's own file, and `load` opens such a one."""

    def __init__(
        self,
        toolchain: Toolchain,
        path: Path,
        chip: str | None = None,
        task: Literal["build", "save", "load"] = "build",
    ) -> None:
        self._toolchain, self._lock = toolchain, threading.Lock()
        python = shutil.which(toolchain.python)
        if python is None:
            raise UsageError(f"{toolchain.variable} is {toolchain.python}, which is no program. Name a bin/python.")
        self._folder = Path(tempfile.mkdtemp(prefix="stillgraph-"))
        path = path if task == "load" else _for_one_item(path, self._folder)
        self.saved = self._folder / "saved"  # gone with `close`
        self.saved.mkdir()
        driver = _HERE / f"for_{toolchain.name.replace('-', '_')}.py"
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    os.path.abspath(python),
                    "-P",
                    _HERE / "worker.py",
                    driver,
                    task,
                    path.absolute(),
                    chip or toolchain.chips[0],
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                env=os.environ | _QUIET,
                text=True,
            )
        self.close = weakref.finalize(self, _end, self._process, self._folder)
        self.partitions = [Partition(*part) for part in self._answer()["parts"]]

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        for name, array in feed.items():
            if (
                array.dtype == np.int64
                and not self._toolchain.takes_int64_inputs
                and (array != array.astype(np.int32)).any()
            ):
                raise ToolchainError(f"{self._toolchain.name} computes int64 as int32, and {name} is beyond that.")
        with self._lock:
            if not self.close.alive:
                raise ToolchainError(f"{self._toolchain.name} has failed on an earlier input.")
            np.savez(self._folder / "inputs.npz", *feed.values())
            print(json.dumps(list(feed)), file=self._process.stdin, flush=True)
            self._answer()
            with np.load(self._folder / "outputs.npz") as stored:
                return [stored[f"arr_{place}"] for place in range(len(stored))]

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        try:
            line = self._process.stdout.readline()
            answer: dict[str, Any] = json.loads(line) if line else {"error": self._last_words()}
            if "error" in answer:
                raise ToolchainError(" ".join(answer["error"].split())[:1000])
        except BaseException:  # also Ctrl-C, after which the answers would be out of step
            self.close()
            raise
        return answer

    def _last_words(self) -> str:
        status, log = self._process.wait(), (self._folder / "log").read_text(errors="replace")
        return f"its process ended with the status {status}: {log[-500:]}"


def _for_one_item(path: Path, folder: Path) -> Path:
    """Toolchains compile for one shape, so a file that takes any batch is given a batch of 1."""
    manifest = Manifest.read(metadata_of(read_model(path)), path)
    if not manifest or not manifest.batch:
        return path
    model = read_model(path, weights=True)
    fix_batch(model, 1)
    (folder / "one_item.onnx").write_bytes(model.SerializeToString())
    return folder / "one_item.onnx"


def _end(process: subprocess.Popen[str], folder: Path) -> None:
    process.kill()
    process.communicate()
    shutil.rmtree(folder, ignore_errors=True)
