"""Exported files in QNN's emulator, tract and OpenVINO, and in the builder of TensorRT for RTX."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import onnx
import pytest
import torch
import zoo
from support import generating, toolchains
from torchvision.ops import batched_nms, box_iou, roi_align

import stillgraph
from stillgraph._base import targets
from stillgraph._onnx.restrictions import target_faults
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._tools import inspection

pytestmark = pytest.mark.toolchain


def post_process(boxes, scores, labels):
    passed = scores > 0.3
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    keep = batched_nms(boxes, scores, labels, 0.5)[:50]
    return boxes[keep], scores[keep], labels[keep]


def scene(side, levels=300, top=1.0):
    """Boxes at 5 by 5 places, whose overlaps are far from the threshold. Few `levels` make tied scores."""
    g = torch.Generator().manual_seed(0)
    corner = side * (2 * torch.randint(5, (300, 2), generator=g) + 0.1 * torch.rand(300, 2, generator=g))
    scores = top * (torch.randperm(300, generator=g) % levels) / levels
    return torch.cat([corner, corner + side], 1), scores, torch.randint(3, (300,), generator=g)


SCENES = [scene(30), scene(400), scene(0.01), scene(30, levels=4), scene(30, top=0.1)]


def pooled(x, boxes):
    features = roi_align(x, [boxes[boxes[:, 0] < 4]], 2, sampling_ratio=2).flatten(1)
    return features, x.flatten().softmax(0), torch.zeros(8).index_add(0, features.argmax(1), features[:, 0])


IMAGE = torch.arange(192, dtype=torch.uint8).view(8, 8, 3)


def cropped(image):
    return image[2:, 2:].permute(2, 0, 1) + 200


def inspected(path, target):
    return inspection.inspect_file(path, targets.named(target), needs_profile=False).text


def line_in(function, offset=1):
    return f"test_toolchains.py:{function.__code__.co_firstlineno + offset}"


def maps_and_boxes():
    g = torch.Generator().manual_seed(0)
    corner = 8 * torch.rand(6, 2, generator=g)
    return torch.randn(1, 2, 9, 9, generator=g), torch.cat([corner, corner + 3], 1)


@pytest.mark.parametrize(("toolchain", "options"), [("qnn", {"whole": True}), ("tract", {}), ("openvino", {})])
def test_a_post_processor_is_right(toolchain, options, path):
    assert stillgraph.export(post_process, SCENES[0], path, target=toolchain).warnings == []
    assert toolchains.outcomes(toolchain, path, post_process, SCENES, **options) == ["right"] * len(SCENES)


def test_a_file_with_no_target_is_flagged_on_qnn(path):
    stillgraph.export(post_process, SCENES[0], path)
    assert toolchains.outcomes("qnn", path, post_process, SCENES, whole=True) == ["flagged"] * len(SCENES)


@pytest.mark.parametrize("length", [3000, 6000])
def test_counts_and_places_do_not_round_on_qnn(length, path):
    def model(x):
        places = (x > 0).nonzero()[:, 0]
        return places, places % 7, (x > -1).sum(), (x > 0).cumsum(0), x.sort(descending=True, stable=True).indices[:99]

    samples = [(torch.randn(length, generator=torch.Generator().manual_seed(0)).round() + shift,) for shift in (0, 2)]
    stillgraph.export(model, samples[0], path, target="qnn", capacity=length)
    assert toolchains.outcomes("qnn", path, model, samples) == ["right"] * 2


@pytest.mark.parametrize("toolchain", ["qnn", "tract"])
def test_rois_and_scatters_are_right(toolchain, path):
    stillgraph.export(pooled, maps_and_boxes(), path, target=toolchain)
    assert toolchains.outcomes(toolchain, path, pooled, [maps_and_boxes()]) == ["right"]


def test_a_quotient_on_a_threshold_decides_as_in_eager_in_tract(path):
    def model(a, b):
        return (a / b).floor(), a / b >= 3

    b = torch.arange(1.0, 200)
    stillgraph.export(model, (3 * b, b), path, target="tract")
    assert toolchains.outcomes("tract", path, model, [(3 * b, b), (7 * b, b)]) == ["right"] * 2


def test_tensorrt_rtx_builds_what_is_exported_for_it(path):
    stillgraph.export(pooled, maps_and_boxes(), path)
    assert not inspection.inspect_file(path, targets.named("tensorrt-rtx"), False).is_fit
    for model, args in ((pooled, maps_and_boxes()), (post_process, SCENES[0]), (cropped, (IMAGE,))):
        stillgraph.export(model, args, path, target="tensorrt-rtx")
        assert "Toolchain tensorrt-rtx: builds it whole" in inspected(path, "tensorrt-rtx")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", zoo.DETECTORS)
def test_tensorrt_rtx_builds_every_detector(name, path):
    stillgraph.export(zoo.build(name), (zoo.photos()[:1],), path, target="tensorrt-rtx", verify=False)
    assert "no rule is broken\nToolchain tensorrt-rtx: builds it whole" in inspected(path, "tensorrt-rtx")


def test_a_file_with_no_target_is_right_where_openvino_orders_ties(path):
    stillgraph.export(post_process, SCENES[0], path)
    assert toolchains.outcomes("openvino", path, post_process, SCENES) == ["right"] * 5


@pytest.mark.parametrize("toolchain", ["qnn", "openvino"])
@pytest.mark.parametrize("model", [lambda x: (x * x) % 7, lambda x: (x * 40000).sum() > 0, lambda x: x.cumsum(0) * x])
def test_an_integer_that_leaves_int32_is_flagged(model, toolchain, path):
    small, large = (torch.tensor([0, 1, 0]),), (torch.tensor([1, 60000, 50000]),)
    stillgraph.export(model, large, path, target=toolchain)
    assert toolchains.outcomes(toolchain, path, model, [small, large]) == ["right", "flagged"]
    with pytest.raises(stillgraph.StillgraphError, match="computes int64 as int32"):
        stillgraph.load(path, provider=toolchain)(large[0].numpy() << 20)


def test_the_models_own_overflow_is_flagged_on_qnn(path):
    def model(boxes):
        return box_iou(boxes, boxes)

    samples = [(scene(side)[0][:9],) for side in (30, 400)]
    stillgraph.export(model, samples[1], path, target="qnn")
    assert toolchains.outcomes("qnn", path, model, samples) == ["right", "flagged"]


@pytest.mark.parametrize("toolchain", ["qnn", "tract", "openvino"])
def test_verify_runs_in_the_toolchain(toolchain, path):
    def model(x, threshold=0.0):
        kept = x[x > threshold]
        return kept * 2 if len(kept) > 3 else -kept

    samples = [(torch.linspace(-1, 1, 8),), (torch.linspace(-3, 1, 8),)]
    report = stillgraph.export(
        model, samples[0], path, samples=samples[1:], target=toolchain, providers=toolchain
    ).report
    assert report.passed and not report.gaps and {sample.provider for sample in report.samples} == {toolchain}
    assert stillgraph.verify(lambda x: model(x, 0.5), path, samples, providers=toolchain).verdict == "fail"


def test_inspect_names_the_line_of_a_fallback_and_of_a_refusal(path):
    def model(x, index):
        return x.index_add(0, index, x * 2)

    stillgraph.export(model, (torch.randn(6), torch.arange(6) // 2), path)
    assert f"  {line_in(model)}: ScatterElements x1" in inspected(path, "qnn")
    assert f"from {line_in(model)}\nToolchain tensorrt-rtx: does not build it" in inspected(path, "tensorrt-rtx")


SCATTER = "(float[4] x, int64[4] i) => (float[4] y) {y = ScatterElements %s (x, i, x)}"
POOL = "(float[1,1,4,4] x) => (float[1,1,?,?] y) {%s = MaxPool <kernel_shape=[2,2] %s> (x)}"
RESIZE = "(float[1,1,4,4] x) => (float[1,1,2,2] y) <int64[4] s={1,1,2,2}> {y = Resize <%s> (x,,,s)}"
TOPK = "(float[5000] x) => (float[?] y) <int64[1] k={%d}> {y, i = TopK(x, k)}"
SMALL_GRAPHS = [
    "(uint8[4,4] x) => (float[4,4] y) {t = Transpose(x) y = Cast <to=1> (t)}",
    "(uint8[4] x) => (int32[4] y) {y = Cast <to=6> (x)}",
    "(int32[4] x) => (uint8[4] y) {y = Cast <to=2> (x)}",
    "(float[4] x) => (float[4] y) {t = Cast <to=2> (x) y = Cast <to=1> (t)}",
    "(float[4] x) => (float[4] y) {t = Cast <to=5> (x) y = Cast <to=1> (t)}",
    "(int32[4] x) => (int32[4] y) {y = BitwiseAnd(x, x)}",
    "(int32[4,4] x) => (int32[4,4] y) {y = MatMul(x, x)}",
    "(int32[4] x) => (int32[4] y) <int64 axis={0}> {y = CumSum(x, axis)}",
    "(bool[4] x) => (bool[6] y) <int64[2] pads={1,1}> {y = Pad(x, pads)}",
    "(float[4,4] x) => (float y) {y = Det(x)}",
    "(float[5] x) => (float[5] y) {y = Softmax(x)}",
    *(SCATTER % how for how in ("", '<reduction="add">')),
    *(POOL % how for how in (("y", ""), ("y, i", ""), ("y", ", dilations=[2,2]"))),
    *(RESIZE % how for how in ('mode="cubic"', 'mode="linear", antialias=1')),
    *(TOPK % k for k in (3839, 4000)),
]


def test_the_table_of_tensorrt_rtx_says_what_its_builder_does(path):
    from stillgraph._runtime.toolchains import for_tensorrt_rtx

    for graph in SMALL_GRAPHS:
        onnx.save(model := onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {graph}'), path)
        try:
            builds = bool(for_tensorrt_rtx.engine_of(str(path), "any"))
        except (RuntimeError, SystemExit):
            builds = False
        assert builds == (not target_faults(model, targets.named("tensorrt-rtx"))), graph


@pytest.mark.parametrize(
    ("target", "precision"), [("tensorrt-rtx", "float16"), ("tensorrt-rtx", "int8"), ("qnn", "int8")]
)
def test_ssdlite_in_low_precision_is_taken_whole(target, precision, path):
    model, example = zoo.build("ssdlite320_mobilenet_v3_large"), (zoo.photos()[:1],)
    stillgraph.export(model, example, path, target=target, precision=precision, verify=False)
    assert f"no rule is broken\nToolchain {target}: builds it whole" in inspected(path, target)


def test_a_transformer_with_a_mask_and_a_varying_length_is_exact_on_qnn(path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertModel(BertConfig(vocab_size=50, **sizes), add_pooling_layer=False).eval()
    samples = [(torch.tensor([[3, 4, 5, 6, 7]]), torch.tensor([mask])) for mask in ([1, 1, 1, 0, 0], [1] * 5)]
    axes = {name: {1: "tokens"} for name in ("input_ids", "attention_mask")}
    options = {"dynamic_axes": axes, "capacity": 8, "target": "qnn", "providers": ["qnn"]}
    report = stillgraph.export(model, samples[0], path, samples=samples[1:], **options).report
    assert report.passed and not report.providers["qnn"].fallen_back


def test_a_language_model_is_taken_whole_and_runs_on_qnn(path):
    model = generating.small("llama", initializer_range=0.05, num_hidden_layers=1)
    for target in ("tensorrt-rtx", "qnn"):
        result = generating.exported(model, path, target=target, capacity={"context": 12, "tokens": (1, 4)})
        assert all("builds it whole" in inspected(graph, target) for graph in (path, *result.later))
    assert stillgraph.verify(model, path, generating.prompts(model)[:1], providers=["qnn"]).passed


def test_w8a16_is_taken_whole_also_with_a_large_bias(path):
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1)),
        torch.rand(1, 8, 9, 9),
    )
    model[0].weight.data[0] *= 1e-4
    report = stillgraph.export(model, (x,), path, target="qnn", precision="w8a16", providers=["qnn"]).report
    assert report.agreement > 0.95
    assert report.providers["qnn"].fallen_back == {"QuantizeLinear": 1, "DequantizeLinear": 1}  # of input and output


def test_silu_is_as_accurate_as_float16_on_qnn(path):
    model, x = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.SiLU()), torch.randn(1, 8, 16, 16)
    stillgraph.export(model, (x,), path, target="qnn")
    want = model(x).detach().numpy()
    assert (stillgraph.load(path, provider="qnn")(x.numpy())[0] - want).std() < 1e-3 * want.std()


def test_a_network_in_float16_is_judged_by_agreement(path):
    """With no target, SiLU keeps the form that QNN approximates."""
    model = torch.nn.Sequential(
        *(x for _ in range(12) for x in (torch.nn.Conv2d(16, 16, 1, bias=False), torch.nn.SiLU()))
    )
    for layer in model[::2]:
        torch.nn.init.orthogonal_(layer.weight, gain=1.9)
    stillgraph.export(model, (x := torch.randn(1, 16, 16, 16),), path)
    report = stillgraph.verify(model, path, [x], providers=["qnn"], derive=False)
    assert report.passed and report.precision == "float16" and 0.9 < report.agreement < 1
    assert not stillgraph.verify(model, path, [x], providers=["qnn"], derive=False, tolerance=0.03).passed
    assert not stillgraph.verify(lambda x: 0.7 * model(x), path, [x], providers=["qnn"], derive=False).passed


def test_the_devices_part_of_a_split_runs_on_the_provider(path):
    def model(x):
        scores = network(x).flatten()
        return scores[scores > 0.5].topk(3).indices

    network, x = torch.nn.Conv2d(3, 16, 1), 2 * torch.randn(1, 3, 4, 4)
    stillgraph.export(model, (x,), path, split=True)  # the whole file has no target, so it would be flagged there
    run = stillgraph.load(path, provider="qnn")
    assert run(x.numpy())[0].tolist() == model(x).tolist()
    with pytest.raises(stillgraph.InexactError, match="beyond float16"):
        run(1e6 * x.numpy())


@pytest.mark.parametrize("name", os.environ.get("STILLGRAPH_TEST_RECIPES", "qnn tensorrt-rtx tract openvino").split())
def test_the_recipe_of_the_docs(name, tmp_path):
    root = Path(__file__).parents[1]
    (recipe,) = re.findall(r"```sh\n(stillgraph export.*?)```", (root / "docs/accelerators.md").read_text(), re.DOTALL)
    (tmp_path / "examples").symlink_to(root / "examples")
    paths = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    can_do = {"verify": TOOLCHAINS[name].runs, "build": TOOLCHAINS[name].file}
    steps = " && ".join(line for line in recipe.splitlines() if can_do.get(line.split()[1], True))
    done = subprocess.run(
        ["sh", "-c", steps], cwd=tmp_path, env=os.environ | paths | {"TOOLCHAIN": name}, capture_output=True, text=True
    )
    assert done.returncode == 0 and f"Toolchain {name}: builds it" in done.stdout, done.stdout + done.stderr
