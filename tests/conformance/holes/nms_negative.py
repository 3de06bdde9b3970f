"""batched_nms on boxes about the origin, as in a bird's-eye view."""

import torch
import torchvision

MAY_DECLINE = True


def model(x):
    return torchvision.ops.batched_nms(torch.cat([x[:, :2], x[:, :2] + 4], 1), x[:, 2], (x[:, 3] > 0).long(), 0.1)


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.rand(60, 4), *(torch.randn(60, 4) * 4 for _ in range(5))]]
