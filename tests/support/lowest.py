"""Prints a pin of each dependency at its lower bound, for `make test-lowest`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
print(*(bound.replace(">=", "==") for bound in project["dependencies"]))
