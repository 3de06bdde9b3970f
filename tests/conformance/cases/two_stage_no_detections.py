"""Two-stage detector tail: filter proposals, pool them, classify, filter again, NMS.
Either filter can leave nothing for the layers that follow."""

import torch
from conformance.cases._inputs import disjoint_boxes, random_boxes
from torch import nn
from torchvision.ops import batched_nms, remove_small_boxes, roi_align


class SecondStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(4 * 2 * 2, 3)

    def forward(self, features, proposals, objectness):
        proposals = proposals[objectness > 0.5]
        proposals = proposals[remove_small_boxes(proposals, 4.0)]
        pooled = roi_align(features, [proposals], 2, spatial_scale=0.16, sampling_ratio=2)
        scores, labels = (4 * self.classifier(pooled.flatten(1))).softmax(dim=1).max(dim=1)
        found = torch.where(scores > 0.7)[0]
        boxes, scores, labels = proposals[found], scores[found], labels[found]
        keep = batched_nms(boxes, scores, labels, 0.5)
        return boxes[keep], scores[keep], labels[keep]


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return SecondStage().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def features(gain):
        return gain * torch.randn(1, 4, 16, 16, generator=g)

    only_one = torch.zeros(40)
    only_one[7] = 0.9
    return [
        (features(2.0), random_boxes(g, 40), torch.rand(40, generator=g)),  # typical
        (features(2.0), random_boxes(g, 40), torch.zeros(40)),  # no proposals
        (features(0.0), random_boxes(g, 40), torch.rand(40, generator=g)),  # proposals but no detections
        (features(8.0), disjoint_boxes(40), torch.ones(40)),  # nearly everything kept
        (features(8.0), random_boxes(g, 40), only_one),  # one proposal
    ]
