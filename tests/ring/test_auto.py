"""`compression: auto` sends few gradients exact, and many in int8."""

from unittest import mock

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._config import sections
from tests import LEAST_COMPRESSED_BYTES
from tests.compare import bits, error, noise, true_mean
from tests.harness import fabric_for, sharded

ROWS = {"none": 511, "int8": 512}
"""Rows of 256 floats, just under 512 KiB and just that."""
each_size = pytest.mark.parametrize("expected", ROWS)


def real_limit():
    return mock.patch.object(sections, "_LEAST_COMPRESSED_BYTES", LEAST_COMPRESSED_BYTES)


class Halves(nn.Module):
    """Neither trained weight reaches the limit by itself, and the frozen one does not count."""

    def __init__(self, rows):
        super().__init__()
        self.trained = nn.ParameterList(torch.zeros(each, 256) for each in (256, rows - 256))
        self.frozen = nn.Parameter(torch.zeros(1024, 256), requires_grad=False)

    def forward(self, rank):
        return sum((w * noise(rank, *w.shape).to(w.device)).sum() for w in self.trained)


@pytest.mark.ranks(2)
@each_size
def test_all_reduce_goes_by_all_tensors_of_the_call(rank, expected):
    tensors = [noise(rank, rows, 256) for rows in (256, ROWS[expected] - 256)]
    with real_limit(), rtx.Ring() as ring:
        ring.all_reduce(tensors)
    found = error(tensors[0], true_mean(lambda r: noise(r, 256, 256)))
    assert found < 1e-7 if expected == "none" else 0.003 < found < 0.02


@pytest.mark.ranks(2)
@each_size
@pytest.mark.filterwarnings("ignore:A run of .* is too short")
@pytest.mark.parametrize(
    "config",
    [{}, sharded(2), sharded(3), {"local_steps": {"enable": True, "every": 1}}],
    ids=["DDP", "stage 2", "stage 3", "local steps"],
)
def test_a_model_goes_by_all_of_its_gradients(rank, device, expected, config):
    def train(ring):
        with fabric_for(rtx.fabric.RTXStrategy(config | {"ring": ring}), device) as fabric:
            module = Halves(ROWS[expected])
            model, optimizer = fabric.setup(module, torch.optim.SGD(module.trained, 1.0))
            for _ in range(2):
                fabric.backward(model(rank))
                optimizer.step()
            line = fabric.strategy._session.start_line()
        return bits(module.trained), line

    with real_limit():
        found = train({})
    assert found == train({"compression": expected})
    assert found[0] != train({"compression": "int8" if expected == "none" else "none"})[0]
