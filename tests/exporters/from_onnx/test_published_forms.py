"""Forms that published files have, and that only onnxruntime settles."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support.onnx_files import check, floats, levels, node, saved, varying

import stillgraph

NONE = np.zeros(0, np.float32)
SHARED = {"r": NONE, "up": np.float32([1, 1, 2, 1.5]), "down": np.float32([1, 1, 0.5, 0.6]), "size": np.int64([3, 4])}
SHARED |= {"region": np.float32([0, 0, 0.2, -0.1, 1, 1, 0.9, 1.2]), "w": floats(1, 1, 3, 3), "dot": floats(1, 1, 1, 1)}
SHARED |= {"shift": np.int64([0, 0, -2, 2, 0, 0, 3, -1])}
MODE = "coordinate_transformation_mode"
ON_IMAGES = [
    (10, node("Resize", "x down")),
    (11, node("Resize", "x r up", nearest_mode="floor", **{MODE: "tf_half_pixel_for_nn"})),
    (19, node("Resize", "x r up", nearest_mode="floor", **{MODE: "half_pixel_symmetric"})),
    (19, node("Resize", "x region up", mode="linear", extrapolation_value=7.0, **{MODE: "tf_crop_and_resize"})),
    (19, node("Resize", "x - - size", mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger")),
    (19, node("Resize", "x - - size", axes=[2, 3], keep_aspect_ratio_policy="not_smaller")),
    (19, node("Resize", "x r down", mode="linear", antialias=1)),
    (19, node("Resize", "x r down", mode="cubic", antialias=1, exclude_outside=1)),
    (19, node("Resize", "x - - size", mode="cubic", antialias=1, axes=[2, 3])),
    (18, node("ConvTranspose", "x w", strides=[2, 2], auto_pad="SAME_UPPER")),
    (18, node("ConvTranspose", "x w", strides=[2, 3], dilations=[1, 2], auto_pad="SAME_LOWER")),
    (18, node("ConvTranspose", "x dot", strides=[2, 2], auto_pad="SAME_UPPER")),
    (18, node("AveragePool", "x", kernel_shape=[2, 3], strides=[1, 2], auto_pad="SAME_LOWER")),
    (19, node("Pad", "x shift", mode="edge")),
    (19, node("Pad", "x shift", mode="reflect")),
    (19, node("Pad", "x shift", mode="wrap")),
    (23, node("Attention", "x x x", is_causal=1)),
]


def parsed(path, text, opset=14):
    numbers = "<bool yes = {1}, int64 one = {1}, float half = {0.5}, int64[1] first = {0}, int64 most = {40}>"
    signature, _, body = text.partition("{")
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {numbers} {{{body}')
    onnx.save(model, source := path.with_name("source.onnx"))
    return source


@pytest.mark.parametrize("way", ["fixed", "varying", "batch"])
@pytest.mark.parametrize("case", ON_IMAGES, ids=range(len(ON_IMAGES)))
def test_images(case, way, path):
    axis = 2 if case[1].op_type == "Attention" else 3
    sides = (7, 4, 9, 12) if way == "varying" else (7,)
    feeds = [{"x": floats(1, 1, 6, n).swapaxes(axis, 3).copy()} for n in sides]
    options = {"fixed": {}, "varying": varying(x=axis), "batch": {"dynamic_batch": True}}[way]
    check(saved(path, case[1], feeds[0], SHARED, case[0]), feeds, path, **options)


@pytest.mark.parametrize("options", [varying(200, x=1), {"dynamic_batch": True, **varying(200, x=1)}])
def test_a_spectrogram_of_any_length(options, path):
    feeds, stored = [{"x": floats(1, n)} for n in (90, 20, 200)], {"hop": np.int64(8), "window": floats(20)}
    check(saved(path, node("STFT", "x hop window"), feeds[0], stored), feeds, path, **options)


def test_an_unsorted_topk_is_sorted(path):
    feed = {"x": floats(200)}
    stillgraph.export(saved(path, node("TopK", "x k", "y at", sorted=0), feed, {"k": np.int64([50])}), feed, path)
    assert stillgraph.load(path)(**feed)[0].tolist() == sorted(feed["x"], reverse=True)[:50]


def test_a_counter_with_one_axis(path):
    text = """(float[40, 2] x) => (float[] y) { y = Loop(most, yes) <body = b (int64[1] i, bool go) =>
        (bool again, float[] row) { again = Identity(go) row = Gather(x, i) }> }"""
    check(parsed(path, text), [{"x": floats(40, 2)}], path)


def test_a_counter_in_the_condition_bounds_the_loop(path):
    text = """(float x) => (float y, int64 n) { y, n = Loop("", yes, x, one) <body = b (int64 i, bool go, float v,
        int64 k) => (bool again, float w, int64 next) { w = Mul(v, half) next = Add(k, one) more = Less(next, most)
        large = Less(half, w) again = And(more, large) }> }"""
    result = check(parsed(path, text), [{"x": np.array(x, np.float32)} for x in (2, 1e30, 1e6)], path)
    assert [(x.capacity, x.origin) for x in result.capacities] == [(39, "proven")]


def test_a_rank_that_shows_in_an_output_is_not_guessed(path):
    text = """(float[1] x) => (float[] y) { big = Less(half, x) y = If(big) <
        then_branch = a () => (float[] r) { r = Identity(half) }, else_branch = b () => (float[] r) { r = Neg(x) }> }"""
    stillgraph.export(parsed(path, text), (np.float32([2]),), path)
    assert not stillgraph.load(path, on_inexact="return")(np.float32([0])).exact


def test_draws_in_a_loop_and_on_one_side(path):
    text = """(float[3] x) => (float[] y) { y = Loop(most, yes, x) <body = b (int64 i, bool go, float[3] v) =>
        (bool again, float[3] w) { top = ReduceMax<keepdims = 0>(v) big = Less(half, top) w = If(big) <
        then_branch = c () => (float[3] r) { u = RandomUniformLike(v) r = Mul(v, u) },
        else_branch = d () => (float[3] r) { u = RandomNormal<shape = [3]>() r = Add(v, u) }>
        again = Identity(go) }> }"""
    assert stillgraph.export(parsed(path, text), (np.float32([9, 5, 1]),), path).report.passed
    run = stillgraph.load(path)
    assert list(run.noise_shapes.values()) == [(40, 3)] * 2
    noise = {name: np.full(shape, 0.9, np.float32) for name, shape in run.noise_shapes.items()}
    np.testing.assert_allclose(run(np.float32([99, 0, 0]), **noise)[0], [99 * 0.9**40, 0, 0], rtol=1e-4)


def boxes(seed, overlap):
    corners = abs(floats(1, 30, 2, seed=seed))
    scores = floats(1, 2, 30, seed=seed)
    return {"b": np.concatenate([corners, corners + 1], 2), "s": scores, "t": np.array(overlap, np.float32)}


def test_nms_whose_threshold_is_an_input(path):
    feeds = [boxes(seed, overlap) for seed, overlap in enumerate((0.5, 0, 0.2, 1))]
    check(saved(path, node("NonMaxSuppression", "b s most t"), feeds[0], {"most": np.int64(20)}), feeds, path)
    assert not stillgraph.load(path, on_inexact="return")(**boxes(0, -0.1)).exact


def test_inputs_without_a_batch_axis(path):
    text = "(float t, float[n, 4] x, float[4] shift) => (float[n, 4] y) { z = Add(x, shift) y = Max(z, t) }"
    least, x, shift = np.array(0.3, np.float32), floats(3, 4), floats(4)
    stillgraph.export(source := parsed(path, text), (least, x[:2], shift), path, dynamic_batch=True)
    got = stillgraph.load(path)(least, x, shift)
    np.testing.assert_array_equal(np.concatenate([item[0] for item in got]), np.maximum(x + shift, least))
    assert stillgraph.verify(source, path, [(least, x, -shift)]).passed


def test_a_batch_on_a_later_axis_is_not_taken_for_shared(path):
    source = parsed(path, "(float[n, 3] x, float[2, m, 3] state) => (float[2, n, 3] y) { y = Add(x, state) }")
    feeds = [{"x": floats(n, 3), "state": floats(2, n, 3)} for n in (1, 4)]
    with pytest.raises(stillgraph.StillgraphError, match="state may have the batch on a later axis"):
        stillgraph.export(source, feeds[0], path, dynamic_batch=True)
    check(source, feeds, path, **varying(x=0, state=1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_pooling_levels_on_any_size(dtype, path):
    feeds = [{"x": levels(1, 2, n, 5, dtype=dtype)} for n in (7, 3, 12)]
    pool = node("MaxPool", "x", kernel_shape=[3, 2], strides=[2, 2], pads=[0, 1, 1, 0])
    check(saved(path, pool, feeds[0]), feeds, path, **varying(x=2))


def quantised_layers(path):
    nodes, stored = [], {"scale": np.float32(1 / 600)}
    for at in range(6):
        stored[f"w{at}"] = levels(64, 64, dtype=np.int8, seed=at) // 2
        nodes += [
            node("ort:DynamicQuantizeMatMul", f"x{at} w{at} scale", f"p{at}"),
            node("Sin", f"p{at}", f"x{at + 1}"),
        ]
    return saved(path, nodes, feed := {"x0": floats(200, 64)}, stored), feed


@pytest.mark.parametrize(("factor", "passes"), [(1 + 1e-5, True), (1.02, False)])
def test_the_next_level_is_excused_and_no_more(factor, passes, path, tmp_path):
    source, feed = quantised_layers(path)
    other = onnx.load(source)
    other.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(factor / 600), "scale"))
    onnx.save(other, tmp_path / "other.onnx")
    stillgraph.export(tmp_path / "other.onnx", feed, path)
    report = stillgraph.verify(source, path, [feed], derive=False)
    assert report.verdict == ("pass" if passes else "fail")
    assert ("next level" in str(report.samples[0].excused)) == passes and "eager" not in str(report)


def test_only_outputs_that_rest_on_float16_get_its_tolerance(path, tmp_path):
    def file(folder, in_halves, in_floats):
        nodes = [node("Cast", "x", "h", to=onnx.TensorProto.FLOAT16), node("Mul", "h a", "p")]
        nodes += [node("Cast", "p", "rough", to=onnx.TensorProto.FLOAT), node("Transpose", "x", "t")]
        nodes += [node("Mul", "t b", "fine")]
        stored = {"a": np.float16(in_halves), "b": np.float32(in_floats)}
        (tmp_path / folder).mkdir()
        model = onnx.load(source := saved(tmp_path / folder / "x", nodes, feed, stored))
        model.graph.output.add(name="rough")
        onnx.save(model, source)
        return source

    feed = {"x": floats(4, 8)}
    stillgraph.export(file("exported", 1, 1), feed, path)
    assert stillgraph.verify(file("halves", 1.002, 1), path, [feed]).verdict == "pass"
    assert stillgraph.verify(file("floats", 1, 1.002), path, [feed]).verdict == "fail"
    assert stillgraph.verify(file("far", 1.05, 1), path, [feed]).verdict == "fail"


def test_a_file_may_give_what_the_integer_kernels_give(path):
    """The mean of two levels is often a tie, which they round otherwise."""
    nodes = [node("QuantizeLinear", "x s z", "a"), node("DequantizeLinear", "a s z", "d")]
    nodes += [node("AveragePool", "d", "p", kernel_shape=[2])]
    nodes += [node("QuantizeLinear", "p s z", "q"), node("DequantizeLinear", "q s z")]
    source = saved(path, nodes, feed := {"x": floats(3, 40, 6)}, {"s": np.float32(0.5), "z": np.uint8(127)})
    report = stillgraph.export(source, feed, path).report
    assert report.passed and "integer kernels" in str(report.samples[0].excused)


def test_weights_in_a_hubs_cache(path, tmp_path):
    feed, blobs, snapshot = {"x": floats(2, 64)}, tmp_path / "blobs", tmp_path / "snapshot"
    model = onnx.load(saved(path, node("MatMul", "x w"), feed, {"w": floats(64, 64)}))
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for file, blob in zip(sorted(snapshot.iterdir()), ("aaa", "bbb"), strict=True):
        file.rename(blobs / blob)
        file.symlink_to(f"../blobs/{blob}")
    check(snapshot / "model.onnx", [feed], path)


@pytest.mark.parametrize(("expanded", "is_exact"), [("rows", True), ("half", False)])
def test_expand_by_a_list_whose_length_the_data_decides(expanded, is_exact, path):
    nodes = [node("Greater", "x half", "large"), node("Compress", "sizes large", "shape")]
    stored = {"half": np.float32(0.5), "sizes": np.int64([3, 2]), "rows": np.float32([[7]])}
    feeds = [{"x": np.float32(x)} for x in ([1, 1], [1, 0], [0, 1], [0, 0])]
    source = saved(path, [*nodes, node("Expand", f"{expanded} shape")], feeds[0], stored)
    check(source, feeds if is_exact else feeds[:1], path)
    assert stillgraph.load(path, on_inexact="return")(**feeds[1]).exact == is_exact
