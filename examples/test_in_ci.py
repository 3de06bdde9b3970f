"""Run with `pytest examples/test_in_ci.py`, and add `--stillgraph-provider gpu` where there is one."""

import pytest
from blobs import BlobDetector, photos

import stillgraph


@pytest.mark.stillgraph(require_coverage=True)
def test_the_file_equals_the_model(assert_equivalent, tmp_path):
    path = tmp_path / "blobs.onnx"  # in your project, the file that you ship
    stillgraph.export(BlobDetector(), (photos()[0],), path, verify=False)
    assert_equivalent(BlobDetector(), path, photos())
