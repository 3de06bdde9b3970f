"""Runs an exported file. Needs no torch."""

from __future__ import annotations

import copy
import dataclasses
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from stillgraph._base.errors import InexactError, UsageError
from stillgraph._base.manifest import Array, Noise, causes, known_fields, with_way_out
from stillgraph._onnx.files import PathLike
from stillgraph._runtime.built import model_at
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.generating import Request
from stillgraph._runtime.images import FittedImage, ImageSpec, fit_photo, image_spec_for, read_photo, shrunk_to, within
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._runtime.providers import Tuning, resolve
from stillgraph._runtime.tiers import Answered, Tiers

OnInexact = Literal["raise", "warn", "return"]


class Outputs(Sequence[Array]):
    """The model's outputs without padding. Unpack them, or index by position or name.

    One that eager's result lacks on this input is None.
    """

    def __init__(
        self, arrays: Mapping[str, Any], exact: bool, needed: Mapping[str, int], written: Mapping[str, Any]
    ) -> None:
        self._arrays = dict(arrays)
        self.names = list(arrays)
        self.exact = exact
        self.needed = dict(needed)
        self.written = dict(written)  # what the call left in its arguments, by their names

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
        shown = {name: None if x is None else f"{x.dtype}{list(x.shape)}" for name, x in self._arrays.items()}
        shapes = ", ".join(f"{name}={text}" for name, text in shown.items())
        return f"Outputs({shapes}, exact={self.exact})"


