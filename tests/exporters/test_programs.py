import pytest
from support.fuzz import rows, run

FOUND_FAULTS = [48, 125, 222, 1114, 1677]  # seeds of `rows` that once failed


@pytest.mark.parametrize("seed", FOUND_FAULTS)
def test_a_program_of_rows_is_exact(seed, path):
    assert set(run.outcomes(rows, seed, path, {})) <= {"exact", "raises"}, rows.source(seed)


@pytest.mark.parametrize("seed", [*range(60), *range(run.FIRST_SUM, run.FIRST_SUM + 10)])
def test_a_random_program_is_exact(seed, path):
    family, options = run.family_of(seed), run.options_for(seed) | {"capacity": None}
    assert set(run.outcomes(family, seed, path, options)) <= {"exact", "raises"}, family.source(seed)
