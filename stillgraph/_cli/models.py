"""Builds the model that a command line names."""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from stillgraph._base.errors import StillgraphError, UsageError, first_line
from stillgraph._base.lines import NOWHERE
from stillgraph._base.text import printable
from stillgraph._cli.fitting import fitting_arguments
from stillgraph._cli.options import MODEL_FORMS, is_file_name
from stillgraph._onnx.files import existing_file
from stillgraph._python.origins import line_of
from stillgraph._sources.checkpoints import KeysDiffer, files_of_checkpoint, load_checkpoint
from stillgraph._sources.kinds import source_for
from stillgraph._sources.named.libraries import libraries, loader
from stillgraph._sources.named.model import NamedModel
from stillgraph._sources.named.source import NamedSource
from stillgraph._sources.source import Source

_SIZES = {"timm": {"num_classes": 2}}  # the arguments that fine-tuning changes


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except StillgraphError:
        raise
    except Exception as error:
        lines = [
            f"{doing} failed: {first_line(error)}",
            *([] if (line := line_of(error)) == NOWHERE else [line.show()]),
        ]
        if isinstance(error, ImportError) and "relative import" in str(error):
            lines.append("Name a file of a package by its module, as in package.module:factory.")
        raise UsageError("\n".join(lines)) from error


def import_file(path: Path) -> ModuleType:
    """Under the file's own name, with its folder on the path, so that hooks and neighbours can name it."""
    path = existing_file(path, "a Python file").resolve()
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _users_code(f"Importing {path}"):
        spec.loader.exec_module(module)
    return module


