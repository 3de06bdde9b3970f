import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import judge
from support.models import random_boxes
from torchvision.ops import batched_nms, nms

import stillgraph

SLOTS = 24
THRESHOLDS = (0.0, 0.2, 1 / 3, 0.5, 0.7)

# Few values, so that ties, zero areas, swapped corners and overlaps at the threshold are all common.
coordinates = st.sampled_from([0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 10.0, 2.5])
scores = st.sampled_from([-np.inf, -3.0, -0.5, 0.0, 0.25, 0.5, 0.9, np.inf, float(np.finfo(np.float32).min)])
rows = st.lists(
    st.tuples(coordinates, coordinates, coordinates, coordinates, scores, st.integers(0, 2)), max_size=SLOTS
)


def suppress(boxes, scores, labels, present):
    boxes, scores, labels = boxes[present], scores[present], labels[present]
    return (
        [nms(boxes, scores, t) for t in THRESHOLDS],
        batched_nms(boxes, scores, labels, 0.5),
        nms(boxes, scores, 0.5)[:3],
    )


def padded(rows, seed=0):
    table = torch.full((SLOTS, 6), torch.nan)
    places = torch.randperm(SLOTS, generator=torch.Generator().manual_seed(seed))[: len(rows)]
    table[places] = torch.tensor(rows).reshape(-1, 6).float()
    return table[:, :4], table[:, 4], table[:, 5].nan_to_num().long(), ~table[:, 0].isnan()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("nms") / "nms.onnx"
    stillgraph.export(suppress, padded([(0, 0, 1, 1, 0.5, 0)]), path)
    judge.assert_static(path)
    return judge.File(path)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(rows, st.integers(0, 9))
def test_equals_torchvision(exported, rows, seed):
    assert exported.outcome(suppress, padded(rows, seed)) == "exact"


@pytest.mark.parametrize("width", [5, 2, 7, 10 / 3])
def test_overlap_exactly_at_the_threshold(exported, width):
    assert exported.outcome(suppress, padded([(0, 0, 10, 10, 0.9, 0), (0, 0, width, 10, 0.5, 0)])) == "exact"


def test_no_boxes_and_nan_scores(exported):
    assert exported.outcome(suppress, padded([])) == "exact"
    assert exported.outcome(suppress, padded([(0, 0, 4, 4, np.inf, 0), (0, 0, 4, 5, np.nan, 0)])) == "exact"


