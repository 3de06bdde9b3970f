"""Programs that mix NumPy and torch, with aliases between the two, writes, branches and loops.

All values are multiples of 1/4 and stay small, so that no decision rests on rounding.
"""

import random

import torch

PRELUDE = """
import numpy as np
import torch
from numpy import asarray

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4) / 4
"""

# `{a}` and `{b}` are arrays and `{t}` is a tensor, all of 6 by 4. `{i}` is a row, `{c}` a column, `{s}` a number.
ALIASES = """
{t}.numpy(); np.asarray({t}); asarray({a}); {a}[:]; {a}[::-1]; {a}[:, ::-1]; {a}.T.T; {a}.reshape(6, 4); {a}.view()
{a}.ravel().reshape(6, 4); np.ascontiguousarray({a}); np.flip({a}); {a}[None].squeeze(0)
{a}.astype({a}.dtype, copy=False); {a}.reshape(4, 6).T; np.array({a}, copy=None); {t}.detach().cpu().numpy(); {a}
"""
COPIES = """
{a}.copy(); np.array({t}.numpy()); {a} + {b}; {a} - {s}; np.maximum({a}, {b}); np.where({a} > {s}, {a}, {b}); -{a}
{a}.clip(-1, 2); np.sort({a}, axis=0); {a}[{a}[:, {c}].argsort(kind="stable")]; np.roll({a}, 1, 0)
np.zeros((6, 4), np.float32); np.ones_like({a}); TABLE.copy(); TABLE - {a}; {a}.astype(np.float64); np.floor({a})
({a} * 4).astype(np.int32).astype("f4"); np.concatenate([{a}[3:], {b}[:3]]); np.stack([{a}[{i}]] * 6); {a} - {a}.max(0)
np.cumsum({a}.clip(-1, 1), 1); np.full((6, 4), {s}, np.float32); np.array([{a}[k] for k in range(6)]); np.round({a})
{a} % 2; np.abs({a}); TABLE[({a}[:, 0] > 0).astype(int)]
"""
TENSORS = """
torch.from_numpy(np.ascontiguousarray({a})); torch.tensor({a}.copy()); torch.as_tensor({a}.copy()); {t}.clone()
{t} + 1; {t}.flip(0); {t}[:]; {t}.relu(); torch.zeros(6, 4); {t} - {s}; {t} + {a}; np.abs({t})
torch.from_numpy({a} + 0)
"""
NUMBERS = """
{a}[{i}, {c}]; {a}.max(); {a}[:, {c}].min(); float({a}[{i}, {c}]); ({a} > 0).sum(); np.float32({t}[{i}, {c}].item())
int({a}[{i}, {c}]); len({a}[{a}[:, {c}] > 0]); np.count_nonzero({a}[{i}] > 1); {a}[{i}].sum().clip(-4, 4)
np.median({a}[{i}])
"""
ROWS = """
{a}[:, {c}].argmax(); int({a}[:, {c}].argmin()); {t}[:, {c}].argmax().item(); ({a}[:5, {c}] > 0).sum(); 0; 3; -1
"""
WRITES = """
{a}[{i}] = {s}; {a}[{i}, {c}] = {s}; {a}[{a} > {s}] = 0; {a}[:, {c}] = {b}[:, 0]; {a} += 1; {a} -= {b}
{a}[1:] = {a}[:-1]; {a}[{i}] += {b}[0]; {a}[{b}[:, {c}] > 0] = {s}; {a}[:{i}] = -1; np.minimum({a}, 1, out={a})
{a}[[0, 2]] = {b}[[1, 3]]; {a}.sort(axis=0); {a}[{b} < 0] -= 1; {t}[{i}] = 1; {t}.add_(0.5); {t}[{t} < 0] = 0
{t}.clamp_(max=2); {t}[{a}[:, {c}] > 0] = 2; {a}[::-2, {c}] = {s}; {a}.T[{c}] = 0.25; {a}[...] = {t}.numpy()
{a}[np.where({b}[:, {c}] > 0)[0], {c}] = 3
"""
TESTS = """
{s} > 0.5; {a}[{i}, {c}] < 0; ({a}[{i}] > 1).any(); np.all({a}[:, {c}] > -2); {t}[{i}].sum() > 0; {a}[{a} > 2].size
isinstance({a}, np.ndarray) and {s} <= 1; len(np.flatnonzero({a}[:, {c}] > 0)) > 2
"""
RESULTS = """
{a}; {t}; {a}[{a}[:, {c}] > {s}]; np.unique({a}); np.nonzero({a} > 0)[1]; np.array([{s}, 1.0])
{t}[np.argsort({a}[:, 0], kind="stable")]; np.vstack([{a}[{b}[:, 0] > 0], {b}[:1]]); {a}[{i}:]
np.delete({a}, {i}, axis=0); torch.from_numpy({a}[{a} < 0])
"""
COLLECTING = """
kept = []
for row in {a}:
    if row[{c}] > 0:
        kept.append(row.copy())
results.append(np.array(kept, float).reshape(-1, 4))

kept = []
for k in np.flatnonzero({a}[:, {c}] > 0):
    kept.append(k)
results.append({b}[kept])

left = np.arange(6)[{a}[:, {c}] > 0]
while left.size:
    {b}[left[0]] += 1
    left = left[1:][{a}[left[1:], 0] > -1]

seen = np.zeros(6, bool)
for k in range(4):
    if not seen[k] and {a}[k, {c}] > 0:
        seen[k + 1] = True
results.append(seen)
""".strip().split("\n\n")


