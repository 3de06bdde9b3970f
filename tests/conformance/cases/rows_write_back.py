"""Messages of the strong edges are accumulated into their target nodes with index_add,
index_put and scatter_reduce; a padded edge would land on node 0."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class EdgeAggregation(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(4, 4)

    def forward(self, nodes, edges, strength):
        source, target = edges[:, strength > 0.5]
        messages = self.message(nodes[source])
        updated = nodes.index_add(0, target, messages)
        degree = nodes.new_zeros(nodes.shape[0])
        degree.index_put_((target,), torch.ones_like(messages[:, 0]), accumulate=True)
        peak = torch.full_like(nodes, -9.0)
        peak.scatter_reduce_(0, target[:, None].expand_as(messages), messages - 3.0, "amax")
        return updated, degree, peak


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return EdgeAggregation().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count, lowest=0):
        edges = torch.randint(lowest, 6, (2, 14), generator=g)
        return torch.randn(6, 4, generator=g), edges, scores_passing(g, 14, count)

    # typical, nothing, one, everything, node 0 never a target
    return [sample(8), sample(0), sample(1), sample(14), sample(6, lowest=1)]
