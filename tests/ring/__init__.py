import pytest

ALGORITHMS = ("direct", "ring")
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
