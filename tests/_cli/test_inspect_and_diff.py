import csv
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper


def test_inspect_a_static_file(exported):
    done = exported("inspect net.onnx --csv profile.csv --target tensorrt")
    assert done.status == 0
    assert all(
        part in done.out for part in ("Static: yes", "Conv x1", "MACs: ", "trim boxes by count", "no rule is broken")
    )
    rows = {row["Type"]: row for row in csv.DictReader(Path("profile.csv").read_text().splitlines())}
    assert int(rows["Conv"]["Forward_MACs"]) == 7 * 8 * 8 * (3 * 4 * 4 + 1)


BRANCHING = """
<ir_version: 8, opset_import: ["": 18]>
branching (bool flag, float[3] x) => (int64[1, n] found) {
    found = If (flag) <
        then_branch = hits () => (int64[1, n] inner) { inner = NonZero (x) },
        else_branch = none () => (int64[1, 1] fixed) { fixed = Constant <value = int64[1, 1] {0}> () }
    >
}
"""


def test_inspect_names_what_is_not_static_in_subgraphs_too(cli):
    onnx.save(onnx.parser.parse_model(BRANCHING), "legacy.onnx")
    done = cli("inspect legacy.onnx --csv profile.csv")
    assert done.status == 1 and not Path("profile.csv").exists()
    assert "If found: control flow" in done.out
    assert any("NonZero" in line and "inside a subgraph" in line for line in done.out.splitlines())


def test_inspect_lists_what_breaks_a_targets_rules(cli):
    Path("angles.py").write_text("def build(): return lambda x: x.asin()")
    cli("export angles.py:build -o angles.onnx --input 4")
    done = cli("inspect angles.onnx --target cuda")
    assert done.status == 1 and "Asin /Asin_1: no kernel (" in done.out


def test_diff_ignores_names(exported):
    model = onnx.compose.add_prefix(onnx.load("net.onnx"), "other_")
    onnx.save(model, "renamed.onnx")
    assert exported("diff net.onnx renamed.onnx").status == 0


def change_a_weight(graph):
    weight = next(tensor for tensor in graph.initializer if len(tensor.dims) == 4)
    array = numpy_helper.to_array(weight).copy()
    array[2, 1, 0, 3] = 9
    weight.CopyFrom(numpy_helper.from_array(array, weight.name))


def change_an_operator(graph):
    next(node for node in graph.node if node.op_type == "Tanh").op_type = "Sin"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_a_weight, "1 of 336 values differ; at [2, 1, 0, 3]"),
        (change_an_operator, "Sin()"),
        (lambda g: g.output.pop(), "B has 5"),
    ],
)
def test_diff_shows_the_first_difference(change, message, exported):
    model = onnx.load("net.onnx")
    change(model.graph)
    onnx.save(model, "changed.onnx")
    done = exported("diff net.onnx changed.onnx")
    assert done.status == 1 and message in done.out
