"""A fuzzer that finds nothing may be blind. So each pass, and the joining of paths, gets a fault in turn."""

import importlib
import inspect
import textwrap
from functools import reduce

import pytest
from support.fuzz import loops, networks, rows, run, state

pytestmark = pytest.mark.slow

# The function, a piece of its source, what takes its place, and the programs that should show it.
FAULTS = [
    (
        "rewrites.nms.suppression:Suppressor._iterate",
        "ops.both(overlaps, is_later)",
        "ops.both(overlaps, ops.invert(is_later))",
        networks,
    ),
    (
        "rewrites.nms.expand_nms:_static_nms",
        "ops.topk(scores, slots, 0, stable=True)",
        "ops.topk(scores, slots, 0, largest=False, stable=True)",
        rows,
    ),
    ("rewrites.nms.lanes:collect", '"sum"', '"min"', networks),
    ("rewrites.padding.fuse_filters:_Fusion._unnested", "ops.both(outer, inner)", "inner", networks),
    ("rewrites.legalize.keep_tails:_spelled_out", "prims.NEG", "prims.ABS", networks),
    ("rewrites.padding.merge_pyramids:_merged", "ops.iota(4), 2), 0)", "ops.iota(4), 2), 1)", networks),
    ("rewrites.padding.rules.reducing:_reduce", "prims.identity_of(kind, x.dtype)", "0", rows),
    ("rewrites.optimize.count_among_best:count_among_best.rewrite", "ops.lt(worst_key", "ops.le(worst_key", networks),
    ("rewrites.optimize.split_topk:_in_two_levels", '"max"', '"min"', networks),
    ("rewrites.optimize.fold_into_convolutions:_folded", "ops.mul(b, vector)", "b", networks),
    ("rewrites.optimize.batch_loops:_Batcher._stacked", "for copy in copies])", "for copy in copies[::-1]])", networks),
    (
        "rewrites.optimize.take_rows_early:take_rows_early.rewrite",
        "ops.gather(x, index, 0)",
        "ops.gather(x, ops.div(index, 2), 0)",
        networks,
    ),
    ("rewrites.optimize.simplify_layouts:_pieces_within", "return pieces", "return pieces[::-1]", networks),
    ("rewrites.legalize.keep_integers_exact:_exact", "_DOUBLE_BITS - spare", "62", networks),
    (
        "rewrites.legalize.use_int32:use_int32.rewrite",
        "ops.cast(new[x], torch.int32)",
        "ops.cast(ops.cast(new[x], torch.uint8), torch.int32)",
        networks,
    ),
    (
        "exporters.from_torch.explore.points:joined_values",
        "(sides[True], sides[False])",
        "(sides[False], sides[True])",
        state,
    ),
    ("exporters.from_torch.explore.joins:_joined", "all(other.get", "all(True or other.get", state),
    ("exporters.from_torch.explore.states:beside_frames", "record in changed", "record in ()", state),
    ("exporters.from_torch.explore.states:beside_frames", "tuple(real.overwritten())", "()", state),
    ("exporters.from_torch.explore.states:_Description.visit", "_Same(value))\n    else", "0)\n    else", state),
    ("exporters.from_torch.explore.states:_Description._add_traced", "len(tensors) == 1", "len(tensors) >= 1", state),
    (
        "_python.callers:_state_of",
        "variables, frame.waiting(), operands",
        "variables, [], operands",
        state,
    ),
    (
        "_python.callers:_state_of",
        "if operands is None",
        "if (operands := operands or []) is None",
        state,
    ),
    (
        "exporters.from_torch.explore.merging.columns:Columns.with_items",
        "self.nodes, *rows",
        "*rows, self.nodes",
        loops,
    ),
    (
        "exporters.from_torch.explore.merging.replacing:_copy_for",
        "is_read_only = not is_empty and",
        "is_read_only = False and",
        loops,
    ),
    ("exporters.from_torch.explore.merging.columns:Columns.with_items", "len(items)", "1", loops),
    (
        "exporters.from_torch.explore.joins:Joiner.add_exit",
        "found.values, facts",
        "found.values[::-1], facts",
        loops,
    ),
    (
        "exporters.from_torch.explore.resuming.resumer:StopResumer._resume",
        "know_only(target.facts)",
        "know_only(self._cursor.oracle.facts)",
        loops,
    ),
]


def plant(monkeypatch, target, right, wrong):
    module, _, name = target.partition(":")
    function = reduce(getattr, name.split("."), importlib.import_module(f"stillgraph.{module}"))
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    made = compile(
        f"from __future__ import annotations\n{source.replace(right, wrong)}", function.__code__.co_filename, "exec"
    )
    code = next(const for const in made.co_consts if getattr(const, "co_name", "") == function.__name__)
    monkeypatch.setattr(function, "__code__", code)


def gives_wrong_values(seed, path):
    word, reason = run.verdict(seed, path)
    return word == "wrong" and reason.startswith("AssertionError")


@pytest.mark.parametrize(("target", "right", "wrong", "family"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_found(target, right, wrong, family, path, monkeypatch):
    plant(monkeypatch, target, right, wrong)
    seeds = (
        seed for seed in (*range(10_000), *range(run.FIRST_LOOP, run.FIRST_LOOP + 600)) if run.family_of(seed) is family
    )
    found = next((seed for seed in seeds if gives_wrong_values(seed, path)), None)
    assert found is not None
    monkeypatch.undo()
    assert run.verdict(found, path)[0] != "wrong"
