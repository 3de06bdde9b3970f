"""Functions that work entry by entry, and are no ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, as_operand, blank, cast, in_common, in_dtype, whole
from stillgraph.exporters.from_numpy.dtypes import range_of
from stillgraph.exporters.from_numpy.rules.ordering import nonzero, searchsorted
from stillgraph.exporters.from_numpy.rules.registry import follows, with_methods
from stillgraph.exporters.from_numpy.rules.ufuncs import apply
from stillgraph.exporters.lowering.composing import require_all


@follows("where", gives_scalars=False)
def where(condition: Any, /, *sides: Any) -> Any:
    if not sides:
        return nonzero(condition)
    (a, b), dtype = in_common(*sides)
    return Array(torch.where(as_array(condition, bool).tensor, a, b), dtype)


@follows("select", gives_scalars=False)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    (*choices, chosen), dtype = in_common(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        chosen = torch.where(as_array(condition).tensor, choice, chosen)
    return Array(chosen, dtype)


@follows(with_methods("clip"))
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    array, pairs = as_array(a), ((a_min, min), (a_max, max))
    bounds = [None if (given := old if new is None else new) is None else as_operand(given) for old, new in pairs]
    blanks = [None if bound is None else blank(bound) for bound in bounds]
    dtype = np.asarray(np.clip(blank(array), *blanks)).dtype
    if dtype.kind in "iu":  # an int beyond the dtype is no bound
        bounds = [sorted((*range_of(dtype), x))[1] if type(x) is int else x for x in bounds]
    low, high = (x if x is None or (type(x) in (int, float) and x == x) else in_dtype(x, dtype) for x in bounds)
    tensor: torch.Tensor = cast(array, dtype).tensor
    if not isinstance(low, torch.Tensor) and not isinstance(high, torch.Tensor) and dtype.kind != "b":
        return Array(tensor if low is high is None else tensor.clamp(low, high), dtype)
    for bound, limit in ((low, torch.maximum), (high, torch.minimum)):
        tensor = tensor if bound is None else limit(tensor, torch.as_tensor(bound, dtype=tensor.dtype))
    return Array(tensor, dtype)


@follows(f"around {with_methods('round')}")
def round_(a: Any, decimals: Any = 0) -> Array:
    """NumPy scales, rounds and scales back, each in the array's own dtype."""
    array, digits = as_array(a), int(whole(decimals))
    dtype = np.asarray(np.round(blank(array), digits)).dtype
    if dtype.kind != "f" and digits >= 0:
        return array
    there, back = (np.multiply, np.true_divide) if digits >= 0 else (np.true_divide, np.multiply)
    scale = 10.0 ** abs(digits)
    rounded = apply(back, apply(np.rint, apply(there, cast(array, dtype), scale)), scale)
    if dtype.kind in "iu":  # beyond its range, NumPy's integer differs from one CPU to the next
        least, beyond = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max + 1)
        require_all((rounded.tensor >= least) & (rounded.tensor < beyond), "a rounded integer overflows", "range")
    return cast(rounded, dtype)


@follows("nan_to_num")
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    array = as_array(x)
    return array.like(array.tensor.nan_to_num(nan, posinf, neginf)) if array.dtype.kind == "f" else array


@follows("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    (x, y), _ = in_common(a, apply(np.multiply, b, 1.0) if type(as_operand(b)) is Array else b * 1.0)
    is_close = ((x - y).abs() <= atol + rtol * y.abs()) & y.isfinite() | (x == y)
    return Array(is_close | (x.isnan() & y.isnan()) if equal_nan else is_close)


@follows("allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return isclose(a, b, rtol, atol, equal_nan).tensor.all().item()


@follows("array_equal")
def array_equal(a1: Any, a2: Any) -> Any:
    a, b = as_array(a1), as_array(a2)
    return a.shape == b.shape and apply(np.equal, a, b).tensor.all().item()


@follows("interp", limit="`xp` must rise, and all must be finite.")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    at, knots, values = (as_array(part, np.float64).tensor for part in (x, xp, fp))
    require_all((knots.shape[0] == values.shape[0]) & (knots.shape[0] > 0), "interp gets no points, or not in pairs")
    require_all(values.isfinite() & knots.isfinite(), "interp gets a point that is not finite", "range")
    after = searchsorted(Array(knots), Array(at), "right").tensor
    low, high = (after - 1).clamp(min=0), after.clamp(max=knots.shape[0] - 1)
    slope = (values[high] - values[low]) / (knots[high] - knots[low])
    found = torch.where(low == high, values[low], slope * (at - knots[low]) + values[low])
    for side, is_outside in ((left, at < knots[0]), (right, at > knots[-1])):
        found = found if side is None else torch.where(is_outside, in_dtype(side, np.dtype(float)), found)
    return Array(torch.where(at.isnan() & (knots.shape[0] > 1), at, found))
