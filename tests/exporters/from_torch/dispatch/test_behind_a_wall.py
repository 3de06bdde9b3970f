"""Code that Python does not run as it stands: TorchScript, operators, caches, quantised layers and autograd."""

import functools
import warnings

import pytest
import torch
from support import judge
from torch import Tensor, nn
from torch.nn import functional as F

import stillgraph

SAMPLES = judge.filtered_samples(rows=300, counts=(120, 0, 1, 300))


def scripted(code):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(code)


def by_sizes(rows: Tensor, most: int = 50, scale: float = 1):
    if rows.numel() == 0:
        return torch.zeros(1, 4), 0
    count = min(rows.size(0), most)
    assert rows.dim() == 2, f"got {rows.dim()} axes"
    sizes = torch.tensor([count, len(rows)], dtype=rows.dtype, device=rows.device)
    return rows[:count].reshape(count, -1) * scale / count + sizes.sum(), count // 2


def by_loops(rows: Tensor, weights: list[float]):
    kept: list[Tensor] = [rows.new_zeros(4)]
    for place in range(min(rows.shape[0], 5)):
        if bool(rows[place, 0] > 0):
            kept.append(rows[place] * weights[place % 2])
    total = torch.stack(kept).sum(0)
    while float(total.abs().max()) > 0.5:
        total = total / 2
    return total


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.least = nn.Linear(4, 2), 2

    def forward(self, x: Tensor, keep: Tensor):
        rows = x[keep]
        return {"mean": self.layer(rows).mean(0) if rows.size(0) >= self.least else self.layer(x[0])}


def test_a_scripted_function_takes_sizes_from_the_data(path):
    function = scripted(by_sizes)
    judge.check(lambda x, keep: torch.add(*function(x[keep], scale=2)), SAMPLES, path)


def test_a_scripted_function_loops(path):
    function = scripted(by_loops)
    result = judge.check(lambda x, keep: function(x[keep], (1, 0.5)), SAMPLES, path)
    assert any("while float(total" in capacity.code for capacity in result.capacities)


def test_a_script_module_from_a_file(path, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        scripted(Head().eval()).save(tmp_path / "head.pt")
        judge.check(torch.jit.load(tmp_path / "head.pt"), SAMPLES, path)


@torch.library.custom_op("stillgraph_tests::positive_mean", mutates_args=())
def positive_mean(rows: Tensor, axes: list[int], scale: float = 1.0) -> Tensor:
    kept = rows[rows[:, 0] > 0]
    return kept.mean(axes + []) * scale if len(kept) else rows.new_zeros(4)  # noqa: RUF005


LIBRARY = torch.library.Library("stillgraph_tests", "FRAGMENT")
LIBRARY.define("shift(Tensor(a!) x, int by=2, *, bool twice=False) -> ()")
LIBRARY.impl("shift", lambda y, n=2, *, twice=False: y.add_(n * (1 + twice)) is None or None, "CPU")
LIBRARY.define("compiled(Tensor x) -> Tensor")
LIBRARY.impl("compiled", torch.relu, "CPU")


def shifted(x, keep):
    rows = x[keep]
    torch.ops.stillgraph_tests.shift(rows, by=3, twice=True)
    return rows


@pytest.mark.parametrize("model", [lambda x, keep: positive_mean(x[keep], (0,), scale=2), shifted])
def test_a_kernel_in_python_is_followed(model, path):
    judge.check(model, SAMPLES, path)
    assert model(*SAMPLES[0]).numel()  # the operator is as it was


def test_a_compiled_kernel_gets_a_hook_of_its_own(path):
    operator = torch.ops.stillgraph_tests.compiled.default
    with pytest.raises(stillgraph.StillgraphError, match=r"hook\('torch.ops.stillgraph_tests.compiled'\)"):
        stillgraph.export(lambda x, keep: operator(x[keep]), SAMPLES[0], path)
    stillgraph.hook("torch.ops.stillgraph_tests.compiled")(lambda original, x: x.clamp(min=0))
    judge.check(lambda x, keep: operator(x[keep]), SAMPLES, path)


class Cached:
    @functools.lru_cache  # noqa: B019
    def ramp(self, length, power=1):
        return torch.arange(length)[:, None] ** power


@functools.cache
def ramp(shape):
    return torch.arange(shape[0])[:, None]


CACHED = Cached()


@pytest.mark.parametrize("table", [lambda rows: ramp(rows.shape), lambda rows: CACHED.ramp(len(rows), power=2)])
def test_a_cached_function_of_a_varying_size(table, path):
    judge.check(lambda x, keep: x[keep] + table(x[keep]), SAMPLES, path, max_paths=4)


def test_a_write_to_a_cached_result_is_refused(path):
    with pytest.raises(stillgraph.StillgraphError, match=r"\.py:"):
        stillgraph.export(lambda x, keep: ramp(x[keep].shape).add_(1) * x[0], SAMPLES[0], path)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x, keep):
        return self.layers(x[:10].reshape(2, 5, 4))


class OnKeptRows(nn.Linear):
    def forward(self, x, keep):
        return self.inner(x[keep].abs() if x[0, 0] > 0 else x[keep] * 1e-4)


def on_kept_rows():
    model = OnKeptRows(1, 1)
    model.inner = nn.Linear(4, 40)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("build", [on_kept_rows, lambda: Recurrent(nn.LSTM), lambda: Recurrent(nn.GRU)])
def test_dynamically_quantised_layers(build, dtype, path):
    model = torch.ao.quantization.quantize_dynamic(build().eval(), dtype=dtype)
    judge.check(model, [*SAMPLES, *((-x, keep) for x, keep in SAMPLES), (SAMPLES[0][0] * 0, SAMPLES[0][1])], path)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, slope):
        return -2 * slope


def in_place_on_a_view(x):
    y = x * 2
    y[:, 0] *= x[:, 1]
    return y.transpose(2, 3).reshape(1, -1).cumsum(1)


def without_grad(x):
    with torch.no_grad():
        scale = x.sum()
    return x * scale + x.detach() ** 2 + Reversed.apply(x) ** 3


DIFFERENTIATED = {
    "convolutions": lambda: nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 3, 2)),
    "poolings": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(3)),
    "resizes": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample((5, 7), mode="bilinear"), nn.SiLU(True)),
    "transformer": lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, activation=F.gelu)),
    "a branch": lambda: lambda x: x[x > 0].log() if x.sum() > 0 else x.softmax(-1) * x,
    "a view": lambda: in_place_on_a_view,
    "no_grad": lambda: without_grad,
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_a_gradient_in_forward(name, path):
    net = DIFFERENTIATED[name]()
    net = net.eval() if isinstance(net, nn.Module) else net

    def model(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(net(x).sin().sum(), x)

    judge.check(model, [(torch.randn(1, 2, 8, 8) / 4 + shift,) for shift in (0.1, -0.1, 0)], path)


def test_a_gradient_by_an_inner_tensor_and_a_second_one(path):
    layer = nn.Linear(4, 3)

    def model(x, keep):
        with torch.enable_grad():
            hidden = layer(x[:5])
            (slope,) = torch.autograd.grad(hidden.tanh().sum(), hidden, create_graph=True)
            return slope.detach(), torch.autograd.grad(slope.sum(), hidden)

    judge.check(model, SAMPLES, path)
