"""What the tests must do differently in the oldest environment."""

import lightning as L
import pytest
from packaging.version import Version

_IS_RECENT = Version(L.__version__) >= Version("2.6")

WEIGHTS_ONLY = {"weights_only": True} if _IS_RECENT else {}
"""For `fit` and `load`."""
needs_weight_averaging = pytest.mark.skipif(not _IS_RECENT, reason="needs Lightning 2.6")
