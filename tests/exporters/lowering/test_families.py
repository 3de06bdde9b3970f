"""Signals, matrices, sequences and more. `a` has a data-dependent number of rows, and `x` has ten."""

import pytest
import torch
from support import judge
from torch import fft, linalg, nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torchvision.ops import deform_conv2d

import stillgraph

torch.manual_seed(0)
WINDOW, KERNEL, TURNS = (
    torch.hann_window(8),
    torch.randn(2, 2, 2, 2),
    torch.polar(torch.ones(10, 4), torch.randn(10, 4)),
)
SPARSE, LEVELS = (torch.randn(3, 4) * (torch.rand(3, 4) > 0.5)).to_sparse(), torch.tensor([0.1, 0.2, 0.3, 0.05])
LSTM, GRU = nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), nn.GRU(4, 3, bias=False, bidirectional=True)
RNN, EXPERTS = nn.RNN(4, 3, nonlinearity="relu", batch_first=True), torch.randn(3, 4, 4)


def z(x):
    return torch.complex(x, x.flip(1))


def gram(x):
    return x.T @ x + torch.eye(4)


def lengths(x, most):
    return (x[:2, 0] * 2).long().abs().clamp(1, most)


def packed(layer, x, **options):
    output, last = layer(rnn.pack_padded_sequence(x.view(5, 2, 4), lengths(x, 5), enforce_sorted=False))
    return rnn.pad_packed_sequence(output, **options), last


def bags(x, **options):
    ids, offsets = (x[:, 0] > 0).long() + 2 * (x[:, 1] > 0), F.pad((x[:3] > 0.3).sum(1).cumsum(0).clamp(max=10), (1, 0))
    offsets = F.pad(offsets, (0, 1), value=10) if options.get("include_last_offset") else offsets
    return F.embedding_bag(ids, EXPERTS[0], offsets, **options)


def maps(a, channels):
    return a.repeat(1, channels).view(-1, channels, 2, 2)


def spectral(x):
    spectrum = torch.zeros(10, 3, dtype=torch.cfloat)
    spectrum[:2] = torch.einsum("ij,jk->ik", fft.rfft(x)[:2], TURNS[:3, :3])
    spectrum[1].imag.mul_(2)
    spectrum *= 1j
    return fft.irfft(spectrum)


def rebuilt(u, s, vh):
    return (u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :], s, u.mT @ u, vh @ vh.mT


