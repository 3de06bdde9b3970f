"""The package's own source files, for tests of how they are laid out."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _files():
    files = (file for folder in ("stillgraph", "exporters", "rewrites") for file in (ROOT / folder).rglob("*.py"))
    return sorted({file.resolve() for file in files})  # links lead from the first folder to the others


def module_name(file):
    parts = file.relative_to(ROOT.resolve()).with_suffix("").parts
    return ".".join(("stillgraph", *(part for part in parts if part not in ("stillgraph", "__init__"))))


FILES = {module_name(file): file for file in _files()}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}
