"""Lets an export script's own check in onnxruntime go on, where the file takes inputs that the script does not know."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stillgraph._base.errors import InexactError
from stillgraph._base.manifest import Manifest, causes
from stillgraph._runtime.feeding import Feeder
from stillgraph._runtime.providers import declared_types

TARGET = "onnxruntime.InferenceSession.run"


def run(
    original: Callable[..., Any],
    session: Any,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    run_options: Any = None,
) -> Any:
    """A call that gives just the model's own inputs, and would fail, gets the model's own outputs."""
    manifest, types = Manifest.read(session.get_modelmeta().custom_metadata_map, "the file"), declared_types(session)
    feeder = Feeder(manifest, types)
    if manifest is None or input_feed.keys() != feeder.inputs.keys() or input_feed.keys() == types.keys():
        return original(session, output_names, input_feed, run_options)
    arrays = {name: np.asarray(x) for name, x in input_feed.items()}
    count = len(next(iter(arrays.values()))) if manifest.batch else 1
    feeds = [feeder.completed(feeder.item(arrays, place)) for place in range(count)]
    names = [output.name for output in session.get_outputs()]
    whole = dict(zip(names, original(session, None, feeder.stacked(feeds), run_options), strict=True))
    items = [feeder.item(whole, place) for place in range(count)]
    for raw in (raw for raw in items if not raw[manifest.exact]):
        raise InexactError(f"The outputs are not exact: {'; '.join(causes(manifest.limits, manifest.demands(raw)))}.")
    own = [output.name for output in manifest.outputs]
    results: list[dict[str, Any]] = [dict(zip(own, manifest.results(raw), strict=True)) for raw in items]
    if len({tuple(map(np.shape, result.values())) for result in results}) == 1:  # else the items keep their padding
        whole |= feeder.stacked(results)
    return [whole[name] for name in output_names or own[: len(own) - len(manifest.written)]]


def advice(manifest: Manifest, file: str) -> str | None:
    """For a file that a plain session cannot be fed as the script's dynamic one was."""
    counts = [count for given in manifest.inputs for count in given.counts if count]
    added = [*dict.fromkeys(counts), *(x.name for x in manifest.noise), *(x.input for x in manifest.state)]
    if not added:
        return None
    arguments = ", ".join(given.name for given in manifest.inputs)
    return (
        f"the file also takes {', '.join(added)}{', and its inputs padded' if counts else ''}. Inside static_export, "
        f"a session's run() adds that by itself. Elsewhere, replace InferenceSession({file!r}) with "
        f"`model = stillgraph.load({file!r})`, and run() with `outputs = model({arguments})`"
    )
