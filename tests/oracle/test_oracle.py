import pytest

from tests.oracle.compare import compare


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_script_does_what_it_does_under_stock(seed, tmp_path):
    compare(seed, tmp_path)
