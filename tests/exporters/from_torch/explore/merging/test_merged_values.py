"""Enough branches change a number, a tensor or a list that it is merged. Then the model asks something of it."""

import bisect
import collections
import copy
import heapq
import json
import math
import pickle
import types
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from support import judge
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import stillgraph
from stillgraph.exporters.from_torch.explore import explorer

pytestmark = pytest.mark.slow
SAMPLES = [
    (torch.tensor(signs) * torch.arange(1.0, 6),)
    for signs in ([1, -1, 1, 1, -1], [1] * 5, [-1] * 5, [-1, 1, -1, -1, 1], [1, 1, -1, -1, -1], [-1, -1, -1, -1, 1])
]
NO_BEST = 1e9

TEMPLATE = """
def model(x):
    {start}
    for i in range(5):
        if x[i] > 0:
            {step}
    if x.sum() > 99:
        x = -x
    {use}
    return x + result
"""
NUMBER = "n, best, flag = 0, NO_BEST, False", "n += i; best = float(i); flag = not flag"
INTS = "ids = [7]", "ids.append(i)"
ROWS = "h = x * 1; rows = [h]", "h = h + i; rows.append(h)"
PIECES = "pieces = [x[:1] * 1]", "pieces.append(x[:i] * 2)"
RECORDS = "records = [{'id': 9, 'at': (0, x[0] * 1)}]", "records.append({'id': i, 'at': (i, x[i] * 1)})"
SLOTS = "h = x * 1; slots = [h] * 5", "slots[i] = x * i"
SET = "seen = {7}", "seen.add(i % 4)"
STATE, COUNT = types.SimpleNamespace(n=0, counts={"hits": 0}), 0
STORED = (
    "global COUNT; COUNT = STATE.n = STATE.counts['hits'] = 0; STATE.ids = []",
    "COUNT += 2; STATE.n += i; STATE.counts['hits'] += 1; STATE.ids.append(i)",
)

