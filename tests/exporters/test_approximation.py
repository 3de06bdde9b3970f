"""Files in float16 and int8: the network is approximate, and the decisions are exact."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import judge
from torch import nn
from torch.ao import quantization as qat
from torchvision.ops import box_convert, nms, roi_align

import stillgraph
from stillgraph._tools.inspection import inspect_file
from stillgraph._verification.compare import agreement
from stillgraph._verification.reports import formats, page
from stillgraph._verification.reports.gallery import Gallery
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.legalize.precision import border, to_float16

PRECISIONS = ("float16", "int8")


def drawn(count, *shape):
    return [(x,) for x in torch.randn(count, *shape, generator=torch.Generator().manual_seed(1))]


PHOTOS = drawn(6, 1, 3, 16, 16)


class TwoStages(nn.Module):
    """Its boxes lie around 5,000, where float16 has steps of 4, and their areas are beyond its range."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU())
        self.proposals, self.head = nn.Conv2d(64, 5, 1), nn.Linear(256, 16)
        self.register_buffer("centres", 5000 + 700 * torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0)))

    def forward(self, photo):
        features = self.body(photo)
        raw = self.proposals(features)[0].flatten(1).T
        boxes = box_convert(torch.cat([self.centres + raw[:, :2], 400 * raw[:, 2:4].exp()], 1), "cxcywh", "xyxy")
        boxes = boxes[nms(boxes, raw[:, 4].sigmoid(), 0.5)[:12]]
        return boxes, self.head(roi_align(features, [boxes - 5000], 2, 1 / 700, 2).flatten(1))


