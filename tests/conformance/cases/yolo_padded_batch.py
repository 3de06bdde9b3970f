"""Per-image NMS loop that skips empty images and writes a varying number of rows
into a zero-padded output; classes are separated by a fixed coordinate shift."""

import torch
from torch import nn
from torchvision.ops import box_convert, nms


class PaddedDetections(nn.Module):
    def forward(self, predictions):
        result = predictions.new_zeros(predictions.shape[0], 15, 6)
        for i, rows in enumerate(predictions):
            rows = rows[rows[:, 4] > 0.5]
            if len(rows) == 0:
                continue
            boxes = box_convert(rows[:, :4], "cxcywh", "xyxy")
            score, label = (rows[:, 5:] * rows[:, 4:5]).max(dim=1, keepdim=True)
            keep = nms(boxes + 1024.0 * label, score[:, 0], 0.45)[:15]
            result[i, : len(keep)] = torch.cat([boxes, score, label.float()], dim=1)[keep]
        return result


def build() -> torch.nn.Module:
    return PaddedDetections().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(*counts):
        rows = torch.rand(2, 40, 8, generator=g)
        rows[..., :2] *= 100
        rows[..., 2:4] = 15 + 30 * rows[..., 2:4]
        high = torch.stack([torch.randperm(40, generator=g) < c for c in counts])
        rows[..., 4] = 0.4 * rows[..., 4] + 0.55 * high
        return (rows,)

    # typical, nothing, everything, first image empty, one candidate each
    return [sample(8, 5), sample(0, 0), sample(40, 40), sample(0, 9), sample(1, 1)]
