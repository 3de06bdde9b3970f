"""Runs the samples of torch's own OpInfo and ModuleInfo tests through us and through both of torch's exporters.

python tests/support/sweep.py                       # all of it, with the table
python tests/support/sweep.py --only ours fft svd   # one column, on the cases whose name has one of these words
python tests/support/sweep.py --only ours --every 20
python tests/support/sweep.py --only ours --store   # after a change that makes more cases right

A case is one operator or module at one dtype. It is a model that computes several of the samples, and it is judged on
those and on a second draw. The verdicts of torch's exporters are kept in build/, since they take the longest.
Ours must be no worse than those in sweep_expected.json.
"""

import argparse
import collections
import contextlib
import copy
import functools
import gc
import io
import json
import logging
import multiprocessing
import re
import sys
import tempfile
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import onnxruntime as ort
import torch
from support import expectations, judge
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import stillgraph

DTYPES = (torch.float32, torch.int64, torch.bool)
SAMPLES, SECONDS = 4, 120
NO_REFERENCE = re.compile(r"empty|jiterator")  # uninitialised memory, and CUDA alone
OPEN_SIGNS = ("svd", "linalg.svd", "linalg.eigh")  # their samples come with a function that has no such freedom
COLUMNS = ("ours", "dynamo", "tracing")
EXPECTED = Path(__file__).with_name("sweep_expected.json")


class Bundle(torch.nn.Module):
    """Each call is a function, its leaves with None for the tensors, their places, and the structure."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.layers = torch.nn.ModuleList(call[0] for call in calls if isinstance(call[0], torch.nn.Module))

    def forward(self, *tensors):
        given, results = iter(tensors), []
        for function, leaves, places, spec in self.calls:
            args, kwargs = pytree.tree_unflatten(
                [next(given) if place in places else leaf for place, leaf in enumerate(leaves)], spec
            )
            results += [x for x in pytree.tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        return tuple(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results)


def _split(function, args, kwargs):
    leaves, spec = pytree.tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    blanked = [None if place in places else leaf for place, leaf in enumerate(leaves)]
    return (function, blanked, places, spec), [leaves[place].detach().clone() for place in places]


def _in_place(op):
    return lambda x, *args, **kwargs: op.inplace_variant(x.clone(), *args, **kwargs)


def _into_out(op):
    def call(*args, **kwargs):
        out = pytree.tree_map(torch.zeros_like, op(*args, **kwargs))
        op(*args, **kwargs, out=out)
        return out

    return call


def _without_ties(op, sample):
    """Which of equal entries these two take is open, so integers are made distinct."""
    if op.name in ("topk", "kthvalue") and not sample.input.is_floating_point():
        return torch.randperm(sample.input.numel()).view_as(sample.input)
    return sample.input


def _operator_calls(op, form, dtype):
    function = form(op) if form else op.op
    for sample in op.sample_inputs("cpu", dtype, set_seed=False):
        finish = sample.output_process_fn_grad if op.name in OPEN_SIGNS else lambda result: result
        yield (
            (lambda *a, finish=finish, **k: finish(function(*a, **k))),
            (_without_ties(op, sample), *sample.args),
            sample.kwargs,
        )


def _module_calls(info):
    for sample in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=False):
        if sample.forward_input:
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
            yield module, sample.forward_input.args, sample.forward_input.kwargs


def cases():
    found = {}
    for op in op_db:
        for dtype in DTYPES:
            if dtype in op.supported_dtypes("cpu") and not NO_REFERENCE.search(op.name):
                found[f"{op.full_name} {str(dtype)[6:]}"] = functools.partial(_operator_calls, op, None, dtype)
        for word, form, exists in (("in place", _in_place, op.inplace_variant), ("out=", _into_out, op.supports_out)):
            if exists and f"{op.full_name} float32" in found:
                found[f"{op.full_name} {word}"] = functools.partial(_operator_calls, op, form, torch.float32)
    return found | {f"{info.name} module": functools.partial(_module_calls, info) for info in module_db}


class _WithoutDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.name()
        return func(*args, **(kwargs or {}))


def _has_reference(call, tensors):
    """Eager runs, gives a tensor, and draws no random numbers."""
    if not tensors or any(x.layout != torch.strided or x.is_complex() or x.is_nested for x in tensors):
        return False
    try:
        with _WithoutDraws():
            return bool(judge.arrays(Bundle([call])(*copy.deepcopy(tensors))))
    except Exception:
        return False


def _drawn(calls, seed):
    torch.manual_seed(seed)
    return [_split(*call) for call in calls()]


def _outline(call, tensors):
    return repr(call[1:]), [(x.shape, x.dtype) for x in tensors]


def bundled(calls):
    """The model and two sets of inputs, or None if no sample has a reference."""
    first, second = _drawn(calls, 0), _drawn(calls, 1)
    spread = sorted(range(len(first)), key=lambda place: (place + 1) * 0.618 % 1)
    chosen = []
    for place in spread:
        if len(chosen) < SAMPLES and _has_reference(*first[place]):
            call, tensors = first[place]
            is_alike = place < len(second) and _outline(*second[place]) == _outline(call, tensors)
            others = second[place][1] if is_alike and _has_reference(call, second[place][1]) else tensors
            chosen.append((call, tensors, others))
    inputs = [tuple(x for entry in chosen for x in entry[draw]) for draw in (1, 2)]
    return (Bundle([entry[0] for entry in chosen]).eval(), inputs) if chosen else None


def _ours(model, inputs, path):
    try:
        stillgraph.export(model, inputs[0], path, verify=False)
    except stillgraph.StillgraphError as error:
        return "refused", str(error)
    judge.assert_static(path)
    file = judge.File(path)
    if all(file.outcome(model, given) == "exact" for given in inputs):
        return "right", ""
    return "flagged", ", ".join(limit["message"] for limit in file.manifest["limits"])


def _torchs(model, inputs, path, dynamo):
    names = [f"given{place}" for place in range(len(inputs[0]))]
    try:
        torch.onnx.export(model, copy.deepcopy(inputs[0]), path, dynamo=dynamo, input_names=names, opset_version=18)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feeds = [dict(zip(names, judge.arrays(given), strict=True)) for given in inputs]
        results = [session.run(None, {x.name: feed[x.name] for x in session.get_inputs()}) for feed in feeds]
    except Exception as error:
        return "refused", repr(error)
    for got, given in zip(results, inputs, strict=True):
        judge.assert_equal(got, judge.arrays(model(*copy.deepcopy(given))))
    return "right", ""


def verdict(calls, column):
    """ "right", "refused", "flagged", "wrong" or "no reference", and why."""
    with contextlib.ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/case.onnx"
        for context in (torch.no_grad(), warnings.catch_warnings(action="ignore")):
            stack.enter_context(context)
        stack.enter_context(contextlib.redirect_stdout(stack.enter_context(contextlib.redirect_stderr(io.StringIO()))))
        if (found := bundled(calls)) is None:
            return "no reference", ""
        try:
            word, why = _ours(*found, path) if column == "ours" else _torchs(*found, path, column == "dynamo")
        except Exception as error:
            word, why = "wrong", repr(error)
        return word, " ".join(why.split())[:300]


def _in_child(calls, column):
    """A crash or a hang ends one case only."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(verdict(calls, column)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else ("refused", "ran out of time")
    except EOFError:
        return "wrong" if column == "ours" else "refused", "crashed"
    finally:
        child.kill()
        child.join()