def _options(text):
    return [option.strip() for option in text.strip().replace("\n", ";").split(";") if option.strip()]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = {"a": ["a0", "a1"], "t": ["x", "y"], "s": ["0.5", "1", "-0.25"], "i": ["1", "4"]}

    def filled(self, template):
        pick = self.random.choice
        return template.format(
            **{kind: pick(names) for kind, names in self.names.items()}, b=pick(self.names["a"]), c=pick("0123")
        )

    def one_of(self, text):
        return self.filled(self.random.choice(_options(text)))

    def statement(self, depth):
        kind = self.random.choices("atsiwbfc", (6, 2, 2, 1, 6, 2 * (depth < 2), depth < 1, 0.6 * (depth < 1)))[0]
        if kind == "w":
            return [self.one_of(WRITES)]
        if kind == "c":
            return self.filled(self.random.choice(COLLECTING)).splitlines()
        if kind == "b":
            lines = [f"if {self.one_of(TESTS)}:", *self.block(depth)]
            return [*lines, "else:", *self.block(depth)] if self.random.random() < 0.4 else lines
        if kind == "f":
            return [
                self.filled(self.random.choice(["for _ in range(2):", "for _ in {a}[:2][{a}[:2, {c}] > 0]:"])),
                *self.block(1),
            ]
        value = self.one_of({"a": self.random.choice([ALIASES, COPIES]), "t": TENSORS, "s": NUMBERS, "i": ROWS}[kind])
        variables = [name for name in self.names[kind] if name.isidentifier()]
        if depth or (variables and self.random.random() < 0.3):  # a new name would not be bound on every path
            return [f"{self.random.choice(variables)} = {value}" if variables else self.one_of(WRITES)]
        self.names[kind].append(name := f"{kind}{len(self.names[kind])}")
        return [f"{name} = {value}"]

    def block(self, depth):
        return [f"    {line}" for _ in range(self.random.randint(1, 2)) for line in self.statement(depth + 1)]


def source(seed):
    writer = _Writer(seed)
    lines = ["x, y, results = x.clone(), y.clone(), []", "a0, a1 = x.numpy(), y.numpy().copy()"]
    lines += [line for _ in range(writer.random.randint(3, 10)) for line in writer.statement(0)]
    returned = ", ".join([*writer.names["a"][-2:], "x", writer.one_of(RESULTS), writer.one_of(RESULTS)])
    lines.append(f"return [np.asarray(part, float) for part in (*results, {returned})]")  # one dtype on all paths
    return "def program(x, y):\n" + "".join(f"    {line}\n" for line in lines)


def samples(seed):
    generator = torch.Generator().manual_seed(seed)

    def grid(shift):
        return torch.randint(-10, 11, (6, 4), generator=generator) / 4 + shift

    return [(grid(shift), grid(-shift)) for shift in (0, 0, 0, 0, 1, -1, 4, -4)]
