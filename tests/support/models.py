"""Small models that several tests share."""

import torch
from torch import nn
from torchvision.ops import batched_nms


class TinyDetector(nn.Module):
    """A whole detector on [1, 3, 32, 32] that finds a few dozen boxes in noise, and none in black."""

    def __init__(self, classes=3, threshold=0.6, overlap=0.4, most=40):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.head = nn.Conv2d(3, 4 + classes, 4, stride=4)
        self.head.weight.data = 0.5 * torch.randn(self.head.weight.shape, generator=generator)
        self.head.weight.data -= self.head.weight.data.mean((1, 2, 3), keepdim=True)
        self.head.bias.data.zero_()
        self.threshold, self.overlap, self.most = threshold, overlap, most

    def forward(self, image):
        raw = self.head(image)[0].flatten(1).T
        cells = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).flip(1) * 4 + 2
        centres, sides = cells + raw[:, :2].tanh(), 4 + 8 * raw[:, 2:4].sigmoid()
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1).clamp(0, 32)
        scores, labels = raw[:, 4:].sigmoid().max(dim=1)
        sure = scores > self.threshold
        boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
        keep = batched_nms(boxes, scores, labels, self.overlap)[: self.most]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def images(count=3):
    generator = torch.Generator().manual_seed(1)
    return [(torch.rand(1, 3, 32, 32, generator=generator),) for _ in range(count)]


def random_boxes(count, canvas=100.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corner = canvas * torch.rand(count, 2, generator=generator)
    return torch.cat([corner, corner + 5 + 25 * torch.rand(count, 2, generator=generator)], dim=1)


def is_captured(tensor):
    """Looks behind a stand-in's disguise, for models that must act otherwise in a capture."""
    return hasattr(tensor, "stands_for")
