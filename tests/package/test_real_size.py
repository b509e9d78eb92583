"""Train 200 million parameters on spawned ranks, with each option, past every threshold of size.

The largest tensor has 64 MiB, so that it is staged, received and lent in pieces. The frozen base
is more than the rollback looks at, and fills several of the largest buckets.
"""

import functools
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from tests.compare import error, noise
from tests.harness import accelerator_for, exact, sharded, shared_folder

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2), pytest.mark.timeout(400)]
WIDTH, WORDS, BLOCKS, STEPS = 1024, 16400, 22, 2
O2 = {"enable": True, "dtype": "bf16", "level": "o2"}
ELASTIC = {"enabled": True, "global_batch_size": 8}
OPTIONS = {  # the config, and how far the weights' change may be from stock's
    "default": ({}, 0.05),
    "o2": (exact(amp=O2), 0.1),
    "stage 1": (sharded(1), 1e-3),
    "stage 2": (sharded(2, enable_overlap=True), 1e-3),
    "stage 3": (sharded(3, enable_overlap=True), 1e-3),
    "offload and recompute": (exact(offload={"enable": True}, recompute={"enable": True}), 1e-3),
    "offload.frozen": (exact(offload={"frozen": True}), 1e-3),
    "shares": (exact(elasticity=ELASTIC | {"shares": [3, 1], "recover_oom": True}), 1e-3),
    # Its outer step carries each change further than DDP would.
    "local steps": (exact(local_steps={"enable": True, "every": 2}), 1.0),
}


class Block(nn.Module):
    def __init__(self, has_adapters):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.requires_grad_(not has_adapters)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH))

    def forward(self, hidden):
        return hidden + 0.1 * (self.down(self.up(hidden).tanh()) + self.adapter(hidden))


def build(has_adapters):
    torch.manual_seed(0)
    head = nn.Linear(WIDTH, WORDS).requires_grad_(not has_adapters)
    return nn.Sequential(*(Block(has_adapters) for _ in range(BLOCKS)), head)


def sampled(weights):
    return torch.cat([weights[name].flatten()[::101].float() for name in sorted(weights)])


def train(config, has_adapters):
    """Give a sample of the change in the weights, from a save on the main process alone."""
    net, folder = build(has_adapters), shared_folder()
    start = sampled(net.state_dict())
    assert sum(parameter.numel() for parameter in net.parameters()) > 200e6
    with accelerator_for(config) as accelerator, tempfile.TemporaryDirectory(dir=folder) as saved:
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 10.0)
        loader = DataLoader(noise(0, 8 * STEPS, WIDTH), 6 if "shares" in str(config) else 4)
        model, optimizer, loader = accelerator.prepare(net, optimizer, loader)

        def step(batch):
            accelerator.backward(model(batch).float().square().mean())

        for batch in loader:
            step(batch) if config is None else accelerator.retry_on_oom(step, batch)
            optimizer.step()
            optimizer.zero_grad()
        change = None
        if accelerator.is_main_process:
            accelerator.save_state(saved)
            change = sampled(load_file(Path(saved, "model.safetensors"))) - start
        accelerator.gather(torch.zeros(1))
    return change


under_stock = functools.cache(functools.partial(train, None))


@pytest.mark.filterwarnings("ignore:A run of .* is too short")
@pytest.mark.filterwarnings("ignore:offload.frozen has nothing to act on")
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("has_adapters", [False, True], ids=["all weights", "LoRA"])
def test_a_model_of_real_size_trains_and_saves_as_under_stock(has_adapters, option):
    config, gap = OPTIONS[option]
    expected, found = under_stock(has_adapters), train(config, has_adapters)
    assert expected is None or error(found, expected) < gap
