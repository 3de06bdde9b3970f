"""Scalers, and encoders of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._base.manifest import Array
from stillgraph._onnx.domains import ML
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.extremes import require_no_nan
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ml.scores import rows_of, table
from stillgraph.exporters.lowering import shapes
from stillgraph.exporters.lowering.common import checked_index, fixed, is_nan
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_TYPES = {"floats": np.float32, "int64s": np.int64}
_DEFAULTS = {"f": ("default_float", -0.0), "i": ("default_int64", -1)}


@writes_out(ML, "Scaler")
def scaler(step: Operation, x: Node, *, offset: Sequence[float], scale: Sequence[float]) -> Node:
    x = x if x.is_float else ops.cast(x, torch.float32)
    return ops.cast(ops.mul(ops.sub(x, table(offset, x.dtype)), table(scale, x.dtype)), torch.float32)


@writes_out(ML, "Normalizer")
def normaliser(step: Operation, x: Node, *, norm: str = "MAX") -> Node:
    """`MAX` is the largest entry, and not the largest magnitude."""
    rows = rows_of(x)
    if norm == "MAX":
        require_no_nan(rows)
    terms = {"MAX": rows, "L1": ops.pointwise(prims.ABS, rows), "L2": ops.mul(rows, rows)}[norm]
    total = ops.reduce(terms, "max" if norm == "MAX" else "sum", [1], keep=True)
    total = ops.where(ops.eq(total, 0), 1, ops.pointwise(prims.SQRT, total) if norm == "L2" else total)
    return ops.reshape(ops.div(rows, total), x.shape)


@writes_out(ML, "Binarizer")
def binariser(step: Operation, x: Node, *, threshold: float = 0.0) -> Node:
    require(ops.invert(ops.any_of(is_nan(x))), "a value to binarise is NaN")
    return ops.cast(ops.lt(threshold, x), x.dtype)


@writes_out(ML, "Imputer")
def imputer(
    step: Operation,
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    missing, values = (
        replaced_value_float if x.is_float else replaced_value_int64,
        imputed_value_floats or imputed_value_int64s,
    )
    values = values if len(values) == x.shape[-1] else values[:1]
    return ops.where(is_nan(x) if np.isnan(missing) else ops.eq(x, missing), table(values, x.dtype), x)


@writes_out(ML, "ArrayFeatureExtractor")
def columns(step: Operation, x: Node, places: Node) -> Node:
    taken = ops.gather(x, checked_index(ops.flatten(places), x.shape[-1], wraps=False), x.rank - 1)
    return taken if x.rank > 1 else ops.unsqueeze(taken, 0)


@writes_out(ML, "FeatureVectorizer")
def side_by_side(step: Operation, *inputs: Node, inputdimensions: Sequence[int]) -> Node:
    """Each is cut or padded to its width."""
    pieces = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = rows_of(ops.reshape(x, (x.shape[0], sizes.product(x.shape[1:]))) if x.rank > 2 else x)
        pieces.append(shapes.constant_pad(rows, [0, width - fixed(rows.shape[1:])[0]]))
    return shapes.cat(pieces, 1)


@writes_out(ML, "OneHotEncoder")
def one_hot(step: Operation, x: Node, *, cats_int64s: Sequence[int], zeros: int = 1) -> Node:
    if x.is_float:
        require(
            ops.invert(ops.any_of(ops.invert(ops.lt(ops.pointwise(prims.ABS, x), 2.0**62)))),
            "a category is NaN or huge",
            "range",
        )
    is_on = ops.eq(ops.unsqueeze(ops.cast(x, torch.int64), x.rank), table(cats_int64s, torch.int64))
    if not zeros:
        require(ops.invert(ops.any_of(ops.invert(ops.any_of(is_on, [x.rank])))), "a category is unknown")
    return ops.cast(is_on, torch.float32)


@writes_out(ML, "LabelEncoder")
def encoder(step: Operation, x: Node, **given: Any) -> Node:
    keys, values = (_listed(step, given, side) for side in ("keys", "values"))
    name, usual = _DEFAULTS[values.dtype.kind]
    default = given["default_tensor"].numpy().ravel()[0] if "default_tensor" in given else given.get(name, usual)
    if len(np.unique(keys)) < len(keys):
        raise not_followed(step, "a key that stands twice")
    entries, known = ops.unsqueeze(x, x.rank), table(keys, x.dtype)
    matches = ops.eq(entries, known)
    matches = ops.either(matches, ops.both(is_nan(entries), is_nan(known))) if np.isnan(keys).any() else matches
    places = ops.reduce(ops.mul(ops.cast(matches, torch.int64), ops.add(ops.iota(len(keys)), 1)), "max", [x.rank])
    return ops.gather(table([default, *values], getattr(torch, values.dtype.name)), places, 0)


def _listed(step: Operation, given: dict[str, Any], side: str) -> Array:
    for kind, dtype in _TYPES.items():
        if f"{side}_{kind}" in given:
            return np.array(given[f"{side}_{kind}"], dtype)
    if f"{side}_tensor" not in given or (listed := given[f"{side}_tensor"].numpy()).dtype.kind not in "fi":
        raise not_followed(step, f"{side} that are text")
    return np.asarray(listed)
