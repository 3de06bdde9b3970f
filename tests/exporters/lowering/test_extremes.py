"""Operators on huge, tiny and infinite values and at the integers' limits, each entry against eager's."""

import numpy as np
import pytest
import torch
from support import judge
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

import stillgraph

INF, NAN = torch.inf, torch.nan
FLOATS = [
    3e38,
    -3e38,
    1e20,
    -1e10,
    100,
    -100,
    88,
    -20,
    9,
    2.5,
    1,
    0.5,
    1e-8,
    -1e-20,
    1e-30,
    0.0,
    -0.0,
    -1.5,
    INF,
    -INF,
    NAN,
]

ON_FLOATS = """
a + b; a * b; a / b; a // b; a.clamp(-1e6, 1e6).fmod(b); a ** b; a.maximum(b); a.fmin(b); a.atan2(b); a.hypot(b)
a.copysign(b); a < b
a.exp(); a.expm1(); a.log(); a.log1p(); a.log2(); a.sqrt(); a.rsqrt(); a.reciprocal(); a.tanh(); a.erf(); a.erfc()
a.asinh(); a.atanh(); a.sinh(); a.round(); a.trunc(); a.sign(); a.angle(); a.relu(); a.clamp(-1, 1); a.nan_to_num()
a.sigmoid().log(); a.sigmoid().sqrt(); 1 / a.sigmoid(); a.sigmoid() * 1e12; a.sigmoid() > 0; F.logsigmoid(a)
F.softplus(a)
torch.stack([a, b]).clamp(-45, 50).softmax(0).log(); a.logaddexp(b); a.bool(); a.sort(stable=True).indices
a.view(21, 21).max(1); a.view(21, 21).argmin(0); a.cummax(0); torch.searchsorted(b[:21], a)
a.clamp(-999, 999).nan_to_num().byte()
"""
ON_INTEGERS = """
a + b; a * b; a // c; a % c; a.div(c, rounding_mode="trunc"); a.fmod(c); a ** b; a ** 5; a << b; a >> b; a & b; -a
a.abs()
a.sum(); a.prod(); (a | 1).prod(); a.view(8, 8).sum(0); a.view(8, 8).prod(1); a.cumsum(0); a.cumprod(0); a.max()
a.argmin()
a.sort(stable=True); a.unique(); a.maximum(b); a.clamp(3, 100); a < b; a.view(8, 8) @ b.view(8, 8); a.view(8, 8).trace()
a.int(); a.byte(); a.double(); a[a > 0].sum(); a[a != 0].prod(); a.scatter_reduce(0, torch.arange(64) // 8, b, "mean")
"""


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def all_pairs(values, dtype):
    return tuple(torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous())


def assert_close_in_each_entry(model, tame, wild, path):
    stillgraph.export(model, tame, path, verify=False)
    got, exact = judge.File(path).run(wild)
    assert exact
    for ours, eagers in zip(got, judge.arrays(model(*wild)), strict=True):
        if eagers.dtype.kind == "f":
            np.testing.assert_allclose(ours, eagers, rtol=1e-4, atol=1e-36)
        else:
            np.testing.assert_array_equal(ours, eagers)


@pytest.mark.parametrize("expression", expressions(ON_FLOATS))
def test_floats(expression, path):
    wild = all_pairs(FLOATS, torch.float32)
    assert_close_in_each_entry(eval(f"lambda a, b: {expression}"), tuple(map(torch.ones_like, wild)), wild, path)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("expression", expressions(ON_INTEGERS))
