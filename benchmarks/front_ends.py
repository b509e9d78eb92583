"""The same step under each front end, beside the Trainer's."""

import itertools
import os
from functools import partial

import lightning as L
import torch

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show, take_turns
from lightning_rtx.accelerate import RTXAccelerator
from lightning_rtx.testing._cards import trainer_shape


class Model(workload.Transformer):
    def forward(self, batch):
        return self.loss(batch)


def loop(model, optimizer, loader, backward):
    batches = itertools.cycle(loader)

    def step():
        backward(model(next(batches)))
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(workload.WARM_UP):
        step()
    return step


def run(options):
    os.environ["WORLD_SIZE"] = str(options.ranks)  # which a Trainer removes when it ends
    accelerator, model = RTXAccelerator({}, cpu=options.device == "cpu"), Model()
    prepared = accelerator.prepare(model, model.configure_optimizers(), workload.loader())
    fabric = L.Fabric(
        strategy=rtx.fabric.RTXStrategy({}), accelerator=options.device, **trainer_shape()
    )
    fabric.launch()
    model = Model()
    wrapped = fabric.setup(torch.nn.Sequential(model), model.configure_optimizers())
    training = workload.Training(partial(rtx.RTXStrategy, {}), options)
    contenders = {
        "Trainer": training,
        "Accelerate": loop(*prepared, accelerator.backward),
        "Fabric": loop(*wrapped, fabric.setup_dataloaders(workload.loader()), fabric.backward),
    }
    times = take_turns(contenders, options)
    training.finish()
    show(
        "The step under each front end",
        ["", "ms", "time over the Trainer's"],
        [(name, t * 1e3, t / times.get("Trainer", torch.nan)) for name, t in times.items()],
    )
