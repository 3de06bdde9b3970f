import itertools
import math

import onnx
import pytest
import torch
from support import judge
from torch import nn

import stillgraph


def early_return(x, keep):
    rows = x[keep]
    if len(rows) == 0:
        return x.new_zeros(0, 4), torch.tensor(-1)
    elif rows.shape[0] > 3 and rows.sum() > 0:
        return rows[:3], torch.tensor(1)
    return rows * 2, torch.tensor(len(rows))


def loop_with_break_and_continue(x, keep):
    total = x[0]
    for row, wanted in zip(x[:5], keep, strict=False):
        if not wanted:
            continue
        total = total + row
        if total.max().item() > 1.5:
            break
    return total


def python_numbers(x, keep):
    n, mean = int(keep.sum()), float(x.mean())
    assert isinstance(n, int) and isinstance(mean, float) and type(x.dim()) is int
    values = [
        max(n, 1, len(x[keep]) - 2),
        min([n, 3]),
        n // 2,
        n % 3,
        -n,
        abs(mean),
        n / 4,
        math.sqrt(n),
        math.ceil(mean * 9),
    ]
    return torch.tensor([*values, round(mean * 9), n**2, bool(n)]), x[: n + 1], x * (n > 2)


def iterating_rows(x, keep):
    return sum((row * place for place, row in enumerate(x[keep])), x[0]), torch.tensor(x[keep][:2, 0].tolist())


def counted_range(x, keep):
    for _ in range(len(x[keep])):
        x = x.roll(1, 0)
    return x, [x[0], x[1], x[2]][keep.sum() % 3]


def raising(x, keep):
    if keep.sum() == 2:
        raise ValueError(f"two rows: {x[keep]}")
    assert keep.any(), "no rows"
    torch._assert_async(keep.sum() != 3)
    return x[keep]


def with_cond(x, keep):
    return torch.cond(keep.sum() > 2, lambda t: t.cos(), lambda t: t * 2, (x,))


def asking_twice(x, keep):
    if keep.sum() > 2:
        x = x + 1
    if x[0, 0] > 0:
        x = x * 2
    if keep.sum() > 2:
        x = x.sin()
    return x


@pytest.mark.parametrize(
    "model",
    [
        early_return,
        loop_with_break_and_continue,
        python_numbers,
        iterating_rows,
        counted_range,
        raising,
        with_cond,
        asking_twice,
    ],
)
def test_control_flow(model, path):
    judge.check(model, [*judge.filtered_samples(), *judge.filtered_samples(seed=1)], path)


class Experts(nn.Module):
    def __init__(self, count, style):
        super().__init__()
        self.experts, self.style = nn.ModuleList(nn.Linear(4, 4) for _ in range(count)), style

    def forward(self, tokens, choice):
        return getattr(self, self.style)(tokens, choice, torch.zeros_like(tokens)).tanh()

    def masks(self, tokens, choice, out):
        for number, expert in enumerate(self.experts):
            routed = choice == number
            if routed.any():
                out[routed] += expert(tokens[routed])
        return out

    def indices(self, tokens, choice, out):
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            if rows.numel() == 0:
                continue
            out = out.index_add(0, rows, expert(tokens[rows]))
        return out

    def active_only(self, tokens, choice, out):
        for number in (choice[:, None] == torch.arange(len(self.experts))).any(0).nonzero():
            (rows,) = torch.where(choice == number[0])
            out.index_add_(0, rows, self.experts[number[0]](tokens[rows]))
        return out


def routed(experts):
    choices = [
        torch.randint(experts, (70,)) // 3 * 3,
        torch.arange(70) % experts,
        torch.full((70,), experts - 1),
    ]
    return [(torch.randn(70, 4), choice) for choice in (*choices, torch.full((70,), -1), torch.randint(experts, (70,)))]


@pytest.mark.parametrize(("experts", "style"), [(64, "masks"), (24, "indices"), (24, "active_only")])
def test_idle_experts_cost_no_exponential_number_of_paths(experts, style, path):
    result = judge.check(Experts(experts, style), routed(experts), path)
    assert sum(node.op_type in ("Gemm", "MatMul") for node in onnx.load(path).graph.node) == experts
    assert result.nodes < 40 * experts


def test_layers_of_experts_add_up(path):
    layers = [Experts(8, "masks") for _ in range(4)]

    def model(tokens):
        for layer in layers:
            tokens = tokens + layer(tokens, tokens.argmax(1) * 2)
        return tokens

    result = judge.check(model, [(torch.randn(3, 4),) for _ in range(8)], path)
    assert result.nodes < 1500


def counting_in_a_local(flags):
    taken, x = 0, flags.float()
    for flag in flags:
        if flag:
            taken, x = taken + 1, x + 1
    return x * 100 if taken == 2 else x


