"""Small models, and a Trainer that joins the test's ranks."""

import logging
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx.testing._cards import trainer_shape
from tests.compare import noise

WIDTH = 48
EXACT = {"ring": {"compression": "none"}}
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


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


def as_loader(items):
    return DataLoader(items, batch_size=None, collate_fn=lambda item: item)


def make_trainer(device="cpu", strategy=None, **kwargs):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*does not have many workers.*")
    defaults = {"max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    return L.Trainer(
        accelerator=device,
        strategy=strategy or rtx.RTXStrategy(EXACT),
        **trainer_shape() | defaults | kwargs,
    )


def fit(module, items, device="cpu", strategy=None, **kwargs):
    trainer = make_trainer(device, strategy, **kwargs)
    trainer.fit(module, as_loader(items))
    return trainer


def assert_close(module, expected, tolerance=1e-5):
    found, expected = (
        {name: value.cpu() for name, value in m.state_dict().items()} for m in (module, expected)
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