WRITING = """
(a.abs() + 1).pow_(-0.5); a.clone().pow_(a.abs().round()); a.clone().clamp_(min=a[:, :1]); a.clone().lerp_(a * 3, 0.25)
torch.clamp(x, min=0, out=torch.empty(10, 4)); torch.pow(2, a, out=torch.zeros_like(a)); a.clone().fill_diagonal_(2)
torch.max(x, 0, out=(torch.zeros(4), torch.zeros(4).long())); a.clone().addcmul_(a, a, value=2); a.clone().xlogy_(a * a)
(torch.split_with_sizes_copy(a, [1, 3], 1, out=(parts := [a[:, :1] * 0, a[:, 1:] * 0])), parts)[1]
"""
SIGNALS = """
z(a) * z(a).conj() + 2j; (z(a) / (z(a) + 9)).exp().abs(); z(a).angle(); z(a) ** 2 - z(a).sqrt(); z(a).T @ z(a)
z(a)[:, 1:].mean(1); torch.cat([z(a), x]).flip(0); torch.where(a > 0, z(a), 1j); torch.polar(a, a)
z(a) * TURNS[: len(a)]
torch.view_as_complex(a.view(-1, 2, 2)) * TURNS[0, :2]; a.to(torch.cfloat).reshape(-1)[::2]; spectral(x)
fft.fft(a); fft.rfft(a, dim=0); fft.irfft(z(a), 5, norm="ortho"); fft.ifft(z(a), dim=0); fft.hfft(z(a)); fft.ihfft(a, 7)
fft.irfft2(fft.rfft2(a) * 2j, s=a.shape); fft.fftshift(fft.fftn(x, norm="forward")); fft.rfft(x, 1200); fft.fft(x, 1031)
torch.stft(a, 4, center=False, return_complex=True); fft.rfft2(a.view(-1, 2, 2))
fft.irfft(z(x), 1025); torch.stft(a.flatten(), 8, 2, window=WINDOW, return_complex=True)
torch.stft(x.T, 8, 3, 6, WINDOW[1:7], center=False, normalized=True, onesided=False, return_complex=True)
torch.stft(z(x).T, 8, window=WINDOW); torch.stft(x.flatten().repeat(40), 2048, return_complex=True, pad_mode="constant")
torch.istft(torch.stft(a.flatten(), 8, 2, window=WINDOW, return_complex=True) * 1j, 8, 2, window=WINDOW)
torch.istft(z(x).T, 6, 4, length=50, normalized=True); torch.istft(z(x).T, 4, 1, onesided=False, return_complex=True)
"""
MATRICES = """
linalg.inv(gram(a)); linalg.solve(gram(a), a.T); linalg.solve(gram(a), x, left=False); linalg.det(a.view(-1, 2, 2))
linalg.inv(a.view(-1, 2, 2) + 9 * torch.eye(2).flip(0)); linalg.slogdet(x[:4]); torch.logdet(gram(a))
linalg.det(x[:4] * 0)
linalg.cholesky(gram(a), upper=True); torch.cholesky_solve(x.T, linalg.cholesky(gram(a))); linalg.qr(x); linalg.qr(x.T)
linalg.solve_triangular(gram(a), x.T, upper=False); linalg.eigvalsh(a.T @ a); linalg.svdvals(torch.cat([a, x]))
rebuilt(*linalg.svd(a.T @ a)); rebuilt(*linalg.svd(x.T)); rebuilt(*linalg.svd(a.view(-1, 2, 2))); linalg.pinv(x)
(lambda w, v: (v * w) @ v.T)(*linalg.eigh(a.T @ a)); linalg.matrix_norm(x, "nuc"); linalg.lstsq(x, x[:, 0] ** 2)
linalg.lstsq(torch.cat([a, x]), torch.cat([x, a]), driver="gelsd"); linalg.lstsq(x.T, x[:4]).solution
linalg.solve_triangular(x[:0, :0], x[:0], upper=True)
"""
SEQUENCES = """
LSTM(a[:, None]); GRU(a); RNN(a[:, None]); RNN(a[None]); packed(LSTM, x)
packed(GRU, x, total_length=7, padding_value=-1)
packed(RNN, x, batch_first=True); rnn.pad_sequence([a, x[:3]], padding_side="left")
GRU(rnn.pack_sequence([x, a]))[0].data; rnn.pad_sequence([a, x[:2], x[x[:, 1] > 0]], True, -1.5)
bags(x, mode="max"); bags(x, mode="mean", padding_idx=1); bags(x, mode="sum", include_last_offset=True)
bags(x, mode="sum", per_sample_weights=x[:, 2]); F.embedding_bag((a > 0).long(), EXPERTS[0], mode="max", padding_idx=0)
"""
VISION = """
F.grid_sample(x.view(1, 2, 2, 2, 5), a[None, None, None, :, :3], align_corners=False)
F.grid_sample(x.view(1, 2, 2, 2, 5), a[None, None, None, :, :3], "nearest", "border", True)
F.grid_sample(x.view(1, 1, 4, 2, 5), a[None, None, None, :, :3] * 3, padding_mode="reflection", align_corners=True)
F.grid_sample(a[None, None], x.view(1, 4, 5, 2), padding_mode="reflection", align_corners=False)
deform_conv2d(x.view(1, 2, 4, 5), x.flip(0).view(1, 8, 1, 5).repeat(1, 2, 2, 1)[..., :4], KERNEL, stride=(2, 1))
deform_conv2d(a.view(-1, 4, 1, 1), maps(a, 8), KERNEL, x[0, :2], padding=1, mask=maps(a, 4))
F.conv2d(x.view(1, 1, 8, 5), a.view(-1, 1, 2, 2), a[:, 0], stride=2, padding=1)
F.conv1d(torch.cat([a, x])[None], torch.cat([x, a])[None, :, :2], dilation=2)
F.conv1d(a[None], a[:, None, :3], groups=len(a))
F.conv_transpose1d(a[None], a.view(-1, 2, 2), stride=3, output_padding=1)
"""
OTHERS = """
F.grouped_mm(a, EXPERTS, offs=(a[:, :1] < torch.tensor([0, 1, 99])).sum(0).int())
F.grouped_mm(x.repeat(3, 1, 1), EXPERTS)
torch.sparse.mm(SPARSE, a.T); a @ SPARSE.t(); SPARSE.to_sparse_csr() @ x[0]; torch.addmm(x[:3, :1], SPARSE, a.T, beta=2)
x[:3] + SPARSE; torch.fake_quantize_per_tensor_affine(a, 0.03, 4, -20, 20)
torch.fake_quantize_per_channel_affine(a, LEVELS, (LEVELS * 10).int(), 1, 0, 15)
F.bilinear(a, a * 2, EXPERTS, x[0, :3]); torch.addbmm(x[:4], a.T.repeat(2, 1, 1), a.repeat(2, 1, 1), beta=2)
torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[x.view(1, 2, 5, 4)] * 3, is_causal=True)
x[0, 0].sort(); x[0, 0].median(0); x[0, 0].index_add(0, torch.tensor([0]), x[1, 1]); a.gather(0, torch.zeros(0).long())
F.dropout(a, 1.0); F.alpha_dropout(a.clone(), 1.0, True, True); F.embedding((a > 0).long(), x.clone(), max_norm=1.5)
F.multilabel_margin_loss(x[0], (x[1] * 2).long().clamp(min=-1), reduction="none")
F.multilabel_margin_loss(x[0], torch.tensor([1, -1, 0, 0]) + (x[1] > 0) * torch.tensor([0, 0, 9, 0]))
a.tensor_split((x[0, :3] * 3).long()); x.tensor_split(torch.tensor([1, 3]), 1)
torch.special.erfcx(a * 3).log(); torch.special.log_ndtr(a * 9); torch.special.log_ndtr(a > 0)
a.log().nanmedian(); a.log().nanmedian(1)[0]; torch.cat([x.abs(), a]).log().nanmedian(0, keepdim=True)
x.put((a[:, 0] * 3).long(), a[:, 1], accumulate=True); a.clone().put_(torch.tensor([-1, 2]), x[0, :2])
x.diagonal_scatter(x[0, :3], 1); a.view(-1, 2, 2).diagonal_scatter(a[:, :2], 0, 1, 2)
linalg.matrix_exp(a.view(-1, 2, 2)); linalg.matrix_exp((x[:4] - x[:4].T) * 9); linalg.matrix_exp(a @ a.T / 9)
"""
EXPRESSIONS = [
    expression.strip()
    for family in (WRITING, SIGNALS, MATRICES, SEQUENCES, VISION, OTHERS)
    for line in family.strip().splitlines()
    for expression in line.split(";")
]


