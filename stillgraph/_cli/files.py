"""`stillgraph inspect`, `build`, `diff` and `hooks`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from stillgraph._base.errors import UsageError
from stillgraph._cli import options


def inspect(
    file: Annotated[Path, Argument(metavar="FILE", help="Any ONNX file.")],
    csv: Annotated[Path | None, Option(help="Write onnx-tool's profile of each node.")] = None,
    time: Annotated[bool, Option("--time", help="Run it, and show the time by line of the model.")] = False,
    json: Annotated[bool, Option("--json", help="Print the manifest as JSON, for callers in other languages.")] = False,
    target: options.TargetName = None,
    debug: options.Debug = False,
) -> None:
    """Tell whether an ONNX file is static, and show its operators, MACs and manifest."""
    from stillgraph._base import staging, targets
    from stillgraph._onnx import files
    from stillgraph._tools import inspection

    if json and (csv or time or target):
        raise UsageError("--json prints the manifest alone. Leave out --csv, --time and --target.")
    if json:
        print(inspection.manifest_json(file))
        raise Exit(0)
    if csv:
        staging.require_distinct([csv], files.files_of(file))
        staging.require_plain_file(csv)
    found = inspection.inspect_file(file, targets.named(target) if target else None, needs_profile=csv is not None)
    print(found.text)
    if time:
        print(f"\n{inspection.time_table(file)}")
    if csv and found.profile:
        staging.write_text(csv, found.profile.csv)
    elif csv:
        print("No CSV was written: only a static graph has a true profile.")
    raise Exit(0 if found.is_fit else 1)


def build(
    file: Annotated[Path, Argument(metavar="FILE", help="A file that was exported for the target.")],
    target: Annotated[str, Option(metavar="NAME", help="qnn, rknn, litert, iree, openvino or tensorrt-rtx.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="The folder to write.")],
    chip: Annotated[str | None, Option(metavar="NAME", help="Such as sm8650 or rk3588. Any other lists them.")] = None,
    samples: Annotated[
        list[Path] | None, Option("--samples", metavar="PATH", help="Images or array files to verify on, or a folder.")
    ] = None,
    verify: Annotated[bool, Option(help="Check what was built against the ONNX file.")] = True,
    debug: options.Debug = False,
) -> None:
    """Build a toolchain's own file for a chip, with the manifest beside it."""
    from stillgraph._tools import handover

    print(built := handover.build(file, target, chip, output, samples or [], verify))
    raise Exit(0 if built.report is None or not samples else built.report.exit_status)


def diff(
    a: Annotated[Path, Argument(metavar="A")],
    b: Annotated[Path, Argument(metavar="B")],
    debug: options.Debug = False,
) -> None:
    """Compare two ONNX files in structure and weights, regardless of names."""
    from stillgraph._base.text import printable
    from stillgraph._tools.diff import first_difference

    difference = first_difference(a, b)
    print(printable(difference or "The graphs are equal in structure and weights."))
    raise Exit(1 if difference else 0)


def hooks(hooks: options.Hooks = None, debug: options.Debug = False) -> None:
    """List the hooks that an export applies: ours, installed packages' and your own."""
    from stillgraph._base.text import printable
    from stillgraph._cli.models import import_file
    from stillgraph.exporters.from_torch.hooks import patching, registry

    for path in hooks or []:
        import_file(path)
    for entry in registry.registered():
        patching.resolve(entry)
        purpose = (entry.replacement.__doc__ or "").strip().partition("\n")[0]
        origin = "built in" if entry.is_built_in else entry.name
        print(printable(f"{entry.target}\n    {origin}{f': {purpose}' if purpose else ''}"))
