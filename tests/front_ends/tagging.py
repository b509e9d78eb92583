"""A job whose samples each front end deals out itself: it tags the tokens of short texts."""

import math
from functools import partial

import torch
from torch import nn

from tests.compare import noise
from tests.harness import EXACT, Job

TOKENS, WIDTH, CLASSES = 20, 40, 32
ELASTIC = {**EXACT, "elasticity": {"enabled": True, "global_batch_size": 12}}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
        self.calls = 0

    def forward(self, inputs, overflow_at):
        logits = self.net(inputs).float()
        if self.calls == overflow_at:
            logits.register_hook(lambda gradient: gradient * math.inf)
        self.calls += 1
        return logits


def tagging(length=32, *, counts_tokens=False, overflow_at=None, **fields):
    """`overflow_at` is the backward in which a gradient overflows on rank 1."""

    def sample(index):
        labels = torch.arange(index, index + TOKENS) % CLASSES
        if counts_tokens:
            labels[1 + index**2 % TOKENS :] = -100
        return {"inputs": noise(index, TOKENS, WIDTH), "labels": labels}

    def loss(net, batch, _, rank):
        logits, labels = net(batch["inputs"], overflow_at if rank == 1 else None), batch["labels"]
        mean = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return (mean, (labels != -100).sum()) if counts_tokens else mean

    def cosine(optimizer, times):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20 * times)

    usual = {"optimizer": partial(torch.optim.SGD, lr=1.0, momentum=0.5), "epochs": 2}
    dataset = [sample(index) for index in range(length)]
    return Job(Tagger, loss, scheduler=cosine, dataset=dataset, **usual | fields)


def elastic(counts_tokens, **fields):
    """Under `ELASTIC` it has four steps an epoch, of which the last has one sample."""
    return tagging(37, counts_tokens=counts_tokens, **{"epochs": 3} | fields)
