"""Judges an exported file from outside: onnxruntime and the eager model, nothing of stillgraph's checks."""

import json
import os

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.utils import _pytree as pytree

import stillgraph

DYNAMIC = {"NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop", "Scan"}
EAGER_ERRORS = (AssertionError, LookupError, RuntimeError, ValueError, ArithmeticError)


def arrays(tree):
    leaves = [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor | np.ndarray)]
    return [leaf if isinstance(leaf, np.ndarray) else leaf.detach().cpu().numpy() for leaf in leaves]


def copied(args):
    return pytree.tree_map_only(np.ndarray, np.copy, pytree.tree_map_only(torch.Tensor, torch.clone, args))


def assert_static(path):
    onnx.checker.check_model(str(path), full_check=True)
    model = onnx.load(path)
    assert not model.functions
    assert not [node.op_type for node in model.graph.node if node.op_type in DYNAMIC or node.domain]
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    for name in (name for node in graph.node for name in node.output if name):
        assert types[name].HasField("shape") and all(d.HasField("dim_value") for d in types[name].shape.dim), name


def entries_read(path, operator, place=0):
    """For each node of that operator, the size of one of its inputs."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.value_info)}
    return [np.prod(shapes.get(node.input[place], 0)) for node in graph.node if node.op_type == operator]


def assert_equal(got, want):
    assert [(g.dtype, g.shape) for g in got] == [(w.dtype, w.shape) for w in want]
    for g, w in zip(got, want, strict=True):
        if w.dtype.kind == "f":
            scale = np.abs(w[np.isfinite(w)].astype(float)).max(initial=1)
            np.testing.assert_allclose(g, w, rtol=0, atol=(5e-3 if w.dtype == np.float16 else 1e-4) * scale)
        else:
            np.testing.assert_array_equal(g, w)


def filled(value, items=1):
    """Junk for an input of a session."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(value.type[7:-1].upper()))
    junk = {"f": np.nan, "b": True}.get(dtype.kind) or np.iinfo(dtype).max
    return np.full([items if isinstance(n, str) else n for n in value.shape], junk, dtype)


class File:
    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["stillgraph"])
        self.state = None

    def reset(self):
        self.state = None

    def raw(self, args):
        """With state, the calls are one stream."""
        inputs, pairs = {value.name: value for value in self.session.get_inputs()}, self.manifest.get("state", ())
        feed = dict(self.state or {pair["input"]: filled(inputs[pair["input"]]) for pair in pairs})
        feed |= {self.manifest["reset"]: np.array([self.state is None])} if pairs else {}
        feed |= dict(zip([name for name in inputs if name not in feed], arrays(args), strict=True))
        raw = dict(zip([o.name for o in self.session.get_outputs()], self.session.run(None, feed), strict=True))
        self.state = {pair["input"]: raw[pair["output"]] for pair in pairs}
        return raw

    def run(self, args):
        """The trimmed outputs, and `exact`."""
        raw, outputs = self.raw(args), []
        for output in self.manifest["outputs"]:
            padded = raw[output["name"]]
            padded = padded.astype(np.int64) if output["name"] in self.manifest.get("narrowed", ()) else padded
            outputs.append(np.asarray(padded[tuple(slice(c and raw[c].item()) for c in output["counts"])]))
            assert np.count_nonzero(padded) == np.count_nonzero(outputs[-1]), "padding is not zero"
            if "present" in output and not raw[output["present"]].item():
                assert not outputs.pop().any(), "an output that is not present is not zero"
        return outputs, bool(raw[self.manifest["exact"]])

    def outcome(self, model, args):
        """ "exact", "raises" (and exact is false) or "flagged". Anything else is an AssertionError."""
        got, exact = self.run(args)
        if not exact:  # a stream would stay flagged
            self.reset()
        try:
            with torch.no_grad():
                want = arrays(model(*copied(args)))
        except EAGER_ERRORS as error:
            assert not exact, f"eager raises {error!r}, yet exact is true"
            return "raises"
        if not exact:
            return "flagged"
        assert_equal(got, want)
        return "exact"


def check(model, samples, path, may_flag=(), **options):
    """Exports on the first sample alone; the file must be right on all. Returns the export's result."""
    result = stillgraph.export(model, samples[0], path, **options)
    assert_static(path)
    file, model = File(path), Original(model) if isinstance(model, os.PathLike) else model
    for place, sample in enumerate(samples):
        assert file.outcome(model, sample) != "flagged" or place in may_flag, f"sample {place} is flagged"
    return result


class Original:
    """An ONNX file in onnxruntime, called as a model is."""

    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, *args):
        feed = dict(zip([value.name for value in self.session.get_inputs()], arrays(args), strict=True))
        try:
            return pytree.tree_map(torch.from_numpy, self.session.run(None, feed))
        except Exception as error:
            raise RuntimeError(str(error)) from error


def filtered_samples(rows=10, columns=4, counts=(5, 0, 1, 10, 2, 3), seed=0):
    """Tuples (x, keep), where `keep` is a mask with each of the counts."""
    g = torch.Generator().manual_seed(seed)
    return [(torch.randn(rows, columns, generator=g), torch.randperm(rows, generator=g) < n) for n in counts]
