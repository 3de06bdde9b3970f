"""Runs an exported file. Needs no torch."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from stillgraph._base.errors import InexactError, UsageError
from stillgraph._base.manifest import Array, Noise, causes, known_fields, with_way_out
from stillgraph._runtime.images import FittedImage, ImageSpec, fit_photo, image_spec_for, read_photo
from stillgraph._runtime.onnx_files import PathLike
from stillgraph._runtime.providers import Session

OnInexact = Literal["raise", "warn", "return"]


class Outputs(Sequence[Array]):
    """The model's outputs without padding. Unpack them, or index by position or name."""

    def __init__(self, arrays: Mapping[str, Array], exact: bool, needed: Mapping[str, int]) -> None:
        self._arrays = dict(arrays)
        self.names = list(arrays)
        self.exact = exact
        self.needed = dict(needed)

    @overload
    def __getitem__(self, key: int | str) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> list[Array]: ...
    def __getitem__(self, key: int | str | slice) -> Array | list[Array]:
        return self._arrays[key] if isinstance(key, str) else list(self._arrays.values())[key]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._arrays.values())

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={array.dtype}{list(array.shape)}" for name, array in self._arrays.items())
        return f"Outputs({shapes}, exact={self.exact})"


class LoadedModel:
    """Call it with one array for each input, by position or by name. Noise is drawn, unless it is given by name."""

    def __init__(self, path: PathLike, provider: str, on_inexact: OnInexact, seed: int | None = None) -> None:
        if on_inexact not in ("raise", "warn", "return"):
            raise UsageError(f"on_inexact is 'raise', 'warn' or 'return', not {on_inexact!r}.")
        self._session, self._on_inexact = Session(path, provider), on_inexact
        if self._session.manifest is None:
            raise UsageError(
                f"{path} has no stillgraph manifest. Export it with stillgraph, or run it with onnxruntime."
            )
        self._manifest = self._session.manifest
        if fault := self._session.conversion_fault:
            warnings.warn(f"stillgraph, {self._session.path.name}: {fault}.", RuntimeWarning, stacklevel=3)
        self.input_names = list(self._session.inputs)
        self.noise_shapes = {noise.name: tuple(shape) for noise, shape in self._session.noise.items()}
        self._generator = np.random.default_rng(seed)
        self.capacities = {limit.site: limit.capacity for limit in self._manifest.limits if not limit.tests_runtime}

    def fit(self, photo: Any) -> FittedImage:
        """Fits a photo (a path, a PIL image or a uint8 RGB array) to the first input, as the export did."""
        dtype, shape = next(iter(self._session.inputs.values()))
        stored = self._manifest.image
        spec = known_fields(ImageSpec, stored) if stored else image_spec_for(dtype, shape, "the photo", None)
        fitted = fit_photo(read_photo(photo), spec)
        return dataclasses.replace(fitted, array=fitted.array.astype(dtype))

    def _drawn(self, noise: Noise) -> Array:
        draw = self._generator.standard_normal if noise.distribution == "normal" else self._generator.random
        return np.asarray(draw(self.noise_shapes[noise.name], np.float32))

    def __call__(self, *arrays: Any, **named: Any) -> Outputs:
        noise = {x.name: named.pop(x.name) if x.name in named else self._drawn(x) for x in self._session.noise}
        given = dict(zip(self.input_names, arrays, strict=False)) | named
        if len(arrays) + len(named) != len(self.input_names) or set(given) != set(self.input_names):
            got = ", ".join([f"{len(arrays)} by position", *named])
            raise UsageError(f"This model takes the inputs {', '.join(self.input_names)}; it got {got}.")
        feed = {name: np.asarray(array) for name, array in (given | noise).items()}
        self._session.check(feed)
        raw, manifest = self._session.run(feed), self._manifest
        names = [output.name for output in manifest.outputs]
        demands = manifest.demands(raw)
        # A test of the runtime asks nothing of the input, so it is listed only when it fails.
        needed = {site: demand for site, demand in demands.items() if demand or site in self.capacities}
        outputs = Outputs(dict(zip(names, manifest.trim(raw), strict=True)), bool(raw[manifest.exact]), needed)
        if not outputs.exact and self._on_inexact != "return":
            why = with_way_out("; ".join(causes(manifest.limits, demands)), manifest.limits, demands)
            message = f"The outputs are not exact: {why}."
            if self._on_inexact == "raise":
                raise InexactError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outputs


def load(
    path: PathLike, *, provider: str = "cpu", on_inexact: OnInexact = "raise", seed: int | None = None
) -> LoadedModel:
    """Opens a file that stillgraph exported. Calling the result gives the trimmed outputs.

    When the file's `exact` is false, the call raises `InexactError`; with `on_inexact="warn"` or
    `"return"` it gives the result on the entries that fitted. `seed` makes the noise of a model that draws
    random numbers repeatable.
    """
    return LoadedModel(path, provider, on_inexact, seed)
