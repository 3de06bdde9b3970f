"""Random programs of loops and branches on data, with counters, lists, `break`, `continue` and aliases."""

import random

import torch

PRELUDE = """\
import types
import torch

WEIGHT = torch.arange(16.0).view(4, 4).sin()
KEPT = types.SimpleNamespace(count=0, stats={"hits": 0})


def first_above(values, least):
    for place, value in enumerate(values):
        if value > least:
            return place
    return -1


def doubled_if(row, least):
    return row * 2 if row[0] > least else None


def rising(values):
    for value in values:
        if value < -1:
            return
        yield value


"""
START = [
    "h, g, n, total, flag = x[0] * 1, x[1] * 1, 0, 0.0, False",
    "ids, rows, pieces, records, slots = [], [], [], [], [torch.zeros(0)] * 3",
    "notes, seen, marked, table = [], [], set(), {}",
    "box = types.SimpleNamespace(count=0, last=x[2, :2] * 1)",
    "KEPT.count, KEPT.stats['hits'], KEPT.ids = 0, 0, []",
]
# {i} is a whole number from 0 to 5, and {c} a threshold.
CONDITIONS = [
    *["x[{i}, {j}] > {c}"] * 8,
    "h[{j}] > {c}",
    "h.sum().item() < {c}",
    "(x[{i}] > 1).any()",
    "len(x[{i}][x[{i}] > {c}]) > 1",
    "not x[{i}][x[{i}] > 0.9].numel()",
    "x[{i}, 0] > 0 and x[{i}, 1] > {c}",
    "flag or x[{i}, {j}] > 0.5",
    "n > 1",
    "n % 2 == 0 and x[{i}, {j}] < {c}",
    "len(ids) < 2",
    "rows",
    "ids and ids[-1] > 2",
    "{j} not in ids and x[{i}, {j}] > {c}",
    "max(x[{i}, 0], x[{i}, 1]) > 0.5",
    "first_above(x[{i}], {c}) == 1",
    "doubled_if(x[{i}], {c}) is not None",
    "torch.equal(x[{i}, :2] > {c}, h[:2] > 0)",
]
STEPS = [
    *["n += 1", "ids.append({i})", "rows.append(x[{i}] * 2)", "h = h * 0.5 + x[{i}]"] * 3,
    "n += {j}",
    "n = max(n - 1, 0)",
    "total += 0.25",
    "total += x[{i}, {j}].item()",
    "flag = not flag",
    "flag = True",
    "box.count += 1",
    "KEPT.count += 1",
    "KEPT.stats['hits'] += {j}",
    "KEPT.ids.append({i})",
    "ids = ids + [{i}]",
    "marked.add({i}); n += {j} in marked",
    "marked.add(int(x[{i}, :2].argmax())); n += 1 in marked",
    "n += table.get(1, 2); table[int(x[{i}, :2].argmax())] = {j}",
    "n += 0 in table; table = {{int(x[{i}, :2].argmin()): {j}}}",
    "ids = ids[-2:]",
    "n += ids.pop(0) if ids else 2",
    "g = g + rows.pop() if rows else g",
    "records and records[-1].update(id={j})",
    "rows = [row for row in rows[:2] if row[{j}] > -1]",
    "rows = rows[:] + [h]",
    "box.last = x[{i}, :{j}] * 1",
    "h = (h @ WEIGHT).tanh()",
    "h = h + n",
    "g = g - len(ids)",
    "ids.append(int(x[{i}].argmax()))",
    "ids += [{j}, {i}]",
    "rows.append(h)",
    "rows.append(x[{i}])",
    "pieces.append(x[{i}][x[{i}] > {c}])",
    "pieces.append(h[:{j}] + 1)",
    "records.append({{'id': len(records) + 1, 'score': x[{i}, {j}].item(), 'kind': 'box'}})",
    "slots[{i} % 3] = x[{i}][x[{i}] > {c}]",
    "slots[{i} % 3] = h",
]
# These show what a merged value must not hide. Most programs have none, so that they stay merged.
PROBES = [
    "g = h",
    "h += 1",
    "g[{j}] = 3",
    "g = h[:]",
    "h.mul_(0.5)",
    "n += h is g",
    "n += any(row is h for row in rows)",
    "ids = ids[1:]",
    "ids.insert(0, {j})",
    "ids.reverse()",
    "marked.add({i}); n += sum(marked)",
    "n += ids.pop() if ids else 1",
    "n += {j} in ids",
    "rows and rows[0].add_(1)",
    "rows and rows[-1].neg_()",
    "slots[{j} % 3].mul_(2)",
    "records and records[0].update(id=7)",
    "other = ids; other.append(5)",
    "n += isinstance(ids, list) + (type(n) is int) + (flag is True)",
]
# A step of the loop that gives a tensor a second holder, and a write after the loop that both must see.
SHARING = [
    ("rows.append(h)", "h += 1"),
    ("rows.append(g)", "rows and rows[-1].neg_()"),
    ("slots[{i} % 3] = h", "h.mul_(0.5)"),
    ("slots[{i} % 3] = g", "slots[1].add_(2)"),
    ("g = h", "h[{j}] = 3"),
    ("g = h[:]", "g += 1"),
    ("notes.append({{'id': {i}, 'seen': seen}})", "seen.append(1); n += sum(len(note['seen']) for note in notes)"),
    ("notes.append([{i}, seen])", "notes and notes[0][1].append(2); n += len(seen)"),
]
RESULTS = [
    "torch.tensor(ids, dtype=torch.long)",
    "x[ids, 0] if ids else x[:0, 0]",
    "torch.tensor(sum(ids) + len(ids))",
    "torch.stack(rows) if rows else x[:0]",
    "torch.cat([*rows, g])",
    "torch.stack(rows, 1).sum(1) if len(rows) > 0 else g",
    "rows[-1] if rows else g",
    "torch.cat(pieces) if pieces else g[:0]",
    "pieces[0] if pieces else g",
    "torch.tensor([record['id'] * record['score'] for record in records] + [0.0])",
    "torch.tensor(len(records))",
    "torch.cat(slots)",
    "slots[1]",
    "box.last + box.count",
    "g * KEPT.count + KEPT.stats['hits'] + sum(KEPT.ids)",
    "g * total + flag",
    "g",
]


