"""The table of toolchains in the manual is that of the stored results."""

import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_no_cell_is_written_by_hand():
    assert runpy.run_path(str(DOCS / "toolchains.py"))["page"]() == (DOCS / "targets.md").read_text(encoding="utf-8")
