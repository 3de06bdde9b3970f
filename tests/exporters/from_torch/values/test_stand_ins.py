"""Whatever Python asks of a tensor or of a data-dependent number gives eager's answer, or is declined."""

import builtins
import contextlib
import copy
import functools
import io
import json
import logging
import math
import numbers
import operator
import pdb
import pickle
import statistics
import struct
import sys
import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from support import judge, ordinary
from support.models import is_captured

right, declined = ordinary.Programs(), ordinary.Programs()
LOGGER = logging.getLogger(__name__)
# Names that only the programs in strings use.
NAMES = {item.__name__: item for item in (builtins, math, numbers, operator, pickle, statistics, Decimal, Fraction)}
NAMES["F"] = torch.nn.functional


def count(x):
    """From 0 to 3."""
    return (x[:3] > 0).sum().item()


def flag(x):
    return (x[0] > 0).item()


@functools.singledispatch
def by_type(value):
    return 0


by_type.register(int, lambda value: 1)
by_type.register(bool, lambda value: 2)
by_type.register(torch.Tensor, lambda value: 3)

# Each gives a Python number, which is added to x.
RIGHT = """
type(x) is torch.Tensor; type(x) == torch.Tensor; type(x) in (torch.Tensor, list); x.__class__ is torch.Tensor
builtins.type(x) is torch.Tensor; len(type(x).__name__); len(str(type(x))); {torch.Tensor: 2}.get(type(x), 0)
set(map(type, [x, TABLE])) == {torch.Tensor}; type(x) is type(TABLE); len(vars(x)); hasattr(x, "memory")
isinstance(x, torch.nn.Parameter); isinstance(x, torch.FloatTensor); by_type(x); by_type(count(x)); by_type(flag(x))
type(count(x)) is int; type(flag(x)) is bool; type(x[0].item()) is float; issubclass(type(count(x)), int)
isinstance(count(x), numbers.Integral); isinstance(flag(x), int); isinstance(x[0].item(), int); type(count(x))(2.5)
type(len(x[x > 0])) is int; type(x[x > 0].shape[0]) is int; type(torch.numel(x[x > 0])) is int; np.isscalar(count(x))
flag(x) is True; flag(x) is not False; (count(x) > 1) is True; flag(x) is (x[1] > 0).item(); operator.is_(flag(x), True)
count(x) is True; [v is True for v in (x > 0).tolist()][1]; flag(x) + flag(x); ~count(x); (flag(x) & True) is True
x.contiguous() is x; x.float() is x; x.flatten() is x; F.dropout(x, training=False) is x; x.view(6) is x; x[:] is x
x.to(torch.float32, copy=True) is x; x.view(2, 3).T.is_contiguous(); x.view(2, 3).T.stride(0); x[::2].stride()[0]
x.view(2, 3)[x[:2] > 0].T.is_contiguous(); x.view(2, 3)[x[:2] > 0].stride(0); (x.view(2, 3).T + 1).stride(0)
str(count(x)) == "2"; f"{count(x):02d}" == "01"; "%d" % count(x) == "3"; "{}".format(flag(x)) == "True"
len(repr(x[x > 0].shape)); int(str(count(x)) * 2); f"{(x[:3] > 0).sum()}" in "12"; len(bin(count(x)))
{1: 5, 2: 7}.get(count(x), 0); count(x) in {0, 3}; len({count(x), 1, flag(x)}); hash(count(x))
{True: 2}.get(flag(x), 3)
isinstance(max(count(x), 1.5), int); max(count(x), 1.5); torch.tensor(min(count(x), 2.0)).is_floating_point()
max(flag(x), 0) is True; max([], default=count(x)); max(count(x), 2, key=lambda v: -v); sorted([count(x), 1, 2])[1]
2 ** (count(x) * 30) % 7; (count(x) + 2**70) % 5; (count(x) << 62) // 2**60; count(x) * 10**20 / 1e20; count(x) < 2**80
math.factorial(count(x) * 9) % 11; pow(count(x), 70, 13); count(x) ** -1 if count(x) else 0; count(x) >> 1
count(x).bit_length(); x[0].item().is_integer(); round(count(x) * 7, -1); type(round(count(x), 1)) is int
round(x[3].item(), 1); divmod(7, count(x) + 1)[1]; -count(x) // 2; count(x) == Decimal(2)
float(count(x) * Fraction(1, 2))
count(x) == 2.0; count(x) == "2"; count(x) * np.float64(0.5); float(np.float32(2) * count(x)); float(np.sqrt(count(x)))
len("ab" * count(x)); copy.deepcopy(count(x)); pickle.loads(pickle.dumps(count(x)))
struct.pack("b", count(x))[0]; math.gcd(count(x), 6); math.isclose(count(x), 2); sum((x > 0).tolist()); 0.5 in x
x[x > 0].shape.numel(); math.prod(x[x > 0].shape); int(np.prod(x[x > 0].shape)); x[x > 0].nbytes; x[x > 0].shape == (3,)
x[x > 0].shape in {(3,), (4,)}; int.from_bytes(*[bytes([count(x)]), "big"]); hasattr(x[0].item(), "__index__")
len(range(1, count(x))); [5, 6, 7, 8][:count(x)].count(6); complex(count(x), 1).real; len(list(reversed(x[x > 0])))
"""
DECLINED = """
len(str(x[0].item())); f"{x[0]:.1f}" == "1.0"; "-" in str(x); len(repr(x[x > 0])); len(str(int(x[0] * 1000)))
{1.0: 2}.get(x[0].item(), 0); x[1:].storage_offset(); x.data_ptr() == x[:].data_ptr(); x[1:]._base is x
int(x[0].item() + 2) ** 60 % 7; (x[0].item() ** 0.5).real; len(pickle.dumps(x)) > 0; math.hypot(x[0].item(), 1)
statistics.mean([count(x), 2])
"""
TABLE = torch.ones(2)


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def as_program(expression):
    code = compile(f"lambda x: x + ({expression})", __file__, "eval")
    return eval(code, globals() | NAMES)


