"""Compiled kernels are tried before they touch a gradient."""

from unittest import mock

import pytest
import torch

from lightning_rtx._comm import codecs
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.reference import TorchKernels
from lightning_rtx._comm.codecs.wire import Op

CPU = torch.device("cpu")


class Faulty(TorchKernels):
    """It does nothing in one pass over one dtype."""

    name = "faulty"

    def __init__(self, op, dtype):
        self.fault = op, dtype

    def bind(self, message, dtype, device):
        kernel = super().bind(message, dtype, device)
        return lambda op, *args: None if (op, dtype) == self.fault else kernel(op, *args)


@pytest.mark.parametrize("op", Op)
def test_kernels_with_one_wrong_variant_give_way_to_torchs_with_a_warning(op):
    choose = codecs.kernels_for.__wrapped__
    with mock.patch.object(codecs, "_load", return_value=Faulty(op, torch.bfloat16)):
        assert choose(CPU, INT8, torch.float32).name == "faulty"
        with pytest.warns(UserWarning, match=f"{op.name.lower()} gives wrong int8 values"):
            assert choose(CPU, INT8, torch.bfloat16).name == "torch"
