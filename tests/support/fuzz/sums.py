"""Programs whose sums have 100,000 terms and more, on flat frames too, where each step rounds the same way.

Left out are the sums that eager itself gets wrong by more than the judge's tolerance, such as those of `matmul`
and `softmax`, and levels far above 255, where it finds a spread of 1e-4 in a flat frame.
"""

import random

import torch

PRELUDE = """
import torch
from torch.nn import functional as F

SCALE, SHIFT = torch.tensor([1.5, -0.3]), torch.tensor([0.1, 2.0])
"""

SIDES = [(320, 320), (317, 331), (512, 512), (250, 800), (3, 40009), (101, 1009)]
PREPARED = [
    *["frame"] * 4,
    "frame / {k} + 0.3",
    "frame / 255",
    "frame.flip(3)",
    "frame.transpose(2, 3).contiguous()",
    "F.pad(frame, (0, {k}, {k}, 0), mode='replicate')",
    "frame * 0.3 if frame[0, 0, 0, 0] > 1 else frame + 0.1",
]
# `x` is an image of two channels, `rows` has a row for each of its pixels, and `keep` chooses among those.
PIECES = [
    "x.{total}()",
    "x.{total}((2, 3), keepdim={flag})",
    "x.{total}((0, 2, 3))",
    "x.{total}((1, 3)).{total}()",
    "rows.{total}(0)",
    "x.square().mean().sqrt()",
    "x.{spread}(correction={c})",
    "torch.{spread}_mean(x, (2, 3), correction={c})",
    "rows.{spread}(0)",
    "x.norm()",
    "torch.linalg.vector_norm(x, dim=(2, 3))",
    "F.normalize(x.flatten(2), dim=2) * 300",
    "F.instance_norm(x)",
    "F.instance_norm(x, weight=SCALE, bias=SHIFT)",
    "F.group_norm(x, {c} + 1)",
    "F.group_norm(x, {c} + 1, SCALE, SHIFT)",
    "F.batch_norm(x, None, None, training=True)",
    "F.layer_norm(x, x.shape[{c} + 1 :])",
    "F.rms_norm(x, x.shape[{c} + 1 :])",
    "F.adaptive_avg_pool2d(x, 1)",
    "F.avg_pool2d(x, x.shape[2:])",
    "x * x.mean((2, 3), keepdim=True).sigmoid()",
    "x.flatten().cumsum(0)",
    "x.flatten(2).cumsum(2)[..., -{k} :]",
    "rows.cumsum(0)",
    "x.cumsum(2).cumsum(3)",
    "(x.flatten().clamp(-1, 1) / 64).cumsum(0).sin()",
    "(x.flatten().clamp(-4, 4) * 2.0**-20 + 1).cumprod(0)",
    "(x.flatten() / 255).logsumexp(0)",
    "(x.flatten() / 255).log_softmax(0)",
    "rows[keep].{total}(0)",
    "rows[keep].{total}()",
    "rows[keep].{spread}(0)",
    "rows[keep][:, 0].cumsum(0)",
    "(rows * keep[:, None]).sum(0) / keep.sum().clamp(min=1)",
    "rows.where(keep[:, None], torch.nan).nanmean(0)",
    "F.{loss}_loss(x, x * 0.25, reduction='{total}')",
    "F.cosine_similarity(x.flatten(2), x.flatten(2) + {k}, 2)",
    "torch.trapezoid(rows, dim=0)",
]


def source(seed):
    r = random.Random(seed)

    def filled(text):
        words = {"total": r.choice(["sum", "mean"]), "spread": r.choice(["var", "std"])}
        return text.format(
            k=r.randint(1, 4), c=r.randrange(2), flag=r.random() < 0.5, loss=r.choice(["mse", "l1"]), **words
        )

    lines = [
        "def program(frame, chance):",
        f"x = {filled(r.choice(PREPARED))}",
        "rows = x.flatten(2)[0].T.contiguous()",
        f"keep = chance[: len(rows)] < {r.choice([0.99, 0.995, 2])}",
        f"return [{', '.join(map(filled, r.sample(PIECES, r.randint(1, 3))))}]",
    ]
    return "\n    ".join(lines) + "\n"


def samples(seed):
    """Noise, two flat frames, a letterboxed one, and a faint one on a high level."""
    r, g = random.Random(f"samples {seed}"), torch.Generator().manual_seed(seed)
    height, width = r.choice(SIDES)
    noise = torch.rand(1, 2, height, width, generator=g)
    letterboxed = noise * 255
    letterboxed[:, :, : height // 2] = 114
    flat = [torch.full_like(noise, r.uniform(low, high)) for low, high in ((0.05, 1), (1, 255))]
    chance = torch.rand((height + 4) * (width + 4), generator=g)
    return [(frame, chance) for frame in (noise, *flat, letterboxed, noise + r.uniform(5, 20))]
