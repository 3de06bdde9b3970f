"""One branch sets some Python state, and only a side of a later branch reads it."""

import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import heapq
import io
import itertools
import operator
import os
import re
import threading
import types
import warnings
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support import judge, ordinary
from torch import nn
from torch.nn import functional as F

right = ordinary.Programs()

DAY, NIGHT = nn.Linear(6, 6), nn.Linear(6, 6)
TABLE = torch.arange(24.0).view(4, 6)
LOCAL, GAIN = threading.local(), contextvars.ContextVar("gain")
memory, ELSEWHERE = None, types.ModuleType("elsewhere")


def later(x, use):
    return use(x) if x[1] > 0 else x


def after_choosing(name, first, second, use):
    """A program in which a branch chooses between two values."""

    def program(x):
        value = first(x) if x[0] > 0 else second(x)
        if x[1] > 0:
            x = use(x, value)
        return x * 2 if x[2] > 0 else x

    program.__name__ = name
    right(program)


def apply(x, function):
    return function(x)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor

    def shifted(self, x):
        return x + self.factor


class Point:
    __slots__ = ("x", "y")

    def __init__(self, **given):
        for name, value in given.items():
            setattr(self, name, value)


class Colour(enum.IntEnum):
    RED, BLUE = 1, 2


def advanced(iterator):
    next(iterator)
    return iterator


def with_attribute(tensor, gain):
    tensor.gain = gain
    return tensor


for case in [
    ("c_functions", lambda x: torch.sin, lambda x: torch.cos, apply),
    ("method_descriptors", lambda x: torch.Tensor.abs, lambda x: torch.Tensor.neg, apply),
    ("bound_tensor_methods", lambda x: x.add, lambda x: x.mul, apply),
    ("methods_of_other_tensors", lambda x: (x * 2).add, lambda x: (x * 3).add, apply),
    (
        "partials",
        lambda x: functools.partial(torch.roll, shifts=1),
        lambda x: functools.partial(torch.roll, shifts=2),
        apply,
    ),
    ("bound_methods", lambda x: Scaler(2).shifted, lambda x: Scaler(3).shifted, apply),
    ("callable_objects", lambda x: Scaler(x), lambda x: Scaler(-x), apply),
    ("keyword_defaults", lambda x: lambda t, *, k=2: t * k, lambda x: lambda t, *, k=3: t * k, apply),
    ("operators_of_torch", lambda x: torch.ops.aten.sin, lambda x: torch.ops.aten.cos.default, apply),
    ("item_getters", lambda x: operator.itemgetter([0] * 6), lambda x: operator.itemgetter([1] * 6), apply),
    ("layers", lambda x: DAY, lambda x: NIGHT, apply),
    ("new_layers", lambda x: nn.Softshrink(0.1), lambda x: nn.Softshrink(0.9), apply),
    ("sequences_of_layers", lambda x: nn.Sequential(DAY, NIGHT), lambda x: nn.Sequential(NIGHT, DAY), apply),
    ("classes", lambda x: nn.ReLU, lambda x: nn.Tanh, lambda x, kind: kind()(x)),
    ("python_modules", lambda x: torch, lambda x: F, lambda x, module: x + (module is F)),
    ("rows_of_a_weight", lambda x: DAY.weight[0], lambda x: DAY.weight[1], operator.add),
    ("a_weight_or_its_transpose", lambda x: DAY.weight, lambda x: DAY.weight.T, operator.matmul),
    ("constants", lambda x: torch.ones(6), lambda x: torch.arange(6.0), operator.mul),
    ("constants_for_numpy", lambda x: torch.ones(6), lambda x: torch.zeros(6), lambda x, t: x + float(t.numpy().sum())),
    ("constant_indices", lambda x: torch.tensor(0), lambda x: torch.tensor(3), lambda x, i: x + [1, 2, 3, 4][i]),
    ("dtypes", lambda x: torch.float32, lambda x: torch.int64, lambda x, dtype: x.to(dtype).float()),
    ("one_or_true", lambda x: 1, lambda x: True, lambda x, one: x + torch.tensor(one).is_signed()),
    ("signed_zeros", lambda x: 0.0, lambda x: -0.0, lambda x, zero: x.copysign(torch.tensor(zero))),
    ("empty_ranges", lambda x: range(0), lambda x: range(3, 3), lambda x, span: x + span.start),
    ("slices", lambda x: slice(0, 2), lambda x: slice(2, 4), lambda x, part: x + x[part].sum()),
    ("fractions", lambda x: Fraction(1, 2), lambda x: Fraction(1, 4), lambda x, share: x * float(share)),
    ("enums", lambda x: Colour.RED, lambda x: Colour.BLUE, operator.mul),
    ("patterns", lambda x: re.compile("a"), lambda x: re.compile("b"), lambda x, p: x + bool(p.match("a"))),
    ("numpy_dtypes", lambda x: np.zeros(1, "i4"), lambda x: np.zeros(1, "f4"), lambda x, a: x + (a.dtype.kind == "f")),
    ("typed_arrays", lambda x: array.array("i", [1]), lambda x: array.array("i", [2]), lambda x, a: x * a[0]),
    ("byte_arrays", lambda x: bytearray(b"a"), lambda x: bytearray(b"b"), lambda x, a: x * a[0]),
    ("text_streams", lambda x: io.StringIO("1"), lambda x: io.StringIO("2"), lambda x, s: x * int(s.read())),
    ("slots", lambda x: Point(x=2), lambda x: Point(y=2), lambda x, p: x * getattr(p, "x", 5)),
    ("order_of_keys", lambda x: {1: 0, 2: 0}, lambda x: {2: 0, 1: 0}, lambda x, d: x * next(iter(d))),
    (
        "default_factories",
        lambda x: collections.defaultdict(int),
        lambda x: collections.defaultdict(lambda: 2),
        lambda x, d: x + d[0],
    ),
    ("counters", lambda x: itertools.count(1), lambda x: itertools.count(5), lambda x, c: x * next(c)),
    (
        "cycles",
        lambda x: itertools.cycle([1, 2]),
        lambda x: advanced(itertools.cycle([1, 2])),
        lambda x, c: x * next(c),
    ),
    ("keys_or_values", lambda x: iter({1: 2}), lambda x: iter({1: 2}.values()), lambda x, i: x * next(i)),
    ("chains", lambda x: itertools.chain([1], [2]), lambda x: itertools.chain([2], [1]), lambda x, c: x * next(c)),
    ("generator_expressions", lambda x: (v for v in x), lambda x: advanced(v for v in x), lambda x, g: x * next(g)),
    (
        "attributes_of_tensors",
        lambda x: with_attribute(x * 1, 2),
        lambda x: with_attribute(x * 1, 3),
        lambda x, t: t * t.gain,
    ),
    ("exceptions", lambda x: KeyError(2), lambda x: KeyError(3), lambda x, error: x * error.args[0]),
    ("weak_references", lambda x: weakref.ref(DAY), lambda x: weakref.ref(NIGHT), lambda x, r: r()(x)),
    ("memory_views", lambda x: memoryview(b"a"), lambda x: memoryview(b"b"), lambda x, view: x * view[0]),
    ("sizes", lambda x: x[x > 0], lambda x: x[x < 0], lambda x, rows: x + len(rows) + rows.sum()),
    ("numbers_from_data", lambda x: x[3].item(), lambda x: x[4].item(), operator.mul),
    ("layouts", lambda x: x.view(2, 3).T * 1, lambda x: x.view(3, 2) * 1, lambda x, m: x + m.is_contiguous()),
]:
    after_choosing(*case)


