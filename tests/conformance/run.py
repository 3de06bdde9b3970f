"""Exports the cases of a suite, and judges the files from outside. README.md lists the suites."""

import argparse
import collections
import importlib
import os
import signal
import sys
import tempfile
import time
import types
import warnings
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    sys.path[:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]

import onnx
import onnxruntime as ort
import torch
import zoo
from conformance import judge, onnx_node_tests
from support import expectations

import stillgraph
from stillgraph._base.errors import RefusalError

HERE = Path(__file__).resolve().parent
FOLDERS = sorted({file.parent.name for file in HERE.glob("*/*.py")})


class Skip(Exception):
    """The case has no reference to judge by."""


class TooSlow(BaseException):
    pass


def detectors():
    for name in zoo.DETECTORS:
        case = types.SimpleNamespace(
            build=partial(zoo.build, name),
            samples=lambda: [([photo],) for photo in zoo.photos()],
            STRAY_ROWS=0.03,
        )
        yield name, lambda case=case: case


def operators():
    yield from onnx_node_tests.cases(Skip)


def folder(suite):
    for file in sorted((HERE / suite).glob("[!_]*.py")):
        yield file.stem, partial(importlib.import_module, f"conformance.{suite}.{file.stem}")


def traced(case, path):
    """The case as torch's tracing exporter writes it. That file, right or wrong, is the reference."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(case.build(), case.samples()[0], path, dynamo=False, opset_version=18)
        judge.Original(path)(*case.samples()[0])
    except Exception as error:
        raise Skip from error
    kept = {name: getattr(case, name) for name in ("MAY_FLAG", "MAY_REFUSE", "STRAY_ROWS") if hasattr(case, name)}
    capacity = getattr(case, "OPTIONS", {}).get("capacity")
    samples = [tuple(map(torch.from_numpy, judge.tensors(args))) for args in case.samples()]
    return types.SimpleNamespace(build=lambda: path, samples=lambda: samples, OPTIONS={"capacity": capacity}, **kept)


def fault(case, path, seconds):
    """What is wrong with the export of one case, or None."""
    samples, model = case.samples(), case.build()
    options = dict(getattr(case, "OPTIONS", {}))
    may_refuse, may_decline = getattr(case, "MAY_REFUSE", False), getattr(case, "MAY_DECLINE", False)
    if may_refuse:
        options["samples"] = samples[1:]
    example = case.samples()[0]
    signal.alarm(seconds)
    try:
        stillgraph.export(model, example, path, **options)
    except stillgraph.StillgraphError:
        if not may_refuse and not may_decline:
            raise
        return "refused, but left a file" if Path(path).exists() else None
    finally:
        signal.alarm(0)
    if faults := judge.static_faults(path):
        return "not static: " + "; ".join(faults)
    if hasattr(case, "MOST"):
        spent = dict(zip(("nodes", "macs"), judge.cost(path), strict=True))
        if over := [
            f"{spent[kind]:,} {kind} for at most {most:,}" for kind, most in case.MOST.items() if spent[kind] > most
        ]:
            return "too costly: " + "; ".join(over)
    exported, model = judge.Exported(path), case.build()
    if isinstance(model, str | os.PathLike):
        model = judge.Original(model)
    exported.any_dtype = getattr(case, "ANY_DTYPE", False)
    stray_rows, may_flag = getattr(case, "STRAY_ROWS", 0.0), getattr(case, "MAY_FLAG", ())
    for index, args in enumerate(samples):
        if problem := exported.fault(model, args, stray_rows, may_decline or index in may_flag):
            return f"sample {index}: {problem}"
    return None


def _too_slow(*_):
    raise TooSlow("the export ran out of time")


def outcome(name, load, options):
    """One of the words of `expectations`, and why."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            case = traced(load(), f"{scratch}/traced.onnx") if options.traced else load()
            problem = fault(case, f"{scratch}/{name}.onnx", options.seconds)
        except Skip:
            return "no reference", ""
        except (Exception, TooSlow) as error:
            word = "refused" if isinstance(error, RefusalError) else "wrong"
            return word, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return ("wrong", problem) if problem else ("right", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["detectors", "operators", *FOLDERS])
    parser.add_argument("words", nargs="*", help="run only the cases whose name has one of these")
    parser.add_argument("--traced", action="store_true", help="give stillgraph each case's dynamo=False file")
    parser.add_argument("--seconds", type=int, default=600, help="stop an export that runs away")
    parser.add_argument("--store", action="store_true", help="expect this run's results of operators from now on")
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, _too_slow)
    suite = {"detectors": detectors, "operators": operators}.get(options.suite, partial(folder, options.suite))
    cases, found = dict(suite()), {}
    for name, load in cases.items():
        if not options.words or any(word in name for word in options.words):
            start = time.perf_counter()
            found[name], why = outcome(name, load, options)
            if why or (found[name] == "right" and options.suite != "operators"):
                print(f"{name:40} {time.perf_counter() - start:6.1f} s  {why or 'ok'}", flush=True)
    tally = collections.Counter(found.values())
    print(f"{options.suite}{' --traced' * options.traced}: {dict(tally)}")
    if options.suite == "operators":
        source = f"onnx {onnx.__version__} and onnxruntime {ort.__version__}"
        has_failed = expectations.judge(HERE / "operators_expected.json", source, found, cases, options.store)
    else:
        has_failed = tally["wrong"] or tally["refused"]
    return int(bool(has_failed) or tally.keys() <= {"no reference"})


if __name__ == "__main__":
    sys.exit(main())
