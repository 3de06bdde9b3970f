"""Decide whether an exported file keeps the contract of docs/contract.md. Imports nothing of stillgraph."""

import bisect
import json
import math
import os
import types

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.utils import _pytree as pytree

DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
TOLERANCE = 1e-4
EAGER_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)


def static_faults(path):
    """Why the graph is not static, one string a reason. The file's own shape notes are ignored."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    if json.loads({p.key: p.value for p in model.metadata_props}.get("stillgraph", "{}")).get("batch"):
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_value = 3
    faults = [f"local function {function.name}" for function in model.functions]
    for node in model.graph.node:
        has_body = any(a.type in (a.GRAPH, a.GRAPHS) for a in node.attribute)
        is_random = node.op_type.startswith("Random") or node.op_type in ("Multinomial", "Bernoulli")
        if has_body or is_random or node.op_type in DATA_DEPENDENT or node.domain not in ("", "ai.onnx"):
            faults.append(f"{node.op_type} node")
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    known = {v.name for v in (*graph.input, *graph.value_info, *graph.output) if _is_fixed(v)}
    names = [v.name for v in graph.input] + [o for node in graph.node for o in node.output if o]
    unknown = [name for name in names if name not in known]
    if unknown:
        faults.append(f"{len(unknown)} tensors of unknown shape, first {unknown[0]}")
    return sorted(set(faults))


def cost(path):
    """The nodes of a static file, and the MACs of its products and convolutions."""
    model = onnx.load(path)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim[:1]:
            dim.dim_value = dim.dim_value if dim.HasField("dim_value") else 1
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}
    shapes |= {t.name: list(t.dims) for t in graph.initializer}
    macs = 0
    for node in graph.node:
        if node.op_type == "Conv":
            macs += math.prod(shapes[node.output[0]]) * math.prod(shapes[node.input[1]][1:])
        elif node.op_type in ("MatMul", "Gemm"):
            is_turned = any(a.name == "transA" and a.i for a in node.attribute)
            macs += math.prod(shapes[node.output[0]]) * shapes[node.input[0]][0 if is_turned else -1]
    return len(graph.node), macs


def _is_fixed(value):
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)


def tensors(tree):
    """The tensors and arrays in pytree order; those inside another object in the order of its attributes."""
    found = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf.detach().numpy())
        elif isinstance(leaf, np.ndarray):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf) and not isinstance(leaf, types.ModuleType):
            found += tensors([v for k, v in vars(leaf).items() if not k.startswith("__")])
    return found


class Original:
    """An ONNX file as the reference: onnxruntime's answer stands for eager's."""

    def __init__(self, path):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        self.session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, *args):
        feed = dict(zip((i.name for i in self.session.get_inputs()), tensors(args), strict=True))
        try:
            return [torch.from_numpy(x) for x in self.session.run(None, feed)]
        except Exception as error:
            raise RuntimeError(str(error)) from error


class Exported:
    """An exported file in onnxruntime on the CPU. It carries its state from one call to the next."""

    def __init__(self, path):
        self.session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["stillgraph"])
        self.inputs = {i.name: i for i in self.session.get_inputs()}
        self.state, self.any_dtype = None, False

    def fault(self, model, args, stray_rows=0.0, may_flag=False):
        """How the file differs from the eager `model` on `args`, or None."""
        raw = self.run(tensors(args))
        if not self.manifest.get("batch"):
            return self._fault(raw, model, args, stray_rows, may_flag)
        for item in range(len(tensors(args)[0])):
            alone = pytree.tree_map_only(torch.Tensor, lambda x, item=item: x[item : item + 1], args)
            if problem := self._fault(
                {k: v[item : item + 1] for k, v in raw.items()}, model, alone, stray_rows, may_flag
            ):
                return f"item {item}: {problem}"
        return None

    def run(self, arrays):
        described = self.manifest.get("inputs") or [{"name": name, "counts": []} for name in self.inputs]
        if len(described) != len(arrays):
            raise ValueError(f"the file takes {len(described)} of the call's {len(arrays)} tensors")
        feed = {}
        for entry, array in zip(described, arrays, strict=True):
            feed[entry["name"]] = self._padded(entry, array)
            feed |= {count: np.array([array.shape[axis]]) for axis, count in enumerate(entry["counts"]) if count}
        for entry in self.manifest.get("noise", ()):
            rng, blank = np.random.default_rng(0), self._blank(entry["name"])
            draw = rng.standard_normal if entry["distribution"] == "normal" else rng.random
            feed[entry["name"]] = np.asarray(draw(blank.shape), blank.dtype)
        pairs = self.manifest.get("state", ())
        if pairs:
            feed[self.manifest["reset"]] = np.array([self.state is None])
            feed |= self.state or {pair["input"]: self._blank(pair["input"]) for pair in pairs}
        names = [o.name for o in self.session.get_outputs()]
        raw = dict(zip(names, self.session.run(None, feed), strict=True))
        self.state = {pair["input"]: raw[pair["output"]] for pair in pairs}
        return raw

    def _blank(self, name):
        kind = onnx.TensorProto.DataType.Value(self.inputs[name].type[7:-1].upper())
        return np.zeros(self.inputs[name].shape, onnx.helper.tensor_dtype_to_np_dtype(kind))

    def _padded(self, entry, array):
        """The padding of an input may hold anything."""
        if not any(entry["counts"]):
            return array
        junk = {"f": np.nan, "b": True}.get(array.dtype.kind) or np.iinfo(array.dtype).max
        padded = np.full(self.inputs[entry["name"]].shape, junk, array.dtype)
        padded[tuple(slice(n) for n in array.shape)] = array
        return padded

    def _fault(self, raw, model, args, stray_rows, may_flag):
        exact = bool(raw[self.manifest["exact"]].item())
        try:
            with torch.no_grad():
                want = tensors(model(*pytree.tree_map_only((torch.Tensor, np.ndarray), _copy, args)))
        except EAGER_ERRORS as error:
            return f"eager raises {type(error).__name__}, yet exact is true" if exact else None
        if not exact:
            return None if may_flag else "exact is false"
        got = self.trimmed(raw)
        for output, real in zip(self.manifest["outputs"], got, strict=True):
            if np.count_nonzero(raw[output["name"]]) != np.count_nonzero(real):
                return f"padding of {output['name']} is not zero"
        outputs = zip(self.manifest["outputs"], got, strict=True)
        got = [real for output, real in outputs if not output.get("present") or raw[output["present"]].item()]
        if len(got) != len(want):
            return f"the file gives {len(got)} outputs, eager {len(want)}"
        if self.any_dtype:
            want = [w.astype(g.dtype) for w, g in zip(want, got, strict=True)]
        if self.manifest.get("batch"):  # a batch axis that eager's output lacks
            got = [g[0] if g.ndim > w.ndim else g for w, g in zip(want, got, strict=True)]
        return difference(want, got, stray_rows)

    def trimmed(self, raw):
        return [
            np.asarray(raw[output["name"]][tuple(slice(c and int(raw[c].item())) for c in output["counts"])])
            for output in self.manifest["outputs"]
        ]


def _copy(value):
    return value.copy() if isinstance(value, np.ndarray) else value.clone()


def difference(want, got, stray_rows=0.0):
    """Compare by position or, with `stray_rows` above 0, as one table of detections."""
    if [w.dtype for w in want] != [g.dtype for g in got]:
        return f"dtypes {[str(g.dtype) for g in got]}, eager {[str(w.dtype) for w in want]}"
    if stray_rows:
        return _table_difference(want, got, stray_rows)
    for index, (w, g) in enumerate(zip(want, got, strict=True)):
        if w.shape != g.shape:
            return f"output {index} has shape {g.shape}, eager {w.shape}"
        if not _close(w, g, _scale(w)):
            return f"output {index} has other values than eager"
    return None


def _table_difference(want, got, stray_rows):
    """Rounding in a deep network may swap or flip a few detections; the rest pair off, in order."""
    if [w.shape[1:] for w in want] != [g.shape[1:] for g in got] or len(set(map(len, got))) > 1:
        return f"shapes {[g.shape for g in got]}, eager {[w.shape for w in want]}"
    scales = [10 * _scale(w, least=1e-6) for w in want]
    free, in_order = list(range(len(got[0]))), []
    for row in range(len(want[0])):
        for other in free:
            if all(_close(w[row], g[other], s) for w, g, s in zip(want, got, scales, strict=True)):
                free.remove(other)
                place = bisect.bisect(in_order, other)  # longest rising run of partners
                in_order[place : place + 1] = [other]
                break
    rows = max(len(want[0]), len(got[0]))
    stray = rows - len(in_order)
    return f"{stray} of {rows} rows are unpaired or out of order" if stray > stray_rows * rows else None


def _scale(array, least=1.0):
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=least))


def _close(want, got, scale):
    if want.dtype.kind != "f":
        return np.array_equal(want, got)
    return np.allclose(got, want, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
