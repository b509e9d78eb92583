"""A small `LightningModule`, for the tests of what only the Trainer does."""

import lightning as L
import torch
from torch import nn

from tests.compare import noise
from tests.harness import EXACT, assert_close, make_trainer
from tests.harness.frameworks import QUIET, as_loader

__all__ = [
    "EXACT",
    "QUIET",
    "WIDTH",
    "Regressor",
    "as_loader",
    "assert_close",
    "batches",
    "fit",
    "make_trainer",
]

WIDTH = 48


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, inputs):
        return (self(inputs).float() - inputs.flip(1).float()).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch))

    def test_step(self, batch):
        self.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.5)


def batches(rank, count=4, size=8):
    return [noise(100 * index + rank, size, WIDTH) for index in range(count)]


def fit(module, items, device="cpu", strategy=None, **kwargs):
    trainer = make_trainer(device, strategy, **kwargs)
    trainer.fit(module, as_loader(items))
    return trainer
