"""Sphinx's settings. The site is the README and the pages that its tables list."""

import re
import shutil
from pathlib import Path

project = html_title = "stillgraph"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = html_copy_source = False


def add_menu(app, page, source):
    """A `toctree` in the README itself would show on GitHub."""
    if page == root_doc:
        for group, table in re.findall(r"^\| (.+?) \| Content \|\n((?:\|.*\n)+)", source[0], re.MULTILINE):
            pages = "\n".join(f"{title} <{file}>" for title, file in re.findall(r"^\| \[(.+?)\]\((.+?)\)", table, re.M))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {group}\n{pages}\n```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("build-finished", add_index)