def stored(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def export(model, samples, path, precision, **options):
    return stillgraph.export(model, samples[0], path, samples=samples[1:], precision=precision, **options)


@pytest.mark.parametrize("target", [None, "tensorrt", "qnn"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_network_shrinks_and_the_boxes_keep_their_digits(precision, target, path):
    model = TwoStages()
    result = export(model, PHOTOS, path, precision, target=target)
    judge.assert_static(path)
    weights = [array for array in stored(path).values() if array.ndim > 1 and array.size > 800 and array.dtype != bool]
    assert len(weights) == 3 and {str(array.dtype) for array in weights} == {precision}
    assert result.report.passed and result.precision.agreement == result.report.agreement >= 0.9
    got, want = stillgraph.load(path)(PHOTOS[0][0].numpy()), model(*PHOTOS[0])
    assert [array.dtype for array in got] == [np.float32] * 2
    centres = [(boxes[:, None, :2] + boxes[:, None, 2:]) / 2 for boxes in (got[0], want[0].detach().numpy())]
    assert np.median(np.abs(centres[0] - centres[1].swapaxes(0, 1)).sum(2).min(1)) < 0.05


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_manifest_and_every_report_carry_the_precision(precision, path):
    model = TwoStages()
    summary = str(export(model, PHOTOS, path, precision))
    assert judge.File(path).manifest["precision"]["name"] == precision
    report = stillgraph.verify(model, path, PHOTOS)
    assert report.passed and stillgraph.Report.from_json(report.to_json()).agreements == report.agreements
    assert json.loads(report.to_json())["precision"] == precision
    texts = str(report), formats.as_markdown(report), formats.as_junit(report), page.as_html(report, Gallery())
    for text in (*texts, summary, inspect_file(path, None, False).text):
        assert precision in text and f"{report.agreement:.3f}" in text
    assert stillgraph.verify(TwoStages(), path, PHOTOS).verdict == "fail"


def test_with_enough_samples_some_are_held_out(path):
    samples = drawn(16, 4, 64)
    samples[3] = (samples[3][0] * 50,)  # calibration would make room for it
    with pytest.raises(stillgraph.VerificationError) as failed:
        export(nn.Sequential(nn.Linear(64, 64), nn.Flatten(0)), samples, path, "int8", min_agreement=1)
    assert failed.value.report.held_out == [f"sample {place}" for place in (2, 6, 10, 14)]
    result = export(nn.Sequential(nn.Linear(64, 64), nn.Flatten(0)), samples, path, "int8", min_agreement=0)
    values = {found.samples: found.value for found in result.report.agreements}
    assert values["held out"] < 0.5 < 0.95 < values["calibration"]
    assert (result.precision.calibrated_on, result.precision.held_out) == (12, 4)


def with_an_outlier():
    layers = [nn.Linear(64, 64) for _ in range(5)]
    with torch.no_grad():  # one channel takes all of the range, and the next layer ignores it
        layers[2].bias[0], layers[3].weight[:, 0] = 3000, 0
    return nn.Sequential(*layers, nn.Flatten(0))


def test_the_layer_that_hurts_is_found_kept_and_listed(path):
    model, samples = with_an_outlier(), drawn(4, 8, 64)
    assert export(model, samples, path, "int8", min_agreement=0).report.agreement < 0.8
    result = export(model, samples, path, "int8")
    (kept,) = result.precision.kept
    assert (kept.kept_as, kept.macs) == ("int8 weights, float32 arithmetic", 8 * 64 * 64) and kept.kept_as in str(
        result
    )


def test_an_agreement_out_of_reach_leaves_no_file(path):
    with pytest.raises(stillgraph.VerificationError, match=r"reaches 0\.9\d+ with up to half.*min_agreement is 0.9999"):
        export(with_an_outlier(), drawn(4, 8, 64), path, "int8", min_agreement=0.9999)
    assert not list(path.parent.iterdir())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_regression_that_int8_ruins_is_not_saved_by_its_mean(path):
    model = nn.Sequential(nn.Conv1d(16, 64, 1), nn.ReLU(), nn.Conv1d(64, 1, 1)).requires_grad_(False)
    model[2].bias += 20
    export(model, drawn(4, 64, 16, 1), path, "int8")
    model[0].weight[:, 0] /= 1000  # a feature in other units takes all of the input's range
    samples = [(x * torch.tensor([1000.0] + [1] * 15)[:, None],) for (x,) in drawn(4, 64, 16, 1)]
    with pytest.raises(stillgraph.VerificationError, match=r"reaches 0\.000.*what tells the samples apart"):
        export(model, samples, path, "int8")


@pytest.mark.parametrize("options", [{}, {"target": "openvino", "dynamic_batch": True}])
def test_an_agreement_is_not_bought_with_all_of_the_arithmetic(options, path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)), nn.Flatten())
    with torch.no_grad():
        for layer in model[:4]:  # each layer's input has one channel that takes all of the range
            layer.bias[0], layer.weight[:, 0] = 3000, 0
    samples = [(x.index_fill(2, torch.tensor(0), 3000),) for (x,) in drawn(4, 1, 8, 64)]
    with pytest.raises(stillgraph.VerificationError, match="half of the weights and of the arithmetic"):
        export(lambda x: model(x)[:, 1:64], samples, path, "int8", **options)
    assert not path.exists()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("precision", "value"), [("float16", 1e6), ("int8", torch.inf)])
def test_a_network_whose_values_the_precision_cannot_hold_is_refused(precision, value, verify, path):
    layer = nn.Linear(64, 8)
    samples = [(torch.cat([x, torch.full((1, 64), value)]),) for (x,) in drawn(2, 4, 64)]
    with pytest.raises(stillgraph.StillgraphError, match=rf"would not be in {precision}.*100% .*test_approximation"):
        export(lambda x: layer(x)[:4], samples, path, precision, verify=verify)


@pytest.mark.parametrize("kind", ["transposed", "grouped", "weights first", "stacked"])
def test_layers_that_few_runtimes_fuse_read_int8_where_they_are_the_network(kind, path):
    weights = torch.randn(4, 8, 8)
    model = {
        "transposed": nn.ConvTranspose2d(4, 4, 4, 2),
        "grouped": nn.ConvTranspose2d(4, 4, 4, 2, groups=2),
        "weights first": lambda x: weights[0] @ x,
        "stacked": lambda x: x @ weights,
    }[kind]
    assert not export(model, drawn(3, 1, 4, 8, 8), path, "int8").precision.kept
    assert "QuantizeLinear" in operators(path)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_verify_fails_a_file_that_only_names_its_precision(precision, path):
    model, samples = nn.Linear(64, 8), drawn(2, 4, 64)
    stillgraph.export(model, samples[0], path)
    file = onnx.load(path)
    manifest = json.loads(file.metadata_props[0].value) | {"precision": {"name": precision, "min_agreement": 0.9}}
    file.metadata_props[0].value = json.dumps(manifest)
    onnx.save(file, path)
    assert f"FAIL: this file is said to be in {precision}" in stillgraph.verify(model, path, samples).headline


