"""Programs that leave state for their next call, and reach it under other names or through iterators."""

import random

import torch
from support import serving

PRELUDE = """
import collections, functools, itertools, operator, types
import torch
from torch import nn

class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

def counting():
    yield from itertools.count(1)

def closed_over(value):
    return lambda: value

def by_default(value):
    return lambda given=value: given

REGISTRY = {}
"""

# Each has how it starts, the ways to change it, and the ways to read it into x. `{it}` is any of its names.
STORES = [
    (
        "collections.deque(maxlen={n})",
        "{it}.append(x) | {it}.appendleft(x * {g}) | {it}.extend([x])",
        "x = x + sum({it}, torch.zeros(4)) / 4 | x = x * (1 + len({it})) | x = x - {it}[0] if {it} else x",
    ),
    (
        "[]",
        "{it}.append(x); del {it}[:-{n}] | {it}[:] = [x * {g}] | {it}.append(x)",
        "x = x + {it}[-1] / 2 if {it} else x | x = x * min(1 + len({it}), 3)",
    ),
    ("[0]", "{it}[0] += 1 | {it}[0] = ({it}[0] + 1) % 3", "x = x + {it}[0] / 4 | x = -x if {it}[0] % 2 else x"),
    (
        "{{}}",
        "{it}['last'] = x | {it}.update(last=x * {g}) | {it}.setdefault('last', x)",
        "x = x + {it}.get('last', 1) | x = x * 2 if 'last' in {it} else x",
    ),
    ("set()", "{it}.add({n}) | {it}.symmetric_difference_update([1])", "x = x + len({it}) | x = x + (1 in {it})"),
    (
        "torch.zeros(4)",
        "{it}.add_(x / 4) | {it}.copy_(x) | {it}[{n}] = x[0] | {it}.data = x * {g}",
        "x = x + {it} / 2 | x = torch.maximum(x, {it})",
    ),
    (
        "types.SimpleNamespace(last=None)",
        "{it}.last = x | {it}.last = None | setattr({it}, 'last', x * {g})",
        "x = x if {it}.last is None else x - {it}.last",
    ),
]
ITERATORS = [
    (start, "next({it})", "x = x * next({it}) | x = x + next(iter({it}))")
    for start in (
        "itertools.count(1)",
        "itertools.cycle([1, -1, 2])",
        "iter(range(1, 99))",
        "counting()",
        "(n + 1 for n in range(99))",
        "map(abs, itertools.count(1))",
    )
]
# Each has what gives the state `{own}` another name, and that name.
ALIASES = [
    ("", "self.{own}"),
    ("self.{own}_holder = Holder(self.{own})", "self.{own}_holder.held"),
    ("self.{own}_getter = functools.partial(operator.getitem, [self.{own}], 0)", "self.{own}_getter()"),
    ("self.{own}_default = by_default(self.{own})", "self.{own}_default()"),
    ("self.{own}_closure = closed_over(self.{own})", "self.{own}_closure()"),
    ("self.{own}_pair = (self.{own}, 1)", "self.{own}_pair[0]"),
    ("REGISTRY['{own}_key'] = self.{own}", "REGISTRY['{own}_key']"),
    ("", "getattr(self, '{own}_'[:-1].lower())"),
    ("", "vars(self)['{own}_'[:-1].lower()]"),
]


def options(seed):
    return {"stateful": True} if seed % 4 < 2 else {}


def source(seed):
    r, setup, statements = random.Random(seed), [], []

    def drawn(ways, name):
        return r.choice(ways.split(" | ")).format(it=name, n=r.randint(1, 3), g=r.choice([0.5, -1.0, 2.0]))

    for own in ["first", "second"][: r.randint(1, 2)]:
        start, changes, reads = r.choice(ITERATORS if r.random() < 0.12 else STORES)
        aliases = [[part.format(own=own) for part in alias] for alias in r.sample(ALIASES, 2)]
        setup += [f"self.{own} = {drawn(start, '')}", *(line for line, _ in aliases if line)]
        statements.append(drawn(changes, aliases[0][1]))
        statements += [drawn(reads, aliases[1][1])] if r.random() < 0.8 else []  # else it is a log
    r.shuffle(statements)
    body = []
    for statement in statements:
        is_guarded = r.random() < 0.3
        body += [f"if c[{r.randrange(2)}] > 0:", f"    {statement}"] if is_guarded else [statement]
    return "\n".join(
        [
            "class Program(nn.Module):",
            "    def __init__(self):",
            *(f"        {line}" for line in ("super().__init__()", *setup)),
            "    def forward(self, x, c):",
            *(f"        {line}" for line in (*body, "return x")),
            "program = Program().eval()\n",
        ]
    )


def samples(seed):
    g = torch.Generator().manual_seed(seed)
    return [(torch.randint(-8, 9, (4,), generator=g) / 4, torch.randn(2, generator=g)) for _ in range(10)]


def judged(path, build, seed):
    serving.assert_static(path)
    return serving.outcomes(serving.RawFile(path), build, [[sample] for sample in samples(seed)])
