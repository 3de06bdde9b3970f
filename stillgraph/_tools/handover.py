"""`stillgraph build`: a folder with a toolchain's own file and the manifest, verified where that can run."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from stillgraph._base.errors import RefusalError, UsageError
from stillgraph._base.manifest import RUNTIME_SITE, Manifest
from stillgraph._base.staging import alone_beside, publish, require_distinct, staging, writing
from stillgraph._base.text import printable
from stillgraph._onnx.declared import declared_type
from stillgraph._onnx.external_data import checksum_of
from stillgraph._onnx.files import files_of, fix_batch, read_model
from stillgraph._onnx.parts import has_layers
from stillgraph._runtime.built import MANIFEST, Build, listed_in
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._runtime.placement import line_named_in, lines_of
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS, Toolchain
from stillgraph._runtime.toolchains.process import Built, ToolchainError
from stillgraph._sources import sample_files
from stillgraph._sources.cases import Case
from stillgraph._tools.building import placed
from stillgraph._tools.inspection import made_up
from stillgraph._verification.checker import Checker, Criteria
from stillgraph._verification.references.own_file import OwnFile
from stillgraph._verification.reports.report import Report, VerificationError


@dataclass
class Handover:
    folder: Path
    build: Build
    lines: list[str]
    report: Report | None
    not_run: str | None  # why the toolchain's own file was not

    def __str__(self) -> str:
        files = f"{self.folder}: {', '.join([*self.build.checksums, MANIFEST])}, for {self.build.chip}"
        lines = [files, *self.lines]
        if self.not_run:
            lines.append(f"Not run: {self.build.file}, since {self.not_run}. Check it on the chip before you ship it.")
        verdict = str(self.report) if self.report is not None else "NO VERDICT: nothing was run"
        first, _, rest = verdict.partition("\n\n")
        return printable("\n\n".join(filter(None, [first, "\n".join(lines), rest])))


def build(path: Path, target: str, chip: str | None, folder: Path, samples: Sequence[Path], verifies: bool) -> Handover:
    toolchain, model = _toolchain(target), read_model(path)
    chip = (chip or toolchain.chips[0]).lower()
    if chip not in toolchain.chips:
        raise UsageError(f"{target} has no chip {chip!r}. Choose from {', '.join(toolchain.chips)}.")
    manifest = _manifest_for(toolchain, model, path)
    earlier = _earlier_files(folder)
    files = [file for source in samples for file in sample_files.files_in(source)]
    if not toolchain.is_installed:
        raise UsageError(f"{target} is not installed. {toolchain.way_to_install}")
    with _removed_if_left_empty(folder), staging(folder / MANIFEST) as scratch:
        (staged := scratch / folder.resolve().name).mkdir()
        made, lines = _saved(toolchain, chip, model, manifest, path, staged)
        for name in set(made.checksums) - earlier:
            if (folder / name).exists():
                raise UsageError(f"{folder / name} exists, and is not from an earlier build. Move it away.")
        require_distinct([folder / name for name in {*made.checksums, *earlier}], [*files_of(path), *files])
        not_run = _why_not_run(toolchain, chip, manifest, verifies)
        may_run = verifies and toolchain.runs and (not manifest or manifest.calls == "all")
        report = _verified(path, path if not_run else staged, target, files) if may_run else None
        with alone_beside(folder / MANIFEST):  # the checksums tell if it is stopped between two files
            for name in (*made.checksums, MANIFEST):
                publish(staged / name, folder / name)
            for name in earlier - set(made.checksums):
                (folder / name).unlink(missing_ok=True)
    if report is not None and not_run:
        lines.append(f"The verdict is on {path.name}, as {target} builds it for {toolchain.chips[0]}")
    return Handover(folder, made, lines, report, not_run)


@contextlib.contextmanager
def _removed_if_left_empty(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _toolchain(target: str) -> Toolchain:
    if target not in TOOLCHAINS or not TOOLCHAINS[target].file:
        names = ", ".join(name for name, toolchain in TOOLCHAINS.items() if toolchain.file)
        raise UsageError(f"There is no file of its own to build for {target!r}. Choose from {names}.")
    return TOOLCHAINS[target]


def _manifest_for(toolchain: Toolchain, model: onnx.ModelProto, path: Path) -> Manifest | None:
    """The device's part of a split has none. It gives only floats, and so no `exact`."""
    gives_floats = all("float" in declared_type(value)[0] for value in model.graph.output)
    if (manifest := manifest_of(model, path)) is None and not (model.producer_name == "stillgraph" and gives_floats):
        raise UsageError(f"{path} has no stillgraph manifest. Export it first, with --target {toolchain.name}.")
    for limit in manifest.limits if manifest else ():
        if limit.site == RUNTIME_SITE and toolchain.computes_in_float16:
            raise UsageError(f"On {toolchain.name}, exact would be false for every input: {limit.message}.")
    return manifest