# These stay merged.
MERGED = [
    (NUMBER, "result = n + best * 1e-9 + flag"),
    (NUMBER, "result = x[n % 5] + F.pad(x, (0, n)).mean()"),
    (NUMBER, "result = (flag is True) + isinstance(n, int) * 2 + (type(best) is float) * 4"),
    (NUMBER, "result = [1, 2][flag] + {0: 5}.get(n, 3) + len(f'{n}')"),
    (NUMBER, "result = math.sqrt(best) * 1e-4 + max(n, 2) + np.float32(2) * n"),
    (INTS, "result = len(ids) + ids[-1] + ids[0] + sum(ids)"),
    (INTS, "result = torch.tensor(ids).sum() + torch.as_tensor(ids, dtype=torch.float32).mean()"),
    (INTS, "result = torch.tensor(ids, dtype=torch.uint8).sum() + x.new_tensor(ids).sum()"),
    (INTS, "result = torch.arange(9)[ids].sum() + torch.ones(2, 9)[:, ids].sum()"),
    (INTS, "result = isinstance(ids, list) + isinstance(ids, Sequence) * 2 + (type(ids) is list) * 4"),
    (INTS, "result = (ids == [7]) + ([7, 4] == ids) * 2 + (3 in ids) * 4 + len([0] + ids + ids)"),
    (INTS, "result = ids.pop() + len(ids) + sum(ids[1:]) + sum(reversed(ids))"),
    (INTS, "other = ids; other += [2]; other.extend(ids); result = len(ids) + (other is ids)"),
    (INTS, "first, *rest = ids; result = first + len(rest) + len(tuple(ids))"),
    (INTS, "result = ids[2]"),
    (INTS, "a, b, c = ids[:], ids.copy(), ids + [5]; a.append(1); ids += [2, 2]; result = len(a) + c[-1] * sum(b)"),
    (INTS, "result = (len(ids) in ids) + (7 not in ids) * 2"),
    (RECORDS, "other = records + []; other[0]['id'] = 4; result = records[0]['id'] + records[:][-1]['id']"),
    (INTS, "a, b = ids[1:], ids[-2:]; a.append(5); result = sum(a) + 9 * sum(b) + len(ids[: len(ids) - 2] + ids[9:])"),
    (INTS, "ids.append(3); result = ids.pop(0) + 9 * ids.pop(0) + 2 * ids.pop() + len(ids)"),
    (INTS, "ids[-1] = 9; ids[-1] += 1; result = sum(ids)"),
    (ROWS, "first = rows.pop(0); result = first + (torch.stack(rows[-2:]).sum(0) if rows else 0)"),
    (PIECES, "last = pieces.pop(); result = last.sum() + len(pieces[1:])"),
    (RECORDS, "last = records[-1]; last['id'] = 5; result = records.pop()['id'] + len(records)"),
    (SET, "seen.update([1, 9]); result = len(seen) + (2 in seen) * 8 + bool(seen) + (type(seen) is set)"),
    (STORED, "result = STATE.n + len(STATE.ids) + STATE.counts['hits'] + COUNT"),
    (INTS, "result = sum(pytree.tree_leaves(pytree.tree_map(lambda n: n + 1, {'a': ids})))"),
    (ROWS, "result = torch.stack(rows).sum(0) + torch.stack(rows, dim=-1).mean(1) + torch.cat(rows, 0)[-5:]"),
    (ROWS, "result = rows[-1] + rows[0] + sum(rows) + torch.vstack(rows).sum(0) + torch.cat(tensors=rows).sum()"),
    (PIECES, "result = torch.cat(pieces).cumsum(0).sum() + pieces[-1].sum() + len(pieces[0])"),
    (PIECES, "result = sum(piece.sum() * place for place, piece in enumerate(pieces))"),
    (RECORDS, "records[-1]['id'] += 1; result = sum(r['id'] + r['at'][1] for r in records)"),
    (SLOTS, "result = torch.stack(slots).sum(0) + (slots[0] == slots[1])"),
]
# These would show the stand-ins, so the capture does without them.
UNMERGED = [
    (NUMBER, "result = best is NO_BEST"),
    (NUMBER, "result = len(json.dumps([n, flag])) + len(str(best))"),
    (INTS, "result = (2.0 in ids) + (True in ids) * 2"),
    (INTS, "heapq.heappush(ids, 1); result = ids[0]"),
    (INTS, "result = len(json.dumps(ids)) + len(pickle.dumps(ids))"),
    (INTS, "result = len(copy.copy(ids)) + bisect.bisect(ids, 3) + len(collections.Counter(ids))"),
    (INTS, "try: list.append(ids, 1)\n    except TypeError: pass\n    result = len(ids)"),
    (ROWS, "other = rows + [x]; other[0].add_(1); result = rows[0]"),
    (ROWS, "result = rows.copy()[0] is rows[0]"),
    (SET, "result = next(iter(seen)) + len({1, 2} - seen)"),
    (SET, "result = ({7} == seen) + (1.0 in seen) * 2"),
    (SET, "seen.discard(0); result = len(seen) + hasattr(seen, 'pop')"),
    (SET, "result = len(copy.deepcopy(seen)) + len(frozenset(seen))"),
    (STORED, "result = len(json.dumps(vars(STATE)))"),
    (ROWS, "h.add_(1); result = rows[-1]"),
    (ROWS, "rows[-1].add_(1); result = h"),
    (ROWS, "h.unsqueeze_(0); result = rows[-1].dim()"),
    (ROWS, "h.gain = 3; result = rows[-1].gain"),
    (ROWS, "result = (rows[-1] is h) + (rows[0] is h) * 2"),
    (ROWS, "result = len({id(row) for row in (*rows, h)})"),
    (ROWS, "result = len({*rows, h})"),
    (RECORDS, "result = records[0]['at'] is records[-1]['at'] or records[0]['at'][1].add_(1)"),
    (SLOTS, "slots[0].mul_(2); result = slots[1] + h"),
    (SLOTS, "h[:2] = 0; result = slots[1]"),
    (SLOTS, "slots[0].data = x * 7; result = slots[1]"),
    (SLOTS, "twins = copy.deepcopy(slots); twins[0].zero_(); result = twins[1]"),
    (SLOTS, "result = slots[:1] == [h] if x[0] < 0 else 0"),
]
LIBRARIES = (bisect, collections, copy, heapq, json, math, pickle, Sequence, np, F, pytree)  # for the programs


def levels_used(program, use, path, monkeypatch):
    """Checks the file, and tells for each exploration whether it had stand-ins for plain objects."""
    exec(compile(TEMPLATE.format(start=program[0], step=program[1], use=use), "m.py", "exec"), names := dict(globals()))
    explore, replaced = explorer.Explorer.explore, []
    monkeypatch.setattr(explorer.Explorer, "explore", lambda *a: replaced.append(a[0].has_replaced) or explore(*a))
    stillgraph.export(names["model"], SAMPLES[0], path, verify=False, simplify=False)
    file = judge.File(path)
    assert {file.outcome(names["model"], sample) for sample in SAMPLES} <= {"exact", "raises"}
    return replaced


@pytest.mark.parametrize(("program", "use"), MERGED, ids=[use for _, use in MERGED])
def test_what_merged_values_answer(program, use, path, monkeypatch):
    assert levels_used(program, use, path, monkeypatch)[-1]


@pytest.mark.parametrize(("program", "use"), UNMERGED, ids=[use for _, use in UNMERGED])
def test_what_would_show_them_is_still_right(program, use, path, monkeypatch):
    assert any(levels_used(program, use, path, monkeypatch))


def test_a_returned_list_of_tensors_is_not_lost(path):
    def model(x):
        rows = [x]
        for value in x:
            if value > 0:
                rows.append(x * value)
        return rows

    judge.check(model, SAMPLES, path)


def test_an_empty_container_that_items_share_stays_shared(path):
    def model(x):
        tags = []
        records = [(9, tags)]
        for place in range(5):
            if x[place] > 0:
                records.append((place, tags))
        tags.append(1)
        return x + len(records[-1][1]) + len(records)

    stillgraph.export(model, SAMPLES[0], path, verify=False, simplify=False)
    assert {judge.File(path).outcome(model, sample) for sample in SAMPLES} == {"exact"}