def test_a_value_beyond_float16_keeps_its_layer_or_clears_exact(path):
    model, samples = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8)), drawn(3, 2, 64)
    assert not export(model, samples, path, "float16").precision.kept
    in_float16 = ReferenceEvaluator(str(path))  # onnxruntime computes such layers in float32 on the CPU
    with np.errstate(all="ignore"):
        flags = [in_float16.run(["exact"], {"input": samples[0][0].numpy() * scale})[0] for scale in (1, 1e3, 1e7)]
    assert flags == [True, True, False]
    with torch.no_grad():
        model[1].bias += 1e5
    assert [x.kept_as for x in export(model, samples, path, "float16").precision.kept] == ["float32"]


def test_a_norm_that_is_written_out_stays_in_float32(path):
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)

    def model(x):
        hidden = first(x)
        return second(hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)).flatten()

    samples = [(x * 1000,) for (x,) in drawn(3, 4, 64)]
    result = export(model, samples, path, "float16", min_agreement=0.995)
    assert not result.precision.kept


@pytest.mark.parametrize("precision", PRECISIONS)
def test_embeddings_shrink_and_logits_are_judged_by_their_top_class(precision, path):
    model = nn.Sequential(
        nn.Embedding(500, 32), nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.Linear(32, 5)
    )
    samples = [(ids,) for ids in torch.randint(500, (4, 1, 20))]
    found = export(model, samples, path, precision).report.agreements
    assert [x.kind for x in found] == [agreement.TOP_CLASS, agreement.EXPLAINED]
    assert [str(array.dtype) for array in stored(path).values() if array.shape == (500, 32)] == [precision]


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_was_trained_with_fake_quantisation_keeps_its_scales(path):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 144, 7)
    model = nn.Sequential(qat.QuantStub(), *layers, qat.DeQuantStub())
    model.qconfig = qat.get_default_qat_qconfig("x86")
    model = qat.prepare_qat(model.train())
    model(torch.cat([photo for (photo,) in PHOTOS]) * 3)  # so its ranges are not those that calibration would find
    model.apply(qat.disable_observer).eval()
    export(model, PHOTOS, path, "int8")
    arrays, nodes = stored(path), onnx.load(path).graph.node
    written = [arrays[node.input[1]] for node in nodes if node.op_type == "DequantizeLinear"]
    quantisers = [module for module in model.modules() if isinstance(module, qat.FakeQuantizeBase)]
    for own in (module.scale.numpy() for module in quantisers[:-1]):  # the last gives the result, and stays arithmetic
        assert any(scale.size == own.size and np.allclose(scale, own, rtol=1e-5) for scale in written)
    activations = {float(arrays[node.input[1]]) for node in nodes if node.op_type == "QuantizeLinear"}
    assert activations <= {float(module.scale) for module in quantisers if module.scale.numel() == 1}


@pytest.mark.parametrize(
    ("model", "example", "options", "message"),
    [
        (nn.Linear(64, 8), torch.empty(1, 64, device="meta"), {"precision": "int8"}, "Pass 32 or more"),
        (torch.relu, torch.ones(3), {"precision": "float16"}, "no convolution, product or embedding"),
        (torch.relu, torch.ones(3), {"precision": "fp16"}, "float32, float16, int8, w8a16 or int4; got 'fp16'"),
        (torch.relu, torch.ones(3), {"min_agreement": 90}, "from 0 to 1; got 90"),
        (nn.Linear(64, 8), torch.ones(1, 64), {"precision": "int8", "opset": 11}, "lowest opset for this model is 13"),
    ],
)
def test_refusals(model, example, options, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(model, (example,), path, **options)
    assert not path.exists()


def test_a_planted_decision_in_float16_is_caught(path, monkeypatch):
    monkeypatch.setattr(border.Border, "_up_to_layers", lambda self, roots: set())
    with pytest.raises(stillgraph.VerificationError, match=r"decisions are in 16 bits.*test_approximation\.py"):
        export(TwoStages(), PHOTOS, path, "float16", min_agreement=0)


def test_a_planted_decision_in_int8_is_caught(path, monkeypatch):
    first, second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)

    def model(photo):
        scores = first(photo).sigmoid()
        return scores[scores > 0.7], second(scores)

    export(model, PHOTOS, path, "int8")
    monkeypatch.setattr(border.Border, "_up_to_layers", lambda self, roots: set())
    monkeypatch.setattr(border.Border, "is_read_by_decisions", lambda self, node: False)
    with pytest.raises(stillgraph.VerificationError, match="decisions are quantised"):
        export(model, PHOTOS, path, "int8", min_agreement=0)


