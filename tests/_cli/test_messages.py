"""What a new user is told. Where a message gives an option or a hook, the test follows it."""

import ast
import math
import re
import subprocess
import sys
import warnings

import pytest
import torch
from support import judge
from support.models import TinyDetector
from support.sources import ROOT
from torch import i0, nn
from torch.nn import functional as F
from torchvision.ops import nms

import stillgraph


def refusal(model, args, path, **options):
    with pytest.raises(stillgraph.StillgraphError) as caught:
        stillgraph.export(model, args, path, **options)
    return str(caught.value)


def series(x):
    return sum((x / 2) ** (2 * order) / math.factorial(order) ** 2 for order in range(9))


def small_gram(x, keep):
    return x[keep] @ x[keep].T / 50


def by_its_module(x, keep):
    return torch.special.i0(small_gram(x, keep))


def as_a_method(x, keep):
    return [gram.i0() for gram in [small_gram(x, keep)]]


def imported(x, keep):
    return i0(small_gram(x, keep))


class Sorter(nn.Module):
    def forward(self, x, keep):
        return self.in_numpy(x)

    def in_numpy(self, x):
        return torch.from_numpy(x.numpy()[::-1].byteswap().byteswap())


def slope(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        x.sin().sum().backward()
        return x.grad


@pytest.mark.parametrize(
    ("model", "target", "replacement"),
    [
        (by_its_module, "torch.special.i0", lambda original, x: series(x)),
        (as_a_method, "torch.Tensor.i0", lambda original, x: series(x)),
        (imported, f"{__name__}.imported", lambda original, x, keep: series(small_gram(x, keep))),
        (Sorter(), f"{__name__}.Sorter.in_numpy", lambda original, self, x: x.flip(0)),
        (lambda x, keep: slope(x), f"{__name__}.slope", lambda original, x: x.cos()),
    ],
)
def test_the_hook_that_a_refusal_names_mends_it(model, target, replacement, path):
    samples = judge.filtered_samples()
    (named,) = re.findall(r"@stillgraph.hook\('(.*)'\)", refusal(model, samples[0], path))
    assert named == target
    stillgraph.hook(named)(replacement)
    judge.check(model, samples, path)


def test_no_hook_is_named_that_could_not_be_made(path):
    def inner(x):
        return torch.from_numpy(x.numpy().byteswap())

    message = refusal(inner, (torch.ones(2),), path)
    assert "@stillgraph.hook" not in message and "move this code" in message


@pytest.mark.parametrize("model", [slope, lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x)])
def test_autograd_is_our_limit_and_not_the_models_fault(model, path):
    message = refusal(model, (torch.ones(2),), path)
    assert "inside `with torch.enable_grad():`" in message and "itself fails" not in message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTMCell(4, 2))),
        lambda: lambda x: torch.special.bessel_y0(x),
        lambda: lambda x: torch.special.bessel_y0(x[x > 0]),
        lambda: lambda x: torch.linalg.eig(x)[0].real,
        lambda: lambda x: F.fractional_max_pool2d(x[x[:, 0] > 0][None], 1, 1, _random_samples=torch.zeros(1, 1, 2)),
    ],
)
def test_a_refusal_shows_nothing_of_our_insides_or_torchs(make, path):
    message = refusal(make(), (torch.ones(4, 4),), path)
    assert not re.search(r"Traced|Sym[A-Z]|call_function|%\w+|site-packages|module\.function|Error", message), message


@pytest.mark.parametrize(
    ("source", "stored", "advice"),
    [
        ("", TinyDetector(classes=2), "--arg classes=2"),
        ("def Net(kinds=1, most=9): return Tiny(3 * kinds, most=most)", TinyDetector(classes=12), "--arg kinds=4"),
        ("def Net(most=9): return Tiny(most=most)", TinyDetector(classes=2), None),
    ],
)
def test_only_arguments_that_make_a_checkpoint_fit_are_advised(source, stored, advice, cli, tmp_path):
    (tmp_path / "net.py").write_text(f"from support.models import TinyDetector as Tiny\nNet = Tiny\n{source}")
    torch.save(stored.state_dict(), "trained.pt")
    command = "export net.py:Net -o net.onnx --input photos/a.png --weights trained.pt"
    failed = cli(command)
    assert failed.status and re.findall(r"--arg \w+=\d+", failed.err) == ([advice] if advice else [])
    assert not advice or cli(f"{command} {advice}").status == 0


