"""A photo of any size is scaled and padded to a canvas that is always 640 x 640, so the network has a fixed size."""

import torch
import torch.nn.functional as F

SIDE = 640
OPTIONS = {"input_names": ["photo"], "dynamic_axes": {"photo": {0: "h", 1: "w"}}, "capacity": {"h": 96, "w": 96}}
MOST = {"macs": 6_000_000}  # eager has 4,915,200


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 4, 32, 32)

    def forward(self, photo):
        h, w = photo.shape[:2]
        gain = min(SIDE / h, SIDE / w)
        rows, columns = round(h * gain), round(w * gain)
        x = F.interpolate(photo.permute(2, 0, 1)[None].float(), size=(rows, columns), mode="bilinear")
        x = F.pad(x, (0, SIDE - columns, 0, SIDE - rows), value=114.0)
        return self.patches(x / 255).amax((2, 3))


def build():
    torch.manual_seed(0)
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [
        (torch.randint(0, 256, (h, w, 3), generator=g, dtype=torch.uint8),) for h, w in ((60, 80), (96, 50), (70, 70))
    ]
