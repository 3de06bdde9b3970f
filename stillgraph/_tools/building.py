"""Has a toolchain build a file, and tells what it made of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stillgraph._runtime.placement import Placement, line_named_in
from stillgraph._runtime.toolchains.catalogue import Toolchain
from stillgraph._runtime.toolchains.process import Built, Partition, ToolchainError


@dataclass
class BuildReport:
    lines: list[str]
    is_whole: bool | None  # None if the toolchain is not installed


def ask(toolchain: Toolchain, path: Path, sources: Mapping[str, str]) -> BuildReport:
    """`sources` has the user's line for each node."""
    title = f"Toolchain {toolchain.name}"
    if not toolchain.is_installed:
        return BuildReport([f"{title}: not installed, so it was not asked. {toolchain.way_to_install}"], None)
    try:
        built = Built(toolchain, path)
    except ToolchainError as error:
        line = line_named_in(str(error), sources)
        return BuildReport([f"{title}: does not build it{f', at {line}' if line else ''}", f"  {error}"], False)
    built.close()
    return placed(title, built.partitions, sources)


def placed(title: str, partitions: Sequence[Partition], sources: Mapping[str, str]) -> BuildReport:
    on_the_cpu: dict[str, Counter[str]] = defaultdict(Counter)
    for name, operator in (node for part in partitions if not part.is_on_device for node in part.nodes):
        on_the_cpu[line_named_in(name, sources) or "no line"][operator] += 1
    if not on_the_cpu:
        return BuildReport([f"{title}: builds it whole"], True)
    parts, share = sum(part.is_on_device for part in partitions), Placement.of(partitions).share
    listed = [
        f"  {line}: {', '.join(f'{operator} x{count}' for operator, count in operators.most_common())}"
        for line, operators in on_the_cpu.items()
    ]
    told = f"{title}: builds it in {parts} partition{'s' * (parts != 1)} with {share:.0%} of the nodes. On the CPU:"
    return BuildReport([told, *listed], False)