class CountingInAnAttribute(nn.Module):
    def forward(self, flags):
        self.taken, x = [], flags.float()
        for flag in flags:
            if flag:
                self.taken.append(None)
        return x * 100 if len(self.taken) == 2 else x


def counting_on_the_stack(flags):
    x = flags.float()
    taken = sum([1 if flag else 0 for flag in flags])
    return x * 100 if taken == 2 else x


def counting_in_a_generator(flags):
    return flags.float() * (100 if sum(1 if flag else 0 for flag in flags) == 2 else 1)


def counting_through_map(flags):
    return flags.float() * (100 if sum(map(bool, flags)) == 2 else 1)


def counting_in_one_expression(flags):
    taken = bool(flags[0]) + (1 if flags[1] else 0) + bool(flags[2]) + bool(flags[3] and flags[4])
    return flags.float() * (100 if taken == 2 else 1)


def counting_in_a_closure(flags):
    count = itertools.count()
    taken = []

    def take():
        taken.append(next(count))

    for flag in flags:
        if flag:
            take()
    return flags.float() * (100 if taken == [0, 1] else 1)


TAKEN = []


def counting_in_a_global(flags):
    TAKEN.clear()
    for flag in flags:
        if flag:
            TAKEN.append(None)
    return flags.float() * (100 if len(TAKEN) == 2 else 1)


def tensors_on_the_stack(flags):
    x = torch.arange(5.0) + flags
    return torch.stack([x.sin() if flag else x for flag in flags])


def aliases_that_part(flags):
    x = y = flags.float() + 1
    for place, flag in enumerate(flags):
        if flag:
            y = y * (place + 2) + x
    return x, y


@pytest.mark.parametrize(
    "model",
    [
        counting_in_a_local,
        CountingInAnAttribute(),
        counting_on_the_stack,
        counting_in_a_generator,
        counting_through_map,
        counting_in_one_expression,
        counting_in_a_closure,
        counting_in_a_global,
        tensors_on_the_stack,
        aliases_that_part,
    ],
)
@pytest.mark.parametrize("example", [0, 31, 10])
def test_paths_with_other_python_state_are_not_merged(model, example, path):
    samples = [(torch.tensor(flags),) for flags in itertools.product([False, True], repeat=5)]
    judge.check(model, [samples[example], *samples], path)


def test_work_after_a_branch_is_not_repeated(path):
    head = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    result = judge.check(lambda x, keep: head(x * 2 if keep.sum() > 2 else x.sin()), judge.filtered_samples(), path)
    assert result.macs == 10 * (4 * 4 + 4 * 2)


def test_paths_beyond_the_budget_are_flagged_and_named(path):
    samples = [(torch.tensor(flags),) for flags in itertools.product([False, True], repeat=5)]
    result = stillgraph.export(counting_on_the_stack, samples[0], path, samples=[samples[21]], max_paths=4)
    outcomes = [judge.File(path).outcome(counting_on_the_stack, sample) for sample in samples]
    assert outcomes[0] == outcomes[21] == "exact"
    assert 4 <= outcomes.count("exact") < len(samples)
    assert any("max_paths=4" in warning and "test_branches.py:" in warning for warning in result.warnings)


@pytest.mark.parametrize("other_side", [lambda x: 0, lambda x: "none", lambda x: torch.tensor(x.numpy().tobytes()[0])])
def test_a_side_that_cannot_be_in_the_graph_is_flagged_and_named(other_side, path):
    result = stillgraph.export(lambda x: x if x.sum() > 0 else other_side(x), (torch.ones(2),), path)
    assert any("test_branches.py:" in warning for warning in result.warnings)
    with pytest.raises(stillgraph.InexactError, match=r"missing branch at branch \(test_branches.py:\d+\)"):
        stillgraph.load(path)(-torch.ones(2))


def short_circuits(layers, x):
    for layer in layers:
        x = layer(x) if (x[0] > 0 and x[1] > 0) or x[2] < 0 else x * 2
    return x


def repeated_questions(layers, x):
    for place, layer in enumerate(layers):
        if x[place % 4] > 0:
            x = x + layer(x)
    return x


def inside_a_comprehension(layers, x):
    return torch.stack([layer(x) if x[place % 4] > place / 9 else x * 2 for place, layer in enumerate(layers)])


@pytest.mark.parametrize("body", [short_circuits, repeated_questions, inside_a_comprehension])
def test_a_layer_that_many_paths_call_is_in_the_graph_once(body, path):
    layers = [nn.Linear(4, 4) for _ in range(12)]
    result = judge.check(lambda x: body(layers, x), [(torch.randn(4),) for _ in range(20)], path, max_paths=40)
    assert result.macs == 12 * 16
