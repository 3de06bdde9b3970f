import pytest

TESTS = """
import pytest, torch, stillgraph

@pytest.fixture
def file(tmp_path):
    stillgraph.export(torch.sin, (torch.ones(3),), tmp_path / "sin.onnx")
    return tmp_path / "sin.onnx"

def test_right(assert_equivalent, file):
    assert_equivalent(torch.sin, file, [torch.rand(3)])

def test_wrong(assert_equivalent, file):
    assert_equivalent(torch.cos, file, [torch.rand(3)])

@pytest.mark.stillgraph(tolerance=0.5, providers=["cpu"])
def test_lenient(assert_equivalent, file):
    assert_equivalent(lambda x: x.sin() * 1.1, file, [torch.rand(3)])

def test_unrelated():
    assert False
"""


@pytest.mark.slow
def test_marker_and_fixture_under_xdist(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("-n", "2", "-m", "stillgraph", "--strict-markers")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*FAIL: sample 0 on cpu*"])


def test_providers_come_from_the_command_line(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_inprocess(
        "--collect-only", "-q", "--stillgraph-provider=cpu", "--stillgraph-provider=webgpu"
    )
    result.stdout.fnmatch_lines(["*test_right[[]cpu]", "*test_right[[]webgpu]", "*test_lenient[[]cpu]"])
    result.stdout.no_fnmatch_line("*test_lenient[[]webgpu]")
