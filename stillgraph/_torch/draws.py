"""torch's random operators as functions of uniform and normal noise. The file and its reference share them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillgraph._base.noise import Distribution, fixed_noise
from stillgraph._torch.private import Operator, TorchDispatchMode, named_arguments, require, schema

Noise = Callable[[Distribution, Sequence[Any], torch.device], Tensor]  # float32

_FEW_VALUES = 1 << 10  # for more, the 24 bits of one uniform number would favour some
_DIGITS = (1 << 24, 1 << 24, 1 << 14)


class _Draw:
    """One call of an operator. Each method is named as one, and `given` has its arguments by name."""

    def __init__(self, given: dict[str, Any], noise: Noise) -> None:
        self.given, self._noise = given, noise
        tensors = [x for name, x in given.items() if isinstance(x, Tensor) and name not in ("high", "out")]
        like = tensors[0] if tensors else None
        self._asked = given["dtype"] if isinstance(given.get("dtype"), torch.dtype) else None  # a default is a number
        self.dtype = self._asked or (torch.get_default_dtype() if like is None else like.dtype)
        self.device = torch.device(given.get("device") or ("cpu" if like is None else like.device))
        self.shape = given["size"] if "size" in given else torch.broadcast_tensors(*tensors)[0].shape if tensors else ()

    def _uniform(self, shape: Sequence[Any] | None = None) -> Tensor:
        """Below 1 in the result's dtype, whatever the caller gives."""
        eps = max(torch.finfo(self.dtype).eps if self.dtype.is_floating_point else 0, 2.0**-23)
        return self._noise("uniform", self.shape if shape is None else shape, self.device).clamp(0, 1 - eps / 2)

    def _normal(self) -> Tensor:
        return self._noise("normal", self.shape, self.device)

    def _waits(self, shape: Sequence[Any] | None = None) -> Tensor:
        return -torch.log1p(-self._uniform(shape).clamp(min=2.0**-25))

    def _integers(self, low: Any, high: Any) -> Tensor:
        span = torch.full((), high - low, dtype=torch.int64, device=self.device)
        require(span > 0, "the range of a random integer is empty")
        if type(high - low) is int and high - low <= _FEW_VALUES:
            whole = (self._noise("uniform", self.shape, self.device) * span).long().clamp(0, high - low - 1)
        else:
            whole = span * 0
            for base in _DIGITS:
                whole = whole * base + (self._noise("uniform", self.shape, self.device) * base).long().clamp(
                    0, base - 1
                )
            whole = whole % span
        shifted: Tensor = whole + low
        return shifted

    def rand(self) -> Tensor:
        return self._uniform()

    def randn(self) -> Tensor:
        return self._normal()

    def uniform(self) -> Tensor:
        spread: Tensor = self._uniform() * (self.given["to"] - self.given["from"]) + self.given["from"]
        return spread

    def normal(self) -> Tensor:
        if isinstance(self.given["std"], Tensor):
            require((self.given["std"] >= 0).all(), "a standard deviation is negative")
        spread: Tensor = self._normal() * self.given["std"] + self.given["mean"]
        return spread

    def log_normal(self) -> Tensor:
        return self.normal().exp()

    def exponential(self) -> Tensor:
        waits: Tensor = self._waits() / self.given["lambd"]
        return waits

    def geometric(self) -> Tensor:
        return (self._waits() / -math.log1p(-self.given["p"])).ceil()

    def cauchy(self) -> Tensor:
        spread: Tensor = ((self._uniform() - 0.5) * 3.1415925).tan() * self.given["sigma"] + self.given["median"]
        return spread

    def bernoulli(self) -> Tensor:
        chance = self.given.get("p", self.given["self"])
        if isinstance(chance, Tensor):
            require(((chance >= 0) & (chance <= 1)).all(), "a probability is not between 0 and 1")
        is_hit: Tensor = self._noise("uniform", self.shape, self.device).clamp(0, 1 - 2.0**-24) < chance
        return is_hit

    def randint(self) -> Tensor:
        self.dtype = self.dtype if "self" in self.given else self._asked or torch.int64
        high = self.given["high"]
        return self._integers(self.given.get("low", 0), high.item() if isinstance(high, Tensor) else high)

    def random(self) -> Tensor:
        if self.dtype.is_floating_point:
            most = round(2 / torch.finfo(self.dtype).eps) + 1
        else:
            most = 2 if self.dtype == torch.bool else min(torch.iinfo(self.dtype).max + 1, 1 << 62)
        return self._integers(self.given.get("from", 0), most if self.given.get("to") is None else self.given["to"])

    def randperm(self) -> Tensor:
        self.dtype = self._asked or torch.int64
        return self._uniform([self.given["n"]]).argsort(stable=True)

    def multinomial(self) -> Tensor:
        weights, wanted, self.dtype = self.given["self"].float(), self.given["num_samples"], torch.int64
        require((weights.isfinite() & (weights >= 0)).all(), "a probability is negative, NaN or infinite")
        require((weights.sum(-1) > 0).all(), "all probabilities are zero")
        weights = weights / weights.amax(-1, keepdim=True)
        if not self.given["replacement"] and (type(wanted) is not int or wanted > 1):
            require(torch.full((), wanted <= weights.shape[-1]), "more samples than entries are asked for")
            return (self._waits(weights.shape) / weights).argsort(dim=-1, stable=True)[..., :wanted]
        ends = weights.cumsum(-1)
        marks = self._uniform((*weights.shape[:-1], wanted)) * ends[..., -1:]
        # The first end beyond the mark, among entries that can be drawn, however the sums were rounded.
        is_beyond = (ends[..., None, :] > marks[..., None]) & (weights[..., None, :] > 0)
        return torch.where(is_beyond.any(-1), is_beyond.int().argmax(-1), weights.argmax(-1, keepdim=True))


def _method_for(func: Operator) -> Callable[[_Draw], Tensor] | None:
    name = schema(func).name.removeprefix("aten::").removesuffix("_").removesuffix("_like")
    return None if name.startswith("_") else vars(_Draw).get(name)


def has_rule(func: Operator) -> bool:
    return _method_for(func) is not None


def drawn(func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], noise: Noise) -> Tensor:
    """The operator's values. It writes to no argument."""
    method, given = _method_for(func), named_arguments(func, args, kwargs)
    assert method
    if given.get("out") is not None:
        given["dtype"] = given["out"].dtype
    draw = _Draw(given, noise)
    return method(draw).to(draw.dtype)


class FixedDraws(TorchDispatchMode):
    """Eager still makes each draw, with its errors and its layout, and then gets our values in its place."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = 0

    def _noise(self, distribution: Distribution, shape: Sequence[int], device: torch.device) -> Tensor:
        self._draws += 1
        return torch.from_numpy(fixed_noise(self._draws - 1, distribution, shape)).to(device)

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and has_rule(func) and not result.is_complex():
            result.copy_(drawn(func, args, kwargs or {}, self._noise))
        return result


def generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
