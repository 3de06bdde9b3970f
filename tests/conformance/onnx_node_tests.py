"""ONNX's own operator tests as cases: those on plain numeric tensors that onnxruntime passes."""

import atexit
import shutil
import tempfile
import types
import warnings
from functools import partial

import numpy as np
import onnx
import torch
from conformance import judge
from onnx.backend.test.case.node import collect_testcases

DTYPES = {np.dtype(name) for name in "bool uint8 int8 int32 int64 float16 float32 float64".split()}


def cases(skip):
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch)
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if "_expanded" not in test.name:
            yield test.name, partial(_case, test, f"{scratch}/{test.name}.onnx", skip)


def _case(test, path, skip):
    model = test.model
    inputs, outputs = ([_array(x) for x in side] for side in test.data_sets[0])
    is_numeric = all(isinstance(x, np.ndarray) and x.dtype in DTYPES for x in inputs + outputs)
    if not inputs or not is_numeric or any(entry.domain for entry in model.opset_import):
        raise skip
    # Shapes and axes are constants in real files.
    for place in reversed(range(1, len(inputs))):
        if inputs[place].dtype == np.int64 and inputs[place].ndim <= 1:
            name = model.graph.input.pop(place).name
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(place), name))
    onnx.save(model, path)
    args = tuple(torch.from_numpy(x.copy()) for x in inputs)
    try:
        got = judge.tensors(judge.Original(path)(*args))
    except Exception as error:
        raise skip from error
    if judge.difference(outputs, got):
        raise skip
    opset = max(18, model.opset_import[0].version)
    return types.SimpleNamespace(build=lambda: path, samples=lambda: [args], OPTIONS={"opset": opset})


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value
