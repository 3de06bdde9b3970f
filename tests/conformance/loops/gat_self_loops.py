"""Graph attention: self loops are removed and added again, a softmax runs
over each node's edges, and nodes are pooled by a graph index."""

import torch
import torch.nn.functional as F
from torch import nn


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(4, 5), nn.Linear(10, 1)

    def forward(self, nodes, edges, graph):
        n, hidden = nodes.size(0), self.project(nodes)
        edges = edges[:, edges[0] != edges[1]]
        source, target = torch.cat([edges, torch.arange(n).repeat(2, 1)], dim=1)
        logit = F.leaky_relu(self.score(torch.cat([hidden[source], hidden[target]], 1))).squeeze(-1)
        top = logit.new_zeros(n).scatter_reduce_(0, target, logit, "amax", include_self=False)
        weight = (logit - top[target]).exp()
        weight = weight / weight.new_zeros(n).scatter_add_(0, target, weight)[target]
        hidden = torch.zeros_like(hidden).index_add_(0, target, weight[:, None] * hidden[source])
        return hidden.new_zeros(int(graph.max()) + 1, 5).index_add_(0, graph, hidden)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return GraphAttention().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(edges, graphs):
        return torch.randn(8, 4, generator=g), edges, torch.arange(8) * graphs // 8

    def edges(nodes):
        return torch.randint(nodes, (2, 14), generator=g)

    # typical, only self loops, many repeated edges, one graph for each node
    return [sample(edges(8), 2), sample(edges(1), 1), sample(edges(2), 3), sample(edges(8), 8)]
