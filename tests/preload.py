"""What every rank of the tests needs, imported once for all of them."""

import gc

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (an optimizer's first step imports it)

import lightning_rtx.testing  # noqa: F401

gc.freeze()
