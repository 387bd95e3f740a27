import pytest

from conformance import tensor_programs


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_matches_eager(seed):
    stats = tensor_programs.check(tensor_programs.generate(seed), dynamic=seed % 10 == 9)
    assert (stats.graphs, stats.breaks) == (1, 0)