@right
def global_tensor(x):
    global memory
    memory = x * 2 if x[0] > 0 else x * 3
    return later(x, lambda t: t + memory)


@right
def global_through_a_dict(x):
    globals()["mem" + "ory"] = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * memory)


@right
def attribute_of_another_module(x):
    ELSEWHERE.gain = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * ELSEWHERE.gain)


@right
def class_attribute(x):
    Scaler.boost = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * Scaler(1).boost)


@right
def attribute_of_one_of_torchs_classes(x):
    nn.Identity.boost = 2 if x[0] > 0 else 3
    try:
        return later(x, lambda t: t * nn.Identity.boost)
    finally:
        del nn.Identity.boost


@right
def function_attribute(x):
    later.gain = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * later.gain)


def remembered(value=None, store=[]):  # noqa: B006
    store[:] = store if value is None else [value]
    return store[0]


@right
def mutable_default(x):
    remembered(2 if x[0] > 0 else 3)
    return later(x, lambda t: t * remembered())


@functools.lru_cache(maxsize=4)
def settings():
    return {}


@right
def cached_dict(x):
    settings()["gain"] = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * settings()["gain"])


@right
def thread_local(x):
    LOCAL.gain = 2 if x[0] > 0 else 3
    return later(x, lambda t: t * LOCAL.gain)


@right
def context_variable(x):
    GAIN.set(2 if x[0] > 0 else 3)
    return later(x, lambda t: t * GAIN.get())


@right
def environment_variable(x):
    os.environ["STILLGRAPH_TEST_GAIN"] = "2" if x[0] > 0 else "3"
    try:
        return later(x, lambda t: t * int(os.getenv("STILLGRAPH_TEST_GAIN")))
    finally:
        del os.environ["STILLGRAPH_TEST_GAIN"]


