"""The pytest plugin: provider options, the `stillgraph` marker and the `assert_equivalent` fixture.

It loads with every pytest run, so it imports nothing heavy until a test asks for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stillgraph")
    choices = ("cpu", "cuda", "tensorrt", "webgpu", "gpu")
    group.addoption("--stillgraph-provider", action="append", choices=choices, help="Verify on it; may be repeated.")
    group.addoption("--stillgraph-strict", action="store_true", help="Excuse no difference.")
    group.addoption(
        "--stillgraph-require-coverage",
        action="store_true",
        help="Fail on empty outputs or untaken branches.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "stillgraph(providers=None, **options): check ONNX files; the options are those of stillgraph.verify",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """From options and markers alone, never from the hardware, so that all xdist workers collect the same."""
    if "stillgraph_provider" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stillgraph")
        providers = (
            (marker and marker.kwargs.get("providers")) or metafunc.config.getoption("stillgraph_provider") or ["cpu"]
        )
        metafunc.parametrize(
            "stillgraph_provider",
            [providers] if isinstance(providers, str) else list(dict.fromkeys(providers)),
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "stillgraph_provider" in getattr(item, "fixturenames", ()):
            item.add_marker("stillgraph")


@pytest.fixture
def assert_equivalent(request: pytest.FixtureRequest, stillgraph_provider: str) -> Callable[..., Any]:
    """`stillgraph.testing.assert_equivalent`, once for each provider, with the marker's options."""
    from stillgraph import testing

    options: dict[str, Any] = {
        name: request.config.getoption(f"stillgraph_{name}") for name in ("strict", "require_coverage")
    }
    for marker in reversed(list(request.node.iter_markers("stillgraph"))):
        options |= marker.kwargs
    options["providers"] = [stillgraph_provider]
    return functools.partial(testing.assert_equivalent, **options)
