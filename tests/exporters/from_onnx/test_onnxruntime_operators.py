"""onnxruntime's own operators: with fixed sizes, on a varying axis, and in a free batch."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from support.onnx_files import check, floats, levels, node, saved, varying

import stillgraph
from stillgraph._onnx import domains
from stillgraph.exporters.from_onnx import rules  # noqa: F401  (they register)
from stillgraph.exporters.from_onnx.reading.extensions import EXTENSIONS

ONE_LEVEL = 1.01 / 127
STORED = {
    "v": floats(8),
    "u": floats(8, seed=1),
    "w": floats(8, 8),
    "qkv": floats(8, 24),
    "b24": floats(24),
    "table": floats(20, 8),
    "places": floats(16, 8),
    "kinds": floats(2, 8),
    "cos": floats(16, 2),
    "sin": floats(16, 2, seed=1),
    "three": np.int64([3]),
    "q": levels(8, 8, dtype=np.int8) // 2,
    "q24": levels(8, 24, dtype=np.int8) // 2,
    "q_table": levels(20, 8),
    "q_vector": levels(8),
    "s": np.float32(0.02),
    "t": np.float32(0.031),
    "fine": np.float32(1 / 256),
    "s8": abs(floats(8)) / 50,
    "z": np.uint8(120),
    "z0": np.uint8(0),
    "zi": np.int8(0),
    "zi8": np.zeros(8, np.int8),
    "z16": np.uint16(30000),
    "sums": levels(8, dtype=np.int8).astype(np.int32),
    "filters": floats(2, 2, 3, 3),
    "q_filters": levels(2, 2, 3, 3),
    "b2": floats(2),
    "i2": np.int32([300, -200]),
}
QUANTISED = node("QuantizeLinear", "x s z", "a")
OWN_RANGE = node("DynamicQuantizeLinear", "x", "a scale zero")
HEADS = {"num_heads": 2}
ON_SEQUENCES = {
    "gelu": node("ort:Gelu", "x"),
    "bias gelu": node("ort:BiasGelu", "x v"),
    "fast gelu": node("ort:FastGelu", "x v"),
    "quick gelu": node("ort:QuickGelu", "x", alpha=1.3),
    "skip norm": node("ort:SkipLayerNormalization", "x x v u v", "y - - sum", epsilon=1e-5),
    "skip rms norm": node("ort:SkipSimplifiedLayerNormalization", "x x v", "y - - sum", epsilon=1e-5),
    "rms norm": node("SimplifiedLayerNormalization", "x v"),
    "early layer norm": node("LayerNormalization", "x v u"),
    "fused product": node("ort:FusedMatMul", "x x", transB=1, alpha=0.3),
    "attention": node("ort:Attention", "x qkv b24", **HEADS),
    "masked attention": node("ort:Attention", "x qkv b24 mask", scale=0.3, **HEADS),
    "causal attention": node("ort:Attention", "x qkv b24 mask", "y present", unidirectional=1, **HEADS),
    "unequal widths": node("ort:Attention", "x qkv b24", qkv_hidden_sizes=[4, 4, 16], **HEADS),
    "embedding, and its lengths as a mask": [
        node("ort:EmbedLayerNormalization", "ids mask table places kinds v u mask", "e ends"),
        node("ort:Attention", "e qkv b24 ends", **HEADS),
    ],
    "multi-head attention": node("ort:MultiHeadAttention", "x x x b24 mask", **HEADS),
    "rotation from a place": node("ort:RotaryEmbedding", "x three cos sin"),
    "interleaved rotation": [
        node("Cast", "mask", "at", to=7),
        node("ort:RotaryEmbedding", "x at cos sin", interleaved=1),
    ],
    "dynamic product": node("ort:DynamicQuantizeMatMul", "x q s8 - v"),
    "scaled product": [OWN_RANGE, node("ort:MatMulIntegerToFloat", "a q scale s zero zi v")],
    "integer product": [OWN_RANGE, node("MatMulInteger", "a q zero zi")],
    "quantised attention": [QUANTISED, node("ort:QAttention", "a q24 b24 s t mask z zi", **HEADS)],
    "quantised embedding": node(
        "ort:QEmbedLayerNormalization", "ids - q_table q_table - q_vector q_vector mask s t - s t z z - z z", "y ends"
    ),
    "16 bits": [node("ort:QuantizeLinear", "x fine z16", "a"), node("ort:DequantizeLinear", "a fine z16")],
}
IN_LEVELS = {
    "add": node("ort:QLinearAdd", "a s z q_vector t z t z"),
    "mul": node("ort:QLinearMul", "a s z a s z t z"),
    "sigmoid": node("ort:QLinearSigmoid", "a s z fine z0"),
    "leaky relu": node("ort:QLinearLeakyRelu", "a s z t z", alpha=0.1),
    "softmax": node("ort:QLinearSoftmax", "a s z fine z0", axis=-1, opset=13),
    "concat": node("ort:QLinearConcat", "t z a s z a t z", axis=2),
    "product": node("QLinearMatMul", "a s z q s zi t z"),
}
ON_IMAGES = {
    "fused conv": node("ort:FusedConv", "x filters b2", activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "conv with a skip": node("ort:FusedConv", "x filters b2 x", activation="Relu", pads=[1] * 4),
    "clipped conv": node("ort:FusedConv", "x filters", activation="Clip", activation_params=[0.0, 2.0]),
    "scaler": node("ImageScaler", "x", scale=0.5, bias=[1.0, 2.0]),
    "affine": node("Affine", "x", alpha=2.0, beta=1.0),
    "crop": node("Crop", "x", border=[1, 0, 0, 1]),
    "scaled tanh": node("ScaledTanh", "x", alpha=2.0, beta=0.5),
    "softplus": node("ParametricSoftplus", "x", alpha=2.0, beta=0.5),
    "integer conv": [OWN_RANGE, node("ConvInteger", "a q_filters zero z", pads=[1] * 4)],
}
IMAGES_IN_LEVELS = {
    "conv": node("QLinearConv", "a s z q_filters s z t z i2", pads=[1] * 4),
    "pool": node("ort:QLinearAveragePool", "a s z t z", kernel_shape=[2, 2]),
    "global pool": node("ort:QLinearGlobalAveragePool", "a s z t z"),
}
WAYS = pytest.mark.parametrize("way", ["fixed", "varying", "batch"])


def on_sizes(nodes, feed_for, axis, way, path, opset=14, **options):
    nodes = nodes if isinstance(nodes, list) else [nodes]
    read = {name for step in nodes for name in step.input}
    lengths = (5, 3, 12) if way == "varying" else (5, 5)
    feeds = [{name: x for name, x in feed_for(n, seed).items() if name in read} for seed, n in enumerate(lengths)]
    options |= {"fixed": {}, "varying": varying(**dict.fromkeys(feeds[0], axis)), "batch": {"dynamic_batch": True}}[way]
    return check(saved(path, nodes, feeds[0], STORED, opset), feeds, path, **options)


def sequence(length, seed):
    ids, mask = levels(1, length, seed=seed) % 20, np.arange(length)[None] < length - seed
    return {"x": floats(1, length, 8, seed=seed), "ids": ids.astype(np.int32), "mask": mask.astype(np.int32)}


def image(width, seed):
    return {"x": floats(1, 2, 4, width, seed=seed)}


def test_the_names_that_inspect_knows_are_those_with_a_rule():
    assert set(EXTENSIONS) == domains.EXTENSIONS


@WAYS
@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_on_sequences(name, way, path):
    nodes = ON_SEQUENCES[name]
    if way == "batch" and name in ("dynamic product", "scaled product", "integer product"):
        with pytest.raises(stillgraph.StillgraphError, match="items of a batch affect each other"):
            on_sizes(nodes, sequence, 1, way, path)
    else:
        on_sizes(nodes, sequence, 1, way, path)


@pytest.mark.parametrize("way", ["fixed", "varying"])
@pytest.mark.parametrize("name", ON_IMAGES)
def test_on_images(name, way, path):
    on_sizes(ON_IMAGES[name], image, 3, way, path, opset=11 if name == "integer conv" else 9)


@WAYS
@pytest.mark.parametrize("name", [*IN_LEVELS, *IMAGES_IN_LEVELS])
def test_in_levels(name, way, path):
    given = (IN_LEVELS[name], sequence, 1) if name in IN_LEVELS else (IMAGES_IN_LEVELS[name], image, 3)
    on_sizes([QUANTISED, given[0]], *given[1:], way, path, tolerance=ONE_LEVEL)


@pytest.mark.parametrize(
    "nodes",
    [
        node("ort:FusedGemm", "x w v", transB=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.2),
        node("ort:CDist", "x w", metric="euclidean"),
        [QUANTISED, node("ort:QGemm", "a s z q s8 zi8 sums", transB=1)],
        [QUANTISED, node("ort:QGemm", "a s z q s zi sums t z", alpha=0.5)],
    ],
)
def test_on_rows(nodes, path):
    on_sizes(nodes, lambda n, seed: {"x": floats(n, 8, seed=seed)}, 0, "varying", path)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention", "GroupQueryAttention"])
def test_attention_with_a_cache_that_grows(operator, path):
    def feed(earlier):
        new = 1 if operator == "GroupQueryAttention" else 2
        x, past = floats(1, new, 32), floats(1, 2, earlier, 16)
        if operator == "Attention":
            return {"x": x, "past": np.stack([past, -past])}
        return {"x": x, "past": past}

    stored = {"w": floats(32, 96) / 4, "b": floats(96), "cos": floats(16, 8), "sin": floats(16, 8, seed=1)}
    nodes = {
        "Attention": [node("ort:Attention", "x w b - past", "y present", unidirectional=1, **HEADS)],
        "MultiHeadAttention": [
            node("ort:MultiHeadAttention", "x x x - - - past past", "y k v", unidirectional=1, **HEADS)
        ],
        "GroupQueryAttention": [
            node("Shape", "past", "earlier", start=2, end=3),
            node("Cast", "earlier", "last", to=6),
            node("Constant", "", "one", value=onnx.numpy_helper.from_array(np.int32([1]))),
            node("Add", "last one", "total"),
            node("Concat", "x x", "query", axis=2),
            node(
                "ort:GroupQueryAttention",
                "query x x past past last total cos sin",
                "y k v",
                num_heads=4,
                kv_num_heads=2,
                do_rotary=1,
                softcap=3.0,
            ),
        ],
    }[operator]
    feeds = list(map(feed, (3, 1, 12)))
    check(saved(path, nodes, feeds[0], stored), feeds, path, **varying(past=3 if operator == "Attention" else 2))


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), (4, False), (8, True), (2, False)])
def test_weights_in_blocks_stay_small(bits, has_zeros, path):
    stored = {"b": levels(256, 3, 4 * bits), "s": abs(floats(256 * 3)), "z": levels(256 * -(-3 * bits // 8))}
    product = node("ort:MatMulNBits", "x b s" + " z" * has_zeros, K=80, N=256, bits=bits, block_size=32)
    feeds = [{"x": floats(1, n, 80)} for n in (3, 12)]
    check(saved(path, product, feeds[0], stored), feeds, path, **varying(x=1))
    assert path.stat().st_size < 80 * 256 * 1.5


@pytest.mark.parametrize("bits", [4, 8])
def test_an_embedding_in_blocks(bits, path):
    stored = {"table": levels(50, 8 * bits), "s": abs(floats(50, 4)), "z": levels(50, bits // 2)}
    rows = node("ort:GatherBlockQuantized", "table ids s z", bits=bits, block_size=16)
    feeds = [{"ids": levels(1, n).astype(np.int64) % 50} for n in (3, 12)]
    check(saved(path, rows, feeds[0], stored), feeds, path, **varying(ids=1))


@pytest.mark.parametrize("block", [0, 32])
def test_eight_bit_weights_are_not_folded(block, path):
    grid = (2, 256) if block else (256,)
    stored = {"w": levels(64, 256), "s": abs(floats(*grid)) / 100, "z": levels(*grid)}
    nodes = [node("DequantizeLinear", "w s z", "d", axis=int(not block), block_size=block), node("MatMul", "x d")]
    feeds = [{"x": floats(1, 64)}]
    check(source := saved(path, nodes, feeds[0], stored, 21), feeds, path)
    assert path.stat().st_size < 1.2 * source.stat().st_size


def test_a_quantised_lstm(path, tmp_path):
    torch.manual_seed(0)
    plain, source, feeds = tmp_path / "plain.onnx", tmp_path / "in.onnx", [{"x": floats(n, 1, 8)} for n in (5, 1, 12)]
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    torch.onnx.export(torch.nn.LSTM(8, 6, bidirectional=True), (torch.ones(5, 1, 8),), plain, dynamo=False, **names)
    quantization.quantize_dynamic(plain, source, per_channel=True, reduce_range=True)
    assert "DynamicQuantizeLSTM" in {step.op_type for step in onnx.load(source).graph.node}
    check(source, feeds, path, **varying(x=0))
    check(source, feeds[:1], path)
    stillgraph.export(source, feeds[0], path, dynamic_axes={"x": {0: "n"}}, capacity={"n": 20, "turns": 8})
    run = stillgraph.load(path, on_inexact="return")
    assert [run(floats(n, 1, 8)).exact for n in (8, 9)] == [True, False]


def test_what_a_rule_does_not_follow_is_refused_by_name(path):
    feed = sequence(5, 0)
    source = saved(path, node("ort:RotaryEmbedding", "x three cos sin", name="turn", scale=2.0), feed, STORED)
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)scale = 2.0.*node turn"):
        stillgraph.export(source, feed, path)
