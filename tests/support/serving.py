"""Judges a file with varying axes, a batch or state, fed as the contract says and without stillgraph's own feeding."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import torch
from support import judge
from torch.utils import _pytree as pytree

import stillgraph


def assert_static(path):
    model = onnx.load(path)
    if json.loads(next(x.value for x in model.metadata_props if x.key == "stillgraph")).get("batch"):
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_value = 3
        for value in model.graph.output:
            value.type.tensor_type.shape.dim[0].dim_value = 3
        del model.graph.value_info[:]
    onnx.save(model, fixed := path.with_name("fixed.onnx"))
    judge.assert_static(fixed)
    fixed.unlink()


class RawFile:
    """Called with a list of items, each the arrays of one call. Gives (outputs, exact) for each."""

    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["stillgraph"])
        self.inputs, self.state = {value.name: value for value in self.session.get_inputs()}, None

    def reset(self):
        self.state = None

    def raw(self, items):
        manifest, feed = self.manifest, {}
        for at, entry in enumerate(manifest.get("inputs") or [{"name": name, "counts": []} for name in self.inputs]):
            padded = feed[entry["name"]] = judge.filled(self.inputs[entry["name"]], len(items))
            for place, item in enumerate(items):
                (padded[place : place + 1] if manifest.get("batch") else padded)[*map(slice, item[at].shape)] = item[at]
            for axis, count in enumerate(entry["counts"]):
                feed |= {count: np.array([item[at].shape[axis] for item in items])} if count else {}
        if pairs := manifest.get("state", ()):
            feed[manifest["reset"]] = np.full(len(items), self.state is None)
            feed |= self.state or {
                pair["input"]: judge.filled(self.inputs[pair["input"]], len(items)) for pair in pairs
            }
        raw = dict(zip([o.name for o in self.session.get_outputs()], self.session.run(None, feed), strict=True))
        self.state = {pair["input"]: raw[pair["output"]] for pair in pairs}
        return raw

    def _answer(self, raw):
        outputs = []
        for output in self.manifest["outputs"]:
            padded = raw[output["name"]]
            real = np.asarray(padded[tuple(slice(c and raw[c].item()) for c in output["counts"])])
            assert np.count_nonzero(padded) == np.count_nonzero(real), "padding is not zero"
            outputs.append(real[0, ...] if output["name"] in self.manifest.get("batch_added", ()) else real)
        return outputs, bool(raw[self.manifest["exact"]].item())

    def __call__(self, items):
        raw = self.raw(items)
        if not self.manifest.get("batch"):
            return [self._answer(raw)]
        return [self._answer({name: x[at : at + 1] for name, x in raw.items()}) for at in range(len(items))]


class LoadedFile:
    """The same through `load`."""

    def __init__(self, path):
        self.loaded, self.manifest = stillgraph.load(path, on_inexact="return"), RawFile(path).manifest
        self.reset = self.loaded.reset

    def __call__(self, items):
        if not self.manifest.get("batch"):
            answers = [self.loaded(*items[0])]
        else:
            answers = self.loaded(*([x[0] for x in column] for column in zip(*items, strict=True)))
        return [(list(answer), answer.exact) for answer in answers]


def _outcome(model, args, got, exact):
    try:
        with torch.no_grad():
            want = judge.arrays(model(*pytree.tree_map_only(torch.Tensor, torch.clone, args)))
    except judge.EAGER_ERRORS as error:
        assert not exact, f"eager raises {error!r}, yet exact is true"
        return "raises"
    if exact:
        judge.assert_equal(got, want)
    return "exact" if exact else "flagged"


def outcomes(file, build, steps):
    """Each step is the items of one call, and each place in it a stream with a model of its own."""
    found, models = [], []
    for items in steps:
        if len(models) != len(items):
            models = [build() for _ in items]
            file.reset()
        answers = file([judge.arrays(args) for args in items])
        words = [_outcome(model, args, *answer) for model, args, answer in zip(models, items, answers, strict=True)]
        found += words
        models = models if set(words) == {"exact"} else []
    return found


def check(build, samples, path, **options):
    """Exports on the first sample alone. The file must be right on all, by itself and through `load`."""
    result = stillgraph.export(build(), samples[0], path, **options)
    assert_static(path)
    steps = [[sample] for sample in samples]
    if options.get("dynamic_batch"):
        steps += [samples[turn:] + samples[:turn] for turn in range(3)]
    for file in (RawFile(path), LoadedFile(path)):
        assert "flagged" not in outcomes(file, build, steps)
    return result
