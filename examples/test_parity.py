"""Check that two cards train a model as one does. An ordinary pytest file:

pytest examples/test_parity.py
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_rtx.testing import assert_loss_parity, compare_losses

inputs = torch.randn(256, 32, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(inputs, inputs[:, :4].argmax(1))


class Classifier(L.LightningModule):
    norm = nn.LayerNorm

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), self.norm(64), nn.Tanh(), nn.Linear(64, 4))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class WithBatchNorm(Classifier):
    norm = nn.BatchNorm1d


def test_two_cards_follow_one():
    assert_loss_parity(Classifier, DATASET, global_batch_size=32, steps=20)


def test_the_report_says_why_they_do_not():
    report = compare_losses(WithBatchNorm, DATASET, global_batch_size=32, steps=20)
    print(report)
    assert [cause.code for cause in report.causes] == ["batchnorm"]
