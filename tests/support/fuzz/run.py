"""Exports random programs, each on one input, and judges the file on all inputs against eager.

python tests/support/fuzz/run.py 0 10000           # these seeds, with the tally
python tests/support/fuzz/run.py 17 18 --show      # also the programs
python tests/support/fuzz/run.py 0 400 --store     # what they give now is expected from here on
python tests/support/fuzz/run.py 0 40 --no-merging  # or --no-resuming: without that layer, only a wrong file fails

A wrong file fails the run. So does a program that `expected.json` has as right, and that is now flagged or refused.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import json
import linecache
import os
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

import torch
from support import judge, ordinary, serving
from support.fuzz import arrays, batches, loops, networks, rows, served, state, streams, sums

import stillgraph
from stillgraph.exporters.from_torch import capture
from stillgraph.exporters.from_torch.explore.layers import Merging, Resuming

FAMILIES = [*[state] * 13, *[rows] * 6, networks]  # seed after seed
FIRST_LOOP = 1_000_000  # programs with loops have the seeds from here on
FIRST_SERVED = 2_000_000  # and those with varying sizes, batches and state from here
FIRST_TRACED = 3_000_000  # these go through torch's tracing exporter first, whose file is then the reference
FIRST_BEYOND = 4_000_000  # in these, something passes from call to call, or from item to item
FIRST_SUM = 5_000_000  # programs with long sums
FIRST_ARRAY = 6_000_000  # programs that mix NumPy and torch
LAYERS_OFF = {"--no-merging": ("MergePlanner", Merging), "--no-resuming": ("ResumingAtStops", Resuming)}
EXPECTED = Path(__file__).with_name("expected.json")  # the ranges that were stored, and their seeds that are not right


def family_of(seed):
    if seed >= FIRST_SUM:
        return sums if seed < FIRST_ARRAY else arrays
    if seed >= FIRST_BEYOND:
        return [streams, batches, streams, batches, state][seed % 5]
    if seed >= FIRST_SERVED:
        return served if seed < FIRST_TRACED else networks if seed % 10 == 0 else rows
    return loops if seed >= FIRST_LOOP else FAMILIES[seed % len(FAMILIES)]


def options_for(seed):
    r = random.Random(f"options {seed}")
    options = {"opset": r.choice([11, 13, 16, 18, 18, 18, 21]), "simplify": r.random() < 0.8}
    options["target"] = r.choice([None, None, None, "tensorrt", "webgpu", "cuda", "openvino"])
    if seed >= FIRST_BEYOND:
        return options | ({} if family_of(seed) in (state, sums, arrays) else family_of(seed).options(seed))
    if seed >= FIRST_SERVED:
        return options | (served.options(seed) if seed < FIRST_TRACED else {"opset": None, "capacity": None})
    options |= {"stateful": False} if family_of(seed) is state else {}  # each sample gets new globals
    return options | ({"capacity": r.randint(2, 12)} if r.random() < 0.08 and seed < FIRST_LOOP else {})


def builder(family, seed):
    """Gives a function that makes the program anew, with globals that no call has touched."""
    text, name = family.PRELUDE + family.source(seed), f"program_{seed}.py"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    code = compile(text, name, "exec")

    def build():
        exec(code, names := {"__name__": "program"})
        return names["program"]

    return build


def _runs(program, sample):
    try:
        with torch.no_grad():
            contextvars.copy_context().run(program, *(tensor.clone() for tensor in sample))
    except judge.EAGER_ERRORS:
        return False
    return True


def _in_new_contexts(program):
    return lambda *args: contextvars.copy_context().run(program, *args)


def _export(program, example, path, options):
    try:
        stillgraph.export(program, example, path, verify=False, **options)
    except stillgraph.StillgraphError as error:
        if not (lowest := re.search(r"The lowest opset for this model is (\d+)", str(error))):
            raise
        stillgraph.export(program, example, path, verify=False, **options | {"opset": int(lowest[1])})


@contextlib.contextmanager
def _without_output():
    """torch prints its graph, from C++, when it cannot export it."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(1)) as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _traced(program, example, path, seed):
    """None where torch writes no file that runs. Every input is read, or torch would drop it."""
    opset = random.Random(f"traced {seed}").choice([11, 13, 16, 18, 20])
    module = type(
        "Program", (torch.nn.Module,), {"forward": lambda self, *args: (program(*args), [x[:1] for x in args])}
    )()
    try:
        with _without_output():
            torch.onnx.export(module, example, path, dynamo=False, opset_version=opset)
        judge.Original(path)(*example)
    except Exception:
        return None
    return path


