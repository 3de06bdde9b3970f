"""`PointNetConv` on the pairs within a radius, `SAGPooling` and `global_max_pool`"""

import torch
from conformance.pypi._weights import Calling
from torch import nn
from torch_geometric import nn as geometric

PROJECT = "torch_geometric"


def build():
    torch.manual_seed(0)
    conv, pool = geometric.PointNetConv(geometric.MLP([6, 16, 16], norm=None)), geometric.SAGPooling(16, 0.5)
    head = nn.Linear(16, 4)

    def classify(points):
        edges = (torch.cdist(points, points) < 0.25).nonzero().T
        features, _, _, batch, kept, _ = pool(conv(points, points, edges), edges)
        return head(geometric.global_max_pool(features, batch)), kept

    return Calling(classify, conv, pool, head).eval()


def samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.rand(48, 3, generator=generator) * spread,) for spread in (1, 0.7, 1.5)]
