"""`--help`, with the options in groups."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "The model": "arg weights weights_key like hooks in_onnx_export",
    "Its inputs": "samples inputs size fit",
    "What may vary": "capacity dynamic_axes dynamic_batch any_photo boxes stateful generate generate_arg",
    "The file": "output target precision split opset external_data simplify",
    "The check": "providers tolerance min_agreement verify strict derive require_coverage",
    "Reports": "picture html markdown junit json save_reference",
    "Budgets and debugging": "max_seconds max_paths dump debug help",
}


class GroupedCommand(TyperCommand):
    """typer's own panels need rich, whose import would make `--help` slow."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {x.name: record for x in self.get_params(ctx) if (record := x.get_help_record(ctx))}
        grouped = " ".join(_GROUPS.values()).split()
        others = " ".join(str(name) for name in records if name not in grouped)
        for title, names in {"Arguments": others, **_GROUPS}.items():
            if rows := [records[name] for name in names.split() if name in records]:
                with formatter.section(title):
                    formatter.write_dl(rows)
