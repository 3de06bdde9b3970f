"""Programs of filters, branches and the operator families.

Each works on `a` and `b`, two lists of rows with 4 columns, and collects results in `out`.
Whatever decides a later step is computed without rounding, so any difference from eager is a fault.
"""

import random

import torch

PRELUDE = """
import math, torch, torchvision
from torch.nn import functional as F

g = torch.Generator().manual_seed(0)
weight, kernel = (torch.randint(-1, 2, shape, generator=g) / 2 for shape in ((4, 4), (4, 4, 2)))
"""
# The contract leaves NaN to the runtime's kernel in the first of these, and C leaves its cast to an integer open.
NO_NAN = ("pool", "layer_norm", "attention", "searchsorted", "unique", "long()")
ROWS = 9

FILTERS = [
    "a = a[a[:, {c}] > {t}]",
    "a = a[torch.where(a[:, {c}] < {t})[0]]",
    "a = a[(a > {t}).any(dim=1)]",
    "a = a[(a[:, {c}] > {t}).nonzero()[:, 0]]",
    "a = a.index_select(0, (a[:, {c}].abs() > 0.4).nonzero().flatten())",
    "b = b[b[:, {c}] > {t}]",
    "a = a.masked_select((a[:, {c}] > {t})[:, None]).view(-1, 4)",
    "a = a.T[:, a[:, {c}] > {t}].T",
    "a = a[torchvision.ops.nms(torch.cat([a[:, :2], a[:, :2] + 2], 1), a[:, {c}], 0.31)]",
    "a = a[torchvision.ops.nms(torch.cat([a[:, :2], a[:, :2] + 2], 1), a[:, 3], 0.47)[:{k}]]",
    "a = a[torch.unique_consecutive(a[:, {c}].sign(), return_counts=True)[1].cumsum(0) - 1]",
    "a = a.repeat_interleave((a[:, {c}] > {t}).long() + (a[:, 0] > 0), dim=0)",
    "a = torch.unique(a.round(), dim=0)",
]
POSITIONAL = [
    "a = a[{k}:]",
    "a = a[:{k}]",
    "a = a[-{k}:]",
    "a = a[:-{k}]",
    "a = a[{c}::2]",
    "a = a[len(a) // 2:]",
    "a = a[:len(b)]",
    "a = a[-len(b):-1]",
    "a = a.flip(0)",
    "a = a.roll({k}, 0)",
    "a = torch.cat([a, b])",
    "a = torch.cat([b[:2], x[:1], a])",
    "a, b = b, a",
    "a, b = torch.cat([b, a]).split([len(a), len(b)])",
    "a = a.T.reshape(-1, 4)",
    "a = torch.stack([a, -a]).flatten(0, 1)",
    "a = torch.stack([a, a.flip(1)], 1).reshape(-1, 4)",
    "a = a.repeat(2, 1)",
    "a = F.pad(a, (0, 0, {c}, {k}), value=0.5)",
    "a = a[a[:, {c}].argsort(stable=True, descending={flag})]",
    "a = a.sort(dim=0, descending={flag}).values",
    "a = a.topk(min({k}, len(a)), dim=0, largest={flag}).values",
    "a = a[a[:, {c}].sort(stable=True, descending=True).indices[:{k}]]",
    "a = a.gather(0, a.argsort(dim=0, stable=True))",
    "a = a.tril({c})",
    "a = a.chunk(2)[0]",
    "a = a.diff(dim=0)",
]
COMPUTING = [
    "a = a * 2 - b.sum(0)",
    "a = a.abs() - 1",
    "a = a.cumsum(0)",
    "a = a.cummax(0).values",
    "a = torch.where(a > {t}, a, -a.flip(1))",
    "a = a @ weight",
    "a = a + torch.arange(len(a))[:, None] / 4",
    "a = a - len(b) / 8",
    "a = a.clamp(-1, 1.5) + a.relu()",
    "a = (a @ b.T).sign() @ b",
    "a = a + b[:1]",
    "a = a[:min(len(a), len(b))] - b[:min(len(a), len(b))]",
    "a = F.conv1d(F.pad(a.T, (1, 1))[None], kernel, stride={s})[0].T",
    "a = F.max_pool1d(F.pad(a.T, (1, 1), value=-3.0), 2, {s}).T",
    "a = a.clone(); a[a[:, {c}] > {t}] = 0.25",
    "a = a.clone(); a[:, {c}] += a[:, 0]",
    "a = a.clone(); a[{k}:] *= -1",
    "a = a.clone(); m = a[:, {c}] > {t}; a[m] = a[m].flip(0) * 2",
    "a = a.clone(); a[a < {t}] -= 1",
    "a = x.index_add(0, (a[:, {c}] * 4).long() % 9, a)",
    "a = x.scatter_reduce(0, (a * 4).long() % 9, a, '{extreme}', include_self={flag})",
    "t = torch.zeros(12, 4); t[:min(len(a), 12)] = a[:12]; a = t",
]
RESULTS = [
    "a.sum(0)",
    "a.mean()",
    "a.{extreme}(0)",
    "a.argmax(0)",
    "a.argmin()",
    "a.max(dim=1).indices",
    "a.clamp(-1.25, 1.25).prod(0)",
    "a.var(0, unbiased=False)",
    "a.norm(dim=0)",
    "a.logsumexp(0)",
    "a.softmax(0)",
    "a.flatten().log_softmax(0)",
    "a.median(0).values",
    "(a > {t}).all(0)",
    "(a > {t}).nonzero()",
    "a[-1]",
    "a[{c}]",
    "a @ b.T",
    "a.T @ a",
    "(a[:, None] - b[None]).abs().sum(2).flatten()",
    "(a @ b.T)[a @ b.T > 0]",
    "F.layer_norm(a, (4,), eps=0.1)",
    "F.layer_norm(a.T, (len(a),), eps=0.1)",
    "F.normalize(a, dim=0)",
    "F.scaled_dot_product_attention(x[None], a[None].tanh(), a[None])",
    "F.avg_pool1d(a.T, 2, 1, 1, count_include_pad={flag})",
    "F.adaptive_avg_pool1d(a.T[None], {k})",
    "torch.unique(a.round(), return_inverse=True, return_counts=True)",
    "torch.searchsorted(a[:, 0].sort().values, x, right={flag})",
    "torch.bincount(a[:, {c}].long().clamp(0, 5))",
    "x.scatter_reduce(0, (a * 4).long() % 9, a, 'mean')",
    "torch.linspace(0, 1, len(a))",
    "torch.tensor([len(a), int((a > {t}).sum())])",
    "torch.tensor(float(a.sum()) / math.sqrt(len(a) + 1))",
    "(a * 8).long() // 3",
    "torch.cdist(a, b, p=1)",
    "torch.einsum('nc,mc->cn', a, b)",
    "a.cumsum(0).tanh().cumprod(0)",
]
CONDITIONS = [
    "len(a) == 0",
    "len(a) > {k}",
    "a.shape[0] < b.shape[0]",
    "a.numel()",
    "(a[:, {c}] > {t}).any()",
    "a.sum() > {t}",
    "a.sum().item() < b.sum().item()",
    "len(a) and a[0, {c}] > {t}",
    "int((b > 0).sum()) % 2",
]


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []

    def filled(self, choices):
        r = self.random
        values = {
            "c": r.randrange(4),
            "k": r.randint(1, 4),
            "s": r.randint(1, 2),
            "t": r.choice([-0.5, 0, 0.25, 1]),
        }
        return r.choice(choices).format(flag=r.random() < 0.5, extreme=r.choice(["amax", "amin"]), **values)

    def add(self, depth, line):
        self.lines.append("    " * depth + line)

    def block(self, depth, steps):
        for _ in range(steps):
            kind = self.random.random()
            if kind < 0.2 and depth < 3:
                self.branch(depth)
            elif kind > 0.85 and depth == 1:
                self.add(depth, f"out.append({self.filled(RESULTS)})")
            else:
                self.add(depth, self.filled(self.random.choice([FILTERS, POSITIONAL, COMPUTING])))

    def branch(self, depth):
        kind, condition = self.random.random(), self.filled(CONDITIONS)
        if kind < 0.1:
            self.add(depth, f"assert not ({condition}) or len(b) != 1")
        elif kind < 0.35 and depth == 1:
            self.add(depth, f"for _ in range({self.random.randint(2, 3)}):")
            self.add(depth + 1, f"if {condition}:")
            self.add(depth + 2, self.random.choice(["break", "continue"]))
            self.add(depth + 1, self.filled(self.random.choice([FILTERS[:6], POSITIONAL[:10], COMPUTING[:5]])))
        else:
            self.add(depth, f"if {condition}:")
            self.block(depth + 1, 1)
            if kind > 0.6:
                self.add(depth, "else:")
                self.block(depth + 1, 1)


def source(seed):
    writer = Writer(seed)
    writer.add(0, "def program(x, keep, other):")
    writer.add(1, "a, b, out = x[keep], x.flip(1)[other], []")
    writer.block(1, writer.random.randint(1, 5))
    writer.add(1, f"return out, a, {writer.filled(RESULTS)}")
    return "\n".join(writer.lines) + "\n"


def samples(seed):
    """Inputs that keep some rows, all, one and none. Values are eighths, so that sums are exact."""
    g = torch.Generator().manual_seed(seed)
    counts = [(5, 4), (ROWS, ROWS), (1, 3), (0, 2), (3, 0), (1, 1), (0, 0), (7, 1), (2, 6)]
    found = [
        (torch.randint(-16, 17, (ROWS, 4), generator=g) / 8, *(torch.randperm(ROWS, generator=g) < n for n in pair))
        for pair in counts
    ]
    if not any(word in source(seed) for word in NO_NAN):
        for x, *masks in found[:3]:
            found.append((x.where(torch.rand(x.shape, generator=g) > 0.1, torch.nan), *masks))
    return found