def _earlier_files(folder: Path) -> set[str]:
    """One that has changed since is the user's."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a folder.")
    try:
        earlier = listed_in(folder)
    except UsageError:
        raise UsageError(
            f"{folder / MANIFEST} exists, and is not from an earlier build. Name another folder."
        ) from None
    listed = {folder / Path(name).name: checksum for name, checksum in earlier.checksums.items()} if earlier else {}
    return {file.name for file, checksum in listed.items() if file.is_file() and checksum_of(file) == checksum}


def _saved(
    toolchain: Toolchain, chip: str, model: onnx.ModelProto, manifest: Manifest | None, path: Path, staged: Path
) -> tuple[Build, list[str]]:
    assert toolchain.file
    sources = lines_of(model)
    try:
        built = Built(toolchain, path, chip, "save")
    except ToolchainError as error:
        line = line_named_in(str(error), sources)
        raise RefusalError(
            f"{toolchain.name} does not build {path.name}{f', at {line}' if line else ''} ({error}). "
            f"If it was exported with --target {toolchain.name}, try another chip, or export with --split and build "
            "the device's part."
        ) from error
    with writing(staged):
        shutil.copytree(built.saved, staged, dirs_exist_ok=True)
    built.close()
    fix_batch(model, 1)
    checksums = {file.name: checksum_of(file) for file in sorted(staged.iterdir())}
    inputs, outputs = ([value.name for value in values] for values in (model.graph.input, model.graph.output))
    made = Build(toolchain.name, chip, toolchain.file, checksums, inputs, outputs, has_layers(path))
    declared = {value.name: declared_type(value) for value in (*model.graph.input, *model.graph.output)}
    tensors = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in declared.items()}
    stored = {"tensors": tensors, "build": dataclasses.asdict(made)}
    if manifest:
        alone = dataclasses.replace(manifest, tiers=[], cuts=None, later_graphs=[], parts=[], generation=None)
        stored = json.loads(alone.to_json()) | stored
    with writing(staged):
        (staged / MANIFEST).write_text(json.dumps(stored, indent=1), encoding="utf-8")
    lines = placed(f"Toolchain {toolchain.name}", built.partitions, sources).lines
    others = [f"Not built: {', '.join(x.file for x in manifest.beside)}"] if manifest and manifest.beside else []
    return made, [*lines, *others]


def _why_not_run(toolchain: Toolchain, chip: str, manifest: Manifest | None, verifies: bool) -> str | None:
    if manifest and manifest.calls != "all":
        return "it serves only some calls of a stream"
    return toolchain.obstacle_to_running(chip) or (None if verifies else "that was turned off")


def _verified(source: Path, built: Path, target: str, files: Sequence[Path]) -> Report:
    checker = Checker(built, [target], Criteria(), built_from=source)
    checker.reference_name, checker.tries_neighbours = source.name, False
    report = checker.check_all(_cases(OwnFile(source), checker, files))
    if report.verdict == "fail":
        raise VerificationError(f"What {target} made of {source.name} failed its check.\n\n{report}", report)
    return report


def _cases(reference: OwnFile, checker: Checker, files: Sequence[Path]) -> Iterator[Case]:
    session = reference.session
    for file in files:
        arrays = sample_files.read_sample(file, {**session.inputs}, checker.fit)
        if len(arrays) != len(session.inputs):
            raise UsageError(f"{file} has {len(arrays)} arrays, and the inputs are {', '.join(session.inputs)}.")
        session.check(feed := dict(zip(session.inputs, arrays, strict=True)))
        if (case := reference.case(file.name, feed)) is None:
            raise UsageError(f"On {file}, exact is false in {session.path.name} itself. Leave that sample out.")
        yield case
    if not files:
        if (case := reference.case("noise", made_up(session), is_made_up=True)) is None:
            raise UsageError(f"On noise, exact is false in {session.path.name} itself. Give real inputs as --samples.")
        yield case
