"""Pins what we rely on in torch's private interfaces, so that a change there fails here first."""

import pathlib
import re

import torch
from torch.nn import functional as F

from stillgraph.exporters import _torch_private as private

aten = torch.ops.aten


class Log(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_composite_operators_arrive_whole():
    x = torch.ones(2, 2)
    with private.whole_operators(), Log() as log:
        F.linear(x, x).reshape(-1)
    assert log.seen == [aten.linear.default, aten.reshape.default]


def test_modes_can_be_set_aside_and_brought_back():
    x = torch.ones(2)
    with Log() as log:
        with private.untraced():
            x.sin()
            with private.traced_again():
                x.cos()
        with private.without_modes():
            x.tan()
        x.exp()
    assert log.seen == [aten.cos.default, aten.exp.default]


def test_wrapper_tensors_have_sizes_that_can_be_replaced():
    class Wrapper(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise AssertionError

    tensor, other = (
        private.wrapper_tensor(Wrapper, shape, torch.int32, torch.device("cpu")) for shape in ([2, 3], [6])
    )
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (3, 1), torch.int32)
    private.adopt_sizes(tensor, other)
    assert tensor.shape == (6,)


def test_views_share_a_storage_key():
    x = torch.ones(4)
    assert private.storage_key(x[1:]) == private.storage_key(x) != private.storage_key(x.clone())


def test_schemas_and_decompositions():
    assert private.overload_name(aten.add_.Tensor) == "Tensor"
    assert private.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    x = torch.tensor([[1.0, -2.0]])
    assert torch.equal(private.decompositions(aten.fliplr.default)[0](x), x.fliplr())
    assert torch.allclose(private.decompositions(aten.mish.default)[0](x), F.mish(x))


def test_no_other_module_uses_private_names():
    root = pathlib.Path(__file__).parents[2]
    sources = [file for folder in ("stillgraph", "exporters", "rewrites") for file in (root / folder).rglob("*.py")]
    users = {
        file.name for file in sources if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch import _", file.read_text())
    }
    assert users == {"_torch_private.py"}
