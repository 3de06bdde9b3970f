"""Exports random programs, each on one input, and judges the file on all inputs against eager.

python tests/support/fuzz/run.py 0 10000           # these seeds, with the tally
python tests/support/fuzz/run.py 17 18 --show      # also the programs
"""

import collections
import contextlib
import contextvars
import functools
import gc
import linecache
import os
import random
import re
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

import torch
from support import judge, ordinary, serving
from support.fuzz import loops, networks, rows, served, state, sums

import stillgraph

FAMILIES = [*[state] * 13, *[rows] * 6, networks]  # seed after seed
FIRST_LOOP = 1_000_000  # programs with loops have the seeds from here on
FIRST_SERVED = 2_000_000  # and those with varying sizes, batches and state from here
FIRST_TRACED = 3_000_000  # these go through torch's tracing exporter first, whose file is then the reference
FIRST_SUM = 5_000_000  # programs with long sums


def family_of(seed):
    if seed >= FIRST_SUM:
        return sums
    if seed >= FIRST_SERVED:
        return served if seed < FIRST_TRACED else networks if seed % 10 == 0 else rows
    return loops if seed >= FIRST_LOOP else FAMILIES[seed % len(FAMILIES)]


def options_for(seed):
    r = random.Random(f"options {seed}")
    options = {"opset": r.choice([11, 13, 16, 18, 18, 18, 21]), "simplify": r.random() < 0.8}
    options["target"] = r.choice([None, None, None, "tensorrt", "webgpu", "cuda", "openvino"])
    if seed >= FIRST_SUM:
        return options
    if seed >= FIRST_SERVED:
        return options | (served.options(seed) if seed < FIRST_TRACED else {"opset": None, "capacity": None})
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
    is_traced = FIRST_TRACED <= seed < FIRST_SUM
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
    if family is served:
        serving.assert_static(path)
        files = serving.RawFile(path), serving.LoadedFile(path)
        return [word for file in files for word in serving.outcomes(file, build, served.steps(seed))]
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


def main(first, last, show):
    torch.set_num_threads(1)
    os.environ["STILLGRAPH_VERIFY_PASSES"] = "1"
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, last):
            word, fault = verdict(seed, Path(folder) / "program.onnx")
            tally[word] += 1
            if show or word != "right":
                print(f"seed {seed}: {word} {options_for(seed)} {fault}", flush=True)
            if show or word == "wrong":
                print(family_of(seed).source(seed), flush=True)
            gc.collect()
            gc.freeze()  # so that the next collection is quick
    gc.unfreeze()
    print(f"programs: {dict(tally)}")
    return int(
        tally["wrong"] > 0 or tally["right"] < (0.4 if FIRST_TRACED <= first < FIRST_SUM else 0.9) * (last - first)
    )


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), "--show" in sys.argv))
