"""Compares each of NumPy's functions that is followed with NumPy: `numpy_sweep.py [--every N] [WORD...]`.

Each expression is exported for each dtype, with fixed sizes and with as many rows as the data decides. Its file is
run on ordinary entries, on ties, on the dtype's extremes, and with no rows, one row and all.
"""

import argparse
import collections
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import numpy as np
import torch
from support import judge

import stillgraph
from stillgraph.exporters.from_numpy.rules.ufuncs import FORMULAS

DTYPES = "float32 float64 int64 int32 uint8 bool float16 int16 int8 uint16 uint32 uint64".split()
ROWS = 6

# `a` and `b` are matrices of four columns, `u` and `v` their first columns, `i` places in them, `n` their number of
# rows, `s` a scalar, and `m` a matrix of three by three.
_UNARY = [f"np.{name}(a)" for name in FORMULAS if getattr(np, name).nin == 1]
_BINARY = [f"np.{name}(a, b)" for name in (*FORMULAS, "divmod") if getattr(np, name).nin == 2]
_REDUCING = (
    "sum prod mean var std max min amax amin ptp argmax argmin any all count_nonzero nansum nanmean nanmax nanmin"
)
_REDUCTIONS = [
    f"np.{name}(a{axis})"
    for name in (*_REDUCING.split(), "median", "average", "cumsum", "cumprod")
    for axis in ("", ", axis=0", ", axis=-1")
]
_OTHERS = """
a + 1; a - 200; a * 0.1; a / 3; 7 // a; a % 3; a ** 2; 2 ** (a % 3); a ** 0.5; -a; +a; abs(a); ~a; a & 5; a << 2
a >> 1; a > 0.1; a == 3; a < -1; a >= 300; a != None; a + np.float32(2); a * np.float64(0.1); a + np.int64(1); a + True
a + np.arange(4, dtype=np.int16); np.ones(4, np.float32) - a; [1, 2, 3, 4] * a; a < b.astype(np.int32); a / n; a + n
a > n; s + 1; s * 0.5; s / s; s // 2; s - a; s > 1; -s; s * n; s + np.float32(1); s.astype(np.float32); round(s, 1)
max(s, s + s); np.float32(s); np.int32(a.clip(0, 9)); np.array([s, s]); np.array([s, 1.5])
np.array([[s, n]], np.float32); s.item() * 0.5; divmod(a, 3); a.astype(np.float32); a.astype(float); a.astype(bool)
a.clip(0, 99).astype(np.uint8); a.astype(np.float16); np.astype(a, float); np.asarray(a, np.float64); np.asanyarray(a)
np.array(a, ndmin=3); np.ascontiguousarray(a.T); np.copy(a); np.array([a, b]); np.array([u, v * 0.5]); a.copy()
a.view(); np.shape(a)[0] + u; np.size(a) * u; np.ndim(a) * u; a.sum(0, keepdims=True); a.sum((0, 1))
a.sum(dtype=np.float32); a.sum(()); a.prod(1); a.mean(0); a.var(0, ddof=1); a.std(1); a.max(0, initial=1)
a.min(initial=0); a.argmax(1, keepdims=True); a.argmin(); a.any(0); a.all(1); a.cumsum(1); a.cumprod(0)
np.average(a, 1, [1, 2, 3, 4]); np.percentile(a, 30); np.quantile(a, [0, 0.5, 0.9], axis=0); np.diff(a)
np.diff(a, 2, 0); np.add.reduce(a); np.maximum.reduce([a, b]); np.logical_and.reduce(a, 1); np.maximum.accumulate(a)
np.add.accumulate(u); np.subtract.outer(u, v); np.where(a > b, a, b); np.where(a > b, a, 0); np.where(a, 1.5, 2)
np.where(a > b); a.clip(1, 3); np.clip(a, None, 2.5); np.clip(a, b, 3); a.clip(-5, 300); a.round(); np.round(a, 1)
np.around(a, -1); np.nan_to_num(a); np.select([a > b, a > 1], [a, b]); np.isclose(a, b); np.allclose(a, a)
np.array_equal(a, b); np.interp(a, [0, 1, 3], [5, 2, 4]); a[0]; a[-1, 2]; a[1:]; a[:-1:2]; a[::-1]; a[::-1][:2]
a[3:0:-2]; a[-2::-1, ::-1]; a[n // 2:]; a[:, None, 1]; a[..., 0]; a[i]; a[i, 1]; a[:, [3, 0]]; a[i, i % 4]
a[i[:, None], [0, 2]]; a[a > b]; a[u > v]; a[u > v, 1:]; a[:, [True, False, True, True]]; a[None][0, :, [1, 2]]; a[[]]
a[True]; a[i[0]]; a[i[0]:]; a[i[0]::-1]; np.arange(9.0)[i]; np.arange(9)[i[0]:]; a[np.ix_([0], [1])]; put(a, 0, 1)
put(a, (0, 0), s); put(a, a > b, 0); put(a, i, b[i]); put(a, np.s_[::-1], b); put(a, np.s_[1:], a[:-1])
put(a, (..., 1), v); put(a, u > v, b[u > v]); put(a, (i, 2), 2.7); put(a, np.s_[:, [0, 2]], b[:, :2])
put(a, ..., b[None]); put(np.zeros((9, 4)), i, a[i]); put(np.zeros(9, int), i[0], n); put(np.ones(9), np.s_[:n], u)
np.add(a, b, out=a); np.multiply(a, 2, out=a, where=b > 1); done(a.fill(3), a); done(np.copyto(a, b, where=a > b), a)
done(a.sort(0), a); done(np.fill_diagonal(a, 1), a); done(np.add.at(a, i, b), a)
done(np.put_along_axis(a, i[:, None] % 4, 1, 1), a); a.take(i, 0); np.take(a, [9, 0], mode="clip")
np.take_along_axis(a, b.argsort(1, kind="stable"), 1); np.compress(u > v, a, 0); np.extract(a > b, a)
np.unravel_index(i, (3, 2)); a.reshape(-1); np.reshape(a, (-1, 2, 2)); a.reshape(n, 2, 2); a.T.ravel()
np.ravel(a[::-1]); a.flatten(); a.transpose(1, 0); np.transpose(a); np.permute_dims(a, (1, 0)); a.swapaxes(0, 1); a.mT
np.swapaxes(a, 0, -1); np.moveaxis(a[None], 0, -1); np.expand_dims(a, (0, 2)); a[:, :1].squeeze(1)
np.squeeze(a[None], 0); np.atleast_1d(s); np.atleast_2d(u); np.atleast_3d(u); np.broadcast_to(u, (2, n)); np.flip(a)
np.flipud(a); np.fliplr(a); np.rot90(a); a.diagonal(1); np.diagonal(a); np.diag(u, 1); np.diag(a); np.triu(a, 1)
np.tril(a); np.roll(a, 1); np.roll(a, -1, 0); np.tile(u, (2, 2)); a.repeat(2, 0); np.repeat(u, i % 3)
np.meshgrid(u, [1, 2]); np.meshgrid(u, v, indexing="ij"); np.pad(a, 1)
np.pad(a, ((0, 6 - n), (1, 0)), constant_values=1); np.pad(a, 2, "edge"); np.pad(u, (3, 5), "reflect")
np.pad(u, 4, "wrap"); np.pad(u, 7, "symmetric"); np.zeros((n, 2)); np.ones(n, int); np.full((n, 2), s)
np.empty((n, 0)); np.zeros_like(a); np.ones_like(a, float); np.full_like(a, 2.5); np.empty_like(a[:0]); np.arange(n)
np.arange(1, n, 2); np.arange(n, 0, -1); np.arange(0.0, n, 0.7); np.arange(n, dtype=np.float32); np.linspace(0, 1, n)
np.linspace(n, 9, 4, False); np.eye(n); np.identity(n); np.concatenate([a, b]); np.concat((a, b * 0.5), 1)
np.concatenate([a, u], None); np.concatenate(a); np.stack([a, b], -1); np.vstack([u, v]); np.vstack([a, [1, 2, 3, 4]])
np.hstack([u, s]); np.hstack([a, b]); np.dstack([a, b]); np.column_stack([u, a]); np.append(u, 1); np.append(a, b, 0)
np.delete(a, 0, 0); np.delete(u, i[:2]); np.delete(a, np.s_[::2], 1); np.insert(u, 1, 5); np.insert(a, 0, v, 1)
np.split(a, 2, 1); np.split(a, [1, 3]); np.array_split(a, 4); np.hsplit(a, [1]); np.vsplit(a, 2); np.r_[u, v, 1]
np.c_[a, u]; np.sort(a); np.sort(a, 0); np.sort(a, None); a.argsort(0, kind="stable"); np.argsort(u, stable=True)
u[u.argsort()]; np.partition(u, 1)[1]; u[np.argpartition(u, -1)[-1]]; u[u.argpartition(0)[0]]; np.lexsort((u, v))
a.nonzero(); np.nonzero(u); np.flatnonzero(a); np.argwhere(a); np.searchsorted([0, 1, 2.5], a)
np.sort(u).searchsorted(v, "right"); np.digitize(a, [0, 2]); np.bincount(i, minlength=3); np.bincount(i, u) * 1.0
np.unique(a); np.unique(u, True, True, True); np.unique(a[:, :2], axis=0, return_counts=True); np.isin(a, v)
np.union1d(u, v); np.intersect1d(a, v); np.setdiff1d(a, v); np.setxor1d(u, v); a @ b.T; np.matmul(a.T, b); u.dot(v)
np.dot(a, [1, 2, 3, 4]); np.outer(u, v); np.inner(a, b); a.trace(); np.trace(m); np.tensordot(a, b, (0, 0))
np.einsum("ij,ij->i", a, b); np.cross(a[:, :3], b[:, 1:]); np.linalg.norm(a); np.linalg.norm(a, axis=1, keepdims=True)
np.linalg.norm(u, 1); np.linalg.multi_dot([m, m, m]); np.linalg.inv(m); np.linalg.det(m); np.linalg.solve(m, m[0])
np.linalg.cholesky(m); np.linalg.pinv(m); np.linalg.eigvalsh(m); abs(np.linalg.eigh(m)[1])
u.astype(np.result_type(u, v, 1.0)); u * np.iscomplexobj(u); np.linalg.svd(m, compute_uv=False)
abs(np.linalg.svd(m)[0])
"""
EXPRESSIONS = [
    *_UNARY,
    *_BINARY,
    *_REDUCTIONS,
    *(x.strip() for x in _OTHERS.replace("\n", ";").split(";") if x.strip()),
]

