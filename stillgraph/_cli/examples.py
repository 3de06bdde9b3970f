"""Chooses the example of an export, for each kind of source."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from stillgraph._base.errors import UsageError
from stillgraph._base.options import Options
from stillgraph._cli import file_inputs, inputs, named_inputs
from stillgraph._cli.inputs import Example
from stillgraph._sources.generation.prompts import sample_prompts
from stillgraph._sources.named.source import NamedSource
from stillgraph._sources.onnx_file import OnnxFile
from stillgraph._sources.source import Source

_PROMPT = "Explain in a few sentences why the sky is blue."


def example_for(
    source: Source, given: Sequence[str], size: tuple[int, int] | None, fit: str | None, options: Options
) -> tuple[Example, Options]:
    """`given` are the values of `--input`. Without any, the first sample is the example, and leaves the options."""
    files = list(options.samples)
    if options.generate:
        return _prompt_for(source, [*map(Path, given), *files], options)
    if isinstance(source, NamedSource):
        if not given and not files:
            raise UsageError(f"Give --samples: {source.sample_kind.description}, or a folder of them.")
        if len(given) <= 1 and all(Path(text).is_file() for text in given):
            return named_inputs.example_for(source, [*map(Path, given), *files], size, fit, options)
        example = inputs.example_for(source.model, source.named.input_names, given, size, fit, options.dynamic_batch)
        return named_inputs.completed(source, example, files, fit, options)
    if not given and files:
        given, options = [str(files[0])], dataclasses.replace(options, samples=files[1:])
    if isinstance(source, OnnxFile):
        return file_inputs.example_for(source, given, size, fit), options
    given, names = given or ["x".join(map(str, (1, 3, *(size or ()))))], inputs.argument_names(source.model)
    return inputs.example_for(source.model, names, given, size, fit, options.dynamic_batch), options


def _prompt_for(source: Source, files: Sequence[Path], options: Options) -> tuple[Example, Options]:
    """For a model that generates. One that takes text needs no sample."""
    if not files and isinstance(source, NamedSource) and source.named.takes == "text":
        return Example(tuple(source.named.prepare(_PROMPT)), None, repr(_PROMPT)), options
    if not files:
        kind = source.sample_kind.description if isinstance(source, NamedSource) else "a .npy file with a prompt"
        raise UsageError(f"Give --samples: {kind}, or a folder of them.")
    samples = list(source.samples_in(files, None) if isinstance(source, NamedSource) else files)
    name, prompt = next(sample_prompts(source.model, samples))
    return Example((prompt,), None, name), dataclasses.replace(options, samples=samples[1:])
