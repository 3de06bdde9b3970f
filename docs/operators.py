"""Prints docs/operators.md from the lowerings and from torch's list of core ATen operators."""

import textwrap
from collections import defaultdict

import torch

from stillgraph._torch import draws
from stillgraph._torch.private import decompositions
from stillgraph.exporters import lowering
from stillgraph.exporters.lowering.registry import COMPLEX_LOWERINGS, LOWERINGS, SPARSE_LOWERINGS

HEAD = """\
# Operators

`make docs` generates this page from the rules. It says what happens to each of torch's operators when
one of its axes depends on the data. Composite functions, such as `einsum` or `cross_entropy`, reach these
rules through torch's own definitions.

On fixed sizes, an operator without a rule goes to torch's ONNX exporter by itself, and is refused if
that has no static form for it. Every in-place and `out=` form follows the rule of its plain form.
[The sweep](benchmarks.md#operators-beside-torchs-exporters) compares all this with torch's exporters.
"""


def core_operators() -> list:
    names = {name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    packets = [getattr(torch.ops.aten, name) for name in sorted(names) if hasattr(torch.ops.aten, name)]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [operator for operator in overloads if torch.Tag.core in operator.tags]


def fate(operator) -> str | None:
    """What becomes of a core operator that has no rule."""
    name = operator.name().partition("::")[2].partition(".")[0]
    if lowering.rules_for(operator) or ("fft" in operator.name() and lowering.rules_for(operator, "complex")):
        return None
    if name.startswith("sym_"):
        return "Answered from the shape"
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "Becomes a noise input" if draws.has_rule(operator) else "Refused if it draws random numbers"
    if "backward" in name:
        return "Not part of inference"
    return "Through torch's decomposition" if decompositions(operator) else "Refused on a data-dependent axis"


def listed(names) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def page() -> str:
    families, limits, others = defaultdict(list), defaultdict(list), defaultdict(list)
    for key, rules in LOWERINGS.items():
        name = key.removeprefix("aten::").partition(".")[0]
        if not name.startswith("prims::"):
            families[rules[0].family].append(name)
            limits[next((rule.limit for rule in rules[::-1] if rule.limit), "")].append(name)
    for operator in core_operators():
        others[fate(operator)].append(operator.name().partition("::")[2].partition(".")[0])
    lines = [HEAD, "## Limits of rules\n", "| Operators | On a data-dependent axis |", "| --- | --- |"]
    lines += [f"| {listed(names)} | {limit} |" for limit, names in sorted(limits.items()) if limit]
    lines += ["\n## Core ATen operators without a rule\n", "| What happens | Operators |", "| --- | --- |"]
    lines += [f"| {what} | {listed(others[what])} |" for what in sorted(filter(None, others))]
    lines += ["\n## Operators with a rule"]
    for family, names in sorted(families.items()):
        purpose = getattr(lowering, family).__doc__.partition("\n")[0]
        lines += [f"\n### {family.capitalize()}\n\n{purpose}\n\n{textwrap.fill(listed(names), 110)}"]
    for title, table in (("On complex numbers", COMPLEX_LOWERINGS), ("On constant sparse matrices", SPARSE_LOWERINGS)):
        names = [key.partition("::")[2].partition(".")[0] for key in table]
        lines += [f"\n### {title}\n\n{textwrap.fill(listed(names), 110)}"]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