_PROGRAM = """
import numpy as np

def put(array, key, value):
    array[key] = value
    return array

def done(_, array):
    return array

def model(first, second, places, count):
    a, b, i, n = first.copy(), second, places, {rows}
    if {is_dynamic}:
        keep = np.arange({rows}) < count
        a, b, i = a[keep], b[keep], i[keep]
        n = len(a)
    u, v, s = a[:, 0], b[:, 0], first[1, 1]
    m = (first[:3, :3] > 1).astype(a.dtype)
    m = m | m.T if m.dtype == bool else m + m.T + np.diag([7, 12, 20]).astype(m.dtype)
    result = {expression}
    return [np.asarray(part) for part in (result if isinstance(result, (tuple, list)) else [result])]
"""


def _entries(kind, dtype, random):
    if kind == "ties" or dtype == np.bool_:
        return random.integers(0, 2 if dtype == np.bool_ else 3, (ROWS, 4)).astype(dtype)
    if kind == "usual":
        values = random.normal(1, 3, (ROWS, 4))
        return (np.abs(values) + 1 if dtype.kind == "u" else values).astype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        extremes = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1, 2.5, info.max / 4, info.tiny, -7]
    else:
        info = np.iinfo(dtype)
        extremes = [info.min, min(info.max, 2**63 - 1), 0, 1, 2, 3, *[-1, -7] * (dtype.kind == "i")]
    return random.choice(np.array(extremes, dtype), (ROWS, 4))


