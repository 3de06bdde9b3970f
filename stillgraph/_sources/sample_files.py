"""Turns sample files and folders into arrays."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array
from stillgraph._onnx.files import PathLike, existing_file
from stillgraph._runtime import images
from stillgraph._runtime.images import image_spec_for

_ARRAY_SUFFIXES = {".npy", ".npz", ".pt", ".pth"}


@dataclass(frozen=True)
class Kind:
    """The files that a source takes as samples, beside those of arrays."""

    suffixes: Set[str]
    description: str

    def __str__(self) -> str:
        return f"{self.description}, or a .npy, .npz or .pt file"


PHOTOS = Kind(images.SUFFIXES, "a JPEG, PNG or WebP image")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in _ARRAY_SUFFIXES


def files_in(source: PathLike, kind: Kind = PHOTOS) -> list[Path]:
    """The file itself, or a folder's samples by name. Other and hidden files there are passed over."""
    source = Path(source)
    if not source.is_dir():
        return [existing_file(source, f"a folder, or {kind}")]
    visible = (path for path in sorted(source.iterdir()) if path.is_file() and not path.name.startswith("."))
    found = [path for path in visible if path.suffix.lower() in kind.suffixes or holds_arrays(path)]
    if not found:
        raise UsageError(f"The folder {source} holds no sample. Each is {kind}.")
    return found


def files_among(samples: Any) -> list[Path]:
    """Of `export`'s or `verify`'s samples. A generator is not looked into, since that would use it up."""
    sources = samples if isinstance(samples, (list, tuple)) else [samples]
    return [file for source in sources if isinstance(source, (str, os.PathLike)) for file in files_in(source)]


def read_arrays(path: Path, names: Sequence[str] = ()) -> list[Array]:
    """The arrays of one file: by `names` if it has exactly those, else in the order stored."""
    if not holds_arrays(path):
        raise UsageError(f"{path} is not {PHOTOS}.")
    stored = _read_torch(path) if path.suffix.lower() in (".pt", ".pth") else _read_numpy(path)
    arrays = [stored[name] for name in names] if names and sorted(names) == sorted(stored) else list(stored.values())
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays):
        raise UsageError(f"{path} must hold one or more arrays of numbers.")
    return [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]


def _read_numpy(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return (
                {"": loaded} if isinstance(loaded, np.ndarray) else {name: np.asarray(a) for name, a in loaded.items()}
            )
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = "it is cut short, holds objects, or is of another kind"
        raise UsageError(f"{path} is not a whole NumPy file of numbers: {cause}.") from error


def load_torch_file(path: Path) -> Any:
    """Beside tensors, it takes the plain holders that training scripts leave in a checkpoint. They run no code."""
    import argparse
    import pickle

    import torch

    rebuilders: list[Any] = [x.__reduce__()[0] for x in (np.float64(0), np.zeros(0))]
    homes = ("numpy.core.multiarray", "numpy._core.multiarray")  # before NumPy 2, and since
    plain: list[Any] = [argparse.Namespace, torch.torch_version.TorchVersion, np.ndarray, np.dtype]
    plain += {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    plain += [(function, f"{home}.{function.__name__}") for function in rebuilders for home in homes]
    try:
        with torch.serialization.safe_globals([*{*plain} - {*torch.serialization.get_safe_globals()}]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds an object of {found[1]}" if found else "is not a torch zip file"
        raise UsageError(
            f"{path} {problem}. Only tensors and plain values are loaded, since anything else could run code: "
            "save the tensors alone, as in torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # a damaged file raises many kinds
        raise UsageError(f"{path} is not a whole torch file ({first_line(error)}).") from error


def _read_torch(path: Path) -> dict[str, Array]:
    from stillgraph._sources.trees import named_tensors, to_array, unique_names

    named = named_tensors(load_torch_file(path))
    return dict(zip(unique_names([name for name, _ in named]), (to_array(tensor) for _, tensor in named), strict=True))


def read_sample(path: Path, inputs: dict[str, tuple[str, Sequence[Any]]], fit: str | None) -> list[Array]:
    """One array for each of the `inputs`, given as dtype and shape. A photo fills them all, and a whole batch."""
    if not is_image(path):
        return read_arrays(path, list(inputs))
    pixels, arrays = images.read_photo(path), []
    for dtype, shape in inputs.values():
        array = images.fit_photo(pixels, image_spec_for(dtype, shape, path, fit)).array.astype(dtype)
        arrays.append(np.repeat(array, shape[0], axis=0) if len(shape) == 4 and isinstance(shape[0], int) else array)
    return arrays
