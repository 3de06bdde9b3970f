"""The passes that make a graph faster: each takes effect, and changes no result."""

from collections import Counter

import onnx
import pytest
import torch
from support import judge
from support.models import random_boxes
from torch import nn
from torchvision.ops import MultiScaleRoIAlign, batched_nms, clip_boxes_to_image


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("length", [300, 70_001])
def test_a_filter_before_top_k_needs_no_capacity(length, path):
    def model(scores, boxes):
        sure = scores > 0.5
        scores, boxes, places = scores[sure], boxes[sure], torch.where(sure)[0]
        large = boxes[:, 0] > 0.2
        best = scores[large].topk(min(50, int(large.sum())))
        return best.values, best.indices, boxes[large][best.indices], places[large][best.indices]

    def sample(low, high):
        scores = torch.linspace(low, high, length)[torch.randperm(length)]
        return scores.index_fill(0, torch.tensor([3]), torch.nan), torch.rand(length, 2)

    result = judge.check(model, [sample(0, 0.5001), sample(0, 1), sample(0, 0.4), sample(0.6, 1)], path)
    assert [(c.capacity, c.origin) for c in result.capacities] == [(50, "proven")]


def test_two_level_top_k_keeps_the_order_of_ties(path):
    samples = [(torch.randint(levels, (40_003,)).float(),) for levels in (2, 3000, 1)]
    judge.check(lambda x: x.argsort(stable=True, descending=True)[:100], samples, path)
    assert operators(path)["TopK"] == 3


def test_a_loop_over_classes_becomes_one_axis(tmp_path):
    def model(boxes, scores):
        found = []
        for label in range(scores.shape[1]):
            sure = scores[:, label] > 0.7
            best, order = scores[sure, label].topk(min(5, int(sure.sum())))
            found.append((boxes[sure][order], best, torch.full_like(order, label)))
        boxes, scores, labels = map(torch.cat, zip(*found, strict=True))
        keep = batched_nms(boxes, scores, labels, 0.5)[:20]
        return boxes[keep], scores[keep], labels[keep]

    nodes = []
    for classes in (30, 45):
        samples = [(random_boxes(60), top * torch.rand(60, classes)) for top in (1.0, 0.72, 0.5)]
        nodes.append(judge.check(model, samples, tmp_path / f"{classes}.onnx").nodes)
    assert nodes[0] == nodes[1]


def test_steps_that_feed_each_other_are_not_batched(path):
    def model(x):
        states = [x]
        for _ in range(40):
            states.append(states[-1].sin())
        return torch.cat(states[1:])

    assert judge.check(model, [(torch.randn(3),)], path).nodes < 50


@pytest.mark.parametrize("clipped", [True, False])
def test_a_pyramid_pools_each_box_once_where_boxes_stay_inside(clipped, path):
    pool = MultiScaleRoIAlign(["a", "b", "c"], 3, 2, canonical_scale=32, canonical_level=3)

    def model(a, b, c, boxes, keep):
        lists = [clip_boxes_to_image(part[keep], (96, 128)) if clipped else part[keep] for part in boxes]
        return pool({"a": a, "b": b, "c": c}, lists, [(96, 128)] * 2)

    def sample(boxes, share=1.0):
        maps = [torch.randn(2, 4, 96 // step, 128 // step) for step in (4, 8, 16)]
        return *maps, torch.stack([boxes, boxes.flip(0)]), torch.rand(len(boxes)) < share

    mixed = random_boxes(12, 60.0) * torch.linspace(0.3, 3, 12)[:, None]
    edges = torch.tensor(
        [
            [127.0, 95, 128, 96],
            [126, 0, 140, 96],
            [0, 94.5, 128, 120],
            [-5, -5, 1, 1],
            [128, 96, 128, 96],
            [0, 0, 128, 96],
        ]
    )
    judge.check(model, [sample(mixed, 0.7), sample(edges.repeat(2, 1)), sample(mixed, 0), sample(mixed + 70)], path)
    assert operators(path)["RoiAlign"] == (1 if clipped else 3)


def test_batch_norm_is_folded_into_its_convolution(path):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU())
    model(torch.randn(4, 3, 8, 8))
    judge.check(model.eval(), [(torch.randn(1, 3, 8, 8),)], path, simplify=False)
    assert set(operators(path)) == {"Conv", "Relu", "Identity"}
