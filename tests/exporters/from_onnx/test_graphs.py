"""Files written by hand, each exported on its first input and judged on all against onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from support import judge, serving

import stillgraph

NUMBERS = """<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1},
    float none = {0}, float unit = {1}, float two = {2}, bool yes = {1}>"""


@pytest.fixture
def written(tmp_path):
    def write(signature, body, opset=18, after=""):
        header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
        model = onnx.parser.parse_model(f"{header} graph {signature} {NUMBERS} {{ {body} }} {after}")
        onnx.save(model, tmp_path / "source.onnx")
        return tmp_path / "source.onnx"

    return write


def vectors():
    rows = [[3, -1, 2, 0.5, -4, 2], [-1] * 6, [1, 2, 3, 4, 5, 6], [0, 0, 9, -2, -2, -2], [0.5, -1, -1, -1, -1, -1]]
    return [(torch.tensor(row, dtype=torch.float32),) for row in rows]


KEPT = "mask = Greater(x, none) kept = Compress(x, mask) length = Shape(kept) n = Squeeze(length)"
ON_VECTORS = {
    "compress": "y = Identity(kept)",
    "nonzero": "at = NonZero(mask) rows = Transpose(at) y = GatherND(x, rows)",
    "unique as met": "u, at, back, often = Unique<sorted = 0>(kept) a = Gather(u, back) b = Gather(kept, at) "
    "c = Cast<to = 1>(often) y = Concat<axis = 0>(a, b, c)",
    "topk of a computed k": "k = Max(length, second) y, at = TopK(x, k)",
    "ties in topk": "v, at = TopK<largest = 0>(kept, length) y = Cast<to = 1>(at)",
    "range": "top = ReduceMax<keepdims = 0>(x) y = Range(none, top, two)",
    "range downward": "back = Neg(one) r = Range(n, zero, back) y = Cast<to = 1>(r)",
    "slice from a count": "end = Constant<value_ints = [99]>() y = Slice(x, length, end)",
    "slice backward": "end = Constant<value_ints = [-99]>() step = Constant<value_ints = [-2]>() "
    "y = Slice(kept, last, end, first, step)",
    "expand": "y = Expand(two, length)",
    "tile": "y = Tile(kept, length)",
    "reshape": "both = Concat<axis = 0>(kept, kept) pair = Constant<value_ints = [2]>() "
    "shape = Concat<axis = 0>(pair, last) t = Reshape(both, shape) y = ReduceSum<keepdims = 0>(t, first)",
    "the maximum of nothing": "y = ReduceMax(kept)",
    "the mean of nothing": "y = ReduceMean(kept)",
    "a size from clipped floats": "c = Clip(x, unit, two) s = Slice(c, first, second) t = Mul(s, two) "
    "size = Cast<to = 7>(t) y = Expand(two, size)",
    "pieces of given lengths": "ones = ConstantOfShape<value = int64[1] {1}>(length) all = SplitToSequence(kept, ones) "
    "more = SequenceInsert(all, x) y = ConcatFromSequence<axis = 0>(more)",
    "the tails of a sigmoid": "far = Constant<value_float = 4.1>() z = Mul(x, far) s = Sigmoid(z) y = Log(s)",
    "a clip from one side": "far = Div(unit, x) y = Clip(far, none)",
    "sums before": "y = CumSum<exclusive = 1, reverse = 1>(kept, zero)",
    "edges": 'pads = Constant<value_ints = [2, 1]>() y = Pad<mode = "edge">(kept, pads)',
    "by its definition": "a = Celu<alpha = 2.0>(kept) b = Selu(a) c = Shrink<lambd = 1.0>(b) y = Softsign(c)",
    "einsum": 'y = Einsum<equation = "i,j,j->i">(kept, x, x)',
    "if": """any = Greater(n, one) y = If(any) <
        then_branch = a () => (float[] r) { s = Gather(kept, one) r = Mul(kept, s) },
        else_branch = b () => (float[] r) { r = Neg(x) }>""",
    "if inside if": """any = Greater(n, zero) y = If(any) <then_branch = a () => (float[] r) {
            s = Gather(kept, zero) big = Greater(s, two) r = If(big) <
                then_branch = c () => (float[] q) { q = Concat<axis = 0>(kept, x) },
                else_branch = d () => (float[] q) { q = Identity(kept) }> },
        else_branch = b () => (float[] r) { r = Neg(x) }>""",
    "a counted loop": """total, y = Loop(n, yes, none) <body = b (int64 i, bool go, float sum) =>
        (bool again, float more, float row) {
            again = Identity(go) v = Gather(kept, i) more = Add(sum, v) row = Identity(more) }>""",
    "a while loop": """y = Loop("", yes, x) <body = b (int64 i, bool go, float[6] v) => (bool again, float[6] w) {
            w = Div(v, two) top = ReduceMax<keepdims = 0>(w) again = Greater(top, unit) }>""",
    "a loop that appends": """start = Slice(x, first, second) y = Loop(n, yes, start) <body = b (int64 i, bool go,
        float[] so_far) => (bool again, float[] longer) { again = Identity(go) end = Unsqueeze(i, first)
            piece = Slice(kept, first, end) longer = Concat<axis = 0>(so_far, piece) }>""",
    "a loop inside a loop": """y = Loop(n, yes, x) <body = b (int64 i, bool go, float[6] v) =>
        (bool again, float[6] w) {
            again = Identity(go) w = Loop(i, yes, v) <body = c (int64 j, bool on, float[6] p) =>
                (bool still, float[6] q) { still = Identity(on) q = Add(p, x) }> }>""",
    "a sequence from a loop": """list = SequenceConstruct(x) full = Loop(n, yes, list) <body = b (int64 i, bool go,
        seq(float[]) so_far) => (bool again, seq(float[]) longer) { again = Identity(go) v = Gather(kept, i)
            row = Mul(kept, v) longer = SequenceInsert(so_far, row) }>
        back = Neg(one) end = SequenceAt(full, back) all = ConcatFromSequence<axis = 0>(full)
        y = Concat<axis = 0>(all, end)""",
    "pieces": "list = SplitToSequence(kept) more = SequenceInsert(list, x, zero) fewer = SequenceErase(more) "
    "all = SequenceInsert(fewer, kept) y = ConcatFromSequence<axis = 0>(all)",
    "an optional": "maybe = Optional(kept) y = OptionalGetElement(maybe)",
    "scan": """column = Unsqueeze(x, second) sum, rows = Scan(none, column) <num_scan_inputs = 1,
        scan_input_directions = [1], body = b (float s, float[1] v) => (float t, float r) {
            w = Squeeze(v) t = Add(s, w) r = Identity(t) }> y = Compress(rows, mask)""",
}


@pytest.mark.parametrize("name", ON_VECTORS)
def test_operators_on_data(name, written, path):
    judge.check(written("(float[6] x) => (float[] y)", f"{KEPT} {ON_VECTORS[name]}"), vectors(), path)


def test_a_local_function(written, path):
    function = '<domain: "local", opset_import: ["": 18]> above <t> (v) => (w) '
    function += "{ limit = Constant<value_float: float = @t>() m = Greater(v, limit) w = Compress(v, m) }"
    judge.check(written("(float[6] x) => (float[] y)", "y = local.above<t = 1.0>(x)", after=function), vectors(), path)


@pytest.mark.parametrize("centres", [0, 1])
def test_nms_by_the_rules_of_onnx(centres, written, path):
    """Corners are swapped, scores tie, and overlaps fall on the threshold."""
    body = """most = Constant<value_ints = [5]>() overlap = Constant<value_floats = [0.5]>()
        least = Constant<value_floats = [0.25]>()
        y = NonMaxSuppression<center_point_box = %d>(boxes, scores, most, overlap, least)"""
    source = written("(float[2, 30, 4] boxes, float[2, 3, 30] scores) => (int64[] y)", body % centres)
    samples = [(torch.randint(5, (2, 30, 4)).float(), torch.randint(top, (2, 3, 30)) / 8) for top in (9, 9, 9, 4, 3)]
    judge.check(source, samples, path)


IMAGE = {"dynamic_axes": {"x": {2: "height", 3: "width"}}, "capacity": {"height": 9, "width": 11}}
KERNEL = f"w = Constant<value = float[2, 2, 2, 3] {{{', '.join(str(n % 5 - 2) for n in range(24))}}}>()"
SIZES = "s = Constant<value_ints = [1, 2, 5, 4]>()"
SCALES = "s = Constant<value_floats = [1.0, 1.0, 1.5, 2.0]>()"
ON_IMAGES = [
    f'{KERNEL} y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)',
    f"{KERNEL} y = Conv<pads = [0, 2, 1, 0]>(x, w)",
    f"{KERNEL} y = ConvTranspose<pads = [0, 1, 1, 0], strides = [2, 2]>(x, w)",
    'y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)',
    "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [2, 2], pads = [0, 1, 1, 0]>(x)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1>(x)",
    "s = Constant<value_floats = [1.0, 2.0]>() y = InstanceNormalization<epsilon = 0.1>(x, s, s)",
    "p = GlobalAveragePool(x) d = Sub(x, p) y = Softmax<axis = 2>(d)",
    *(f'{SIZES} y = Resize<mode = "{mode}">(x, "", "", s)' for mode in ("nearest", "linear", "cubic")),
    f'{SIZES} y = Resize<mode = "cubic", exclude_outside = 1, coordinate_transformation_mode = "align_corners">'
    '(x, "", "", s)',
    f'{SCALES} y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, "", s)',
    f'{SCALES} y = Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(x, "", s)',
]


@pytest.mark.parametrize("body", ON_IMAGES, ids=range(len(ON_IMAGES)))
def test_images_of_any_size_in_a_batch(body, written, path):
    source = written("(float[n, 2, h, w] x) => (float[] y)", body)
    samples = [(torch.randn(1, 2, *size),) for size in ((6, 7), (9, 11), (2, 3), (5, 4), (3, 10))]
    stillgraph.export(source, samples[0], path, dynamic_batch=SIZES not in body, **IMAGE)
    serving.assert_static(path)
    steps = [[sample] for sample in samples]
    assert serving.outcomes(serving.RawFile(path), lambda: judge.Original(source), steps) == ["exact"] * len(samples)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_layer_on_any_length(kind, path, tmp_path):
    source, samples = tmp_path / "source.onnx", [(torch.randn(length, 1, 3),) for length in (4, 1, 6)]
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    torch.onnx.export(kind(3, 2, bidirectional=True), samples[0], source, dynamo=False, **names)
    stillgraph.export(source, samples[0], path, dynamic_axes=names["dynamic_axes"], capacity=6)
    steps = [[sample] for sample in samples]
    assert serving.outcomes(serving.RawFile(path), lambda: judge.Original(source), steps) == ["exact"] * 3


def test_an_operator_without_a_rule_stays_as_it_is(written, path):
    source = written("(float[1, 4, 3, 3] x) => (float[] y)", "a = LRN<size = 3>(x) y = Det(a)", opset=11)
    judge.check(source, [(torch.randn(1, 4, 3, 3),) for _ in range(2)], path)
    assert [node.op_type for node in onnx.load(path).graph.node][:2] == ["LRN", "Det"]


def test_shape_arithmetic_folds_away(written, path):
    body = """s = Shape(x) f = Cast<to = 1>(s) half = Div(f, two) t = Cast<to = 7>(half) h = Slice(t, first, second)
        shape = Concat<axis = 0>(h, last) y = Reshape(x, shape)"""
    judge.check(written("(float[n, 3] x) => (float[] y)", body), [(torch.randn(4, 3),)], path)
    assert [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Identity"] == ["Reshape"]


def test_a_clip_from_one_side_keeps_the_bound_of_the_other(written, path):
    body = """c = Clip(x, none, two) wide = Mul(c, two) w = Clip(wide, unit) s = Slice(w, first, second)
        size = Cast<to = 7>(s) y = Expand(two, size)"""
    result = judge.check(written("(float[6] x) => (float[] y)", body), vectors(), path)
    assert [(x.capacity, x.origin) for x in result.capacities] == [(4, "proven")]


def test_random_operators_become_inputs(written, path):
    body = f"{KEPT} r = RandomNormalLike<mean = 5.0, scale = 0.001>(kept) b = Bernoulli(unit) y = Mul(r, b)"
    assert stillgraph.export(written("(float[6] x) => (float[] y)", body), vectors()[0], path).report.passed
    loaded = stillgraph.load(path)
    first, second = (loaded(np.ones(6, np.float32))[0] for _ in range(2))
    assert len(loaded.noise_shapes) == 2 and first == pytest.approx([5] * 6, abs=0.01) and (first != second).any()


def test_a_loop_has_a_capacity_by_its_nodes_name(written, path):
    source = written("(float[6] x) => (float[] y)", f"[halving] {ON_VECTORS['a while loop']}")
    result = stillgraph.export(source, vectors()[0], path, capacity={"halving": 3})
    assert [(x.site, x.capacity, x.source) for x in result.capacities] == [("turns", 3, "halving")]
    with pytest.raises(stillgraph.InexactError, match=r"turns \(source.onnx:halving\) has a capacity of 3"):
        stillgraph.load(path)(np.full(6, 9, np.float32))


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_file(form, path, tmp_path):
    from onnxruntime import quantization

    class Net(torch.nn.Sequential):
        def forward(self, x):
            scores = super().forward(x)[0]
            return scores[scores > 0]

    plain, source = tmp_path / "plain.onnx", tmp_path / "source.onnx"
    samples = [(torch.randn(1, 3, 6, 6),) for _ in range(4)]
    net = Net(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(128, 10))
    torch.onnx.export(net, samples[0], plain, dynamo=False, input_names=["x"], opset_version=17)
    feeds = iter([{"x": x.numpy()} for (x,) in samples])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})
    if form == "dynamic":
        quantization.quantize_dynamic(plain, source, weight_type=quantization.QuantType.QUInt8)
    else:
        kinds = {"quant_format": quantization.QuantFormat[form], "op_types_to_quantize": ["Conv"]}
        quantization.quantize_static(plain, source, reader(), per_channel=True, **kinds)
    judge.check(source, samples, path)


def test_a_fault_in_a_rule_is_named_by_its_node(written, path, monkeypatch):
    from stillgraph.exporters.from_onnx.reading.step import RULES

    monkeypatch.setitem(RULES, "Sin", RULES["Cos"])
    with pytest.raises(stillgraph.VerificationError, match=r"(?s)reading of the file.*node wave \(Sin\)"):
        stillgraph.export(written("(float[6] x) => (float[] y)", "[wave] s = Sin(x) y = Neg(s)"), vectors()[0], path)
