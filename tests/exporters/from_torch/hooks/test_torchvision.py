import numpy as np
import pytest
import torch
import zoo
from support import judge
from support.models import random_boxes
from torchvision import ops
from torchvision.models.detection import roi_heads

import stillgraph


def boxes_and_maps(count, low=0.0):
    return torch.randn(2, 3, 13, 17), random_boxes(8, 40.0, seed=count) + low, torch.randperm(8) < count


SAMPLES = [
    boxes_and_maps(5),
    boxes_and_maps(0),
    boxes_and_maps(8),
    boxes_and_maps(1),
    boxes_and_maps(7, -12.0),
]


@pytest.mark.parametrize(
    "function",
    [
        lambda maps, boxes: ops.roi_align(maps, [boxes, boxes[:2]], 3, 0.25),
        lambda maps, boxes: ops.roi_align(maps, [boxes[1:], boxes], (2, 3), 0.25, 2, aligned=True),
        lambda maps, boxes: ops.roi_pool(maps, [boxes, boxes[:2]], (2, 3), 0.25),
        lambda maps, boxes: ops.remove_small_boxes(boxes, 15),
        lambda maps, boxes: ops.masks_to_boxes(maps[0, :1] > boxes[:, :1, None] / 10),
        lambda maps, boxes: ops.generalized_box_iou(boxes, boxes[:3]),
        lambda maps, boxes: ops.box_convert(boxes, "xyxy", "cxcywh"),
        lambda maps, boxes: roi_heads.paste_masks_in_image(
            maps[:1, :1, :, :13].repeat(len(boxes), 1, 1, 1), boxes.abs().sort()[0], (50, 60)
        ),
    ],
)
def test_operators(function, path):
    judge.check(lambda maps, boxes, keep: function(maps, boxes[keep]), SAMPLES, path)


def test_keypoints_outside_a_detector_get_a_capacity(path):
    def model(maps, boxes, keep):
        return roi_heads.heatmaps_to_keypoints(maps[keep], boxes[keep])

    samples = [(torch.randn(8, 3, 6, 6), boxes, keep) for _, boxes, keep in SAMPLES]
    judge.check(model, samples, path)
    judge.check(model, samples, path, capacity={"*": 32})


@pytest.mark.slow
def test_a_batch_of_unequal_images_with_masks(path):
    model = zoo.build("maskrcnn_resnet50_fpn", side=64, candidates=3000)
    model.rpn._post_nms_top_n["testing"], model.roi_heads.detections_per_img = 40, 6
    first, second, third, _ = zoo.photos(64)
    stillgraph.export(model, ([first, second[:, :40]],), path)
    judge.assert_static(path)
    report = stillgraph.verify(model, path, [([third, first[:, 20:60]],)], derive=False)
    assert report.passed, report
    assert [output.name for output in report.outputs][3:5] == ["masks_0", "boxes_1"]
    assert all(output.shape[0] for output in report.outputs)


def test_a_detector_that_finds_nothing(path):
    model = zoo.build("fasterrcnn_mobilenet_v3_large_320_fpn", side=96)
    model.roi_heads.score_thresh = 0.999
    photo = zoo.photos(96)[0]
    assert "empty outputs" in stillgraph.export(model, ([photo],), path).warnings[0]
    assert [array.shape for array in stillgraph.load(path)(np.asarray(photo))] == [(0, 4), (0,), (0,)]
