"""Runs exported files in accelerator toolchains that need no hardware, and judges them against eager.

python tests/support/toolchains.py qnn cases [WORD ...]   # a folder of tests/conformance
"""

import collections
import importlib
import json
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]

import numpy as np
import onnx
import torch
from support import judge
from torch.utils import _pytree as pytree

import stillgraph
from stillgraph._runtime.providers import Session

TOLERANCE = {"qnn": 2e-2, "tract": 1e-4, "openvino": 1e-4}  # of an output's largest value


def _in_float16(tensor):
    """Rounded, where float16 holds the value at all."""
    rounded = tensor.half().to(tensor.dtype) if tensor.is_floating_point() else tensor
    return torch.where(rounded.isfinite(), rounded, tensor)


def outcomes(toolchain, path, model, samples, whole=False):
    """For each sample "right", "flagged", or what is wrong. For QNN, eager too gets inputs that float16 holds."""
    session = Session(path, toolchain)
    assert not (whole and session.placement() and session.placement().fallen_back)
    file = onnx.load(path)
    manifest = json.loads({entry.key: entry.value for entry in file.metadata_props}["stillgraph"])
    found = []
    for args in samples:
        args = pytree.tree_map_only(torch.Tensor, _in_float16 if toolchain == "qnn" else torch.clone, args)
        raw = session.run(dict(zip(session.inputs, judge.arrays(args), strict=True)))
        try:
            with torch.no_grad():
                want = judge.arrays(model(*args))
        except judge.EAGER_ERRORS:
            found.append("eager raises, yet exact is true" if raw[manifest["exact"]] else "right")
            continue
        got = [raw[x["name"]][tuple(slice(c and raw[c].item()) for c in x["counts"])] for x in manifest["outputs"]]
        found.append(_difference(got, want, TOLERANCE[toolchain]) if raw[manifest["exact"]] else "flagged")
    return found


def _difference(got, want, tolerance):
    for place, (g, w) in enumerate(zip(got, want, strict=True)):
        if g.shape != w.shape:
            return f"output {place} has the shape {g.shape}, eager {w.shape}"
        allowed = tolerance * np.abs(w[np.isfinite(w)]).max(initial=1) if w.dtype.kind == "f" else 0
        if differ := np.count_nonzero(~np.isclose(g.astype(float), w, rtol=0, atol=allowed, equal_nan=True)):
            return f"output {place} differs in {differ} of {w.size} entries"
    return "right"


def _verdict(toolchain, case, path):
    try:
        options = getattr(case, "OPTIONS", {}) | {"target": toolchain}
        warnings = stillgraph.export(case.build(), case.samples()[0], path, **options).warnings
    except stillgraph.StillgraphError as error:
        return "refused", str(error)
    try:
        found = outcomes(toolchain, path, case.build(), case.samples())
    except Exception as error:  # the toolchains' errors have no common base
        return "does not run", repr(error)
    if wrong := {place: x for place, x in enumerate(found) if x not in ("right", "flagged")}:
        samples = [case.samples()[place] for place in wrong]
        report = stillgraph.verify(case.build(), path, samples, providers=toolchain, derive=False)
        if toolchain != "qnn" or not report.passed:
            return "wrong", f"{wrong} {report.headline}"
        return "right but for a decision that float16 moves", str([sample.excused[:1] for sample in report.samples])
    flagged = {place for place, x in enumerate(found) if x == "flagged"} - set(getattr(case, "MAY_FLAG", ()))
    return ("flagged", f"{sorted(flagged)} {warnings}") if flagged else ("right", "")


def main(toolchain, suite, *words):
    tally = collections.Counter()
    for file in sorted((Path(__file__).parents[1] / "conformance" / suite).glob("[!_]*.py")):
        if not words or any(word in file.stem for word in words):
            case = importlib.import_module(f"conformance.{suite}.{file.stem}")
            with tempfile.TemporaryDirectory() as scratch:
                word, why = _verdict(toolchain, case, Path(scratch, "case.onnx"))
            tally[word] += 1
            print(f"{file.stem}: {word} {' '.join(why.split())[:400]}", flush=True)
    print(f"cases: {dict(tally)}")
    return int(tally["wrong"] > 0 or not tally)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
