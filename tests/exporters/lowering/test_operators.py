"""Operators on a data-dependent axis. The padding holds NaN, and each runs on 0, 1, some and all rows."""

import pytest
import torch
from support import judge
from torch.nn import functional as F

import stillgraph

KERNEL, INDEX = torch.linspace(-1, 1, 24).view(2, 4, 3), torch.tensor([2, 0, -1])

ROW_WISE = """
a.exp() + a.sigmoid() * a.tanh(); F.gelu(a); F.gelu(a, approximate="tanh"); F.silu(a); F.elu(a); F.softplus(a)
F.mish(a); F.hardswish(a); F.leaky_relu(a); a.clamp(-0.5, 0.5); a.clamp(min=a[:, :1]); a.abs().log1p(); a.expm1()
a.abs() ** 1.5; torch.atan2(a, a.flip(1)); a % 0.3; a // 0.3; a.fmod(0.3); a.trunc(); a.round(decimals=1); a.sign()
a.half() * 3; (a * 9).long() % 4; (a * 9).long() // -4; 100 // ((a * 9).long().abs() + 1); (a * 9).int() & 6
(a * 9).long() ** 2; 7 // (a > 1).long(); (a > 0) ^ (a < 1); torch.where(a > 0, a > 1, a < -1); (a > 0) + (a > 1)
(a.abs() * 9).byte() * 40; a.double().sqrt(); a.masked_fill(a > 0, 2); a.nan_to_num();
x * torch.allclose(a, a.abs()); x * torch.equal(a, a.abs()); torch.lerp(a, a.flip(1), 0.3)
F.mse_loss(a, a.flip(1)); torch.fmax(a, a.sqrt()); F.layer_norm(a, (4,))
F.group_norm(a[:, :, None].expand(-1, -1, 2), 2, eps=0.1); F.one_hot(a.argmax(1), 4)
F.embedding(a.argmax(1), KERNEL[0]); a + x[:3]; a + a[a[:, 0] > 0]; a[:, INDEX]; F.linear(a, KERNEL[0].T)
F.dropout(a, training=False); F.glu(a)
"""
REDUCING = """
a.sum(0); a.mean(); a.prod(0); a.amax(0); a.min(); a.max(0); a.argmin(0); a.argmax(); a.var(0); a.std(); a.norm(dim=0)
a.logsumexp(0); a.softmax(0); a.log_softmax(0); (a > 0).all(); (a > 0).any(0); a.count_nonzero(); a.aminmax()
a.sqrt().nansum(0); a.median(); a.median(0); a.kthvalue(2, 0); a.T @ a; a @ a.T; a[:, 0] @ a
torch.einsum("nc,nd->cd", a, a); torch.cdist(a, x, p=1); F.pdist(a)
F.scaled_dot_product_attention(x[None], a[None], a[None])
F.scaled_dot_product_attention(a[None], a[None], a[None], is_causal=True)
F.scaled_dot_product_attention(a[None], a[None], a[None], attn_mask=a[:, :1] > a[:, 0]); F.normalize(a, dim=0)
F.layer_norm(a.T, a.shape[:1], eps=0.1); F.cross_entropy(a, a.argmin(1)); torch.bmm(a[:, None], x[:3, :, None])
"""
ORDERING = """
a.sort(0); a.argsort(0, descending=True); a.topk(2, 0); a.topk(min(3, len(a)), 0, largest=False); a.cumsum(0)
a.cumprod(0); a.cummax(0); a.cummin(0); a.logcumsumexp(0); a.round().unique(return_inverse=True, return_counts=True)
(a > 0).long().unique(dim=0); (a[:, 0] > 0).long().unique_consecutive(return_inverse=True, return_counts=True)
torch.searchsorted(a[:, 0].sort()[0], x); torch.bucketize(a, KERNEL[0, 0], right=True)
torch.isin(x.round(), a.round()); a.repeat_interleave(2, 0); a.repeat_interleave(a.argmax(1), 0)
a.argmax(1).bincount(); a.nonzero(); (a > 0).nonzero(as_tuple=True); a[a > 0]; a.masked_select(a > 0)
(a @ a.T > 0).nonzero()
"""
POSITIONAL = """
a[1:]; a[:-1]; a[-2:]; a[1::2]; a[-3:-1]; a[len(a) // 2 :]; a[-1]; a[2]; a[INDEX]; a.flip(0); a.roll(2, 0)
a.diff(dim=0); a.narrow(0, 1, 2); torch.cat([a, x, a]); torch.cat([a, a], 1); torch.stack([a, a]); a.flatten()
a.T.flatten(); a.view(-1, 2); a.view(2, -1); a.view(len(a), -1); (a @ a.T).flatten(); (a @ a.T).diagonal()
(a @ a.T).triu(1); a.repeat(2, 1); x[0].expand(len(a), 4); a.unfold(0, 2, 1); a.T.reshape(-1, 2)
torch.cat(a.split(2)[::-1]); a.chunk(3)[-1]; torch.cat(a.split([1, len(a) - 1])[::-1]); torch.stack(a.unbind())
a[:, :1].squeeze().sum(0); F.pad(a, (1, 0, 2, 1), value=3.0); F.pad(a, (0, 0, -1, 1)); F.pad(a.T, (2, 1), "reflect")
F.pad(a.T, (2, 1), "replicate"); F.pad(a, (0, 0, 0, 12 - len(a))); torch.arange(len(a))
torch.arange(1, len(a) + 1, 0.5); torch.linspace(0, 1, len(a)); torch.eye(len(a)); torch.full((len(a),), len(a))
torch.meshgrid(a[:, 0], a[:, 1], indexing="ij")
"""
WINDOWS = """
F.conv1d(a.T, KERNEL, padding=1); F.conv1d(a.T[None], KERNEL, stride=2, dilation=2, padding=2)
F.conv1d(a.T, KERNEL[..., :2], padding="same"); F.conv_transpose1d(a.T[None], KERNEL.transpose(0, 1), stride=2)
F.conv1d(a[:, :, None].expand(-1, -1, 3), KERNEL); F.max_pool1d(a.T, 2); F.max_pool1d(a.T, 3, 2, 1, ceil_mode=True)
F.max_pool1d(a.T, 2, return_indices=True); F.avg_pool1d(a.T, 3, 2, 1, True, False); F.adaptive_avg_pool1d(a.T, 3)
F.adaptive_max_pool1d(a.T, 2); F.avg_pool2d(a[None], 2); F.interpolate(a.T[None], size=7, mode="linear")
F.interpolate(a.T[None], scale_factor=2); F.interpolate(a[None, None], size=(5, 3), mode="bicubic")
F.interpolate(x.T[None], size=len(a)); F.grid_sample(x[None, None], a[None, None, :, :2], align_corners=False)
F.max_pool2d(F.pad(a[None] - 9, (1, 1, 1, 1)), 2)
"""
SCATTERING = """
x.index_add(0, a.argmax(1), a); x.index_put((a.argmax(1),), a, accumulate=True); x.index_fill(0, a.argmax(1), 7.0)
x.scatter_add(0, a.argsort(1), a); x.scatter(0, a.argsort(1), 2.0); a.scatter(1, a.argsort(1), a)
a.gather(0, a.argsort(0)); x.scatter_reduce(0, a.argsort(1), a, "mean")
x.scatter_reduce(0, a.argsort(1), a, "amin", include_self=False); x.scatter_reduce(0, a.argsort(1), a, "prod")
x.scatter_reduce(0, a.argsort(1), a.sqrt(), "amax"); x.masked_scatter(x > 1, a); a.slice_scatter(a[:1] * 2, 0, 0, 1)
a.take(INDEX)
"""
EXPRESSIONS = [
    expression.strip()
    for family in (ROW_WISE, REDUCING, ORDERING, POSITIONAL, WINDOWS, SCATTERING)
    for line in family.strip().splitlines()
    for expression in line.split(";")
    if expression
]