def test_integers(expression, dtype, path):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    a, b = all_pairs([low, high, high // 1000 + 2, low + 1, 0, 3, 63, -1 if low else 7], dtype)
    wild = a, b, b.where((b != 0) & (b != -1), 5)  # eager dies on the least integer by -1
    assert_close_in_each_entry(eval(f"lambda a, b, c: {expression}"), tuple(map(torch.ones_like, wild)), wild, path)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_far_outside(mode, padding, path):
    def model(image, grid):
        return F.grid_sample(image, grid, mode, padding, align_corners=False)

    image = torch.rand(1, 2, 5, 6)
    samples = [(image, torch.tensor([[[[far, 0.13], [-0.3, -far]]]])) for far in (0.4, 7.3, 1e10, 3e38, INF, NAN)]
    judge.check(model, samples, path, may_flag=range(2, 6) if padding == "reflection" else ())


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("how", [{"size": (31, 5)}, {"scale_factor": 0.7}, {"size": (13, 40), "align_corners": True}])
def test_uint8_is_resized_level_for_level(how, mode, antialias, path):
    noise = torch.randint(256, (1, 3, 13, 17), dtype=torch.uint8)
    judge.check(lambda x: F.interpolate(x, mode=mode, antialias=antialias, **how), [(noise * 0,), (noise,)], path)


def test_circular_padding_wraps_round_what_a_cut_leaves(path):
    judge.check(lambda x: F.pad(x, (-1, 2, 1, -2), "circular"), [(torch.rand(1, 1, 5, 4),)], path)


@pytest.mark.parametrize(
    ("model", "tame", "wild"),
    [
        (lambda p: F.binary_cross_entropy(p, p.detach() * 0), [0.5, 0.1], [0.5, 1.5]),
        (lambda p: F.binary_cross_entropy(p * 0, p), [0.5, 0.1], [0.5, NAN]),
        (lambda n: n[0].index_select(0, n[1:]), [4, 0], [4, 1]),
        (lambda n: n.narrow(0, n[0], 1), [0, 0], [2**63 - 1, 0]),
        (lambda n: n * (n[0].item() * n[1].item() % 7), [3, 4], [2**40, 2**40]),
        (lambda n: n * (n[0].item() // n[1].item() % 7), [3, 4], [-(2**63), -1]),
        (lambda n: F.max_pool2d(n.view(1, 1, 2), (1, 2)), [3, 4], [2**53 + 1, 0]),
        (lambda n: torch.full([2], n[0].item(), dtype=torch.int8), [3], [200]),
        (lambda x: torch.full([2], x[0].item(), dtype=torch.int64), [3.5], [NAN]),
        (lambda n: F.max_unpool1d(n.float()[None], n[None], 2), [0, 3], [0, -1]),
        (lambda n: F.embedding_bag(n, torch.eye(3), n), [0, 1], [1, 2]),
        (lambda x: x * 10.0 ** x[0].item(), [1.0], [400.0]),
    ],
)
def test_where_eager_raises_or_leaves_the_graphs_range(model, tame, wild, path):
    judge.check(model, [(torch.tensor(tame),)], path)
    assert not judge.File(path).run((torch.tensor(wild),))[1]


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("box", [[5.0, 0, 1, 4], [0, 0, 1e9, 1e9], [NAN, 0, 4, 4], [-INF, 0, INF, 4]])
def test_roi_align_does_not_fault_on_a_side_that_is_not_taken(box, ratio, path):
    def model(features, boxes):
        if ((boxes[:, 2:] > boxes[:, :2]) & (boxes.abs() < 99).all()).all():
            return roi_align(features, [boxes], 2, sampling_ratio=ratio, aligned=True)
        return features[..., :2, :2]

    features = torch.rand(1, 2, 6, 6)
    judge.check(model, [(features, torch.tensor([row])) for row in ([0.0, 0, 4, 4], box)], path)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_full_and_empty(mode, path):
    bags = torch.nn.EmbeddingBag(5, 3, mode=mode)

    def model(indices, offsets, weights):
        return bags(indices, offsets, weights if mode == "sum" else None), bags(indices.view(2, 2))

    indices, weights = torch.tensor([4, 0, 2, 2]), torch.rand(4)
    offsets = [[0, 1, 3], [0, 0, 0], [0, 2, 2], [0, 4, 4]]
    judge.check(model, [(indices, torch.tensor(starts), weights) for starts in offsets], path)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_of_one_entry_that_is_not_finite(softmax, path):
    samples = [(torch.tensor([row]),) for row in ([1.0, 2, 3, 4], [NAN, INF, -INF, 4])]
    judge.check(lambda x: softmax(x, 0), samples, path)


def test_nms_of_one_box(path):
    def model(boxes, scores):
        best = scores.argsort(descending=True)[:1]
        return nms(boxes[best], scores[best], 0.5)[:3]

    judge.check(model, [(torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3]]), torch.tensor([0.2, 0.7]))], path)


def test_a_division_does_not_fault_on_a_side_that_is_not_taken(path):
    samples = [(torch.tensor(pair),) for pair in ([7, 2], [7, 0], [-(2**63), -1])]
    judge.check(lambda n: n[0] // n[1] + n[0] % n[1] if n[1] > 0 else n[0], samples, path)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x + 0.01).sin(),
        lambda x: x.clamp(-5, 5)[:, [1, 0]],
    ],
)
@pytest.mark.slow
def test_long_chains_need_no_deep_recursion(step, path):
    def model(x):
        rows, others = x[x[:, 0] > 0], list(x[:4, None])
        side = bool(x[0, 1] > 0)
        rows = rows * 2 if side else rows
        for _ in range(400):
            rows, others = step(rows), [step(other) for other in others]
        return rows[rows[:, 1].argsort(stable=True)[:2]], torch.cat(others)

    judge.check(model, [(torch.randn(6, 2),) for _ in range(3)], path)


def test_a_networks_padding_of_minus_infinity_is_not_flagged(path):
    layer = torch.nn.Conv2d(2, 2, 1)

    def model(x):
        for width in (1, 3):
            x = torch.max_pool2d(torch.nn.functional.pad(layer(x), (0, width, 0, 1), value=-torch.inf), 3, 2)
        return x

    judge.check(model, [(torch.randn(1, 2, 12, 12),)], path)


@pytest.mark.parametrize("function", [torch.asin, torch.acos, torch.atan])
def test_angles_in_float64(function, path):
    x = torch.tensor([0, 0.3, -0.7, 1, -1, 1 - 1e-8, 1e-20, 2, -1e300, torch.inf, torch.nan], dtype=torch.float64)
    stillgraph.export(function, (x,), path)
    torch.testing.assert_close(
        torch.from_numpy(stillgraph.load(path)(x.numpy())[0]), function(x), rtol=1e-14, atol=1e-15, equal_nan=True
    )