def as_real(result):
    return torch.view_as_real(result.resolve_conj()) if torch.is_tensor(result) and result.is_complex() else result


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_on_fixed_and_filtered_rows(expression, path):
    function = eval(f"lambda a, x: {expression}", globals() | {"deform_conv2d": deform_conv2d})

    def model(rows, keep, x):
        return as_real(function(rows[keep], x))

    samples = [(x.where(keep[:, None], torch.nan), keep, x.flip(0)) for x, keep in judge.filtered_samples()]
    judge.check(model, samples, path)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda x: linalg.solve(x, x[0])])
def test_a_singular_matrix_clears_exact_and_a_badly_scaled_one_does_not(function, path):
    scaled, singular = torch.diag(torch.tensor([1e6, 1.0, 1e-6])), torch.tensor([[1.0, 2, 3], [2, 4, 6], [3, 6, 10]])
    judge.check(function, [(scaled,), (singular,), (torch.zeros(3, 3),)], path)
    assert not judge.File(path).run((singular,))[1]


@pytest.mark.parametrize("size", [1, 2, 3, 5, *(pytest.param(size, marks=pytest.mark.slow) for size in (8, 16))])
def test_the_sweeps_suffice_also_where_values_repeat_or_vanish(size, path):
    turn = linalg.qr(torch.randn(40, size, size)).Q
    spectra = [torch.randn(40, size), torch.randint(3, (40, size)).float(), 10 ** (torch.rand(40, size) * -8) * 1e20]
    samples = [((turn * values[:, None]) @ turn.mT,) for values in spectra] + [(torch.randn(40, size, size),)]
    judge.check(lambda x: (*rebuilt(*linalg.svd(x)), linalg.eigvalsh(x)), samples, path, verify=False)


def test_too_few_sweeps_clear_exact(path, monkeypatch):
    monkeypatch.setattr("stillgraph._torch.factorising._schedule", lambda size, dtype: [[1, 0, 2]])
    stillgraph.export(linalg.svdvals, (torch.eye(3),), path, verify=False)
    with pytest.raises(stillgraph.InexactError, match="not converged"):
        stillgraph.load(path)(torch.randn(3, 3))


