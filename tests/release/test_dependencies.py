import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize("name", ["lightning", "pytorch-lightning"])
def test_the_compromised_releases_of_lightning_are_excluded(name):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (found,) = (each for each in map(Requirement, project["dependencies"]) if each.name == name)
    allowed = found.specifier.filter(f"2.6.{patch}" for patch in range(5))
    assert list(allowed) == ["2.6.0", "2.6.1", "2.6.4"]
