"""A small detector of coloured discs, written with no thought of export."""

import torch
from torch import nn
from torchvision.ops import batched_nms

STRIDE = 16


class DiscDetector(nn.Module):
    def __init__(self, num_classes: int = 1) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for channels, stride in ((3, 2), (24, 2), (24, 2), (24, 2), (24, 1)):
            layers += [nn.Conv2d(channels, 24, 3, stride, 1), nn.BatchNorm2d(24), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.Conv2d(24, 3 + num_classes, 1))

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        cells = self.network(image)[0].permute(1, 2, 0)  # each has a centre's offset, a radius and the class logits
        scores, labels = cells[..., 3:].sigmoid().max(-1)
        rows, columns = torch.where(scores > 0.5)
        found, scores, labels = cells[rows, columns], scores[rows, columns], labels[rows, columns]
        centres, radii = torch.stack([columns, rows], 1) + found[:, :2], found[:, 2:3]
        boxes = STRIDE * torch.cat([centres - radii, centres + radii], 1)
        keep = batched_nms(boxes, scores, labels, 0.3)[:20]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}