@pytest.mark.parametrize("expression", expressions(RIGHT))
def test_a_question_gets_eagers_answer(expression, path):
    ordinary.assert_right(as_program(expression), path)


@pytest.mark.parametrize("expression", expressions(DECLINED))
def test_a_question_without_an_answer_is_declined(expression, path):
    ordinary.assert_declined(as_program(expression), path)


@right
def match_on_a_truth_value(x):
    match flag(x), count(x):
        case True, 1 | 2:
            return x * 2
        case False, int(n) if n > 1:
            return x * n
        case bool(), 0:
            return -x
    return x


@right
def match_on_a_shape(x):
    match x[x > 0.6].shape, x:
        case [1], torch.Tensor(ndim=1):
            return x * 2
        case [n], _:
            return x * n


@right
def duck_typing(x):
    try:
        sizes = list(count(x))
    except TypeError:
        sizes = [count(x)] * 2
    return x * sum(sizes)


@right
def error_of_a_fixed_shape(x):
    try:
        return x[10] if x[0] > 0 else x.view(2, 3).T.view(6)
    except IndexError:
        return x * 2
    except RuntimeError:
        return x * 3


@right
def error_of_a_dtype(x):
    try:
        mask = x > 0
        return (mask - mask if x[0] > 0 else mask.long().add_(0.5)).float()
    except RuntimeError:
        return x * 3


@right
def error_on_one_side(x):
    return x.long().softmax(0) if x[0] > 0 and x[1] > 0 else x


def log(message, level=logging.INFO):
    if level > logging.DEBUG:
        LOGGER.log(level, "model: " + message.strip())


@right
def log_lines(x):
    rows, wide = x[x > 0], int(x.sum() * 1e6)
    print(f"{len(rows)} rows of {rows.shape}, mean {rows.mean():.2f}", wide, rows, file=sys.stderr)
    LOGGER.warning("%d rows, best %s", len(rows), rows.max().item())
    message = "total: " + str(wide)
    message += f" ({x[0].item():5.1f})"
    log(message)
    log(", ".join(f"{value:.1f}" for value in x.tolist()), level=logging.ERROR)
    sys.stdout.write("{} {}\n".format(*[repr(wide), x]))
    logging.getLogger("other").info(f"{wide=}")
    assert len(rows), f"no rows in {x}"
    return x * 2


@right
def warning_and_error_with_a_value(x):
    with warnings.catch_warnings(action="ignore"):
        warnings.warn(f"mean {x.mean().item()}", stacklevel=1)
    try:
        if x[0] > 0:
            raise ValueError(f"{x[0].item()} is positive")
    except ValueError as error:
        print("skipped:", error)
        return -x
    return x


@declined
def text_of_an_error_that_steers(x):
    try:
        raise ValueError(f"{x[0].item()}")
    except ValueError as error:
        return x * ("-" in str(error))


@declined
def text_that_is_printed_and_read_back(x):
    print(x[0].item(), file=(stream := io.StringIO()))
    return x * ("-" in stream.getvalue())


@declined
def text_that_is_redirected_and_read_back(x):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        print(x[0].item())
    return x * ("-" in stream.getvalue())


@declined
def text_that_a_helper_returns(x):
    def label(value):
        return f"{value:+.0f}"

    print(name := label(x[0].item()))
    return x * (name == "+1")


@declined
def stand_in_that_json_rejects(x):
    try:
        return x * len(json.dumps(count(x)))
    except TypeError:
        return x * 100


@declined
def refusal_that_c_code_swallows(x):
    try:
        return x * struct.pack("f", x[0].item())[3]
    except struct.error:
        return x


@declined
def error_that_depends_on_the_data(x):
    try:
        return x * x[:3][x[:3] > 0].max()
    except RuntimeError:
        return x


