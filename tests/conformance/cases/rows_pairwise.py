"""IoU between confident detections and live tracks has two data-dependent dims and is
thresholded again; padded pairs give 0/0 or copy a real overlap."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn
from torchvision.ops import box_iou


class TrackOverlaps(nn.Module):
    def forward(self, detections, scores, tracks, liveness):
        iou = box_iou(detections[scores > 0.5], tracks[liveness > 0.5])
        close = iou > 0.3
        unmatched = torch.where(~close.any(dim=1))[0]
        return iou, close.nonzero(), iou[close], unmatched, (1.0 - iou).sum(dim=0)


def build() -> torch.nn.Module:
    return TrackOverlaps().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(detected, alive):
        corner = 70.0 * torch.rand(7, 2, generator=g)
        tracks = torch.cat([corner, corner + 20.0], dim=1)
        detections = tracks[torch.arange(10) % 7] + 4.0 * torch.rand(10, 4, generator=g)
        return detections, scores_passing(g, 10, detected), tracks, scores_passing(g, 7, alive)

    # typical, no detections, no tracks, one each, everything, neither
    return [sample(6, 4), sample(0, 5), sample(4, 0), sample(1, 1), sample(10, 7), sample(0, 0)]