def _column(column, chosen):
    file = Path("build", f"sweep-{column}-{torch.__version__}.json")
    file.parent.mkdir(exist_ok=True)
    kept = json.loads(file.read_text()) if file.exists() else {}
    verdict(cases()["add float32"], column)  # so that each child has the imports
    gc.freeze()
    for name, calls in chosen.items():
        if column == "ours" or name not in kept:
            kept[name] = _in_child(calls, column)
            file.write_text(json.dumps(kept, indent=0))
            if column == "ours" and kept[name][0] not in ("right", "no reference"):
                print(f"{name}: {': '.join(kept[name])}", flush=True)
    gc.unfreeze()
    return {name: kept[name][0] for name in chosen}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--only", choices=COLUMNS)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    # Most of the time of a small export.
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    named = [item for item in cases().items() if not options.words or any(word in item[0] for word in options.words)]
    chosen = dict(named[:: options.every])
    if not chosen:
        parser.error("no case has such a name")
    found = {column: _column(column, chosen) for column in ([options.only] if options.only else COLUMNS)}
    for column, verdicts in found.items():
        print(f"{column}: {dict(collections.Counter(verdicts.values()))}")
    if not options.only:
        theirs = [name for name in chosen if "right" in (found["dynamo"][name], found["tracing"][name])]
        missed = [name for name in theirs if found["ours"][name] != "right"]
        print(f"right on {len(theirs) - len(missed)} of the {len(theirs)} that torch gets right; not on {missed}")
    source = f"torch {torch.__version__.partition('+')[0]}"
    return int("ours" in found and bool(expectations.judge(EXPECTED, source, found["ours"], cases(), options.store)))


if __name__ == "__main__":
    sys.exit(main())
