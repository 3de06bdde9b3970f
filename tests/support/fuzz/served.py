"""Programs on inputs whose sizes vary, in batches, and with state. They have the steps of `rows` and these."""

import random

import torch
from support import serving
from support.fuzz import rows

PRELUDE = f"""{rows.PRELUDE}
import collections

square, cell = torch.randint(-2, 3, (2, 1, 3, 3), generator=g) / 2, torch.nn.GRU(4, 2)
for part in cell.parameters():
    part.data = torch.randint(-2, 3, part.shape, generator=g) / 4
"""
MOST_ROWS = {"n": 9, "m": 6}

# Each has how it starts, and then statements that read it, change it, or both.
STATES = [
    ("self.register_buffer('total', torch.zeros(4))", "self.total += a.sum(0)", "a = a + self.total / 4"),
    ("self.mean = torch.ones(4)", "self.mean = self.mean / 2 + b[:1].sum(0)", "a = a - self.mean"),
    ("self.calls = 0", "self.calls += 1", "a = a[self.calls % 3:]", "a = a * 2 if self.calls % 2 else a"),
    ("self.seen = 0", "self.seen += len(a)", "a = a + self.seen / 8", "b = b[:self.seen]"),
    ("self.cache = torch.zeros(0, 4)", "self.cache = torch.cat([self.cache, a[:{k}]])", "b = self.cache"),
    ("self.tail = torch.ones(2, 4)", "self.tail = torch.cat([self.tail, a])[-{k}:]", "a = torch.cat([self.tail, a])"),
    ("self.last = None", "self.last = a[:{k}].clone()", "b = b if self.last is None else self.last"),
    ("self.tracks = torch.zeros(0, 4)", "self.tracks = b[b[:, {c}] > {t}]", "a = torch.cat([a, self.tracks + 1])"),
    (
        "self.ring, self.at = torch.zeros(3, 4), 0",
        "self.ring[self.at] = a.sum(0); self.at = (self.at + 1) % 3",
        "b = self.ring.clone()",
    ),
    (
        "self.window = collections.deque(maxlen=2)",
        "self.window.append(a.sum(0).clamp(-8, 8))",
        "a = a + sum(self.window, torch.zeros(4))",
    ),
    ("self.is_on = False", "self.is_on = not self.is_on", "a = -a if self.is_on else a"),
    ("self.table = dict(best=torch.zeros(()))", "self.table['best'] = b.sum()", "a = a[a[:, 0] < self.table['best']]"),
]
ON_IMAGES = [
    "F.conv2d(image, square, padding={c}, stride={s})",
    "F.conv2d(F.pad(image, (1, 1, 1, 1), mode='replicate'), square).mean((2, 3))",
    "F.pad(image, (1, 0, 0, 1), mode='reflect')",
    "F.conv_transpose2d(image, square[:1], stride={s})",
    "F.max_pool2d(image, 2, {s}, ceil_mode={flag})",
    "F.avg_pool2d(image, 3, {s}, 1, count_include_pad={flag})",
    "F.adaptive_avg_pool2d(image, {k})",
    "F.interpolate(image, scale_factor=2)",
    "F.interpolate(image, size=({k}, 5), mode='bilinear', align_corners={flag})",
    "F.interpolate(x[None, None], size=image.shape[-2:], mode='bilinear')",
    "F.group_norm(image, 1, eps=0.5)",
    "F.grid_sample(image, x.view(1, 9, 2, 2) / 2, align_corners={flag})",
    "image.flatten(2).softmax(-1)",
    "cell(a.tanh())",
]


def options(seed):
    r = random.Random(f"serving {seed}")
    kinds = r.choice(["a", "a", "b", "s", "ab", "as", "bs", "abs"])
    found = {"dynamic_batch": "b" in kinds, "stateful": "s" in kinds, "capacity": {"*": 64}}
    if "a" in kinds:
        found["dynamic_axes"] = {"first": {1: "n"}, "second": {1: "m"}}
        found["capacity"] |= MOST_ROWS | ({"n": (5, 9)} if r.random() < 0.15 else {})
    if r.random() < 0.1:
        found["capacity"]["*"] = (4, 64)
    return found


class _Writer(rows.Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.states = self.random.sample(STATES, self.random.randint(1, 2)) if options(seed)["stateful"] else []

    def block(self, depth, steps):
        for _ in range(steps):
            if self.states and self.random.random() < 0.3:
                self.add(depth, self.filled(self.random.choice(self.states)[1:]))
            else:
                super().block(depth, 1)


def source(seed):
    writer = _Writer(seed)
    r = writer.random
    writer.add(0, "def step(self, first, second, table):")
    writer.add(1, "a, b, x, out = first[0], second[0], table[0], []")
    uses = [writer.filled([statement]) for state in writer.states for statement in state[1:]]
    r.shuffle(uses)
    writer.block(1, r.randint(0, 2))
    for statement in uses:
        if statement.startswith("self") and r.random() < 0.25:
            writer.add(1, f"if {writer.filled(rows.CONDITIONS)}:")
            statement = f"    {statement}"
        writer.add(1, statement)
    writer.block(1, r.randint(0, 2))
    if r.random() < 0.35:
        writer.add(1, "image = (a[:9] @ b[:9].T)[None, None]")
        writer.add(1, f"out.append({writer.filled(ON_IMAGES)})")
    writer.add(1, f"return out, a, b, {writer.filled(rows.RESULTS)}")
    writer.add(0, "class Program(torch.nn.Module):")
    writer.add(1, "forward = step")
    writer.add(1, "def __init__(self):")
    for line in ("super().__init__()", *(state[0] for state in writer.states)):
        writer.add(2, line)
    writer.add(0, "program = Program().eval()")
    return "\n".join(writer.lines) + "\n"


def samples(seed):
    g = torch.Generator().manual_seed(seed)
    sizes = [(5, 4), (9, 6), (1, 3), (4, 4), (2, 6), (7, 1), (0, 2), (3, 0), (1, 1), (0, 0)]
    sizes = sizes if "dynamic_axes" in options(seed) else sizes[:1] * len(sizes)
    return [tuple(torch.randint(-16, 17, (1, n, 4), generator=g) / 8 for n in (*pair, rows.ROWS)) for pair in sizes]


def _steps(seed):
    """Every sample alone, and then in batches of three."""
    inputs = samples(seed)
    batches = [inputs[at : at + 3] for at in (0, 3, 1, 7)] if options(seed)["dynamic_batch"] else []
    return [*([sample] for sample in inputs), *batches]


def judged(path, build, seed):
    serving.assert_static(path)
    files = serving.RawFile(path), serving.LoadedFile(path)
    return [word for file in files for word in serving.outcomes(file, build, _steps(seed))]