@declined
def identity_inside_eval(x):
    return x * eval("found is True", {"found": flag(x)})


@right
def assignment_to_data(x):
    y = x * 2
    view = y[:3]
    y.data = y.data.clamp(max=1)[1:]
    view += 1
    return y, view


@right
def assignment_to_the_data_of_a_constant(x):
    y = torch.zeros(6)
    view = y[:3]
    y.data = x * 2
    y[0] = 7
    return y, view


@right
def write_through_data(x):
    y = x * 2
    y.data[0] = 5
    y.data.mul_(x)
    return y


@right
def set_and_resize(x):
    y, z, grown = x * 2, x * 3, x.new_empty(0)
    y.set_(z)
    z += 1
    return y.resize_(2, 3), grown.resize_as_(x).copy_(x)


@right
def out_that_is_resized(x):
    return torch.add(x, 1, out=x.new_empty(0))


@right
def write_through_numpy(x):
    bias, gain = torch.zeros_like(x), torch.ones(6)
    before = x * gain
    if x[0] > 0:
        bias.numpy()[1] = 5
        np.asarray(gain)[2] = 3
    return before + bias + gain


@right
def array_behind_a_tensor(x):
    table = np.zeros(4, np.float32)
    picked = torch.from_numpy(table)[count(x)]
    table += 2
    return x + picked


@right
def write_to_a_tensor_from_a_passing_array(x):
    out = torch.from_numpy(np.zeros(6, np.float32))
    out[:3] = x[3:]
    return out


@declined
def write_that_an_array_would_miss(x):
    table = np.zeros(6, np.float32)
    torch.from_numpy(table).copy_(x)
    return x * float(table[0])


@declined
def write_through_numpy_to_a_global(x):
    if x[0] > 0:
        TABLE.numpy()[0] = 1
    return x * TABLE[0]


@declined
def write_to_a_row_of_positions(x):
    places = (x > 0).nonzero()
    for place in places:
        place += 1
    return places


@declined
def write_over_what_is_read(x):
    y = x.view(2, 3) * 1
    y[:, 1:] += y[:, :-1]
    return y


@right
def copies(x):
    y = x * 1
    shallow, (deep, part) = copy.copy(y), copy.deepcopy([y, y[:3]])
    y += 1
    part *= 2
    return shallow, deep


@right
def views_that_look_like_copies(x):
    y = x.view(2, 3) * 1
    torch.broadcast_tensors(y, y[:1])[0].add_(1)
    torch.einsum("ij->ji", y)[0].mul_(2)
    torch.as_tensor(y).type_as(x).sub_(3)
    torch.atleast_2d(y).movedim(0, 1).unbind()[1].neg_()
    y.real.tensor_split(2)[0].add_(1)
    return y


@right
def shape_changed_in_place_after_a_view(x):
    y = torch.zeros(2, 3)
    row = y[0]
    y.t_()
    return y, row + x[:3]


LAYOUTS = """
m.T.masked_fill(m.T < 0, 0); m.T.abs(); m.T.cumsum(0); m.T.softmax(0); m.T.clone(); m.T.flip(0); m.T.sort(0).values
m.T.where(m.T > 0, 1); m.T.double(); m.T.roll(1, 0); m.T.tril(); m.T[[0, 1, 2]]; m[:, [0, 2]]; torch.cat([m.T, m.T])
F.pad(m.T, (1, 1)); m.T.clamp(0, 1); m.reshape(3, 2) + m.T; m.T + m.reshape(3, 2); torch.zeros_like(m.T); F.gelu(m.T)
m.T.index_fill(0, torch.tensor([0]), 1); F.mish(m.T); m.T.repeat(1, 1); F.layer_norm(m.T, (2,)); m.T.nan_to_num()
"""


@pytest.mark.parametrize("expression", expressions(LAYOUTS))
def test_flatten_is_a_view_where_eagers_is(expression, path):
    make = eval(f"lambda m: {expression}", globals() | NAMES)

    def program(x):
        result = make(x.view(2, 3))
        result.flatten().add_(1)
        return result

    ordinary.assert_right(program, path)


@pytest.mark.parametrize("program", right)
def test_right(program, path):
    ordinary.assert_right(program, path)


@pytest.mark.parametrize("program", declined)
def test_declined(program, path):
    ordinary.assert_declined(program, path)


def test_a_debugger_prints_stand_ins(path, capsys):
    def model(x):
        rows = x[x > 0]
        if is_captured(x):
            pdb.Pdb(stdin=io.StringIO("p rows\np len(rows)\nc\n"), stdout=sys.stdout, nosigint=True).set_trace()
        return rows * 2

    judge.check(model, ordinary.SAMPLES, path)
    shown = capsys.readouterr().out
    assert "tensor(<depends on the data>, size=" in shown and "Error" not in shown
