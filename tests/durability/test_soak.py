import pytest

from tests.durability.faults import KINDS
from tests.durability.soak import soak


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_run_with_a_few_faults_ends_as_the_unbroken_run(seed, tmp_path):
    struck = soak(seed, tmp_path, faults=4)
    assert sum(struck[kind] for kind in KINDS) >= 2