@right
def changed_class(x):
    layer = nn.ReLU()
    if x[0] > 0:
        layer.__class__ = nn.SiLU
    return later(x, layer)


@right
def forward_hook(x):
    layer = nn.Identity()
    if x[0] > 0:
        layer.register_forward_hook(lambda module, args, out: out * 3)
    return later(x, layer)


@right
def hook_of_all_modules(x):
    factor = 2 if x[0] > 0 else 3
    handle = nn.modules.module.register_module_forward_hook(lambda module, args, out, k=factor: out * k)
    del factor
    try:
        return DAY(x) if x[1] > 0 else x
    finally:
        handle.remove()


@right
def autocast(x):
    with torch.autocast("cpu", torch.float16, enabled=bool(x[0] > 0)):
        return x + (TABLE @ TABLE.T).element_size() if x[1] > 0 else x


@right
def default_dtype(x):
    torch.set_default_dtype(torch.float64 if x[0] > 0 else torch.float32)
    try:
        return x + torch.ones(1).element_size() if x[1] > 0 else x
    finally:
        torch.set_default_dtype(torch.float32)


@right
def left_operand(x):
    return (x.sin() if x[0] > 0 else x.cos()) + (x if x[1] > 0 else -x) * (2 if x[2] > 0 else 3)


@right
def callee_on_the_stack(x):
    return (torch.add if x[0] > 0 else torch.mul)(x, 2 if x[1] > 0 else 3)


@right
def iterator_on_the_stack(x):
    for gain in (1, 2) if x[0] > 0 else (1, 5):
        if x[1] > 0:
            x = x * gain
    return x


@right
def context_on_the_stack(x):
    gains = []
    with contextlib.ExitStack() as stack:
        stack.callback(gains.append, 2 if x[0] > 0 else 3)
        if x[1] < 0:
            stack.pop_all()
    return x * sum(gains, 1)


@right
def return_value_on_the_stack(x):
    try:
        return x * 2 if x[0] > 0 else x * 3
    finally:
        if x[1] > 0:
            x.add_(1)


@right
def exception_being_handled(x):
    try:
        try:
            raise KeyError(2 if x[0] > 0 else 3)
        except KeyError:
            if x[1] > 0:
                raise
    except KeyError as error:
        return x * error.args[0]
    return x


@right
def total_inside_sum(x):
    return x * sum(place + 1 if value > 0 else 0 for place, value in enumerate(x[:3]))


@right
def keys_inside_sorted(x):
    return x * sorted(range(3), key=lambda place: place if x[place] > 0 else -place)[0]


@right
def best_inside_max(x):
    return x + max(x[:3]) + min(range(3), key=lambda place: x[place])


@right
def half_built_tuple_inside_zip(x):
    for a, b in zip((2 if v > 0 else 3 for v in x[:1]), (5 if v > 0 else 7 for v in x[1:2]), strict=True):
        x = x * a + b
    return x


@right
def heap_of_tensors(x):
    heap = list(x[:3])
    heapq.heapify(heap)
    return x + heap[0]


@right
def search_in_a_list(x):
    return x * ([v > 0 for v in x[:3]] + [True]).index(True)


@right
def variable_read_by_locals(x):
    gain = 2 if x[0] > 0 else 3
    return x * locals()["gain"] if x[1] > 0 else x


@right
def variable_that_may_be_unbound(x):
    if x[0] > 0:
        gain = 2
    if x[1] > 0:
        try:
            return x * gain
        except UnboundLocalError:
            return -x
    return x


@right
def shared_cell(x):
    def pair():
        count = 0

        def add():
            nonlocal count
            count += 1

        return add, lambda: count

    add, read = pair()
    if x[0] > 0:
        read = pair()[1]
    if x[1] > 0:
        add()
    return x + read()


@dataclasses.dataclass
class Halves:
    x: torch.Tensor

    def __post_init__(self):
        self.first = 2 if self.x[0] > 0 else 3
        self.second = 5 if self.x[1] > 0 else 7

    @property
    def third(self):
        return self.first if self.x[2] > 0 else self.second


@right
def branches_in_a_constructor_and_a_property(x):
    return x * Halves(x).third


@right
def fact_of_one_side_only(x):
    y = x * 2 if x[0] > 0 else x
    if x[1] > 0:
        y = y + 1
    return y.sin() if x[0] > 0 else y.cos()


@right
def value_of_a_loop_counter(x):
    count = int((x[:3] > 0).sum())
    for _ in range(count):
        x = x.roll(1)
    return x * count if x[0] > 0 else x + [1, 2, 3, 4][count]


@right
class WrittenBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(6))

    def forward(self, x):
        if x[0] > 0:
            self.scratch[:3] = x[3:]
        return x + self.scratch if x[1] > 0 else x


