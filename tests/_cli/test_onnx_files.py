"""An ONNX file as the commands' MODEL."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import stillgraph

BODY = "<float[3] limit = {0.5, 0.5, 0.5}> { mask = Greater(x, limit) [search] y = NonZero(mask) }"


def write(signature="(float[2, 3] x) => (int64[2, n] y)", body=BODY, name="in.onnx"):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17, "acme": 1]> g {signature} {body}')
    onnx.helper.set_model_props(model, {"labels": "cat, dög"})
    onnx.save(model, name)
    return model


def test_inspect_ends_with_the_command_that_makes_it_static(cli):
    write(name="my model.onnx")
    command = shlex.split(cli("inspect", "my model.onnx").out.rpartition("To make it static: ")[2])
    done = cli("", *command[1:])
    assert done.status == 0 and "search" in done.out
    static = onnx.load("my model.static.onnx")
    assert (static.graph.input[0].name, static.graph.output[0].name) == ("x", "y")
    assert {entry.key: entry.value for entry in static.metadata_props}["labels"] == "cat, dög"
    np.save("x.npy", np.float32([[1, 0, 1], [0, 0, 1]]))
    assert (
        "PASS: the file matches my model.onnx" in cli("verify", "my model.onnx", command[-1], "--samples", "x.npy").out
    )
    assert stillgraph.verify("my model.onnx", "my model.static.onnx", [{"x": np.load("x.npy")}]).passed


def test_inspect_suggests_only_a_command_that_works(cli):
    write("(float[n, 3, h, w] x) => (float[] y)", "{ y = AveragePool<kernel_shape = [300, 300]>(x) }")
    command = shlex.split(cli("inspect in.onnx").out.rpartition("To make it static: ")[2])
    assert cli("", *command[1:]).status == 0
    write("(int64[1] size) => (float[] y)", "{ y = ConstantOfShape(size) }")
    assert "It takes a real input" in cli("inspect in.onnx").out
    write(body="{ mask = acme.Search(x) y = NonZero(mask) }")
    told = " ".join(cli("inspect in.onnx").out.split())
    assert "cannot be made static" in told and "Search" in told and "stillgraph export" not in told


def test_open_sizes_are_named_with_their_flag(cli):
    write("(float[rows, 3] x) => (int64[2, n] y)")
    assert "sizes open: rows. Add --input x=ROWSx3" in " ".join(cli("export in.onnx -o out.onnx").err.split())
    assert cli("inspect in.onnx").out.rstrip().endswith("--input x=1x3")
    assert cli("export in.onnx -o out.onnx --input x=4x3 --dynamic-axes x:0=rows --capacity rows=4:8").status == 0
    assert stillgraph.load("out.onnx")(np.ones((7, 3), np.float32))[0].shape == (2, 21)
    assert "float32['rows', 3], but got float32[4, 2]" in cli("export in.onnx -o out.onnx --input 4x2").err


def test_a_photo_as_the_example_and_any_batch(cli):
    write("(float[1, 3, h, w] x) => (float[] y)", "{ y = GlobalAveragePool(x) }")
    assert cli("export in.onnx -o out.onnx --input photos/b.PNG --dynamic-batch").status == 0
    assert len(stillgraph.load("out.onnx")(np.ones((5, 3, 32, 36), np.float32))) == 5


def with_weights_at(location):
    model = write()
    (limit,) = model.graph.initializer
    limit.ClearField("float_data")
    limit.data_location = limit.EXTERNAL
    limit.external_data.add(key="location", value=location)
    Path("in.onnx").write_bytes(model.SerializeToString())


def nested(levels):
    body = "y = Neg(x)"
    for level in range(levels):
        inner = body.replace("y =", f"y{level} =", 1)
        body = f"y = If(c) <then_branch = a () => (float y{level}) {{ {inner} }}, "
        body += f"else_branch = b () => (float z{level}) {{ z{level} = Abs(x) }}>"
    write("(float x, bool c) => (float y)", f"{{ {body} }}")


BAD = {
    "not a whole ONNX file": lambda: Path("in.onnx").write_bytes(write().SerializeToString()[:60]),
    "git lfs pull": lambda: Path("in.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d\n"),
    "gone.data, which does not exist": lambda: with_weights_at("gone.data"),
    "outside its folder": lambda: with_weights_at("../weights.data"),
    "Magic of the domain acme, in the node trick": lambda: write(body="{ [trick] y = acme.Magic(x) }"),
    "more than 16 levels deep": lambda: nested(17),
    "of the type sequence": lambda: write("(seq(float[3]) x) => (int64 y)", "{ y = SequenceLength(x) }"),
    "does not exist": lambda: None,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files(message, cli):
    BAD[message]()
    done = cli("export in.onnx -o out.onnx")
    assert done.status != 0 and message in " ".join(done.err.split()) and "Traceback" not in done.err
    assert not Path("out.onnx").exists()


def test_weights_beside_the_file_are_read_and_nothing_of_it_is_overwritten(cli):
    with_weights_at("out.onnx.data")
    np.float32([9, 0, 9]).tofile("out.onnx.data")
    for output in ("in.onnx", "out.onnx"):
        assert "named twice" in cli(f"export in.onnx -o {output} --external-data").err
    assert cli("export in.onnx -o other.onnx").status == 0
    assert stillgraph.load("other.onnx")(np.ones((2, 3), np.float32))[0].tolist() == [[0, 1], [1, 1]]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_file_above_two_gigabytes(cli):
    rows = 140_000
    model = write("(int64[3] x) => (float[] y)", "{ y = Gather(table, x) }")
    table = model.graph.initializer.add(name="table", dims=[rows, 4096], data_type=onnx.TensorProto.FLOAT)
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table.data")
    table.external_data.add(key="length", value=str(4 * 4096 * rows))
    np.arange(rows, dtype=np.float32).repeat(4096).tofile("table.data")
    Path("in.onnx").write_bytes(model.SerializeToString())
    assert cli("export in.onnx -o out.onnx").status == 0
    assert stillgraph.load("out.onnx")(np.array([0, 7, rows - 1]))[0][:, 5].tolist() == [0, 7, rows - 1]
