"""DETR at a low threshold, then class-wise NMS: trained scores over many classes."""

import torch
from conformance.trained.detr import STRAY_ROWS, Detector, samples  # noqa: F401
from torchvision.ops import batched_nms


class SuppressingDetector(Detector):
    def forward(self, image):
        found = super().forward(image)
        keep = batched_nms(found["boxes"], found["scores"], found["labels"], 0.5)
        return {name: column[keep] for name, column in found.items()}


def build() -> torch.nn.Module:
    return SuppressingDetector(0.05).eval()