@right
class SwappedSubmodule(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm = nn.ModuleList([DAY, NIGHT]), nn.Dropout(0.0)

    def forward(self, x):
        self.head = self.heads[0] if x[0] > 0 else self.heads[1]
        self.norm.train(bool(x[2] > 0))
        return self.head(x) + self.norm.training if x[1] > 0 else x


@right
class ReplacedWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        self.layer.weight.data = DAY.weight.data if x[0] > 0 else NIGHT.weight.data
        return self.layer(x) if x[1] > 0 else x


@right
class ArrayBehindATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.array = np.ones(6, np.float32)
        self.tensor = torch.from_numpy(self.array)

    def __deepcopy__(self, memo):
        return type(self)()

    def forward(self, x):
        before = x * self.tensor
        self.array[0] = 2 if x[0] > 0 else 3
        return before + self.tensor if x[1] > 0 else before


@right
class BufferWithNewMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(6))

    def forward(self, x):
        self.gain.data = torch.full([6], 2.0 if x[0] > 0 else 3.0)
        return x * self.gain if x[1] > 0 else x


def asks_by_identity(found):
    return found is True


@right
def bare_except_around_a_new_function(x):
    if x[0] > 0:
        try:
            gain = 2 if asks_by_identity((x[1] > 0).item()) else 3
            return x * gain if x[2] > 0 else x
        except:  # noqa: E722
            return -x
    return x


@right
def recursion(x, place=0):
    if place == 3:
        return x
    return recursion(x * 2, place + 1) + place if x[place] > 0 else -recursion(x, place + 1)


# From text, since the newest torch has no `torch.jit.script`.
scripted = torch.jit.CompilationUnit("""
def scripted(x):
    gain = 2.0 if bool(x[0] > 0) else 3.0
    return x * gain if bool(x[1] > 0) else x
""").scripted


@right
def branches_in_torchscript(x):
    return scripted(x)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.gain = 2 if x[0] > 0 else 3
        return x * context.gain if x[1] > 0 else x * 1


@right
def branches_in_an_autograd_function(x):
    return torch.utils.checkpoint.checkpoint(Gate.apply, x, use_reentrant=False)


@right
def branches_in_a_callback_of_torch(x):
    gains = []

    def distance(a, b):
        gains.append(2 if x[len(gains)] > 0 else 3)
        return (a - b).abs().sum() * gains[0]

    return F.triplet_margin_with_distance_loss(x, -x, x * 2, distance_function=distance) + len(gains)


@right
def rank_that_the_data_decides(x):
    gain = 2 if x[0] > 0 else 3
    places = (x[1:3] > 0).nonzero().squeeze()
    return x * gain + places.dim() + places.sum()


@right
def generator_that_is_sent_values(x):
    def running():
        total = 0
        while True:
            total = total * 2 + (yield total)

    totals = running()
    next(totals)
    for value in x[:3]:
        last = totals.send(1 if value > 0 else 0)
    return x * last


@right
def coroutine(x):
    async def gain(value):
        return 2 if value > 0 else 3

    async def both():
        return await gain(x[0]) + 10 * await gain(x[1])

    try:
        both().send(None)
    except StopIteration as stop:
        return x * stop.value


@right
def reduce_with_branches(x):
    return functools.reduce(lambda total, value: total * 2 if value > 0 else total + 1, x[:3], x)


@right
def finaliser_of_a_dead_variable(x):
    gains = [1]

    def inner():
        keeper = Scaler(0)
        weakref.finalize(keeper, gains.append, 2 if x[0] > 0 else 3)
        return x * 5 if x[1] > 0 else x

    return inner() * gains[-1]


@right
def filter_of_warnings(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error" if x[0] > 0 else "ignore")
        try:
            if x[1] > 0:
                warnings.warn("too large", stacklevel=1)
        except UserWarning:
            return -x
    return x


@right
def setting_of_torch(x):
    torch.use_deterministic_algorithms(bool(x[0] > 0))
    try:
        return x + torch.are_deterministic_algorithms_enabled() if x[1] > 0 else x
    finally:
        torch.use_deterministic_algorithms(False)


def test_state_in_a_file(path, tmp_path):
    def program(x):
        (tmp_path / "gain").write_text("2" if x[0] > 0 else "3")
        return x * int((tmp_path / "gain").read_text()) if x[1] > 0 else x

    ordinary.assert_right(program, path)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.profiler.record_function("a")])
def test_paths_join_inside_torchs_contexts(context, path):
    def model(x):
        with context():
            for place in range(12):
                if x[place % 6] > place / 9:
                    x = x.roll(1) + 0.25
            return x

    judge.check(model, ordinary.SAMPLES, path, max_paths=20)


@pytest.mark.parametrize("program", right)
def test_each_path_keeps_its_own_state(program, path):
    ordinary.assert_right(program, path)
