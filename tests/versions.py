"""What the tests must do differently in the oldest environment."""

import re

import lightning as L
import pytest
from packaging.version import Version

_IS_RECENT = Version(L.__version__) >= Version("2.6")

WEIGHTS_ONLY = {"weights_only": True} if _IS_RECENT else {}
"""For `fit` and `load`."""
needs_weight_averaging = pytest.mark.skipif(not _IS_RECENT, reason="needs Lightning 2.6")

_NEED_TORCH_2_10 = {}
"""These tests have cases with fp32 masters, which older versions of torch cannot have."""


def is_expected_refusal(node_id, error):
    name = node_id.rpartition("::")[2].partition("[")[0]
    is_refused = re.search(r"amp.level=.* needs torch 2.10 or later, and this is", str(error))
    return bool(is_refused) and name in _NEED_TORCH_2_10