@pytest.mark.parametrize("factorised", [linalg.svd, lambda x: linalg.eigh(x @ x.T)])
def test_other_signs_are_told_from_a_fault(factorised, path):
    samples = [(torch.randn(4, 4),) for _ in range(3)]
    result = stillgraph.export(factorised, samples[0], path, samples=samples[1:])
    assert result.report.passed and "other signs or another basis" in str(result)
    stillgraph.export(
        lambda x: [part.flip(-1) if part.dim() == 2 else part for part in factorised(x)], samples[0], path
    )
    assert stillgraph.verify(factorised, path, samples).verdict == "fail"


@pytest.mark.parametrize("slide", [lambda x: F.conv1d(x, x[..., :2]), lambda x: F.avg_pool1d(x, 2)])
def test_a_window_over_integers_is_refused_with_the_way_out(slide, path):
    x = torch.arange(6).view(1, 1, 6)
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)of integers.*float\(\)"):
        stillgraph.export(slide, (x,), path)
    judge.check(lambda x: slide(x.float()), [(x,)], path)


def test_a_large_matrix_is_refused_with_the_limit(path):
    with pytest.raises(stillgraph.StillgraphError, match="at most 16"):
        stillgraph.export(linalg.svdvals, (torch.eye(17),), path)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.real.mul_(2),
        lambda y: y.T[1:].mul_(2),
        lambda y: y.reshape(-1)[1:].add_(1j),
        lambda y: y.real.contiguous().zero_(),
        lambda y: y.imag.reshape(-1).zero_(),
    ],
)
def test_a_write_reaches_the_complex_tensors_that_it_does_in_eager(change, path):
    def model(x):
        change(y := z(x))
        return torch.view_as_real(y)

    judge.check(model, [(torch.randn(3, 4),)], path)


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.numpy(), lambda y: y.conj().mul_(2) + y, torch.acosh])
def test_what_a_complex_tensor_cannot_do_is_refused(use, path):
    with pytest.raises(stillgraph.StillgraphError, match=r"complex|writes"):
        stillgraph.export(lambda x: (use(z(x)), x), (torch.randn(3, 4),), path)


@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_an_encoder_treats_padding_as_eagers_fast_path_does(options, path):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8), **options
    )
    masks = [[[0, 0, 1], [0, 0, 0]], [[0, 1, 1], [1, 1, 1]], [[1, 0, 0], [0, 1, 0]], [[1, 1, 1], [1, 1, 1]]]
    samples = [(torch.randn(2, 3, 8), torch.tensor(mask).bool()) for mask in masks]
    encoder.eval()
    judge.check(lambda x, padding: encoder(x, src_key_padding_mask=padding), samples, path)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_with_a_mask_of_biases(batch_first, path):
    model = nn.Transformer(8, 2, 1, 1, 16, activation="gelu", norm_first=True, batch_first=batch_first).eval()
    samples = [(torch.randn(3, 3, 8), torch.randn(3, 3).tril(-1), torch.rand(3, 3).triu(1) > 0.5) for _ in range(2)]

    def run(x, bias, hidden):
        return model(x, x, bias, src_key_padding_mask=hidden.float())

    with torch.no_grad():  # the fast path gives NaN where a query sees nothing, and attention on a NaN is flagged
        spoiled = [place for place, sample in enumerate(samples) if run(*sample).isnan().any()]
    judge.check(run, samples, path, may_flag=spoiled)


@pytest.mark.parametrize("fused", [0, 1])
def test_a_model_that_was_trained_with_fake_quantisation(fused, path):
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(4, 3), nn.ReLU())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86", version=fused)
    model = torch.ao.quantization.prepare_qat(model.train())
    model(torch.randn(50, 4))
    samples = [(torch.randn(5, 4) * gain,) for gain in (1, 0, 9)]
    if fused:
        with pytest.raises(stillgraph.StillgraphError, match=r"apply\(torch.ao.quantization.disable_observer\)"):
            stillgraph.export(model, samples[0], path)
    judge.check(model.apply(torch.ao.quantization.disable_observer).eval(), samples, path)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_uint8_is_resized_level_for_level(mode, antialias, path):
    def model(x):
        sizes = (7, 40), (31, 9), (20, 25)
        return [F.interpolate(x, size, mode=mode, antialias=antialias and mode.startswith("bi")) for size in sizes]

    judge.check(model, [(torch.randint(256, (1, 3, 20, 30), dtype=torch.uint8),)], path)
