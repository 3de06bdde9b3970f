"""Where a file's nodes run, and which of the user's lines they come from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from stillgraph._runtime.toolchains.process import Partition


@dataclass
class Placement:
    """After the runtime's own optimisations."""

    on_device: int = 0
    fallen_back: dict[str, int] = field(default_factory=dict)  # by operator

    @property
    def share(self) -> float:
        return self.on_device / max(self.on_device + sum(self.fallen_back.values()), 1)

    @classmethod
    def of(cls, partitions: Sequence[Partition]) -> Placement:
        fallen_back = Counter(operator for part in partitions if not part.is_on_device for _, operator in part.nodes)
        return cls(sum(len(part.nodes) for part in partitions if part.is_on_device), dict(fallen_back.most_common()))


def lines_of(model: onnx.ModelProto) -> dict[str, str]:
    """By the name of each node. Our files have it as the node's `doc_string`."""
    is_ours = model.producer_name == "stillgraph"
    return {node.name: node.doc_string for node in model.graph.node if is_ours and node.doc_string}


def line_named_in(text: str, lines: Mapping[str, str]) -> str | None:
    """That of the first of our nodes that a toolchain's message, or its name for a node, mentions."""
    names = (f"/{name}" for name in re.findall(r"[A-Z][A-Za-z]*_\d+", text))
    return next((lines[name] for name in names if name in lines), None)
