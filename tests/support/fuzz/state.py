"""Programs whose branches set Python state that later code reads, often under another branch.

`c` decides the branches, and the samples have every combination of its signs. `x` collects the result.
"""

import itertools
import random

import torch

SIDES = 4

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, itertools, math, operator, types
import numpy as np, torch
from torch import nn

TABLE, GLOBAL, SETTINGS = torch.arange(24.0).view(4, 6) / 8, None, {"gain": 1.0}
BUFFER, ARRAY, CONTEXT = torch.zeros(6), np.ones(6, np.float32), contextvars.ContextVar("gain", default=1.0)
LAYERS = [nn.Linear(6, 6) for _ in range(3)]
for place, layer in enumerate(LAYERS):
    layer.weight.data, layer.bias.data = torch.eye(6).roll(place, 0) / 2, torch.full((6,), place / 4)
other_module = types.ModuleType("other_module")
other_module.gain = 1.0

class Box:
    gain = 1.0
    def __init__(self, value=1.0):
        self.value = value
    def scaled(self, x):
        return x * self.value

class Slotted:
    __slots__ = ("left", "right")

@dataclasses.dataclass
class Record:
    value: object = 1.0

Mode, Pair, SHARED = enum.Enum("Mode", "A B C"), collections.namedtuple("Pair", "left right"), Box()

def read_global(x):
    return x if GLOBAL is None else x + GLOBAL

def make_counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step

def gains(first, second):
    yield first
    yield from (second, 1.5, 0.5)
    while True:
        yield 1.25

def gated(flag, x):
    if flag > 0:
        return x + 0.5
    return x.flip(0)

@contextlib.contextmanager
def with_gain(gain):
    before, SETTINGS["gain"] = SETTINGS["gain"], gain
    try:
        yield
    finally:
        SETTINGS["gain"] = before