def samples(dtype, is_dynamic):
    """With whether each may be flagged."""
    random, counts = np.random.default_rng(0), (4, 6, 0, 1, 2, 5, 6, 3)
    kinds = ("usual", "usual", "usual", "usual", "ties", "ties", "extreme", "extreme")
    for kind, count in zip(kinds, counts, strict=True):
        first, second = (_entries(kind, np.dtype(dtype), random) for _ in range(2))
        places = random.permutation(ROWS) % (max(count, 1) if is_dynamic else ROWS)
        yield (first, second, places, np.array(count)), kind == "extreme"


def _eager(model, sample):
    try:
        return model(*judge.copied(sample))
    except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, AttributeError):
        return None


def _is_close(got, want, is_extreme):
    """With extreme floats entry by entry, since one huge entry would hide all others."""
    if (got.dtype, got.shape) != (want.dtype, want.shape) or want.dtype.kind != "f":
        return got.dtype == want.dtype and np.array_equal(got, want)
    share = {2: 1e-2, 4: 2e-5, 8: 1e-11}[want.itemsize]
    largest = 1 if is_extreme else np.abs(want[np.isfinite(want)]).max(initial=1)
    return np.allclose(got.astype(float), want.astype(float), share, share * float(largest), equal_nan=True)


def outcome(case):
    """ "right", "no reference", "refused", "flagged" or "wrong", and why."""
    expression, dtype, is_dynamic = case
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        source, variables = Path(folder, "program.py"), {}
        source.write_text(_PROGRAM.format(expression=expression, rows=ROWS, is_dynamic=is_dynamic))
        exec(compile(source.read_text(), source, "exec"), variables)
        model, given = variables["model"], list(samples(dtype, is_dynamic))
        example = next((sample for sample, is_extreme in given if not is_extreme and _eager(model, sample)), None)
        if example is None:
            return "no reference", ""
        try:
            stillgraph.export(model, example, Path(folder, "m.onnx"), verify=False, simplify=False)
            file = judge.File(Path(folder, "m.onnx"))
        except Exception as error:
            return "refused", str(error).splitlines()[0][:200]
        found = "right", ""
        for place, (sample, is_extreme) in enumerate(given):
            (got, is_exact), want = file.run(sample), _eager(model, sample)
            if not is_exact:
                is_fair = want is None or is_extreme or dtype == "uint64"
                found = found if is_fair else ("flagged", f"sample {place}")
            elif want is None or not all(
                _is_close(*pair, is_extreme and "float" in dtype) for pair in zip(got, want, strict=False)
            ):
                return "wrong", f"sample {place}: {got[: len(want or got)]} for {want}"
        return found


def cases(every=1, words=()):
    """With `every`, each expression gets that share of the dtypes."""
    chosen = [x for x in EXPRESSIONS if not words or any(word in x for word in words)]
    kinds = [(dtype, is_dynamic) for is_dynamic in (True, False) for dtype in DTYPES]
    return [(x, *kind) for at, x in enumerate(chosen) for own, kind in enumerate(kinds) if (at + own) % every == 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the expressions that hold one of these")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--jobs", type=int)
    options, totals = parser.parse_args(), collections.Counter()
    chosen = cases(options.every, options.words)
    with multiprocessing.Pool(options.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for case, (word, why) in zip(chosen, pool.imap(outcome, chosen, 8), strict=True):
            totals[word] += 1
            if word not in ("right", "no reference"):
                print(word, *case, " ".join(why.split())[:400], flush=True)
    print(dict(totals))
    return bool(totals["wrong"])


if __name__ == "__main__":
    sys.exit(main())
