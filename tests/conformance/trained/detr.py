"""facebook/detr-resnet-50 with transformers' own, unchanged post-processing."""

import torch
from conformance.trained._photos import photos
from torchvision.transforms.functional import normalize
from transformers import DetrForObjectDetection, DetrImageProcessor

SIDE = 320
STRAY_ROWS = 0.03


class Detector(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.net = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        self.processor, self.threshold = DetrImageProcessor(), threshold

    def forward(self, image):
        raw = self.net(normalize(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        return self.processor.post_process_object_detection(raw, self.threshold, [(SIDE, SIDE)])[0]


def build() -> torch.nn.Module:
    return Detector(0.5).eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    return [(photo,) for photo in photos(SIDE)]
