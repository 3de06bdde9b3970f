"""A detector of bright blobs, small enough for the examples. It has a filter, NMS and a branch."""

import torch
from torch.nn import functional as F
from torchvision.ops import nms


class BlobDetector(torch.nn.Module):
    def __init__(self, threshold: float = 0.6) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        if image.max() < 0.5:  # brighten a dark photo
            image = image * 2
        brightness = F.avg_pool2d(image.mean(1, keepdim=True), 16, stride=8)[0, 0]
        rows, columns = torch.where(brightness > self.threshold)
        corners = 8.0 * torch.stack([columns, rows], dim=1)
        boxes, scores = torch.cat([corners, corners + 16], dim=1), brightness[rows, columns]
        keep = nms(boxes, scores, 0.2)[:20]
        return {"boxes": boxes[keep], "scores": scores[keep]}


def photos(count: int = 3) -> list[torch.Tensor]:
    """Smooth random images, [1, 3, 96, 128]; the last is dark."""
    coarse = torch.rand(count, 1, 6, 8, generator=torch.Generator().manual_seed(0)).expand(-1, 3, -1, -1)
    *bright, last = F.interpolate(coarse, (96, 128), mode="bilinear").split(1)
    return [*bright, last * 0.45]
