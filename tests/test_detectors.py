"""torchvision's detectors at full size, end to end."""

import csv
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import zoo
from support import judge

import stillgraph
from stillgraph._base import targets
from stillgraph._onnx.restrictions import target_faults
from stillgraph._sources.kinds import source_for
from stillgraph._sources.trees import Call
from stillgraph._tools import inspection
from stillgraph._verification.compare.comparison import compare
from stillgraph._verification.references.eager import eager_case

pytestmark = pytest.mark.slow
PHOTOS = [([photo],) for photo in zoo.photos()]
IN_CI = ("ssdlite320_mobilenet_v3_large", "fcos_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_320_fpn")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in IN_CI else pytest.mark.exhaustive) for n in zoo.DETECTORS]
)
def test_no_false_alarm_on_photos_and_derived_inputs(name, path):
    model = zoo.build(name)
    stillgraph.export(model, PHOTOS[0], path, verify=False)
    report = stillgraph.verify(model, path, PHOTOS)
    print(name, [(s.status, len(s.excused)) for s in report.samples], max(o.passes_at for o in report.outputs))
    assert report.passed, report
    assert [sample.status for sample in report.samples[:4]] == ["pass"] * 4


@pytest.mark.filterwarnings("ignore")
def test_the_script_of_onnx_tools_issue_66(path):
    ssd300 = zoo.build("ssd300_vgg16")

    @stillgraph.static_export()
    def script():
        torch.onnx.export(ssd300, torch.randn(1, 3, 300, 300), path, opset_version=11)

    script()
    judge.assert_static(path)
    assert onnx.load(path).opset_import[0].version == 11
    profile = inspection.profile(path)
    assert profile.macs == pytest.approx(34_985_765_664, rel=0.02)
    assert sum(row["Type"] == "Conv" for row in csv.DictReader(profile.csv.splitlines())) == 35


@pytest.mark.filterwarnings("ignore")
def test_ssd300_has_few_nodes_and_torchs_own_export_passes(path):
    model = zoo.build("ssd300_vgg16")
    assert stillgraph.export(model, PHOTOS[0], path, verify=False).nodes <= 1000
    torch.onnx.export(model, PHOTOS[0], path, dynamo=False)
    assert stillgraph.verify(model, path, PHOTOS, derive=False).passed


@pytest.mark.parametrize("name", IN_CI)
def test_openvino_gives_eagers_detections(name, path):
    import openvino

    model = zoo.build(name)
    stillgraph.export(model, PHOTOS[0], path, verify=False, target="openvino")
    graph = openvino.Core().read_model(path)
    assert not any(output.get_partial_shape().is_dynamic for step in graph.get_ops() for output in step.outputs())
    compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for sample in PHOTOS:
        raw, case = compiled(sample[0][0].numpy()), eager_case(source_for(model), "photo", Call.of(sample))
        found = compare(case, [np.array(raw[output][: raw["count"][0]]) for output in case.output_names])
        assert raw["exact"] and found.status == "pass", found.problems


FULL_SIZE = """
import sys, torch, zoo, stillgraph
from torch.nn import functional as F
model = zoo.build(sys.argv[1])
model.transform.min_size, model.transform.max_size = (800,), 1333
batch = [F.interpolate(photo[None], (800, 1333), mode="bilinear")[0] for photo in zoo.photos()[::2]]
result = stillgraph.export(model, (batch,), sys.argv[2], target="tensorrt")
print(result)
assert result.report.passed and all(output.shape[0] for output in result.report.outputs)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn"])
def test_a_batch_of_two_at_800_by_1333(name, path, request):
    command = [sys.executable, "-c", FULL_SIZE, name, str(path)]
    printed = subprocess.run(
        command, cwd=request.config.rootpath / "examples", check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print(printed)
    assert int(printed.split()[-1]) * 1024 < 8e9
    assert target_faults(onnx.load(path), targets.named("tensorrt")) == []
