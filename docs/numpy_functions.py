"""Prints docs/numpy_functions.md from the rules of `exporters/from_numpy/`."""

import textwrap
from collections import defaultdict

from stillgraph.exporters.from_numpy.rules.registry import NAMES
from stillgraph.exporters.from_torch.hooks import registry

HEAD = """\
# NumPy's functions

`make docs` generates this page from the rules. It lists what [is followed](numpy.md) when an argument depends on the
data. Operators and subscripts are followed too. A function is refused if it gets an argument that its rule lacks, such
as `where` in a sum.
"""
FAMILIES = {
    "ufuncs": "Ufuncs",
    "elementwise": "Entry by entry",
    "reductions": "Reductions",
    "subscripts": "Taking and putting",
    "shapes": "Views and rearranging",
    "creation": "Making and converting",
    "joining": "Joining and splitting",
    "ordering": "Sorting, searching and sets",
    "linear_algebra": "Linear algebra",
}


def listed(names) -> str:
    return ", ".join(f"`{name}`" for name in sorted(name.replace("ndarray.", ".") for name in names))


def page() -> str:
    families, limits = defaultdict(list), defaultdict(list)
    for name, rule in NAMES.items():
        families[rule.family].append(name)
        limits[rule.limit].append(name)
    lines = [HEAD]
    for family, title in FAMILIES.items():
        lines += [f"## {title}\n", textwrap.fill(listed(families.pop(family)), 120) + "\n"]
    assert not families
    lines += ["## Limits\n", "| Functions | Limit |", "| --- | --- |"]
    lines += sorted(f"| {listed(names)} | {limit} |" for limit, names in limits.items() if limit)
    registry.registered()
    hooks = [hook for hook in registry._REGISTRY.values() if ".from_numpy." in hook.name]
    lines += ["\n## Other libraries\n", "| Function | What is followed |", "| --- | --- |"]
    return "\n".join([*lines, *sorted(f"| `{hook.target}` | {hook.replacement.__doc__} |" for hook in hooks)])


if __name__ == "__main__":
    print(page())
