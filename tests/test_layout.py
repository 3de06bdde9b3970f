"""Imports point one way, and the other rules that keep the source easy to find one's way in."""

import ast
import collections
import re
import subprocess
import sys
import tomllib

import networkx
from support.sources import FILES, ROOT, TREES

# A package imports only from itself, and from those before it. The IR counts as one package.
LAYERS = """
_base _python
rewrites.ir rewrites.analysis rewrites.planning rewrites.passes
rewrites.nms rewrites.padding rewrites.batching rewrites.optimize rewrites.legalize rewrites
_onnx _runtime.toolchains _runtime _torch _heap _sources _sources.generation _sources.named
_verification.reports _verification.compare _verification.references _verification
exporters.lowering exporters.to_onnx
exporters.from_torch.control exporters.from_torch.values exporters.from_torch.dispatch exporters.from_torch.hooks
exporters.from_torch.explore exporters.from_torch.explore.merging exporters.from_torch.explore.resuming
exporters.from_torch.stateful exporters.from_numpy exporters.from_torch
exporters.from_onnx.reading exporters.from_onnx.rules exporters.from_onnx
exporters.jobs exporters.diagnosis exporters.precision exporters.batches exporters
_api _tools _cli
""".split()
MOST_IN_A_CIRCLE, MOST_FILES = 6, 22


def layer_of(module):
    inside = [name for name in LAYERS if f"{module}.".startswith(f"stillgraph.{name}.")]
    return LAYERS.index(max(inside, key=len)) if inside else len(LAYERS)


def is_driver(module):
    return module.startswith("stillgraph._runtime.toolchains.for_")


def imports(tree):
    """Also those under `TYPE_CHECKING`, and inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (full if (full := f"{node.module}.{x.name}") in FILES else node.module for x in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


EDGES = [(module, other) for module, tree in TREES.items() for other in imports(tree) if other in FILES]


def test_imports_point_one_way():
    assert len(EDGES) > len(FILES)
    assert [(module, other) for module, other in EDGES if layer_of(other) > layer_of(module)] == []


def test_circles_inside_a_package_are_small():
    circles = networkx.strongly_connected_components(networkx.DiGraph(EDGES))
    assert [sorted(circle) for circle in circles if len(circle) > MOST_IN_A_CIRCLE] == []


def test_only_the_loop_of_attempts_knows_merging_and_resuming():
    layers = tuple(f"stillgraph.exporters.from_torch.explore.{name}" for name in ("merging", "resuming"))
    users = {
        module for module, other in EDGES for own in layers if other.startswith(own) and not module.startswith(own)
    }
    assert users == {"stillgraph.exporters.from_torch.capture"}


def test_one_package_knows_cpython():
    signs = re.compile(r"\bopname\b|\bopcode\b|import (dis|ctypes|bytecode)\b|from bytecode|version_info")
    knowing = {name for name, file in FILES.items() if signs.search(file.read_text()) and not is_driver(name)}
    assert knowing and all(name.startswith("stillgraph._python.") for name in knowing)
    assert [name for name, file in FILES.items() if "version_info" in file.read_text()] == [
        "stillgraph._python.versions"
    ]


def test_no_folder_but_the_lowerings_is_large():
    sizes = collections.Counter(file.parent for file in FILES.values())
    assert {folder.name for folder, size in sizes.items() if size > MOST_FILES} == {"lowering"}


def test_every_folder_is_a_layer_or_lies_in_one():
    packages = [name for name, file in FILES.items() if file.name == "__init__.py" and name != "stillgraph"]
    assert [name for name in packages if layer_of(name) == len(LAYERS)] == []


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({name for name, file in FILES.items() if file.name == "__init__.py"})


def test_tests_mirror_the_source():
    folders = {file.parent.relative_to(ROOT / "tests") for file in (ROOT / "tests").rglob("test_*.py")}
    assert [name for name in folders if not (ROOT / "stillgraph" / name).is_dir() and not (ROOT / name).is_dir()] == []


def test_context_variables_are_made_in_one_place():
    """A state at a join holds the model's, and must be able to tell ours."""
    calls = ((module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert [module for module, call in calls if "ContextVar" in ast.unparse(call.func)] == ["stillgraph._base.scoped"]


def test_the_runtime_and_the_tools_import_no_torch():
    modules = [
        name
        for name in FILES
        if name.startswith(tuple(f"stillgraph._{x}" for x in ("base", "python", "onnx", "runtime", "tools")))
        and not is_driver(name)
    ]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"], check=True
    )


def test_what_runs_in_a_toolchains_process_imports_nothing_of_ours():
    apart = [name for name in FILES if is_driver(name) or name.endswith("toolchains.worker")]
    assert apart and not [other for name in apart for other in imports(TREES[name]) if other in FILES]
