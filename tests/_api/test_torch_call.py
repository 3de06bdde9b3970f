"""Each call goes through torch's own exporter and through ours. Both files must answer one feed alike."""

import collections
import dataclasses

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import stillgraph

pytestmark = pytest.mark.filterwarnings("ignore")

A, B, C = (torch.full((2, 3), value) for value in (1.0, 2.0, 3.0))
BATCH, WIDTH = Dim("rows"), Dim("width", max=8)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Fields)


def mix(*tensors):
    """Tells each tensor from the others."""
    return sum(10**place * x.sum(1) for place, x in enumerate(tensors))


def module(forward):
    return type("Model", (nn.Module,), {"forward": forward})().eval()


class Three(nn.Module):
    def forward(self, a, b, c):
        return a.sum(1) + 10 * b.sum(1) + 100 * c.sum(1)


class Scaled(nn.Module):
    def forward(self, a, k: float, b):
        return a.sum(1) * k + b.sum(1)


def assert_read_alike(path, model, args, *, names="pqrs", varied=(), **call):
    """`varied` has the shape of each tensor, where it is not the example's."""
    theirs = path.with_name("theirs.onnx")
    with stillgraph.static_export(verify=False, simplify=False):
        torch.onnx.export(model, args, path, input_names=list(names), **call)
    torch.onnx.export(model, args, theirs, input_names=list(names), verbose=False, optimize=False, **call)
    session, run = onnxruntime.InferenceSession(theirs), stillgraph.load(path)
    tensors = [x.name for x in session.get_inputs() if x.shape]
    assert [x if x in names else "" for x in run.input_names] == [x if x in names else "" for x in tensors]
    arrays = [torch.rand(shape).numpy() for shape in varied or [(2, 3)] * len(tensors)]
    numbers = {x.name: np.array(2, np.float64 if "double" in x.type else np.int64) for x in session.get_inputs()}
    outputs = [x.name for x in session.get_outputs() if x.shape]
    wanted, got = session.run(outputs, numbers | dict(zip(tensors, arrays, strict=True))), run(*arrays)
    items = got if isinstance(got, list) else [got]
    for place, (name, want) in enumerate(zip(outputs, wanted, strict=True)):
        key = name if name in call.get("output_names", ()) else place
        np.testing.assert_allclose(np.concatenate([item[key] for item in items]), want, rtol=1e-5)


BOTH = {
    "keywords out of order": (Three(), (A,), {"kwargs": {"c": C, "b": B}, "names": "pqr"}),
    "a last dict": (Three(), (A, {"c": C, "b": B}), {"names": "pqr"}),
    "only a dict": (Three(), ({"c": C, "a": A, "b": B},), {"names": "pqr"}),
    "a float": (Scaled(), (A, 2.0, B), {"names": "pqr"}),
    "an int in a list": (
        module(lambda _, xs, c: mix(xs[0], xs[2], c) * xs[1]),
        ([A, 2, B], C),
        {},
    ),
    "None and a string": (module(lambda _, a, m, s, b: mix(a, b)), (A, None, "x", B), {"names": "pq"}),
    "a flag's default": (
        module(lambda _, a, flag=True, b=None: mix(a, b) if flag else a),
        (A, {"b": B}),
        {"names": "pqr"},
    ),
    "a tensor as default": (module(lambda _, a, c=C, b=None: mix(a, b, c)), (A, {"b": B}), {"names": "pq"}),
    "a dict as argument": (
        module(lambda _, a, d: mix(a, d["b"], d["c"])),
        (A, {"c": C, "b": B}, {}),
        {"names": "pqr"},
    ),
    "starred": (module(lambda _, *xs: mix(*xs)), (A, B, C), {"names": "pq"}),
    "dynamic_axes on keywords": (
        Three(),
        ({"c": C, "a": A, "b": B},),
        {"names": "pqr", "dynamic_axes": {name: {0: "n"} for name in "pqr"}, "varied": [(4, 3)] * 3},
    ),
    "None among the results": (
        module(lambda _, a: (a + 1, None, {"z": a * 2, "y": a * 3})),
        A,
        {"names": "p", "output_names": ["x", "y", "z"]},
    ),
}
TRACER = {
    "one tensor twice": (Three(), (A, A, A), {"names": "pqr"}),
    "a bare dict": (Three(), {"c": C, "a": A, "b": B}, {"names": "pqr"}),
    "a key too many": (Three(), (A, B, {"z": A, "c": C}), {"names": "pqr"}),
    "a list": (module(lambda _, xs: mix(*xs)), [A, B], {"names": "pq"}),
    "a dict before empty kwargs": (module(lambda _, d=None: mix(d["x"])), ({"x": A},), {"kwargs": {}, "names": "p"}),
    "a number's name in dynamic_axes": (
        Scaled(),
        (A, 2.0, B),
        {"names": "pqr", "dynamic_axes": {"p": [0], "r": [0]}, "varied": [(4, 3)] * 2},
    ),
    "a size among the results": (
        module(lambda _, a: (a + 1, a.shape[0], a * 2)),
        (A,),
        {"names": "p", "output_names": ["x", "n", "y"]},
    ),
}
ROWS = {0: BATCH}
DYNAMO = {
    "keyword-only": (module(lambda _, a, *, b, c: mix(a, b, c)), (A,), {"kwargs": {"c": C, "b": B}}),
    "shapes of *args": (
        module(lambda _, *xs: mix(*xs)),
        (A, B),
        {"dynamic_shapes": {"xs": (ROWS, ROWS)}, "varied": [(4, 3)] * 2},
    ),
    "shapes of *args, in a tuple": (
        module(lambda _, a, *xs: mix(a, *xs)),
        (A, B, C),
        {"dynamic_shapes": (None, (None, {1: WIDTH})), "varied": [(2, 3), (2, 3), (2, 7)]},
    ),
    "shapes of keywords out of order": (
        Three(),
        (A,),
        {"kwargs": {"c": C, "b": B}, "dynamic_shapes": (None, None, {1: WIDTH}), "varied": [(2, 3), (2, 7), (2, 3)]},
    ),
    "shapes of **kwargs": (
        module(lambda _, **named: mix(named["b"], named["c"])),
        ({"c": C, "b": B},),
        {"dynamic_shapes": {"named": {"c": None, "b": {1: WIDTH}}}, "varied": [(2, 3), (2, 7)]},
    ),
    "shapes in containers": (
        module(lambda _, pair, fields, k: mix(*pair, fields.first, fields.second) * k),
        (Pair(A, B), Fields(A + 1, C), 2),
        {
            "dynamic_shapes": (Pair(None, [None, WIDTH]), [{1: WIDTH}, None], None),
            "varied": [(2, 3), (2, 7), (2, 7), (2, 3)],
        },
    ),
    "a dynamic int": (
        module(lambda _, a, k, b: mix(a, b) * k),
        (A, 2, B),
        {"dynamic_shapes": (None, Dim.DYNAMIC, None)},
    ),
}


