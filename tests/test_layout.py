"""Imports point one way, and the other rules that keep the source easy to find one's way in."""

import ast
import collections
import subprocess
import sys
import tomllib

from support.sources import FILES, ROOT, TREES

# A module imports only from its own layer, and from those before it.
LAYERS = """
_base
rewrites.ir rewrites.analysis rewrites.planning rewrites.passes
rewrites.nms rewrites.padding rewrites.optimize rewrites.legalize rewrites.batching rewrites
_runtime _torch _verification
exporters.to_onnx
exporters.from_torch exporters.from_torch.lowering exporters.from_torch.capture exporters.from_torch.hooks
exporters.from_onnx
exporters
_api _tools _cli
""".split()


def layer_of(module):
    inside = [name for name in LAYERS if f"{module}.".startswith(f"stillgraph.{name}.")]
    return LAYERS.index(max(inside, key=len)) if inside else len(LAYERS)


def is_driver(module):
    return module.startswith("stillgraph._runtime.toolchains.for_")


def imports_that_run(node):
    if isinstance(node, ast.ImportFrom):
        yield from (full if (full := f"{node.module}.{x.name}") in FILES else node.module for x in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_that_run(child)


def test_imports_point_one_way():
    edges = [(module, other) for module, tree in TREES.items() for other in imports_that_run(tree) if other in FILES]
    assert len(edges) > len(FILES)
    assert [(module, other) for module, other in edges if layer_of(other) > layer_of(module)] == []


def test_every_folder_is_a_layer_or_lies_in_one():
    packages = [name for name, file in FILES.items() if file.name == "__init__.py" and name != "stillgraph"]
    assert [name for name in packages if layer_of(name) == len(LAYERS)] == []


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({name for name, file in FILES.items() if file.name == "__init__.py"})


def test_tests_mirror_the_source():
    folders = {file.parent.relative_to(ROOT / "tests") for file in (ROOT / "tests").rglob("test_*.py")}
    assert [name for name in folders if not (ROOT / "stillgraph" / name).is_dir() and not (ROOT / name).is_dir()] == []


def test_no_two_classes_share_a_name():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, times in collections.Counter(names).items() if times > 1] == []


def test_context_variables_are_few():
    """A model calls torch, and torch calls us, so these cannot be arguments. Files share the lowerings."""
    made = (
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("ContextVar")
    )
    assert sorted(made) == [
        "stillgraph._api.static_export",
        "stillgraph.exporters.from_torch.oracle",
        "stillgraph.exporters.from_torch.tracing",
        "stillgraph.rewrites.ir.graph",
    ]


def test_the_runtime_and_the_tools_import_no_torch():
    modules = [
        name
        for name in FILES
        if name.startswith(("stillgraph._base", "stillgraph._runtime", "stillgraph._tools")) and not is_driver(name)
    ]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"], check=True
    )


def test_what_runs_in_a_toolchains_process_imports_nothing_of_ours():
    apart = [name for name in FILES if is_driver(name) or name.endswith("toolchains.worker")]
    assert apart and not [other for name in apart for other in imports_that_run(TREES[name]) if other in FILES]