def first_that_runs(model, samples):
    for sample in samples:
        try:
            model(*sample)
        except judge.EAGER_ERRORS:
            continue
        return [sample, *samples]
    raise AssertionError("eager runs on no sample")


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_on_filtered_rows(expression, path):
    function = eval(f"lambda a, x: {expression}", {"torch": torch, "F": F, "KERNEL": KERNEL, "INDEX": INDEX})

    def model(rows, keep, x):
        return function(rows[keep], x)

    samples = [(x.where(keep[:, None], torch.nan), keep, x.flip(0)) for x, keep in judge.filtered_samples()]
    changes_rank = "squeeze" in expression
    judge.check(model, first_that_runs(model, samples), path, may_flag=[3] * changes_rank)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, size=(7, 4)),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, size=(9, 4), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, size=(3, 4), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, size=(4, 4), mode="area"),
        lambda x: F.conv_transpose2d(x, torch.ones(4, 2, 2, 2), stride=2, dilation=3, output_padding=2),
        lambda x: F.max_pool2d(F.pad(x - 9, (1, 1, 1, 1)), 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.unfold(x, 2),
        lambda x: F.group_norm(x, 2),
        lambda x: F.instance_norm(x),
        lambda x: x[0, [0, 2], :, [1, 3]],
        lambda x: x[..., None, 1:, True],
        lambda x: (x.bfloat16() * 3).float(),
    ],
)
def test_on_fixed_sizes(model, path):
    judge.check(model, [(torch.randn(1, 4, 5, 6),) for _ in range(2)], path)


def test_an_operator_without_a_lowering_goes_through_torchs_exporter(path):
    layer, samples = torch.nn.GRU(3, 4), [(torch.randn(5, 2, 3),) for _ in range(2)]
    judge.check(layer, samples, path)
    assert judge.entries_read(path, "GRU")
    with pytest.raises(stillgraph.StillgraphError, match="lu_factor"):
        stillgraph.export(torch.linalg.lu_factor, (torch.eye(3),), path)
