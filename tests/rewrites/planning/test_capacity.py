import numpy as np
import pytest
import torch
from support import judge

import stillgraph


def two_filters(x):
    high = x[x > 0.9]
    low = x[x < 0.1]
    return {"high": high, "low": low}


def by_site(result):
    return {capacity.site: capacity for capacity in result.capacities}


def test_a_cheap_bound_is_used_whole(path):
    sites = by_site(judge.check(two_filters, [(torch.rand(5000),), (torch.ones(5000),)], path))
    assert [(c.capacity, c.origin) for c in sites.values()] == [(5000, "proven")] * 2
    assert sites["mask"].code == "high = x[x > 0.9]"
    assert sites["mask"].source.endswith("test_capacity.py:10")


def wide(x):
    return x[x[:, 0] > 0.99].exp()


def test_a_costly_size_gets_four_times_the_most_seen(path):
    few, many = torch.zeros(50_000, 100), torch.zeros(50_000, 100)
    few[:10, 0], many[:700, 0] = 1, 1
    assert by_site(stillgraph.export(wide, (few,), path))["mask"].capacity == 1024
    site = by_site(stillgraph.export(wide, (few,), path, samples=[(many,)]))["mask"]
    assert (site.capacity, site.seen, site.origin) == (2800, 700, "samples")


def test_noise_decides_no_capacity(path):
    result = stillgraph.export(lambda x: x[x[:, 0] > 0.5].exp(), (torch.empty(50_000, 100, device="meta"),), path)
    assert (result.capacities[0].capacity, result.capacities[0].origin) == (2048, "floor")
    assert "proves little" in str(result)


def test_capacities_by_site_and_what_overflowed(path):
    x = torch.linspace(0, 1, 100)
    result = stillgraph.export(two_filters, (x,), path, capacity={"mask2": 12, "*": 20})
    assert {c.site: c.capacity for c in result.capacities} == {"mask": 20, "mask2": 12}
    crowded = (x * 0.5).numpy()
    with pytest.raises(stillgraph.InexactError, match=r"mask2 \(test_capacity.py:11\).* needs 20.*--capacity mask2=40"):
        stillgraph.load(path)(crowded)
    outputs = stillgraph.load(path, on_inexact="return")(crowded)
    assert (outputs.exact, outputs.needed) == (False, {"mask": 0, "mask2": 20})
    np.testing.assert_array_equal(outputs["low"], crowded[:12])


def test_an_overflow_counts_only_on_the_side_that_is_taken(path):
    def model(x, use_low):
        return x[x < 0.5] if use_low else x[x >= 0.5]

    mostly_low = torch.tensor([0.1] * 8 + [0.9] * 2)
    judge.check(model, [(mostly_low, torch.tensor(False))], path, capacity=4)
    assert judge.File(path).outcome(model, (mostly_low, torch.tensor(True))) == "flagged"


def test_a_size_without_a_bound_needs_a_real_input_or_a_capacity(path):
    def model(n):
        return torch.arange(n.item()) * 2

    with pytest.raises(stillgraph.StillgraphError, match=r"no upper bound(?s:.*)torch.arange(?s:.*)--capacity size=N"):
        stillgraph.export(model, (torch.tensor(3, device="meta"),), path)
    for example, slots in ((3, 64), (50, 200)):
        result = judge.check(model, [(torch.tensor(n),) for n in (example, 0, slots, slots + 1)], path, may_flag=[3])
        assert [(c.capacity, c.origin) for c in result.capacities] == [(slots, "samples")]
    judge.check(model, [(torch.tensor(n),) for n in (3, 0, 16, -1, 17)], path, may_flag=[4], capacity={"size": 16})


def test_the_summary_prices_a_costly_capacity(path):
    head = torch.nn.Linear(4, 1000)
    result = stillgraph.export(lambda x, keep: head(x[keep]), judge.filtered_samples()[0], path)
    assert result.capacities[0].macs == 10 * 4 * 1000
    assert "--capacity mask=N" in str(result)


@pytest.mark.parametrize(
    ("capacity", "message"),
    [
        ({"nms": 3}, "sites: mask \\(test_capacity.py:10\\), mask2"),
        (0, "above 0"),
        ({"mask": 1.5}, "whole number"),
        (2, "needs 10"),
    ],
)
def test_wrong_capacities(capacity, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(two_filters, (torch.linspace(0, 1, 100),), path, capacity=capacity)
    assert not path.exists()


def test_too_much_memory_is_refused_with_the_estimate(path):
    with pytest.raises(stillgraph.StillgraphError, match=r"would take 37\.3 GiB.* 8 GiB"):
        stillgraph.export(lambda n: torch.ones(n.item(), 100), (torch.tensor(3),), path, capacity=10**8)
    with pytest.raises(stillgraph.StillgraphError, match=r"input x.* would take 3725\.3 GiB"):
        stillgraph.export(two_filters, (torch.empty(10**12, device="meta"),), path)


def passing(rows, count):
    return (torch.arange(rows) < count).float()[:, None].expand(-1, 100).contiguous()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("rows", "counts", "capacity"),
    [
        pytest.param((50_000, 50_000), [(500, 10), (10, 2000), (10, 2001)], 2000, id="the busiest run sets it"),
        pytest.param((4000, 50_000), [(5, 5), (4000, 1024), (5, 1025)], 1024, id="a proven run does not raise it"),
    ],
)
def test_all_runs_of_a_line_hold_its_capacity(rows, counts, capacity, step, path):
    samples = [tuple(map(passing, rows, pair))[::step] for pair in counts]
    result = judge.check(lambda *tables: [wide(x) for x in tables], samples, path, may_flag=[2])
    assert by_site(result)["mask"].capacity == capacity


def test_a_site_is_named_by_its_line(path):
    def model(x, keep):
        first = x[keep]
        return first, x[~keep]

    line, sample = model.__code__.co_firstlineno + 2, judge.filtered_samples()[0]
    for name in (f"test_capacity.py:{line}", f"planning/test_capacity.py:{line}", f"{__file__}:{line}"):
        result = stillgraph.export(model, sample, path, capacity={name: 6})
        assert [c.capacity for c in result.capacities] == [10, 6]
    for name in (f"capacity.py:{line}", f"test_capacity.py:{line + 1}", f"other/test_capacity.py:{line}", f":{line}"):
        with pytest.raises(stillgraph.StillgraphError, match="No capacity is named"):
            stillgraph.export(model, sample, path, capacity={name: 6})
