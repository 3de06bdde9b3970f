"""The `stillgraph` command. Heavy modules are imported inside the commands, so that `--help` is quick."""

from __future__ import annotations

import sys

import typer

from stillgraph._base.errors import StillgraphError, first_line, wants_debug
from stillgraph._cli import export, files, verify

app = typer.Typer(
    help="Export PyTorch models as static ONNX graphs, and prove them right.",
    epilog="Exit status: 0 success, 1 a check failed, 2 a wrong call or bad input, 3 a check could not tell.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (export.export, verify.verify, files.inspect, files.diff, files.hooks):
    app.command()(_command)


def main() -> None:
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