def outcomes(family, seed, path, options):
    """What became of each sample, ["refused", why], or [] where eager raises on all. A wrong file raises."""
    build, inputs = builder(family, seed), family.samples(seed)
    example = next((sample for sample in inputs if _runs(build(), sample)), None)
    if example is None:
        return []
    is_traced = FIRST_TRACED <= seed < FIRST_BEYOND
    source = _traced(build(), example, path.with_name("traced.onnx"), seed) if is_traced else build()
    if source is None:
        return []
    if isinstance(source, Path):
        build, inputs = functools.partial(judge.Original, source), [x for x in inputs if not x[0].isnan().any()]
    try:
        with ordinary.resuming_at_once(random.Random(f"resuming {seed}").random() < 0.5):
            contextvars.copy_context().run(_export, source, example, path, options)
    except stillgraph.StillgraphError as error:
        return ["refused", " ".join(str(error).split())]
    if hasattr(family, "judged"):
        return family.judged(path, build, seed)
    if family is state and "stateful" not in options:
        return serving.outcomes(serving.RawFile(path), lambda: _in_new_contexts(build()), [[x] for x in inputs])
    judge.assert_static(path)
    file = judge.File(path)
    return [contextvars.copy_context().run(file.outcome, build(), sample) for sample in inputs]


def verdict(seed, path):
    """With the reason, if it is "wrong" or "refused"."""
    try:
        found = outcomes(family_of(seed), seed, path, options_for(seed))
    except Exception as error:
        return "wrong", " ".join(repr(error).split())[:300]
    if "refused" in found:
        return tuple(found)
    return "flagged" if "flagged" in found else "right" if found else "never runs", ""


def _worse_than_expected(verdicts):
    expected = json.loads(EXPECTED.read_text())
    stored = [seed for seed in verdicts if any(first <= seed < last for first, last in expected["ranges"])]
    if len(stored) < len(verdicts):
        print(f"{len(verdicts) - len(stored)} programs have no stored result, so they fail only if they are wrong")
    return [seed for seed in stored if verdicts[seed] not in ("right", expected["not right"].get(str(seed)))]


def _store(verdicts):
    expected, span = json.loads(EXPECTED.read_text()), [min(verdicts), max(verdicts) + 1]
    ranges = [own for own in expected["ranges"] if not span[0] <= own[0] < own[1] <= span[1]]
    words = {int(seed): word for seed, word in expected["not right"].items()} | verdicts
    others = {seed: word for seed, word in sorted(words.items()) if word != "right"}
    EXPECTED.write_text(json.dumps({"ranges": sorted([*ranges, span]), "not right": others}, indent=0) + "\n")


def main(first, last, show, store, has_all_layers):
    torch.set_num_threads(1)
    os.environ["STILLGRAPH_VERIFY_PASSES"] = "1"
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, last):
            verdicts[seed], fault = verdict(seed, Path(folder) / "program.onnx")
            if show or verdicts[seed] != "right":
                print(f"seed {seed}: {verdicts[seed]} {options_for(seed)} {fault}", flush=True)
            if show or verdicts[seed] == "wrong":
                print(family_of(seed).source(seed), flush=True)
            gc.collect()
            gc.freeze()  # so that the next collection is quick
    gc.unfreeze()
    print(f"programs: {dict(collections.Counter(verdicts.values()))}")
    if "wrong" in verdicts.values() or not has_all_layers:
        return int("wrong" in verdicts.values())
    if store:
        _store(verdicts)
    if worse := _worse_than_expected(verdicts):
        print(f"not as expected: the seeds {worse}")
    return int(bool(worse))


if __name__ == "__main__":
    off = {name: layer for flag, (name, layer) in LAYERS_OFF.items() if flag in sys.argv}
    with mock.patch.dict(vars(capture), off):
        sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), "--show" in sys.argv, "--store" in sys.argv, not off))
