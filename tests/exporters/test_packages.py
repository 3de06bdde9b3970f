"""Post-processors of public packages, unchanged, on raw outputs that keep some rows, none and all."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from support import judge


def detections(shift):
    return torch.randn(2, 30, 5) * 2 + shift, torch.rand(2, 30, 4)


@pytest.mark.parametrize(
    "name",
    [
        "RTDetrImageProcessor",
        "DeformableDetrImageProcessor",
        "ConditionalDetrImageProcessor",
        "YolosImageProcessor",
        "OwlViTImageProcessor",
        "Owlv2ImageProcessor",
        "GroundingDinoImageProcessor",
    ],
)
def test_transformers_detection(name, path):
    post_process = getattr(transformers, name)().post_process_object_detection

    def model(logits, boxes):
        return post_process(SimpleNamespace(logits=logits, pred_boxes=boxes), 0.6, [(48, 64), (30, 20)])

    judge.check(model, [detections(0), detections(-20), detections(3)], path)


def test_transformers_superpoint_keypoints(path):
    processor = transformers.SuperPointImageProcessor()

    def model(keypoints, scores, descriptors, mask):
        raw = SimpleNamespace(keypoints=keypoints, scores=scores, descriptors=descriptors, mask=mask)
        return processor.post_process_keypoint_detection(raw, [(48, 64), (30, 20)])

    samples = [
        (torch.rand(2, 12, 2), torch.rand(2, 12), torch.randn(2, 12, 8), torch.rand(2, 12) < s) for s in (0.5, 0, 1)
    ]
    judge.check(model, samples, path)


def test_transformers_nucleus_sampling_filter(path):
    warper = transformers.TopPLogitsWarper(0.8)
    judge.check(lambda logits: warper(None, logits), [(torch.randn(2, 50) * spread,) for spread in (1, 9)], path)


def test_transformers_semantic_segmentation(path):
    def model(classes, masks):
        raw = SimpleNamespace(class_queries_logits=classes, masks_queries_logits=masks)
        return transformers.Mask2FormerImageProcessor().post_process_semantic_segmentation(raw, [(20, 24)])

    judge.check(model, [(torch.randn(1, 4, 5), torch.randn(1, 4, 8, 8)) for _ in range(2)], path)


def test_a_transformers_check_that_formats_a_size_is_an_assertion(path):
    def model(x):
        kept = x[x > 0]
        transformers.utils.torch_compilable_check(kept.numel() < 3, f"{kept.numel()} entries are too many")
        return kept * 2

    judge.check(model, [(torch.tensor([1.0, -1, 2, -2]),), (torch.tensor([-1.0, -1, -2, 5]),)], path)
