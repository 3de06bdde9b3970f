"""The `stillgraph` command. Heavy modules are imported inside the commands, so that `--help` is quick."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from stillgraph._base.errors import StillgraphError, first_line, wants_debug
from stillgraph._cli import export, files, verify
from stillgraph._cli.help import GroupedCommand

app = typer.Typer(
    help="Export PyTorch models as static ONNX graphs, and check them against the original.",
    epilog="Exit status: 0 success, 1 a check failed, 2 a wrong call or bad input, 3 a check could not tell.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (export.export, verify.verify):
    app.command(cls=GroupedCommand)(_command)
for _other in (files.inspect, files.build, files.diff, files.hooks):
    app.command()(_other)


def _tell_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"stillgraph {metadata.version('stillgraph')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_tell_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe has a code page that lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except Exception as error:
        if wants_debug() or "--debug" in sys.argv:
            raise
        from stillgraph._base.text import printable
        from stillgraph._verification.reports.report import VerificationError

        is_ours = isinstance(error, StillgraphError)
        message = str(error) if is_ours else f"{first_line(error)}. Add --debug for the traceback."
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, VerificationError) else 2)
