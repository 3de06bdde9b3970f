"""Programs on a batch, some of whose steps let the items affect each other. The reference is eager on the batch."""

import random

import torch
from support import judge, serving

PRELUDE = """
import torch
from torch.nn import functional as F

W = (torch.arange(16.0).view(4, 4) % 3 - 1) / 2
"""

# `x` is [items, 3, 4] before and after each step.
WITHIN_ITEMS = """
x = x @ W
x = x - x.mean(1, keepdim=True)
x = x * x.amax((1, 2), keepdim=True).clamp(-2, 2)
x = x.softmax({axis})
x = x.cumsum({axis}) / 2
x = x.flip({axis})
x = x.sort({axis}).values
x = F.layer_norm(x, [4], eps=0.5)
x = (x.reshape(-1, 4) @ W).view(-1, 3, 4)
x = x.transpose(0, 1).roll(1, 0).transpose(0, 1)
x = torch.stack([item * 2 if item[0, 0] > {t} else item for item in x])
x = x * (x > {t}).flatten(1).sum(1)[:, None, None] / 4
x = x + x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None]
x = x.index_put((x[..., 0] > {t},), x[x[..., 0] > {t}] / 2)
x = x if (x > -{far}).all() else x.clamp(min=-{far})
x = torch.where(x > {t}, x, -x / 2)
""".strip().splitlines()
# Most show only on a rare item, or in a large batch.
ACROSS_ITEMS = """
x = x / 8 if x.max() > {far} else x
x = x.clamp(-1, 1) if x.abs().sum() > 12 * {far} else x
x = -x if (x < -{far}).any() else x
x = x * 2 if (x.abs() < {far}).all() else x
x = x / x.abs().max().clamp(min={far})
x = x - x.mean(0) * (x.mean(0).abs() > {far})
x = x + F.relu(x.roll(1, 0) - {far})
x = x + (x > {far}).sum()
x = x + F.relu(x[0] - {far})
x = x / max(len(x) - 5, 1)
x = x + (torch.arange(len(x)) > 5)[:, None, None]
x = x + F.relu(x.cumsum(0) - x - 2 * {far})
x = x * (torch.arange(4) >= (x > {far}).sum(2).max())
x = x.masked_fill(x >= x.flatten().topk(2).values[-1].clamp(min={far}), 0)
x = x + (x.flatten(1) @ x.flatten(1).T > 12 * {far} ** 2).sum(1)[:, None, None]
x = x - x.mean(0) + 0 * torch.rand_like(x)
x = x + 1e-9 * torch.randn_like(x) + F.relu(x.amax(0) - {far})
""".strip().splitlines()


def options(seed):
    return {"dynamic_batch": True}


def source(seed):
    r = random.Random(seed)
    steps = r.choices(WITHIN_ITEMS, k=r.randint(1, 3))
    if r.random() < 0.55:
        steps.insert(r.randrange(len(steps)), r.choice(ACROSS_ITEMS))
    filled = (x.format(axis=r.randint(1, 2), t=r.choice([-0.3, 0.1, 0.6]), far=r.choice([20, 30, 40])) for x in steps)
    return "\n    ".join(["def program(x):", *filled, "return x\n"])


def samples(seed):
    """The first is the export's example. Entries differ, since torch leaves the order of ties open."""
    g = torch.Generator().manual_seed(seed)
    return [((torch.randperm(12, generator=g).view(1, 3, 4) - 5.5) * scale / 4,) for scale in (1, 2, 1, 64, 1, -64, 1)]


def judged(path, build, seed):
    serving.assert_static(path)
    file, items, found = serving.LoadedFile(path), [x for (x,) in samples(seed)], []
    for batch in (items[:1], items[:3], items[2:4], items[3:1:-1], items[4:6], items[::2] * 2, items):
        want = build()(torch.cat(batch)).numpy()
        for place, (got, exact) in enumerate(file([[item.numpy()] for item in batch])):
            if exact:
                judge.assert_equal(got, [want[place : place + 1]])
            found.append("exact" if exact else "flagged")
    return found
