"""Accelerate and transformers, on ranks that the real `accelerate launch` starts."""

import pytest

from tests.front_ends.launched import ON_ONE, ON_TWO
from tests.package.scripts import ROOT, accelerate_launch, run_python


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    program = "-m", "tests.front_ends.launched", folder
    accelerate_launch(*program, folder=folder, PYTHONPATH=str(ROOT))
    run_python(*program, folder=folder, PYTHONPATH=str(ROOT))
    return folder


@pytest.mark.parametrize("name", ON_TWO)
def test_check(results, name):
    for rank in [0, 1, "alone"][: 2 + (name in ON_ONE)]:
        failure = (results / f"{name}.{rank}").read_text()
        assert not failure, failure