@pytest.mark.parametrize("name", BOTH | TRACER)
def test_the_tracer(name, path):
    model, args, call = (BOTH | TRACER)[name]
    assert_read_alike(path, model, args, dynamo=False, **call)


@pytest.mark.slow
@pytest.mark.parametrize("name", BOTH | DYNAMO)
def test_dynamo(name, path):
    model, args, call = (BOTH | DYNAMO)[name]
    assert_read_alike(path, model, args, **call)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    ("shapes", "varied"),
    [
        (None, ()),
        ({"a": ROWS, "k": None, "b": ROWS}, [(5, 3)] * 2),
        ({"a": ROWS, "k": None, "b": {0: BATCH, 1: WIDTH}}, [(1, 3), (1, 8)]),
    ],
)
def test_an_exported_program(shapes, varied, dynamo, path):
    program = torch.export.export(Scaled(), (A,), {"b": B, "k": 2.0}, dynamic_shapes=shapes)
    assert_read_alike(path, program, (), names="pq", varied=varied, dynamo=dynamo)


@pytest.mark.slow
def test_shapes_that_are_collected_by_tensor(path):
    shapes = torch.export.ShapesCollection()
    shapes[B] = {1: WIDTH}
    with stillgraph.static_export():
        torch.onnx.export(Three(), (A, B, C), path, dynamic_shapes=shapes)
    assert stillgraph.load(path)(A, torch.ones(2, 8), C)[0].tolist() == [983, 983]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(path):
    assert_read_alike(path, torch.jit.script(Scaled()), (A, 2.0, B), names="pqr", dynamo=False)
    assert_read_alike(path, torch.jit.script(Three()), (A, {"c": C, "b": B}), names="pqr", dynamo=False)
    assert_read_alike(path, torch.jit.trace(Three(), (A, B, C)), (A, B, C), names="pqr", dynamo=False)


def test_a_name_that_falls_to_a_number_is_told(path):
    with stillgraph.static_export(), pytest.warns(UserWarning, match="'k' falls to a number, which is fixed"):
        torch.onnx.export(Scaled(), (A, 2.0, B), path, input_names=["a", "k", "b"], dynamo=False)


def test_reading_the_results_leaves_the_model_as_it_was(path):
    model = nn.Sequential(nn.BatchNorm1d(3))
    model.calls = torch.zeros(())
    model.register_forward_hook(lambda own, *_: own.calls.add_(1) * A)
    with stillgraph.static_export():
        torch.onnx.export(model, (A,), path, output_names=["y"])
    assert stillgraph.load(path).input_names == ["input"]
    assert (model.calls, model.training, model[0].num_batches_tracked) == (0, True, 0)


def test_a_last_dict_that_can_only_be_an_argument(path):
    with stillgraph.static_export():
        torch.onnx.export(module(lambda _, a, d: a - d["x"]), (A, {"x": B}), path)
    assert stillgraph.load(path).input_names == ["a", "x"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"z": ROWS}, "names 'z'"), ((ROWS,), "has 1 entries"), (({2: BATCH}, None, None), "has no axes")],
)
def test_shapes_that_do_not_fit_the_call(shapes, message, path):
    with stillgraph.static_export(), pytest.raises(stillgraph.StillgraphError, match=message):
        torch.onnx.export(Three(), (A, B, C), path, dynamic_shapes=shapes)