def test_forgotten_weights_are_named(cli):
    torch.save({key: value * 0.2 for key, value in TinyDetector().state_dict().items()}, "trained.pt")
    assert cli("export net.py:Net -o net.onnx --input photos/a.png --weights trained.pt").status == 0
    failed = cli("verify net.py:Net net.onnx --samples photos")
    assert failed.status == 1 and "If the export had --weights, add it" in failed.out
    assert re.search(r"scores +float32 +shapes differ", failed.out)
    passed = cli("verify net.py:Net net.onnx --samples photos --weights trained.pt")
    assert passed.status == 0 and "--weights" not in passed.out


def bright(x):
    return x[x > 0.5]


def test_a_count_above_its_capacity_is_explained_beside_a_pass(path):
    real = torch.linspace(0, 0.52, 100)
    result = stillgraph.export(bright, (torch.empty(100, device="meta"),), path, samples=[real], capacity=10)
    assert result.report.passed and result.capacities[0].seen > 10
    for shown in (str(result), str(result.report)):
        assert re.search(r"the example is no real input.* mask .* capacity of 10", shown)


def test_the_overflow_behind_cannot_tell_is_named(path):
    result = stillgraph.export(bright, (torch.empty(100, device="meta"),), path, capacity=10)
    assert re.search(r"CANNOT TELL: .* mask .* capacity of 10", str(result))
    assert "noise alone" in str(result) and "detector" not in str(result)


def two_filters(x):
    rows = x[x[:, 0] > 0] @ torch.eye(4)
    return rows[rows[:, 1] > 0]


def test_an_overflow_gives_one_option_with_headroom_and_its_cost(path):
    few, many = torch.eye(300, 4), F.pad(torch.ones(60, 4), (0, 0, 0, 240))
    stillgraph.export(two_filters, (few,), path, capacity={"mask": 10, "mask2": 20})
    with pytest.raises(stillgraph.InexactError) as caught:
        stillgraph.load(path)(many)
    report = stillgraph.verify(two_filters, path, [many.roll(-20, 0).tril(), many], derive=False)
    failed = refusal(two_filters, (many,), path, capacity={"mask": 10, "mask2": 20})
    for message in (str(caught.value), str(report), failed):
        (option,) = re.findall(r"capacity=(\{.*?\})", message)
        assert "grow up to 12 times, by " in message and "GMAC" in message
        judge.check(two_filters, [(many,), (many + many.flip(0),)], path, capacity=ast.literal_eval(option))


def test_the_flag_for_an_overflow_can_be_pasted(cli):
    command = "export net.py:Net -o net.onnx --input photos/a.png --capacity nms=4"
    (option,) = re.findall(r"--capacity \S+", cli(command).err)
    assert cli(f"{command} {option}").status == 0


def test_rounds_that_we_raised_are_not_set_by_you(path):
    left = torch.arange(300.0) * 3
    boxes = torch.stack([left, left * 0, left + 10, left * 0 + 10], 1)
    result = stillgraph.export(lambda *given: nms(*given, 0.4), (boxes, torch.linspace(1, 0, 300)), path)
    assert re.search(r"nms_rounds .* from the samples", str(result)) and "requested" not in str(result)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_bare_decorator_takes_surplus_names_and_warns_at_the_users_line(dynamo, path):
    @stillgraph.static_export
    def script():
        names = {"input_names": ["x", "weight", "bias"], "output_names": ["y", "unused"]}
        torch.onnx.export(nn.Linear(2, 2), (torch.empty(2, device="meta"),), path, dynamo=dynamo, **names)

    with warnings.catch_warnings(record=True, action="always") as caught:
        script()
    assert [warning.filename for warning in caught if "stillgraph," in str(warning.message)] == [__file__]
    loaded = stillgraph.load(path)
    assert (loaded.input_names, loaded(torch.ones(2)).names) == (["x"], ["y"])


def test_the_plain_example_says_that_a_limit_is_exceeded(path):
    stillgraph.export(bright, (torch.eye(9)[0],), path, capacity=1)
    done = subprocess.run([sys.executable, ROOT / "examples/with_onnxruntime_alone.py", path], capture_output=True)
    assert done.returncode and b"Exceeded: ['mask']" in done.stderr