def parsed_arguments(arguments: Sequence[str], flag: str = "--arg") -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"{flag} takes NAME=VALUE, as in num_classes=3; got {argument!r}.")
        try:
            parsed[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            parsed[name] = text
    return parsed


def _is_weights_name(weights: str) -> bool:
    return weights.isidentifier() and weights.isupper() and not os.path.exists(weights)


def _from_torchvision(name: str, arguments: dict[str, Any], weights: str | None, like: str | None) -> torch.nn.Module:
    from torchvision import models

    if name.lower() not in models.list_models():
        close = difflib.get_close_matches(name, models.list_models(), 3, 0.4)
        raise UsageError(
            f"torchvision has no model {name!r}." + (f" Close names: {', '.join(close)}." if close else "")
        )
    builder, known = models.get_model_builder(name), models.get_model_weights(name).__members__
    named = like or (weights if weights and _is_weights_name(weights) else None)
    if named and named not in known:
        raise UsageError(f"{name} has no weights {named!r}. It has {', '.join(known)}.")
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments = {"weights_backbone": None, **arguments}
    with contextlib.ExitStack() as stack:
        if like:  # the builder picks its layers by `weights`, and insists on their number of classes
            for argument, key in (("num_classes", "categories"), ("num_keypoints", "keypoint_names")):
                if isinstance(arguments.get(argument), int):
                    stack.enter_context(mock.patch.dict(known[like].meta, {key: [""] * arguments[argument]}))
            stack.enter_context(mock.patch.object(models.WeightsEnum, "get_state_dict", return_value={}))
            stack.enter_context(mock.patch.object(torch.nn.Module, "load_state_dict"))
        with _users_code(f"{'Downloading or building' if named and not like else 'Building'} {name}"):
            model: torch.nn.Module = builder(weights=known[named] if named else None, **arguments)
    return model


def _factory(source: str, name: str) -> Any:
    if source.endswith(".py"):
        module = import_file(Path(source))
    else:
        sys.path.insert(0, os.getcwd())
        with _users_code(f"Importing {source}"):
            module = importlib.import_module(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{source} has no {name!r}. Name a function or class that returns the model.") from None


def _from_factory(source: str, name: str, arguments: dict[str, Any]) -> Any:
    factory = _factory(source, name)
    if isinstance(factory, torch.nn.Module) and not arguments:
        return factory
    with _users_code(f"Calling {source}:{name}"):
        return factory(**arguments)


def _whole_numbers(source: str, name: str, arguments: dict[str, Any]) -> dict[str, int]:
    """The arguments that may set a size."""
    if source == "torchvision":
        return {"num_classes": 2, "num_keypoints": 2}
    parameters = inspect.signature(_factory(source, name)).parameters
    values = {key: parameter.default for key, parameter in parameters.items()} | arguments
    return {key: value or 2 for key, value in values.items() if type(value) is int or value is None}


def _is_factory(source: str, name: str) -> bool:
    """Such as `timm:create_model`, where a library also has models by name."""
    with contextlib.suppress(UsageError):
        loader(source)  # it comes first, since it guards the library's import
    try:
        return all(map(str.isidentifier, name.split("."))) and callable(_factory(source, name))
    except UsageError:
        return False


def build_model(
    spec: str,
    arguments: Sequence[str],
    weights: str | None,
    like: str | None,
    key: str | None = None,
    generate: bool = False,
) -> Source:
    if is_file_name(spec) and (Path(spec).exists() or spec.lower().endswith(".onnx")) and not spec.endswith(".py"):
        if arguments or weights or like or key:
            raise UsageError(f"{spec} holds its own weights. Leave out --arg, --weights and --like.")
        return source_for(spec)
    source, _, name = spec.partition(":")  # the name may be a path with a drive, and so may a factory's file
    is_from_library = source in libraries() and not _is_factory(source, name)
    source, _, name = (source, ":", name) if is_from_library else spec.rpartition(":")
    if not source or not name:
        raise UsageError(f"MODEL is {MODEL_FORMS}; got {spec!r}.")
    is_named = weights is not None and _is_weights_name(weights)
    if source != "torchvision" and (like or is_named):
        raise UsageError(
            f"{like or weights} names torchvision's weights, so MODEL must be torchvision:NAME. Else pass a file."
        )
    if like and is_named:
        raise UsageError("--like goes with a checkpoint file. For pretrained weights, --weights alone is enough.")
    if key and (not weights or is_named):
        raise UsageError("--weights-key goes with a checkpoint file: add --weights FILE.")
    checkpoint = files_of_checkpoint(Path(weights)) if weights and not is_named else []
    torch.manual_seed(0)  # so that `export` and `verify` build the same model where no weights are given

    def build(changes: dict[str, int]) -> Any:
        if source == "torchvision":
            return _from_torchvision(name, parsed_arguments(arguments) | changes, weights, like)
        if not is_from_library:
            return _from_factory(source, name, parsed_arguments(arguments) | changes)
        with _users_code(f"Loading {spec}"):
            return loader(source)(name, not weights, **parsed_arguments(arguments) | changes | for_generate)

    for_generate = {"generate": True} if generate and source == "hf" else {}
    model = _network_of(built := build({}))
    if isinstance(built, NamedModel) and built.note:
        print(f"Note: {printable(built.note)}", file=sys.stderr)
    if source == "torchvision" and weights is None:
        print(f"Note: without --weights, {name} has random weights (seed 0).", file=sys.stderr)
    if source != "torchvision" and not is_from_library and not weights and _has_parameters(model):
        print(f"Note: without --weights, the model has the weights that {name} gives it.", file=sys.stderr)
    if not callable(model):
        raise UsageError(f"{spec} returned a {type(model).__name__}, not a model.")
    if weights and not is_named:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"{spec} returned a function, which --weights cannot be loaded into.")
        is_from_scratch = source == "torchvision" and not like and hasattr(model, "transform")
        try:
            note = load_checkpoint(model, Path(weights), is_from_scratch, key)
        except KeysDiffer as error:
            sizes = (
                _SIZES.get(source, {}) if is_from_library else _whole_numbers(source, name, parsed_arguments(arguments))
            )
            if not (found := fitting_arguments(lambda changes: _network_of(build(changes)), sizes, error.state)):
                raise
            advice = " ".join(f"--arg {argument}={value}" for argument, value in found.items())
            raise UsageError(f"{error}\nIts shapes fit with {advice}.") from None
        if note:
            print(f"Note: {printable(note)}", file=sys.stderr)
    made = NamedSource(built, spec) if isinstance(built, NamedModel) else source_for(built)
    made.files = [*made.files, *checkpoint]
    return made


def _has_parameters(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and next(model.parameters(), None) is not None


def _network_of(built: Any) -> Any:
    """What takes the weights."""
    return (built.model if built.network is None else built.network) if isinstance(built, NamedModel) else built
