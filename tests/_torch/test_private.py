"""Pins what we rely on in torch's private interfaces, so that a change there fails here first."""

import ast
import contextlib
import inspect
import pkgutil
import re

import torch
import torchvision
from support.sources import TREES
from torch.nn import functional as F

from stillgraph._torch import private
from stillgraph.exporters.lowering.registry import TABLES

aten = torch.ops.aten
LOWERINGS = [name for table in TABLES.values() for name in table]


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


def test_the_operators_behind_item_and_to():
    x = torch.ones(1)
    with Log() as log:
        x.item(), x.int()
    assert log.seen == [private.READ_SCALAR, private.CONVERT]


def test_the_operators_behind_the_factorisations():
    x = torch.eye(2)
    with Log() as log:
        torch.linalg.svd(x), torch.linalg.eigh(x)
    assert set(private.FACTORISATIONS) <= {operator.overloadpacket.__name__ for operator in log.seen}


def test_a_call_of_an_operator_can_be_intercepted():
    with contextlib.ExitStack() as undo:
        private.intercept(aten.sin, lambda original: lambda x: original(x) + 1, undo)
        assert aten.sin(torch.zeros(())) == aten.sin.default(torch.zeros(())) == 1
    assert aten.sin(torch.zeros(())) == 0
    assert re.search(r"^CPU: registered at ", private.registrations(aten.sin.default), re.M)


def test_gradients_can_be_recorded_among_whole_operators():
    x = torch.ones(2, requires_grad=True)
    with private.whole_operators():
        assert x.sin().grad_fn is None
        with private.recording_gradients():
            assert x.sin().grad_fn is not None


def test_the_names_of_torchvision():
    assert callable(pkgutil.resolve_name(private.BOX_DECODER))
    assert {"boxes", "idxs"} <= set(inspect.signature(getattr(torchvision.ops.boxes, private.SHIFTING_NMS)).parameters)


def test_private_operators_that_have_a_lowering_exist():
    names = {name.removeprefix("aten::").partition(".")[0] for name in LOWERINGS if name.startswith("aten::_")}
    assert len(names) > 10 and [name for name in names if not hasattr(aten, name)] == []


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target)


def used_names(node):
    """In attributes, imports and strings, but not in f-strings, whose parts are no whole names."""
    if isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        yield from re.findall(r"\w+", ast.unparse(node)) if "stillgraph" not in ast.unparse(node) else ()
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from re.findall(r"\w+", node.value)
    if not isinstance(node, ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from used_names(child)


def foreign_private_names(tree):
    known = {*defined_names(tree), "_getframe", "_replace"}
    known |= (
        {re.split("::|[.]", name)[1] for name in LOWERINGS}
        if re.search("lowers|composes", ast.unparse(tree))
        else set()
    )
    return {name for name in used_names(tree) if re.fullmatch(r"_[a-zA-Z]\w*", name)} - known


def test_the_search_sees_private_names_in_any_form():
    source = "from torch import _a\nimport torch._b\nx._c\ngetattr(x, '_d')\nhook('torchvision._e.f')\naten._g.default"
    assert foreign_private_names(ast.parse(source)) == {"_a", "_b", "_c", "_d", "_e", "_g"}


def test_no_other_folder_uses_private_names():
    insiders = "stillgraph._torch.", "stillgraph._heap."  # the heap lists the modules and classes that it trusts
    others = {module: tree for module, tree in TREES.items() if not f"{module}.".startswith(insiders)}
    found = {module: names for module, tree in others.items() if (names := foreign_private_names(tree))}
    assert found == {
        "stillgraph": {"_api", "_runtime", "_sources", "_verification"},  # our own folders
        "stillgraph._runtime.providers": {"_model_bytes"},  # onnxruntime's copy of a model; to clear it is harmless
        "stillgraph._runtime.timing": {"_kernel_time"},  # the end of names in onnxruntime's profile
        "stillgraph._sources.checkpoints": {"_extra_state", "_metadata", "_orig_mod"},  # as checkpoints hold them
        "stillgraph._sources.kinds": {"_orig_mod"},  # what torch.compile has wrapped
        "stillgraph._sources.sample_files": {"_core"},  # NumPy's module, as checkpoints name it
        "stillgraph._verification.references.evidence": {"_fft"},  # the start of operators' names
        "stillgraph.exporters.from_torch.dispatch.clock": {"_ns"},  # as in time_ns
        "stillgraph.exporters.from_torch.dispatch.complex_calls": {"_like", "_unsafe_view", "_conj"},  # have rules
        "stillgraph.exporters.from_torch.dispatch.noise": {"_like"},  # as in rand_like
        "stillgraph.exporters.from_torch.dispatch.tracer": {"_quantized"},  # a namespace that is refused
        "stillgraph.exporters.from_torch.hooks.for_photos": {"_sources"},  # our own folder
        # transformers' own. A hook whose target is gone is left out.
        "stillgraph.exporters.from_torch.hooks.for_transformers": {"_apply_gate", "_ignore_causal_mask_sdpa"},
        "stillgraph.exporters.from_torch.hooks.torchscript": {"_set_item"},  # a node of TorchScript
        "stillgraph._python.exits": {"_TRUE", "_FALSE"},  # as in POP_JUMP_IF_TRUE
        "stillgraph._python.texts": {"_FAST", "_pydevd_bundle"},  # as in LOAD_FAST; a debugger's package
    }
