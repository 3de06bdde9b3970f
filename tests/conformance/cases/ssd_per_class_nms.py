"""Single-shot detector tail: threshold and cap each class in a Python loop,
then one class-aware NMS over the concatenated survivors."""

import torch
from conformance.cases._inputs import disjoint_boxes, random_boxes
from torch import nn
from torchvision.ops import batched_nms


class PerClassTail(nn.Module):
    def forward(self, boxes, logits):
        probs = logits.softmax(dim=1)
        all_boxes, all_scores, all_labels = [], [], []
        for cls in range(1, probs.shape[1]):
            confident = probs[:, cls] > 0.3
            cls_scores, cls_boxes = probs[confident, cls], boxes[confident]
            order = cls_scores.argsort(descending=True)[:20]
            all_boxes.append(cls_boxes[order])
            all_scores.append(cls_scores[order])
            all_labels.append(torch.full_like(order, cls))
        boxes, scores, labels = torch.cat(all_boxes), torch.cat(all_scores), torch.cat(all_labels)
        keep = batched_nms(boxes, scores, labels, 0.45)[:25]
        return boxes[keep], scores[keep], labels[keep]


def build() -> torch.nn.Module:
    return PerClassTail().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def logits(bias):
        return torch.randn(60, 4, generator=g) + torch.tensor(bias)

    return [
        (random_boxes(g, 60), logits([1.5, 0.0, 0.0, 0.0])),  # typical
        (random_boxes(g, 60), logits([12.0, 0.0, 0.0, 0.0])),  # all background
        (disjoint_boxes(60), logits([-9.0, 0.0, 0.0, 0.0])),  # both caps are hit
        (random_boxes(g, 60), logits([0.0, -9.0, 3.0, -9.0])),  # a single class
        (random_boxes(g, 1).repeat(60, 1), logits([0.0, 0.0, 0.0, 0.0])),  # one pile of boxes
    ]
