"""Runs one piece of user code under each front end in which the user writes the step.

A script takes a `Run`, a batch and its index. With a config of None, the stock classes run it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lightning_rtx as rtx
from lightning_rtx._compat.distributed import can_count_uses
from tests.harness import accelerator_for, fabric_for, make_trainer
from tests.harness.frameworks import stock_ddp

GLOBAL_BATCH = 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
    )


def samples(count=48):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs[:, :2] * 3 + 1)


def loss_of(model, batch):
    return (model(batch[0]).float() - batch[1]).square().mean()


def sgd(net):
    return [torch.optim.SGD(net.parameters(), 0.05, momentum=0.5)]


def loader_of(config):
    """On two ranks, each step holds the same samples with elasticity and without."""
    data, size = samples(), GLOBAL_BATCH // dist.get_world_size()
    if config and "elasticity" in config:
        return DataLoader(data, size)
    return DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False))


@dataclass
class Run:
    """What a script works with. `backward` takes `num_items` unless the classes are stock."""

    net: nn.Module
    model: Callable
    optimizers: list
    backward: Callable
    step: Callable = lambda optimizer: optimizer.step()
    scaler: rtx.LossScaler | None = None

    @property
    def optimizer(self):
        return self.optimizers[0]


def trainer(script, config, make=network, optimize=sgd, *, device="cpu", **ddp):
    class Manual(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = make(), False

        def training_step(self, batch, index):
            optimizers = self.trainer.strategy._lightning_optimizers
            self.run = Run(self.net, self.net, optimizers, self.manual_backward)
            self.run.scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            script(self.run, batch, index)

        def configure_optimizers(self):
            return optimize(self.net)

    stock = L.pytorch.strategies.DDPStrategy
    strategy = stock_ddp(stock, **ddp) if config is None else rtx.RTXStrategy(config, **ddp)
    fitter = make_trainer(device, strategy=strategy, use_distributed_sampler=True)
    fitter.fit(module := Manual(), loader_of(config))
    return module.run


def fabric(script, config, make=network, optimize=sgd, *, device="cpu", **ddp):
    stock = L.fabric.strategies.DDPStrategy
    strategy = stock_ddp(stock, **ddp) if config is None else rtx.fabric.RTXStrategy(config, **ddp)
    with fabric_for(strategy, device) as launched:
        model, *optimizers = launched.setup(net := make(), *optimize(net))
        run = Run(net, model, optimizers, launched.backward)
        run.scaler = getattr(strategy.precision, "scaler", None)
        for index, batch in enumerate(launched.setup_dataloaders(loader_of(config))):
            script(run, batch, index)
    return run


def accelerate(script, config, make=network, optimize=sgd, *, device="cpu", **ddp):
    handlers = [DistributedDataParallelKwargs(**ddp)]
    with accelerator_for(config, device, kwargs_handlers=handlers) as accelerator:
        loader = DataLoader(samples(), GLOBAL_BATCH // accelerator.num_processes)
        model, loader, *optimizers = accelerator.prepare(net := make(), loader, *optimize(net))
        run = Run(net, model, optimizers, accelerator.backward, scaler=accelerator.scaler)
        for index, batch in enumerate(loader):
            script(run, batch, index)
    return run


def plain_ddp(script, config, make=network, optimize=sgd, *, device="cpu", **ddp):
    has_views = bool(config) and can_count_uses()
    model = DistributedDataParallel(
        net := make().to(device), gradient_as_bucket_view=has_views, **ddp
    )
    run = Run(net, model, optimize(net), torch.Tensor.backward)
    with rtx.Ring(compression="none") as ring:
        if config is not None:
            ring.attach(model)
            scaler = run.scaler = rtx.LossScaler(ring=ring, **config.get("amp", {"enable": False}))
            run.backward = lambda loss, num_items=None, **how: scaler.scale(
                loss, num_items
            ).backward(**how)
            run.step = scaler.step
        for index, batch in enumerate(loader_of(None)):
            script(run, [each.to(device) for each in batch], index)
            if run.scaler:
                run.scaler.update()
    return run


FRONT_ENDS = [trainer, fabric, accelerate, plain_ddp]
