import pytest

from stillgraph.rewrites.ir import graph


@pytest.fixture
def workspace():
    with graph.workspace():
        yield
