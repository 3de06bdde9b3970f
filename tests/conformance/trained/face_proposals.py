"""The first stage of MTCNN with facenet-pytorch's weights and box functions: an image pyramid,
NMS on each level, then NMS over all levels."""

import torch
from conformance.trained._photos import photos
from facenet_pytorch import PNet
from facenet_pytorch.models.utils.detect_face import bbreg, generateBoundingBox, rerec
from torch.nn import functional as F
from torchvision.ops import batched_nms

SIDE = 256
STRAY_ROWS = 0.03


class Proposals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = PNet()
        self.scales = [s for s in (0.6 * 0.709**i for i in range(32)) if SIDE * s >= 12]

    def forward(self, image):
        found, owners, picks, offset = [], [], [], 0
        for scale in self.scales:
            side = int(SIDE * scale + 1)
            level = F.interpolate(image * 255, (side, side), mode="area")
            shifts, probabilities = self.net((level - 127.5) / 128)
            boxes, owner = generateBoundingBox(shifts, probabilities[:, 1], scale, 0.6)
            picks.append(batched_nms(boxes[:, :4], boxes[:, 4], owner, 0.5) + offset)
            found.append(boxes)
            owners.append(owner)
            offset = offset + boxes.shape[0]
        pick = torch.cat(picks)
        boxes, owner = torch.cat(found)[pick], torch.cat(owners)[pick]
        boxes = boxes[batched_nms(boxes[:, :4], boxes[:, 4], owner, 0.7)]
        return rerec(bbreg(boxes[:, :5].clone(), boxes[:, 5:]))


def build() -> torch.nn.Module:
    return Proposals().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    return [(photo,) for photo in photos(SIDE)]
