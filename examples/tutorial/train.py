"""Trains the detector for some seconds. Writes checkpoint.pt and samples/ into the current folder."""

import random
from pathlib import Path

import torch
from model import STRIDE, DiscDetector
from PIL import Image, ImageDraw
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

COLOURS, STEPS = ("lime", "magenta"), 250
PHOTOS = [Image.open(path).resize((320, 256)) for path in sorted(Path(__file__).parents[1].glob("photos/*.jpg"))]


def scene(width: int, height: int, discs: int) -> tuple[Image.Image, torch.Tensor]:
    """A part of a photo with discs on it, and what the network should give for each cell."""
    left, top = random.randint(0, 320 - width), random.randint(0, 256 - height)
    photo = random.choice(PHOTOS).crop((left, top, left + width, top + height))
    wanted = torch.zeros(3 + len(COLOURS), height // STRIDE, width // STRIDE)
    for _ in range(discs):
        x, y = random.uniform(1, width / STRIDE - 1.01), random.uniform(1, height / STRIDE - 1.01)
        radius, label = random.uniform(0.7, 1.4), random.randrange(len(COLOURS))
        corners = [STRIDE * corner for corner in (x - radius, y - radius, x + radius, y + radius)]
        ImageDraw.Draw(photo).ellipse(corners, COLOURS[label])
        for row, column in ((int(y) + down, int(x) + across) for down in (0, 1) for across in (0, 1)):
            wanted[:, row, column] = torch.tensor([x - column, y - row, radius, label == 0, label == 1])
    return photo, wanted


random.seed(0)
torch.manual_seed(0)
model = DiscDetector(num_classes=len(COLOURS))
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)
for _ in range(STEPS):
    photos, targets = zip(*(scene(96, 96, discs=1) for _ in range(8)), strict=True)
    cells, wanted = model.network(torch.stack(list(map(to_tensor, photos)))), torch.stack(targets)
    box_error = (cells - wanted)[:, :3].abs().sum(1)[wanted[:, 2] > 0].mean()
    optimizer.zero_grad()
    (box_error + 10 * F.binary_cross_entropy_with_logits(cells[:, 3:], wanted[:, 3:])).backward()
    optimizer.step()
    schedule.step()

torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": STEPS}, "checkpoint.pt")
Path("samples").mkdir(exist_ok=True)
for name, discs in (("crowded", 7), ("few", 3), ("none", 0)):
    scene(320, 256, discs)[0].save(f"samples/{name}.jpg", quality=95)
print("Wrote checkpoint.pt and samples/")
