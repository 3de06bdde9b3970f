"""Makes the generated parts of docs/architecture.md and docs/capture.md anew: printed graphs, runs and tables."""

import re
import runpy
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx
import torch

import stillgraph
from stillgraph._base.targets import TARGETS
from stillgraph.rewrites.ir import primitives
from stillgraph.rewrites.ir.primitives.record import unknown
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import find_pass
from stillgraph.rewrites.pipeline import LAST, PIPELINE

DOCS = Path(__file__).parent


def table(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(","), ["---"] * len(rows[0]), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def walk_through() -> dict[str, str]:
    source = DOCS / "best_two.py"
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), runpy.run_path(str(source))["best_two"]
        stillgraph.export(model, (torch.linspace(0, 1, 6),), folder / "m.onnx", simplify=False, dump=folder)
        parts = {file.name: f"```\n{file.read_text()}```\n" for file in folder.glob("[0-9]*.txt")}
        operators = [node.op_type for node in onnx.load(folder / "m.onnx").graph.node]
    return parts | {"model": f"```python\n{source.read_text()}```\n", "onnx": f"```\n{' '.join(operators)}\n```\n"}


def passes() -> str:
    added = defaultdict(list)
    for target in TARGETS.values():
        for path in target.passes:
            added[path].append(f"`{target.name}`")
    rows = []
    for path in (*PIPELINE, *added, *LAST):
        found = find_pass(path)
        effect = sys.modules[found.rewrite.__module__].__doc__.partition("\n")[0].rstrip(".")
        stages = f"{found.requires} → {found.ensures}" if found.requires != found.ensures else str(found.requires)
        rows.append([f"`{path}`", stages, effect + (f" (for {', '.join(added[path])})" if path in added else "")])
    return table("Pass,Stage,Effect", rows)


def traits(op: primitives.Primitive) -> str:
    words = [trait.name.lower().replace("_", " ") for trait in op.traits]
    words += ["row-wise"] if op.rows is not unknown else []
    words += [f"last stage: {op.last_stage}"] if op.last_stage is not Stage.LEGAL else []
    return ", ".join(words)


def primitives_table() -> str:
    alike = defaultdict(list)
    for op in primitives.ALL:
        alike[op.summary, str(op.types), traits(op)].append(f"`{op}`")
    return table("Primitives,Meaning,Types,Traits", [[", ".join(names), *rest] for rest, names in alike.items()])


def runs() -> dict[str, str]:
    source = DOCS / "halve.py"
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), runpy.run_path(str(source))["halve"]
        stillgraph.export(model, (torch.tensor([0.5, 1.5]),), folder / "m.onnx", capacity={"turns": 2}, dump=folder)
        parts = {name: f"```\n{(folder / name).read_text()}```\n" for name in ("runs.txt", "00-capture.txt")}
    return parts | {"model": f"```python\n{source.read_text()}```\n"}


def pages() -> dict[Path, str]:
    """Each with its generated parts."""
    marked = r"(?s)(<!-- generated: (\S+) -->\n).*?(<!-- end -->)"

    def filled(name: str, parts: dict[str, str]) -> str:
        stored = (DOCS / name).read_text(encoding="utf-8")
        return re.sub(marked, lambda found: found[1] + parts[found[2]] + found[3], stored)

    overview = walk_through() | {"passes": passes(), "primitives": primitives_table()}
    return {DOCS / name: filled(name, parts) for name, parts in (("architecture.md", overview), ("capture.md", runs()))}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
