"""The passes that make a graph faster: each takes effect, and changes no result."""

import itertools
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
    judge.check(lambda x: x.argsort(stable=True, descending=True)[:100], samples, path, target="webgpu")
    assert operators(path)["TopK"] == 3
    judge.check(lambda x: x.argsort(stable=True, descending=True)[:100], samples, path)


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


@pytest.mark.parametrize(("std", "is_folded"), [(0.25, True), (1e-30, False)])
def test_a_divisor_is_folded_into_the_convolution_after_it(std, is_folded, path):
    conv, spread = nn.Conv2d(3, 5, 3, padding=1), std * torch.tensor([1.0, -2, 3])[:, None, None]
    judge.check(lambda x: conv(((x - 0.5 * std) / spread)[None]), [(std * torch.rand(3, 8, 8),)], path)
    assert ("Div" not in operators(path)) == is_folded


def spoiled(length, top):
    scores = torch.linspace(0, top, length)[torch.randperm(length)]
    scores[::7], scores[1], scores[2] = torch.nan, -torch.inf, torch.inf if top > 0.5 else 0
    return scores


@pytest.mark.parametrize("length", [400, 40_000])
@pytest.mark.parametrize("returns_count", [False, True])
def test_a_capped_count_is_taken_among_the_best(length, returns_count, path):
    def model(scores):
        sure = scores[scores > 0.5]
        return sure.topk(min(20, len(sure))).values, torch.tensor(len(sure) if returns_count else 0)

    judge.check(model, [(spoiled(length, top),) for top in (1, 0.4, 0.5 + 5 / length)], path)
    assert max(judge.entries_read(path, "ReduceSum")) == (length if returns_count else 20)


def test_a_key_that_depends_on_the_capped_count(path):
    def model(scores):
        sure = scores[scores > 0.5]
        count = min(20, len(sure))
        return (sure * (10 - count)).topk(count).values

    judge.check(model, [(spoiled(400, top),) for top in (1, 0.4, 0.51)], path)


def test_the_best_of_several_best(path):
    def model(*levels):
        sure = [scores[scores > 0.5] for scores in levels]
        best = torch.cat([scores.topk(min(8, len(scores))).values for scores in sure])
        return best.sort(descending=True).values, best.sort().values

    tops = ((1, 0.9), (0.4, 0.4), (0.4, 0.52), (0.53, 0.3))
    judge.check(model, [(spoiled(100, first), spoiled(70, second)) for first, second in tops], path)


def test_row_wise_work_on_lists_of_any_length_is_done_once(path):
    def decode(rows):
        return torch.stack([rows[:, 0].exp() * 2, rows[:, 1:].softmax(1).amax(1) + rows[:, 2]], 1)

    def model(*levels):
        return torch.cat([decode(rows) for rows in levels])

    judge.check(model, [tuple(torch.randn(count, 3) for count in (7, 4, 2, 9))], path)
    assert operators(path)["Exp"] == operators(path)["Softmax"] == 1
    judge.check(model, [tuple(torch.randn(count, 3) for count in (1, 4, 1, 9))], path)


@pytest.mark.parametrize(
    ("whole", "split"), [((2, 6, 5), (2, 2, 3, 5)), ((1, 6, 4), (3, 2, 1, 4)), ((6, 4), (2, 2, 2, 3))]
)
def test_every_permutation_of_split_axes(whole, split, path):
    def model(x):
        return [x.reshape(split).permute(axes) + 1 for axes in itertools.permutations(range(4))]

    judge.check(model, [(torch.randn(whole),)], path, simplify=False)


def test_a_head_is_transposed_as_it_leaves_its_convolution(path):
    conv = nn.Conv2d(2, 12, 1)

    def model(*maps):
        heads = [conv(x).view(1, 3, 4, *x.shape[2:]).permute(0, 3, 4, 1, 2).reshape(1, -1, 4) for x in maps]
        first, second = torch.cat(heads, 1).split([head.shape[1] for head in heads], 1)
        return first.sigmoid(), second.tanh()

    judge.check(model, [(torch.randn(1, 2, 5, 6), torch.randn(1, 2, 3, 2))], path, simplify=False)
    graph = onnx.load(path).graph
    assert [list(node.attribute[0].ints) for node in graph.node if node.op_type == "Transpose"] == [[0, 2, 3, 1]] * 2
    assert not {"Concat", "Slice"} & set(operators(path))


def test_the_padding_of_a_large_product_is_zeroed_in_its_factors(path):
    def model(x, keep):
        rows = x[keep].log()
        return (rows[:, :, None] @ rows[:, None, :])[:, None]

    samples = [(x.abs().where(keep[:, None], torch.nan), keep) for x, keep in judge.filtered_samples(columns=12)]
    judge.check(model, samples, path)
    assert max(judge.entries_read(path, "Where", 1)) == 10 * 12


def test_copies_that_others_read_are_not_computed_twice(path):
    weight = torch.randn(3, 3)

    def model(x):
        steps = [row[None].sin() for row in x]
        return torch.cat(steps), [step @ weight for step in steps]

    judge.check(model, [(torch.randn(5, 3),)], path)
    assert operators(path)["Sin"] == 5


def test_rows_that_are_written_one_by_one_are_joined_once(path):
    def model(*images):
        batch = torch.full((len(images) + 1, 3, 40, 40), 0.5)
        for place in (0, 1, 4, 2, 3, 1):
            batch[place].copy_(images[place] * 2)
        return batch, batch[1:4], batch[::2]

    judge.check(model, [tuple(torch.randn(5, 3, 40, 40))], path, simplify=False)
    assert operators(path)["Concat"] == 2
