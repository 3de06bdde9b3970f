"""Instance masks from predicted kernels: the kernels that pass a threshold
are the weights of a convolution, and matrix NMS decays their scores."""

import torch
import torch.nn.functional as F
from torch import nn


class MaskDecay(nn.Module):
    def forward(self, features, kernels, class_scores):
        cell, label = (class_scores > 0.6).nonzero().unbind(1)
        if len(cell) == 0:
            return features.new_zeros(0, 8, 8), features.new_zeros(0), label
        soft = F.conv2d(features, kernels[cell].view(-1, 4, 1, 1))[0].sigmoid()
        scores, order = class_scores[cell, label].sort(descending=True)
        soft, label = soft[order], label[order]
        flat = (soft > 0.5).flatten(1).float()
        shared, area = flat @ flat.t(), flat.sum(1)
        iou = (shared / (area[:, None] + area - shared + 1)).triu(1) * (label[:, None] == label)
        decay = torch.exp(-2 * (iou**2 - iou.max(0).values[:, None] ** 2)).min(0).values
        scores = scores * decay
        keep = scores > 0.5
        return soft[keep], scores[keep], label[keep]


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return MaskDecay().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(passing):
        scores = 0.35 * torch.rand(18, generator=g) + 0.62 * (torch.randperm(18, generator=g) < passing)
        return torch.randn(1, 4, 8, 8, generator=g), torch.randn(9, 4, generator=g), scores.view(9, 2)

    # typical, none, one, all
    return [sample(7), sample(0), sample(1), sample(18)]