def test_a_planted_fault_in_the_decisions_is_caught_though_the_files_agree(path, monkeypatch):
    remake = to_float16.remake

    def careless(node, inputs, shape):
        return ops.mul(remake(node, inputs, shape), 1.02) if node.op.name == "exp" else remake(node, inputs, shape)

    monkeypatch.setattr(to_float16, "remake", careless)
    with pytest.raises(stillgraph.VerificationError, match="not what the decisions give in float32"):
        export(TwoStages(), PHOTOS, path, "float16")


class Photos(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"photo": photo.numpy()} for (photo,) in PHOTOS])

    def get_next(self):
        return next(self.feeds, None)


def quantised(source, target):
    quantization.quantize_static(source, target, Photos())


def halved(source, target):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("convert", "how"), [(quantised, "quantised"), (halved, "in 16 bits")])
def test_a_file_that_someone_else_converted_is_recognised(convert, how, path):
    model, converted = TwoStages(), path.with_name("converted.onnx")
    stillgraph.export(model, PHOTOS[0], path)
    convert(path, converted)
    message = rf"decisions are {how}.*export with precision="
    with pytest.raises(stillgraph.InexactError, match=message):
        stillgraph.load(converted)
    with pytest.warns(RuntimeWarning, match=message):
        stillgraph.load(converted, on_inexact="warn")
    report, found = stillgraph.verify(model, converted, PHOTOS), inspect_file(converted, None, False)
    assert report.verdict == "fail" and f"decisions are {how}" in report.summary
    assert not found.is_fit and "--precision" in found.text


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_model_that_decides_in_float16_itself_is_not_taken_for_converted(path):
    stillgraph.export(lambda x: (x.half() * 3 > 1).nonzero(), (torch.randn(9),), path)
    assert stillgraph.load(path)(np.ones(9, np.float32))[0].shape == (9, 1)


def test_w8a16_keeps_what_8_bits_lose(path):
    """One channel is a thousand times the others, and the layer ignores it."""
    model, inputs = nn.Conv2d(8, 16, 1), torch.randn(4, 1, 8, 6, 6)
    model.weight.data[:, 0], inputs[:, :, 0] = 0, 300 * inputs[:, :, 0]
    result = stillgraph.export(model, (inputs[0],), path, samples=list(inputs[1:]), precision="w8a16")
    assert result.precision.agreement > 0.97 and not result.precision.kept
    stored = {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert {onnx.TensorProto.UINT16, onnx.TensorProto.INT8} <= stored
    for options, message in (({"opset": 18}, "opset 21"), ({"target": "tensorrt"}, "no activations of 16 bits")):
        with pytest.raises(stillgraph.StillgraphError, match=message):
            stillgraph.export(model, (inputs[0],), path, precision="w8a16", **options)


def test_tensorrt_gets_the_zero_point_0_also_behind_a_fake_quantiser(path):
    def model(x):
        return layer(torch.fake_quantize_per_tensor_affine(x, 0.03, 5, -128, 127))

    layer, (first, *samples) = nn.Conv2d(3, 16, 3), torch.randn(4, 1, 3, 16, 16)
    result = stillgraph.export(model, (first,), path, samples=samples, precision="int8", target="tensorrt")
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert [stored[x.input[2]].item() for x in graph.node if x.op_type == "QuantizeLinear"] == [0]
    assert result.report.passed
