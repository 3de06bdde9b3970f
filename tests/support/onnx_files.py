"""Files of one or a few nodes, and a check of their exports against onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from support import serving

import stillgraph


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def levels(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def node(operator, inputs, outputs="y", **attributes):
    """`operator` may start with a domain and a colon. A dash is an input or an output that is left out."""
    domain, _, name = operator.rpartition(":")
    domain = {"ort": "com.microsoft", "ml": "ai.onnx.ml"}.get(domain, domain)
    names = ([x.strip("-") for x in listed.split()] for listed in (inputs, outputs))
    return helper.make_node(name, *names, domain=domain, **attributes)


def saved(path, nodes, feed, stored=None, opset=17, ml=3):
    """All sizes of its inputs are open, and its outputs are those of the last node."""
    nodes = nodes if isinstance(nodes, list) else [nodes]
    kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    inputs = [helper.make_tensor_value_info(name, kinds[name], [None] * x.ndim) for name, x in feed.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
    read = {name for step in nodes for name in step.input}
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items() if name in read]
    imports = [helper.make_opsetid(*entry) for entry in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", ml))]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, tensors)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), source := path.with_name("source.onnx"))
    return source


def varying(capacity=12, **axes):
    return {"dynamic_axes": {name: {axis: "n"} for name, axis in axes.items()}, "capacity": {"n": capacity}}


def check(source, feeds, path, tolerance=1e-4, **options):
    """Exports on the first feed alone. The file must be exact on all, and within that share of the largest entry."""
    result = stillgraph.export(source, feeds[0], path, **options)
    serving.assert_static(path)
    plain = ort.SessionOptions()
    plain.graph_optimization_level, plain.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    original, run = ort.InferenceSession(source, plain), stillgraph.load(path)
    for feed in feeds:
        got = run(**feed)[0] if options.get("dynamic_batch") else run(**feed)
        for ours, want in zip(got, original.run(None, feed), strict=True):
            assert (ours.dtype, ours.shape) == (want.dtype, want.shape)
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
            np.testing.assert_allclose(ours.astype(float), want, rtol=0, atol=tolerance * scale)
    return result
