import pytest
from support import programs

FOUND_FAULTS = [48, 125, 222, 1114, 1677]  # seeds that once failed


@pytest.mark.parametrize("seed", [*range(40), *FOUND_FAULTS])
def test_a_random_program_is_exact(seed, path):
    assert set(programs.outcomes(seed, path)) <= {"exact", "raises"}, programs.source(seed)
