"""A model that notes which samples each step saw, on a dataset that no batch divides."""

from collections import defaultdict
from functools import partial

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness import Job, one_process
from tests.trainer.kit import EXACT, WIDTH, Regressor, make_trainer

LENGTH, BATCH, STEPS = 37, 12, 4  # the last step has one sample
DATA = TensorDataset(torch.arange(LENGTH), noise(0, LENGTH, WIDTH))
VALIDATION = DataLoader([DATA[0]] * 4, 4)
SGD = partial(torch.optim.SGD, lr=0.5, momentum=0.9)


class Noting(Regressor):
    def __init__(self):
        super().__init__()
        self.seen, self.validated = defaultdict(set), []

    def training_step(self, batch):
        self.seen[self.global_step].update(batch[0].tolist())
        return self.loss(batch[1])

    def validation_step(self, batch):
        self.validated.append(self.global_step)
        self.log("loss", self.loss(batch[1]), batch_size=1)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters())
        scheduler = declining(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def declining(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))


def trained_on(steps):
    """What one process makes of `Noting`, given each step's sample indices."""
    job = Job(
        Regressor,
        lambda net, rows, *_: net.loss(rows),
        SGD,
        scheduler=lambda optimizer, _: declining(optimizer, len(steps)),
    )
    return one_process(job, steps=[DATA[sorted(indices)][1] for indices in steps])


def shuffled(epochs, batch=BATCH):
    orders = [torch.randperm(LENGTH, generator=torch.Generator().manual_seed(e)) for e in epochs]
    return [set(part.tolist()) for order in orders for part in order.split(batch)]


class Crash(Exception):
    pass


class CrashAt(L.Callback):
    """Saves in the hook's nth call, and ends the run."""

    def __init__(self, hook, calls, path):
        def count(trainer, *_):
            self.calls += 1
            if self.calls == calls:
                trainer.save_checkpoint(path)
                raise Crash

        self.calls = 0
        setattr(self, hook, count)


def train(device="cpu", module=None, loader=None, fields=None, callbacks=(), fit=None, **kwargs):
    module = module or Noting()
    callback = rtx.ElasticityCallback(**{"global_batch_size": BATCH} | (fields or {}))
    defaults = {
        "max_epochs": 3,
        "use_distributed_sampler": True,
        "strategy": rtx.RTXStrategy(EXACT),
    }
    trainer = make_trainer(device, callbacks=[callback, *callbacks], **defaults | kwargs)
    try:
        trainer.fit(
            module, DataLoader(DATA, 4, shuffle=True) if loader is None else loader, **fit or {}
        )
    except Crash:
        assert any(isinstance(callback, CrashAt) for callback in callbacks)
    return module, trainer, callback.plan