class LoadedModel:
    """Call it with one array for each input, by position or by name. Noise is drawn, unless it is given by name.

    A file with a dynamic batch gives a list, with the `Outputs` of each item. Calls may come from several threads.
    """

    def __init__(self, path: PathLike, provider: str, on_inexact: OnInexact, seed: int | None, tuning: Tuning) -> None:
        if on_inexact not in ("raise", "warn", "return"):
            raise UsageError(f"on_inexact is 'raise', 'warn' or 'return', not {on_inexact!r}.")
        provider, manifest = resolve(provider), manifest_of(model_at(path), path)
        if manifest is None:
            raise UsageError(
                f"{path} has no stillgraph manifest. Export it with stillgraph, or run it with onnxruntime."
            )
        if not manifest.stands_alone:
            raise UsageError(f"{path} serves only some calls of a stream. Load the file that it belongs to.")
        self._manifest, self._on_inexact = manifest, on_inexact
        self._tiers = Tiers(Path(path), manifest, provider, tuning)
        self._session = self._tiers.largest
        if (fault := self._session.conversion_fault) and on_inexact == "raise":
            raise InexactError(f'{path}: {fault}. To run it all the same, pass on_inexact="warn".')
        if fault:
            warnings.warn(f"stillgraph, {self._session.path.name}: {fault}.", RuntimeWarning, stacklevel=3)
        self.input_names, self.classes = list(self._session.inputs), manifest.classes
        self.noise_shapes = {noise.name: tuple(shape) for noise, shape in self._session.noise.items()}
        self.capacities = {limit.site: limit.capacity for limit in manifest.limits if not limit.tests_runtime}
        self._generator, self._lock = np.random.default_rng(seed), threading.RLock()
        self._states: list[Feed] = []  # of each item; none before a first call

    def fit(self, photo: Any) -> FittedImage:
        """Fits a photo (a path, a PIL image or a uint8 RGB array) to the first input, as the export did.

        Where height and width vary, it keeps its size, or shrinks to their capacities.
        """
        (dtype, shape), pixels = self._session.inputs[self.input_names[0]], read_photo(photo)
        room = self._session.feeder.padded[self.input_names[0]][1]
        stored = self._manifest.image
        spec = known_fields(ImageSpec, stored) if stored else image_spec_for(dtype, room, "the photo", None)
        if spec.any_photo:
            return within(pixels, room)
        is_varying = spec.fit != "processor" and all(isinstance(size, str) for size in shape[-2:])
        fitted = shrunk_to(pixels, room[-2:], spec) if is_varying else fit_photo(pixels, spec)
        return dataclasses.replace(fitted, array=fitted.array.astype(dtype))

    def reset(self, items: Iterable[int] | None = None) -> None:
        """The next call starts from the state at export: for all of a batch, or for those `items`."""
        with self._lock:
            chosen = None if items is None else set(items)
            if chosen and self._states and not chosen <= set(range(len(self._states))):
                raise UsageError(f"This stream has the items 0 to {len(self._states) - 1}; got {sorted(chosen)}.")
            self._states = [] if chosen is None else [{} if at in chosen else x for at, x in enumerate(self._states)]

    def stream(self) -> LoadedModel:
        """Another caller of the same loaded file, with a state of its own."""
        with self._lock:
            other = copy.copy(self)
            other._generator, other._lock, other._states = self._generator.spawn(1)[0], threading.RLock(), []
        return other

    def generate(self, prompt: Any = None, /, *, streamer: Any = None, **settings: Any) -> Array:
        """Returns the array that the model's own `generate` returns, for a file that was exported with `generate=True`.

        `settings` have transformers' names, as `max_new_tokens` and `do_sample`. A `streamer` gets the prompt and then
        each token through `put`, and `end` at the last.
        """
        request, answer = self._request(prompt, settings), list[int]()
        if streamer is not None:
            streamer.put(np.array([request.start]))
        try:
            for token in request.tokens(self._own_generator()):
                answer.append(token)
                if streamer is not None:
                    streamer.put(np.array([token]))
        except InexactError as error:
            if self._on_inexact == "raise":
                raise
            if self._on_inexact == "warn":
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        finally:
            if streamer is not None:
                streamer.end()
        return request.result(answer)

    def generate_tokens(self, prompt: Any = None, /, **settings: Any) -> Iterator[int]:
        """As `generate`, but gives each new token as soon as it is chosen."""
        return self._request(prompt, settings).tokens(self._own_generator())

    def _request(self, prompt: Any, settings: dict[str, Any]) -> Request:
        if self._manifest.generation is None:
            raise UsageError(f"{self._session.path.name} has no generate. Export the model with generate=True.")
        return Request(self._tiers, self._manifest.generation, prompt, settings)

    def _own_generator(self) -> np.random.Generator:
        with self._lock:
            return self._generator.spawn(1)[0]

    def _drawn(self, noise: Noise) -> Array:
        draw = self._generator.standard_normal if noise.distribution == "normal" else self._generator.random
        return np.asarray(draw(self.noise_shapes[noise.name], np.float32))

    def _feeds(self, arrays: Sequence[Any], named: dict[str, Any]) -> list[dict[str, Array]]:
        noise = {name: named.pop(name) for name in self.noise_shapes if name in named}
        given = dict(zip(self.input_names, arrays, strict=False)) | named
        if len(arrays) + len(named) != len(self.input_names) or set(given) != set(self.input_names):
            got = ", ".join([f"{len(arrays)} by position", *named])
            raise UsageError(f"This model takes the inputs {', '.join(self.input_names)}; it got {got}.")
        given |= noise
        feeds = self._items(given) if self._manifest.batch else [{name: np.asarray(x) for name, x in given.items()}]
        for feed in feeds:
            self._session.check(feed)
            self._session.feeder.require_room(feed)
        with self._lock:
            return [{x.name: self._drawn(x) for x in self._session.noise if x.name not in noise} | f for f in feeds]

    def _items(self, given: Mapping[str, Any]) -> list[dict[str, Array]]:
        """A list in the place of an array may hold items of different sizes."""
        shared = {self.input_names[at]: np.asarray(given[self.input_names[at]]) for at in self._manifest.batch_shared}
        given = {name: x for name, x in given.items() if name not in shared}
        lengths = {name: len(x) if isinstance(x, (list, tuple)) or np.ndim(x) else 0 for name, x in given.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise UsageError(f"All inputs need a first axis with the same number of items, above 0; got {lengths}.")
        added = self._manifest.batch_added
        return [
            {name: np.asarray(x[place])[... if name in added else None] for name, x in given.items()} | shared
            for place in range(max(lengths.values()))
        ]

    def _in_stream(self, feeds: Sequence[Feed]) -> list[Answered]:
        with self._lock:
            if self._states and len(self._states) != len(feeds):
                raise UsageError(
                    f"This stream has the state of {len(self._states)} items, and got {len(feeds)}. "
                    "Call reset() first, or use stream() for another one."
                )
            answers = self._tiers.run(
                [{**a, **b} for a, b in zip(feeds, self._states or [{}] * len(feeds), strict=True)]
            )
            self._states = [answer.manifest.state_after(answer.raw) for answer in answers]
            return answers

    def _outputs(self, answer: Answered) -> Outputs:
        manifest = answer.manifest
        arrays = dict(zip((output.name for output in manifest.outputs), manifest.results(answer.raw), strict=True))
        # A test of the runtime asks nothing of the input, so it is listed only when it fails.
        needed = {site: n for site, n in manifest.demands(answer.raw).items() if n or site in self.capacities}
        written = {output.argument: arrays.pop(output.name) for output in manifest.written}
        return Outputs(arrays, answer.is_exact and not self._session.conversion_fault, needed, written)

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        if self._manifest.generation:
            raise UsageError(f"{self._session.path.name} was exported with generate=True. Call its generate.")
        feeds = self._feeds(arrays, named)
        answers = self._in_stream(feeds) if self._manifest.state else self._tiers.run(feeds)
        inexact = [place for place, answer in enumerate(answers) if not answer.is_exact]
        if inexact and self._on_inexact != "return":
            manifest = answers[inexact[0]].manifest
            demands = manifest.demands(answers[inexact[0]].raw)
            why = with_way_out("; ".join(causes(manifest.limits, demands)), manifest.limits, demands)
            whose = f" of item {', '.join(map(str, inexact))}" if manifest.batch else ""
            message = f"The outputs{whose} are not exact: {why}."
            if self._on_inexact == "raise":
                raise InexactError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        outputs = list(map(self._outputs, answers))
        return outputs if self._manifest.batch else outputs[0]


def load(
    path: PathLike,
    *,
    provider: str = "cpu",
    on_inexact: OnInexact = "raise",
    seed: int | None = None,
    threads: int | None = None,
    options: Any = None,
) -> LoadedModel:
    """Opens a file that stillgraph exported, or a folder that it built. Calling the result gives the trimmed outputs.

    When the file's `exact` is false, the call raises `InexactError`; with `on_inexact="warn"` or
    `"return"` it gives the result on the entries that fitted. `seed` makes the noise of a model that draws
    random numbers repeatable. One call uses `threads` threads, by default one for each core. `options` is
    an `onnxruntime.SessionOptions`.
    """
    return LoadedModel(path, provider, on_inexact, seed, Tuning(threads, options))
