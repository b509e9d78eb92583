import importlib.metadata

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize("name", ["lightning", "pytorch-lightning"])
def test_the_compromised_releases_of_lightning_are_excluded(name):
    required = map(Requirement, importlib.metadata.requires("lightning-rtx"))
    (found,) = (each for each in required if each.name == name)
    allowed = found.specifier.filter(f"2.6.{patch}" for patch in range(5))
    assert list(allowed) == ["2.6.0", "2.6.1", "2.6.4"]
