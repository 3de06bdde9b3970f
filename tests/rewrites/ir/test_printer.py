import dataclasses
import linecache

import pytest
import torch
from support.graphs import given, program_of, text

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import at, constant
from stillgraph.rewrites.ir.printer import as_text

pytestmark = pytest.mark.usefixtures("workspace")


def test_sizes_constants_failures_and_demands():
    count = ops.count(given(4, dtype=torch.bool))
    ramp = ops.iota(sizes.add(sizes.mul(count, 3), 1))
    tables = constant(torch.tensor([[0.1], [torch.inf]])), constant(torch.arange(9.0)), constant(torch.ones(0, 2))
    failures = {Reason("check", SourceLine("/home/model.py", 3, "f"), "it is empty"): sizes.equal(count, 0)}
    program = dataclasses.replace(program_of(ramp, *tables), failures=failures, demands=[("mask", count)])
    assert as_text(program) == text("""
        %0: bool[4] = input(place=0)
        %1: int64[] in 0..4 = count(%0)
        %2: int64[] in 1..13 = 1 + 3 * %1
        %3: int64[%2] in 0..12 = iota()
        %4: float32[2, 1] = [[0.1], [inf]]
        %5: float32[9] = constant
        %6: float32[0, 2] = constant
        %7: bool[] = eq(%1, 0)
        output %3
        output %4
        output %5
        output %6
        inexact if %7  # model.py:3: it is empty
        mask needs %1
    """)


def test_the_text_does_not_depend_on_other_nodes_or_on_their_order():
    a, b = given(3), given(3)
    ops.mul(a, a), ops.sub(b, a), ops.add(a, b)
    assert as_text(program_of(ops.mul(ops.add(a, b), ops.sub(b, a)))).splitlines()[2:5] == [
        "%2: float32[3] = add(%0, %1)",
        "%3: float32[3] = sub(%1, %0)",
        "%4: float32[3] = mul(%2, %3)",
    ]


def test_the_users_line_stays_text(monkeypatch):
    monkeypatch.setitem(linecache.cache, "/home/é.py", (0, None, ["y = x + 1  # \x1b[2J größer\n"], "/home/é.py"))
    with at(SourceLine("/home/é.py", 1, "f")):
        y = ops.add(given(3), 1)
    assert "# é.py:1: y = x + 1  # \\x1b[2J größer\n" in as_text(program_of(y))