"""

# For each kind of state: how it starts, the ways to set it, and the ways to read it into x.
STATE = [
    (
        "f = torch.sin",
        "f = torch.cos | f = torch.relu | f = torch.Tensor.neg | f = operator.neg | f = LAYERS[{i}] | f = x.add | "
        "f = functools.partial(torch.add, other={g}) | f = lambda t: t * {g} | f = lambda t, k={g}: t + k | "
        "f = Box({g}).scaled | f = operator.methodcaller('roll', {i}) | f = TABLE[{i}].mul | f = nn.LeakyReLU({g})",
        "x = f(x)",
    ),
    (
        "g = 1",
        "g = {g} | g = {i} | g = True | g = g + 1 | g = -0.0 | g = np.float32({g})",
        "x = x * g | x = x + isinstance(g, int)",
    ),
    (
        "row = TABLE[0]",
        "row = TABLE[{i}] | row = TABLE.T[:, {i}] | row = LAYERS[{i}].weight[1] | row = x | row = row * 2",
        "x = x + row",
    ),
    (
        "o = types.SimpleNamespace()",
        "o.left = {g} | o.right = {g} | o = Box({g}) | o = copy.copy(o)",
        "x = x * getattr(o, 'left', 1) + getattr(o, 'right', 0)",
    ),
    (
        "s = Slotted()",
        "s.left = {g} | s.right = {g} | s.left = x * 2",
        "x = x * getattr(s, 'left', 1) + getattr(s, 'right', 0)",
    ),
    (
        "r = Record()",
        "r.value = {g} | r = Record(x) | r = dataclasses.replace(r, value=x.sin()) | r.value += 1",
        "x = x + r.value",
    ),
    ("", "GLOBAL = x * {g} | GLOBAL = TABLE[{i}] | GLOBAL = {g} | GLOBAL = None", "x = read_global(x)"),
    ("", "SETTINGS['gain'] = {g} | SETTINGS.update(gain=x) | SETTINGS['gain'] *= 2", "x = x * SETTINGS['gain']"),
    (
        "",
        "Box.gain = {g} | type(SHARED).gain += 1 | setattr(Box, 'gain', x)",
        "x = x * Box().gain | x = x * SHARED.gain",
    ),
    ("", "SHARED.value = {g} | SHARED.value = x.cos() | vars(SHARED)['value'] = {g}", "x = SHARED.scaled(x)"),
    ("", "other_module.gain = {g} | other_module.gain += 1", "x = x * other_module.gain"),
    (
        "",
        "BUFFER.add_({g}) | BUFFER[{i}] = x[0] | BUFFER.copy_(x) | BUFFER.data = x * {g} | BUFFER[1:].fill_({g})",
        "x = x + BUFFER",
    ),
    ("", "ARRAY[{i}] = {g} | ARRAY.fill({g})", "x = x * torch.tensor(ARRAY) | x = x + float(ARRAY.sum())"),
    ("", "CONTEXT.set({g})", "x = x * CONTEXT.get()"),
    (
        "",
        "LAYERS.reverse() | LAYERS[0], LAYERS[{i}] = LAYERS[{i}], LAYERS[0] | LAYERS[0].bias.add_({g})",
        "x = LAYERS[0](x)",
    ),
    (
        "items = [x]",
        "items.append(x * {g}) | items.insert(0, TABLE[{i}]) | items.reverse() | items = items * 2 | items[0] = -x",
        "x = x + items[0] | x = torch.stack(items).sum(0) | x = x * len(items)",
    ),
    (
        "first = []; second = []",
        "second = first | second = list(first) | first.append({g})",
        "first.append(1); x = x * len(second)",
    ),
    (
        "d = dict(a=1.0, b=2.0)",
        "d['a'] = d.pop('a') | d['c'] = {g} | d = dict(b=1.0, a=2.0) | d['b'] = x",
        "x = x * next(iter(d.values())) + d['a']",
    ),
    (
        "q = collections.deque([1.0], 2)",
        "q.append({g}) | q.rotate() | q = collections.deque(q, 3)",
        "q.append(1); x = x * sum(q)",
    ),
    ("seen = set()", "seen.add({i}) | seen.discard({i})", "x = x + (1 in seen) + 2 * len(seen)"),
    ("mode = Mode.A", "mode = Mode.B | mode = Mode.C", "x = x * mode.value | x = -x if mode is Mode.B else x"),
    (
        "p = Pair(x, 1)",
        "p = p._replace(right={g}) | p = Pair(*p[::-1]) | p = Pair(x * 2, 1)",
        "x = x + p.left * 2 + p.right",
    ),
    ("step = make_counter()", "step() | step = make_counter()", "x = x * step()"),
    (
        "it = gains(1.0, 2.0)",
        "next(it) | it = gains({g}, x) | it = itertools.repeat({g}) | it = itertools.count({i}) | "
        "it = map(abs, it) | it = itertools.cycle([{g}, 1])",
        "x = x * next(it)",
    ),
    (
        "pairs = enumerate(TABLE.repeat(9, 1))",
        "next(pairs) | pairs = zip(range({i}, 99), itertools.repeat(x))",
        "k, t = next(pairs); x = x * k + t",
    ),
    (
        "total = torch.zeros(6); alias = total.clone()",
        "alias = total | alias = total[:] | alias = total.clone() | alias = total.flip(0) | total += {g} | alias = x",
        "alias += x; x = x + total | total[{i}] = 2; x = x + alias",
    ),
    (
        "y = x * 1; part = y[:3]",
        "part = y[3:] | part = y[::2] | part = y[:3].clone() | y = y + 1 | part = y.view(2, 3)[1] | y.mul_({g})",
        "part.add_(1); x = x + y | y[0] = 3; x = x + part.repeat(2)",
    ),
    (
        "m = x.view(2, 3) * 1",
        "m = m.T.contiguous().T | m = m.contiguous() | m = m.T.masked_fill(m.T < 0, 0).T | m = (m.T * 2).T | "
        "m = m.T.cumsum(0).T",
        "m.flatten().add_(1); x = x + m.reshape(6) | x = x + m.is_contiguous()",
    ),
    (
        "kept = x[x > 0.0137]",
        "kept = kept[1:] | kept = x[x < {t}] | kept = torch.cat([kept, kept * 2])[:7] | kept = x[:{i}] | "
        "kept = kept * {g}",
        "x = x + kept.sum() | x = x * len(kept) | x = x + (kept.max() if len(kept) else 0) | x = x + sum(kept[:2])",
    ),
    (
        "n = int((x > 0.0137).sum())",
        "n = n + 1 | n = {i} | n = min(n, 2) | n = max(n, 1.5) | n = n > 2 | n = int(x.abs().argsort(stable=True)[0])",
        "x = x * n | x = x + (type(n) is int) | x = x + (n is True) | x = x + len(str(n)) | "
        "x = x + {{1: 2, 2: 5}}.get(n, 0)",
    ),
    (
        "flag = (x[0] > {t}).item()",
        "flag = not flag | flag = True | flag = (c[{i}] > 0).item() | flag = None",
        "x = x + (flag is False) | x = x * 2 if flag else x | x = x + (f'{{flag}}' == 'True')",
    ),
    (
        "big = ids",
        "big = big * big | big = big // 3 | big = -big | big = big.flip(0) | big = big.cumsum(0) | "
        "big = big << {i} | big = big ** 3",
        "x = x + big.sum() % 7 | x = x + big.prod() % 5 | x = x + big.max() % 11 | x = x + big.argmin() | "
        "x = x + big.sort().values % 3 | x = x + (big >> 60) | x = x + (big > 0) | x = x + big.clamp(min=5) % 9",
    ),
    (
        "odd = extremes",
        "odd = odd * x | odd = odd.roll(1) | odd = -odd | odd = odd.relu() | odd = odd.clamp(max=1) | "
        "odd = odd.cummax(0).values",
        "x = x + odd.isnan() | x = x + odd.argmax() | x = x + odd.nan_to_num(1, 2, 3).clamp(-4, 4) | "
        "x = x + (odd > 0) | "
        "x = x + odd.max().isfinite() | x = x + odd.argsort(stable=True)",
    ),
]
STEPS = ["x = x + {g}", "x = x.roll(1)", "x = x * 0.5", "x = gated(c[{s}], x)", "x = x.clamp(-9, 9)"]
CONDITIONS = [
    *["c[{s}] > 0"] * 6,
    "c[{s}].item() < 0",
    "not (c[{s}] > 0).any()",
    "c[{s}] > 0 and c[{u}] < 0",
    "c[{s}] < 0 or c[{u}] < 0",
    "x.sum() > {t}",
    "len(c[c > 0]) > {i}",
    "any(v > 0 for v in c[:2])",
]
EXPRESSIONS = [
    "x = x * {g} + (x if {when} else 1) * gated(c[{u}], x)",
    "x = torch.stack([x * place if flag > 0 else -x for place, flag in enumerate(c[:3])]).sum(0)",
    "x = x * functools.reduce(operator.add, ({g} if flag > 0 else 1 for flag in c[:2]))",
    "x = x + max(map(lambda flag: {g} if flag > 0 else 0, c[1:3]))",
    "x = sum({{place: x for place in range(2) if c[place] > 0}}.values(), x)",
]


class _Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.state = self.random.sample(STATE, self.random.randint(1, 3))

    def filled(self, choices, **given):
        r = self.random
        values = {"s": r.randrange(SIDES), "u": r.randrange(SIDES), "i": r.randrange(3)}
        values |= {"g": r.choice([0.5, 2.0, -1.0, 1.5]), "t": r.choice([-0.7137, 0.3137, 1.1137])}
        return r.choice(choices.split(" | ") if isinstance(choices, str) else choices).format(**values, **given)

    def add(self, depth, line):
        self.lines.append("    " * depth + line)

    def setter(self, depth):
        self.add(depth, self.filled(self.random.choice(self.state)[1]))

    def reader(self, depth):
        self.add(depth, self.filled(self.random.choice(self.state)[2]))

    def statement(self, depth):
        kind = self.random.random()
        if kind < 0.25 and depth < 3:
            self.branch(depth, self.statement)
        elif kind < 0.33:
            self.add(depth, self.filled(STEPS))
        elif kind < 0.38:
            self.add(depth, self.filled(EXPRESSIONS, when=self.filled(CONDITIONS)))
        else:
            self.random.choice([self.setter, self.reader])(depth)

    def branch(self, depth, body):
        kind, condition = self.random.random(), self.filled(CONDITIONS)
        if kind < 0.08:
            self.add(depth, f"if {condition}:")
            body(depth + 1)
            self.add(depth + 1, "return x")
        elif kind < 0.2:
            self.add(depth, self.filled(["for turn in range(2):", "for turn, _ in zip(range(2), gains(1, 2)):"]))
            self.add(depth + 1, self.filled(["if c[turn] > 0:", "if c[turn + 2] < 0:"]))
            self.add(depth + 2, self.random.choice(["break", "continue"]))
            body(depth + 1)
        elif kind < 0.28:
            self.add(depth, "try:")
            self.add(depth + 1, f"if {condition}:")
            self.add(depth + 2, self.filled(["raise KeyError({i})", "[][{i}]"]))
            self.add(depth, "except LookupError:")
            body(depth + 1)
            self.add(depth, "finally:")
            self.statement(depth + 1)
        elif kind < 0.34:
            self.add(depth, self.filled(["with with_gain({g} if {when} else 1.0):"], when=condition))
            self.branch(depth + 1, body)
        elif kind < 0.4:
            self.add(depth, self.filled(["for gain in gains(1.0, {g} if {when} else 3.0):"], when=condition))
            self.add(depth + 1, self.filled(["if gain != 1.0 or c[{s}] > 0:"]))
            self.add(depth + 2, "x = x * gain")
            self.add(depth + 2, "break")
            body(depth + 1)
        else:
            self.add(depth, f"if {condition}:")
            body(depth + 1)
            if kind > 0.7:
                self.add(depth, "else:")
                body(depth + 1)


def source(seed):
    writer = _Writer(seed)
    writer.add(0, "def program(x, c, ids, extremes):")
    writer.add(1, "global GLOBAL")
    for start, _, _ in writer.state:
        if start:
            writer.add(1, writer.filled([start]))
    for body in (writer.setter, writer.statement, writer.reader):
        for _ in range(writer.random.randint(body != writer.statement, 2)):
            writer.branch(1, body) if body != writer.statement else body(1)
    writer.add(1, "return x")
    return "\n".join(writer.lines) + "\n"


def samples(seed):
    """Every combination of sides, in an order of the seed's own. The export sees only the first."""
    g, signs = torch.Generator().manual_seed(seed), list(itertools.product([1.0, -1.0], repeat=SIDES))
    random.Random(seed).shuffle(signs)
    ids = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, -(2**31) - 1, 2**24 + 1, 3, -1, 0])
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -1e-30, 0.0, 1.0, -2.0])
    return [
        (
            torch.randint(-16, 17, (6,), generator=g) / 8,
            torch.tensor(sides),
            *(values[torch.randperm(8, generator=g)[:6]] for values in (ids, extremes)),
        )
        for sides in signs
    ]
