"""Pieces of detectors, of sizes at which the passes that only save time set in."""

import random

import torch

PRELUDE = """
import torch, torchvision
from torch.nn import functional as F

def weights(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 - 5).view(shape) / 8

KERNEL, SHIFT, SPREAD = weights(4, 3, 3, 3), weights(4), weights(4).abs() + 0.5
POOL = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=16, canonical_level=2)
"""

PIECES = [
    """y = F.conv2d(image / SPREAD[:3, None, None], KERNEL, SHIFT if {flag} else None, padding={c})
    out.append(F.batch_norm(y, SHIFT, SPREAD, SPREAD, SHIFT))""",
    """y = F.conv2d(image, KERNEL).view(1, 2, 2, 6, 6).permute(0, 3, 4, 1, 2)
    out.append(y.reshape(-1, 2)[:, :1] * {k} + 1)""",
    """y = torch.cat([table[:{k}], table[-3:] * 2, table[5:9] + 1])
    out.append(y[{k}:] - 1)""",
    """out.append(torch.cat([(table[:9, i % 4] * (i + {k})).cumsum(0).topk(3).values for i in range({k} + 4)]))""",
    """out.append(torch.cat([(table[i * 5 : i * 6 + 1] * 2).sum(1) for i in range({k} + 3)]))""",
    """decoded = torch.cat([table[:, :2] - table[:, 2:], table[:, :2] * {k}], 1)
    out.append(decoded[scores[: len(table)].topk({k} * 5).indices])""",
    """out.append(scores.topk({k} * 3, largest={flag}))""",
    """passed = scores[scores > {t}]
    out.append(passed.topk(min({k} * 4, len(passed))).values)""",
    """rows = table[:200][scores[:200] > {t} - 0.3]
    out.append(rows[rows[:, 0] > 0].sort(dim=0).values[:{k}])""",
    """boxes = torch.cat([table[:{n}, :2] * 8, table[:{n}, :2] * 8 + 5], 1)
    out.append(torchvision.ops.nms(boxes, scores[:{n}], 0.41)[: {k} * 20])""",
    """boxes = torch.cat([table[:600, :2] * 8, table[:600, :2] * 8 + 5], 1).add(32).clamp(0, 64)
    out.append(torchvision.ops.batched_nms(boxes, scores[:600], torch.arange(600) // {k}00, 0.37))""",
    """corners = table[:12, :2].abs() * 6
    boxes = torch.cat([corners, corners + table[:12, 2:].abs() * 12], 1)[scores[:12] > 0.2].clamp(0, 32)
    out.append(POOL({{"0": image, "1": image[..., ::2, ::2] * {k}}}, [boxes], [(32, 32)]))""",
    """out.append((table[:9] * {k} * 8).sigmoid().log())""",
    """out.append(((table[:9] * 8).long() * (2**50 + {k}) + 1).sum(0))""",
    """places = (table[:40, 0] > 0).nonzero()[:, 0] * {k} + scores[:5].argmax()
    out.append(table[places % 50, places % 4])""",
]


def source(seed):
    r, lines = random.Random(seed), ["def program(image, table, scores):", "out = []"]
    for piece in r.sample(PIECES, r.randint(1, 2)):
        values = {"c": r.randrange(3), "k": r.randint(1, 4), "n": r.choice([40, 150, 300]), "flag": r.random() < 0.5}
        lines.append(piece.format(t=r.choice([0.5, 0.9999, 0.9995]), **values))
    return "\n    ".join([*lines, "return out"]) + "\n"


def samples(seed):
    """No two scores tie. In the last sample none passes a threshold."""
    g = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randint(-16, 17, (1, 3, 8, 8), generator=g) / 8,
            torch.randint(-16, 17, (1200, 4), generator=g) / 8,
            torch.randperm(1 << 14, generator=g) / (1 << 14) * top,
        )
        for top in (1, 1, 0.125)
    ]
