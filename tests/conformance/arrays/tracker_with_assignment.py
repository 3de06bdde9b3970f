"""A filter, and a tracker that matches its tracks to the detections by SciPy's assignment."""

import torch
from conformance.seeds import generator, seeded
from scipy.optimize import linear_sum_assignment
from torch import nn
from torchvision.ops import box_iou

OPTIONS = {"stateful": True}


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.speeds = torch.zeros(0, 4), torch.zeros(0, 4)
        self.ids, self.next_id = torch.zeros(0, dtype=torch.long), 1

    def forward(self, boxes, scores):
        boxes = boxes[scores > 0.5]
        predicted = self.boxes + self.speeds
        overlap = box_iou(predicted, boxes)
        old, new = map(torch.as_tensor, linear_sum_assignment(overlap.numpy(), maximize=True))
        close = overlap[old, new] > 0.2
        old, new = old[close], new[close]
        surprise = boxes[new] - predicted[old]
        fresh = torch.ones(len(boxes), dtype=torch.bool)
        fresh[new] = False
        born = boxes[fresh]
        self.boxes = torch.cat([predicted[old] + 0.8 * surprise, born])
        self.speeds = torch.cat([self.speeds[old] + 0.3 * surprise, torch.zeros_like(born)])
        self.ids = torch.cat([self.ids[old], self.next_id + torch.arange(len(born))])
        self.next_id += len(born)
        return self.boxes, self.ids


def build():
    return seeded(Tracker)


def samples():
    g, corners = generator(), torch.arange(5.0)[:, None] * 15
    shown = ([1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 1, 0])
    return [
        (corners + torch.tensor([0, 0, 10, 10]) + t + torch.rand(5, 4, generator=g), torch.tensor(s) * 0.9)
        for t, s in enumerate(shown)
    ]