class _Writer:
    def __init__(self, seed):
        self._r, self._names = random.Random(f"loops {seed}"), 0
        self._steps = self._r.sample(STEPS, 5) + (self._r.sample(PROBES, 2) if self._r.random() < 0.4 else [])
        self._sharing = self._r.choice(SHARING) if self._r.random() < 0.25 else None
        if self._sharing:
            self._steps = [*self._steps[:2], *[self._sharing[0]] * 3]

    def _filled(self, text, index):
        r = self._r
        return text.format(i=index or r.randrange(6), j=r.randrange(4), c=r.choice([-0.5, 0, 0.3]))

    def step(self, index):
        return self._filled(self._r.choice(self._steps), index)

    def branch(self, index, in_loop):
        r, body = self._r, [self.step(index) for _ in range(self._r.randint(1, 2))]
        if in_loop and r.random() < 0.45:
            body = [*body[: r.randrange(2)], r.choice(["break", "break", "continue", "continue", "return RESULT"])]
        lines = [f"if {self._filled(r.choice(CONDITIONS), index)}:", *_indented(body)]
        return [*lines, "else:", f"    {self.step(index)}"] if r.random() < 0.3 else lines

    def loop(self, may_nest):
        r, self._names = self._r, self._names + 1
        i, turns = f"i{self._names}", r.randint(3, 6) if may_nest else 2
        row, column = r.randrange(6), r.randrange(4)
        heads = [
            *[[f"for {i} in range({turns}):"]] * 4,
            [f"for {i} in range(int((x[:{turns}, {column}] > 0).sum())):"],
            [f"for {i} in (x[:{turns}, {column}] > 0).nonzero()[:, 0].tolist():"],
            [f"for {i}, row in enumerate(x[:{turns}][x[:{turns}, {column}] > 0]):", "    h = h + row"],
            [f"for {i}, value in enumerate(rising(x[:{turns}, {column}])):", "    g = g + value"],
            [f"for {i}, row in zip(range(6), x[:{turns}][x[:{turns}, {column}] > 0]):", "    h = h + row"],
            [f"for {i} in filter(lambda place: x[place, {column}] > 0, range({turns})):"],
            [f"{i} = -1", f"while {i} < {turns - 1} and x[{i} + 1, {column}] > -1:", f"    {i} += 1"],
            [f"{i} = -1", "while True:", f"    {i} += 1", f"    if {i} == {turns} or x[{i}, {column}] > 1: break"],
        ]
        if may_nest and r.random() < 0.08:  # only the samples bound it
            start = [f"left, {i} = x[{row}].abs().sum(), {row}", "while left > 1:", "    left = left * 0.6"]
            return [*start, *_indented(self.branch(i, True) if r.random() < 0.3 else [self.step(i)])]
        body = []
        for _ in range(r.randint(1, 2) if may_nest else 1):
            kind = r.random()
            body += (
                self.loop(False) if may_nest and kind < 0.1 else self.branch(i, True) if kind < 0.8 else [self.step(i)]
            )
        otherwise = ["else:", f"    {self.step(None)}"] if r.random() < 0.15 else []
        return [*r.choice(heads), *_indented(body), *otherwise]

    def comprehension(self):
        return self._r.choice(
            [
                ["n += sum([1 if value > 0 else 2 for value in x[0]])"],
                ["ids += [place for place in range(4) if x[place, 1] > 0]"],
                ["rows += [row if row[0] > 0 else -row for row in x[:4]]"],
                ["n += sum(place for place in range(4) if x[place, 2] > 0)"],
                ["g = g + sum(row for row in x[:4] if row[1] > 0)"],
                ["ids.extend(place for place in range(4) if x[place, 3] > 0)"],
                ["ids += list(map(lambda row: first_above(row, 0.5) + 1, x[:2]))"],
                ["n += min(range(4), key=lambda place: x[place, 0])"],
            ]
        )

    def program(self):
        r, lines = self._r, list(START)
        lines += self.loop(True)
        for _ in range(r.randrange(2)):
            lines += r.choice([self.comprehension, lambda: self.loop(False), lambda: self.branch(None, False)])()
        if self._sharing:
            lines += ["if x[5, 0] > 0:", "    n += 1", self._filled(self._sharing[1], None)]
        used = "\n".join(lines[len(START) :])
        names = [name for name in ("ids", "rows", "pieces", "records", "slots", "box", "KEPT", "total") if name in used]
        telling = [text for text in RESULTS if any(name in text for name in names)]
        result = ", ".join(["h + n", *(f"({text})" for text in r.sample(telling, min(len(telling), 2))), "g + flag"])
        return ["def program(x):", *_indented(line.replace("RESULT", result) for line in [*lines, "return RESULT"])]


def _indented(lines):
    return [f"    {line}" for line in lines]


def source(seed):
    return "\n".join(_Writer(seed).program()) + "\n"


def samples(seed):
    g = torch.Generator().manual_seed(seed)
    shifts = (0, 0, 0, 0, 0, 0, 0, 0, 0.7, -0.7, 3, -3)
    return [(torch.randn(6, 4, generator=g) + shift,) for shift in shifts]