@pytest.mark.parametrize("count", [129, 257, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_several_tiles(count, dtype, path):
    samples = [
        (random_boxes(count, canvas, 1).to(dtype), torch.rand(count, dtype=dtype)) for canvas in (400.0, 60.0, 5.0)
    ]
    judge.check(functools.partial(nms, iou_threshold=0.4), samples, path)


def chain(count):
    boxes = torch.arange(float(count))[:, None] * torch.tensor([3.0, 0, 3, 0]) + torch.tensor([0.0, 0, 10, 10])
    return boxes, torch.linspace(1, 0, count)


def test_a_chain_longer_than_the_rounds_is_flagged(path):
    model = functools.partial(nms, iou_threshold=0.4)
    judge.check(model, [(random_boxes(300, 400.0), torch.rand(300))], path)
    assert judge.File(path).outcome(model, chain(300)) == "flagged"
    with pytest.raises(stillgraph.InexactError, match="nms_rounds"):
        stillgraph.load(path)(*chain(300))


def test_rounds_grow_to_what_the_samples_need(path):
    result = judge.check(functools.partial(nms, iou_threshold=0.4), [chain(300)], path)
    assert {c.site: c.capacity for c in result.capacities}["nms_rounds"] == 160  # two equal tiles


def test_a_chain_after_the_last_survivor_that_is_used_needs_no_rounds(path):
    def model(boxes, scores):
        return nms(boxes, scores, 0.4)[:5]

    judge.check(model, [(random_boxes(300, 400.0), torch.rand(300)), chain(300)], path)


@pytest.mark.parametrize("kept", [1, 40, 239, 240, 241, 600])
def test_only_the_survivors_that_are_used_are_carried(kept, path):
    def model(boxes, scores, labels):
        return batched_nms(boxes, scores, labels, 0.4)[:kept]

    canvases = (2000.0, 200.0, 100.0, 60.0, 20.0, 2.0)
    samples = [(random_boxes(1200, canvas, 1), torch.rand(1200), torch.randint(2, (1200,))) for canvas in canvases]
    judge.check(model, samples, path)


def pairs_compared(path):
    return sum(judge.entries_read(path, "Div"))


def test_work_is_linear_in_the_boxes_where_few_survivors_are_used(path):
    pairs = []
    for count in (1024, 4096):
        judge.check(lambda b, s: nms(b, s, 0.4)[:50], [(random_boxes(count, 50.0), torch.rand(count))], path)
        pairs.append(pairs_compared(path))
    assert pairs[1] < 4.2 * pairs[0]


LEVELS = (500, 420, 300, 90, 30)


def proposals(boxes, scores, kept=None, least=0):
    """As a region proposal network does it: the best of each level, clipped, a filter, and NMS by level."""
    levels = torch.cat([torch.full((count,), level) for level, count in enumerate(LEVELS)])
    starts = np.cumsum([0, *LEVELS]).tolist()
    parts = zip(scores.split(LEVELS), starts, strict=False)
    best = torch.cat([part.topk(min(300, len(part))).indices + start for part, start in parts])
    sure = scores[best] > 0.1
    boxes, scores, levels = boxes[best][sure].clamp(least, 320), scores[best][sure], levels[best][sure]
    keep = batched_nms(boxes, scores, levels, 0.5)[:kept]
    return keep, boxes[keep], levels[keep]


def by_level(canvas, top=1.0, dtype=torch.float32):
    count = sum(LEVELS)
    return random_boxes(count, canvas).to(dtype), top * torch.randperm(count).to(dtype) / count


@pytest.mark.parametrize(("kept", "dtype"), [(None, torch.float32), (None, torch.float64), (900, torch.float32)])
def test_groups_of_proven_size_are_suppressed_side_by_side(kept, dtype, path):
    samples = [by_level(canvas, top, dtype) for canvas, top in ((200.0, 1), (30.0, 1), (60.0, 0.15), (60.0, 0.05))]
    judge.check(functools.partial(proposals, kept=kept), samples, path)
    assert pairs_compared(path) <= 4 * 300**2  # the last two levels share a lane


def test_lanes_with_fewer_slots_than_boxes(path):
    model = functools.partial(proposals, kept=700)
    judge.check(model, [by_level(2000.0), by_level(100.0, 0.2)], path, capacity={"nms": 950})
    assert judge.File(path).outcome(model, by_level(3.0)) == "flagged"


def test_a_group_that_an_index_can_repeat_has_no_proven_size(path):
    def model(boxes, scores, places):
        return batched_nms(boxes, scores, torch.arange(4).repeat_interleave(150)[places], 0.5)

    choices = (torch.arange(600), torch.zeros(600, dtype=torch.int64))
    judge.check(model, [(random_boxes(600, 150.0), torch.rand(600), places) for places in choices], path)


@pytest.mark.parametrize("kept", [None, 5])
def test_more_boxes_than_the_capacity(kept, path):
    def model(boxes, scores):
        sure = scores > 0.5
        return boxes[sure][nms(boxes[sure], scores[sure], 0.5)[:kept]]

    def sample(count):
        return random_boxes(200), 0.4 * torch.rand(200) + 0.55 * (torch.arange(200) < count)

    judge.check(model, [sample(10), sample(32), sample(0)], path, capacity=32)
    crowded = sample(200)
    (got,), exact = judge.File(path).run(crowded)
    assert exact == (kept is not None)  # five survive among the best 32
    np.testing.assert_array_equal(got, model(*crowded)[: len(got)])
    assert len(got) >= 5


def test_classes_meet_where_eagers_shift_lays_them_on_each_other(path):
    sample = torch.tensor([[-11.0, -11, -1, -1], [0, 0, 10, 10]]), torch.tensor([0.9, 0.8]), torch.tensor([1, 0])
    model = functools.partial(batched_nms, iou_threshold=0.5)
    judge.check(model, [(sample[0] + 11, *sample[1:]), sample], path)
    assert stillgraph.load(path)(*sample)[0].tolist() == [0]
    stillgraph.export(model, (sample[0] + 11, *sample[1:]), path, target="qnn")
    assert judge.File(path).outcome(model, sample) == "flagged"


@pytest.mark.parametrize("count", [60, 1100])
def test_boxes_about_the_origin_on_both_sides_of_the_count_that_eager_shifts(count, path):
    def model(boxes, scores, labels):
        sure = scores > 0.5
        return batched_nms(boxes[sure], scores[sure], labels[sure], 0.1)

    boxes, labels = random_boxes(count) - 90, torch.arange(count) % 3
    judge.check(model, [(boxes, torch.randperm(count) / count + lift, labels) for lift in (1, 0, -0.3)], path)


def test_levels_that_are_not_clipped_may_meet(path):
    samples = [by_level(60.0, top) for top in (1, 0.11)]
    judge.check(functools.partial(proposals, least=-99), [(boxes - 70, scores) for boxes, scores in samples], path)


def test_rounds_coordinates_as_the_shift_does(path):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 5.0001, 10], [0, 0, 900, 900]])
    sample = boxes, torch.tensor([0.9, 0.8, 0.1]), torch.tensor([70, 70, 0])
    assert len(batched_nms(*sample, 0.5)) == 3 != len(nms(*sample[:2], 0.5))
    judge.check(functools.partial(batched_nms, iou_threshold=0.5), [sample], path)


def suppress_each(*lists):
    return [nms(boxes[scores > 0], scores[scores > 0], 0.4) for boxes, scores in lists]


def sparse(count, present):
    return random_boxes(count, 2000.0), (torch.randperm(count) + 1.0) * (torch.arange(count) < present)


def test_every_image_of_a_batch_gets_the_slots_of_the_busiest(path):
    samples = [(sparse(5000, first), sparse(5000, second)) for first, second in ((400, 10), (10, 1600), (10, 1601))]
    judge.check(suppress_each, samples, path, may_flag=[2])


def test_a_short_list_does_not_vouch_for_a_long_one(path):
    samples = [
        (sparse(120, 9), sparse(2000, 9), sparse(5000, 9)),
        (chain(120), sparse(2000, 2000), sparse(5000, 1024)),
        (sparse(120, 9), sparse(2000, 9), sparse(5000, 1025)),
        (sparse(120, 9), (chain(2000)[0], chain(2000)[1] - 0.97), sparse(5000, 9)),
    ]
    judge.check(suppress_each, samples, path, may_flag=[2, 3])
