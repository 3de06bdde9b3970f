"""A classifier that returns, beside its best score, the gradient of that score by the image."""

import torch
from torch import nn


class Explained(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))

    def forward(self, image):
        with torch.enable_grad():
            image = image.detach().requires_grad_()
            best = self.net(image).max()
            (slope,) = torch.autograd.grad(best, image)
        return best.detach(), slope.abs().amax(1)


def build():
    torch.manual_seed(0)
    return Explained().eval()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 3, 8, 8, generator=g),) for _ in range(4)]
