"""A steady step runs no line of the package for each tensor, and calls no function for each."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.harness import Job, loops
from tests.harness.models import Net

PACKAGE = str(Path(rtx.__file__).parent)


class Adapted(nn.Module):
    """A trained matrix and vector beside a small and a large frozen weight, and a buffer."""

    def __init__(self):
        super().__init__()
        self.adapter, self.base = nn.Linear(32, 32), nn.Linear(257, 256).requires_grad_(False)
        self.register_buffer("scale", torch.ones(32))


class Wide(Net):
    def __init__(self, count):
        super().__init__()
        self.parts = nn.ModuleList(Adapted() for _ in range(count))

    def forward(self, *args):
        unused = sum(p.sum() for p in self.parts.parameters() if p.requires_grad)
        for _ in range(30):  # so that a walk from the loss finds a weight of the net first
            unused = unused * 0
        return unused + super().forward(*args)


class WholeJob(Job):
    """Its optimizer also gets the frozen parameters."""

    def optimize(self, net, scheduler_steps=1):
        return self.optimizer(net.parameters()), None


def lines_of_a_step(run, kind, count, config, device):
    lines, steps = Counter(), []

    def trace(frame, event, _):
        code = (frame.f_back if event == "call" else frame).f_code
        if code.co_filename.startswith(PACKAGE):
            lines[code.co_filename.removeprefix(PACKAGE), code.co_name] += 1
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def watch(*_):
        steps.append(None)
        sys.settrace(trace if len(steps) == 4 else None)

    job = kind(
        lambda: Wide(count), steps=range(5), clip=1.0, watch=watch, ddp={"bucket_cap_mb": 25}
    )
    run(job, config, device)
    return lines


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", [loops.trainer, loops.fabric, loops.accelerate])
@pytest.mark.parametrize("config", [{}, {"ring": {"compression": "int2"}}], ids=["int8", "int2"])
@pytest.mark.parametrize("kind", [Job, WholeJob])
def test_twenty_more_layers_add_no_lines(run, kind, config):
    few, many = (lines_of_a_step(run, kind, count, config, "cpu") for count in (2, 22))
    assert sum(few.values()) > 500
    grown = {place: count for place, count in (many - few).items() if count >= 20}
    if run is loops.accelerate:  # which clips the generator `model.parameters()`, as scripts do
        del grown["/_step/gradients.py", "distinct"]
    assert not grown, grown
