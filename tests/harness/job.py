"""What a loop is asked to train, and what it gives back."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from torch import nn

import lightning_rtx as rtx
from tests.compare import gathered
from tests.harness import models


@dataclass
class Job:
    """A training run, in no front end's terms.

    By default each rank runs `micro_batch(index, rank)` for the `steps`, so a test decides what
    each rank sees. With a `dataset`, the front end deals out the samples, as it does for a user.
    """

    make: Callable = models.Net
    loss: Callable = models.plain_loss
    """Takes the model, a micro-batch, its index and the rank. With a `dataset` the index is None.
    Gives a loss, None, or a loss and its `num_items`."""
    optimizer: Callable = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)  # noqa: RUF009
    steps: range = range(4)
    micro_batch: Callable = models.random_tokens
    accumulation: int = 1
    clip: float | None = None
    scheduler: Callable | None = None
    """Takes the optimizer, and how often the front end steps a scheduler in one step."""
    watch: Callable = lambda net, optimizer: None
    """Called after each optimizer step, before the gradients are cleared."""
    ddp: dict = field(default_factory=dict)
    """Arguments of `DistributedDataParallel`."""

    dataset: Sequence | None = None
    batch_size: int = 4
    epochs: int = 1
    stop_after: int | None = None
    """The run ends after so many steps, in the middle of its epochs."""

    resume: Path | None = None
    """The `checkpoint` of an earlier result of the same loop."""
    folder: Path | None = None
    """Where the checkpoint goes. By default, a new folder that lasts as long as the ranks."""

    def build(self, rank):
        # The first rank's weights must win, and a checkpoint's must win over those.
        torch.manual_seed(rank + (100 if self.resume else 0))
        return self.make()

    def optimize(self, net, scheduler_steps=1):
        """An optimizer of the model's trained parameters, and its scheduler or None."""
        optimizer = self.optimizer([p for p in net.parameters() if p.requires_grad])
        return optimizer, self.scheduler and self.scheduler(optimizer, scheduler_steps)

    def batches(self, rank):
        """A rank's micro-batches, each with its index."""
        indices = range(self.steps.start * self.accumulation, self.steps.stop * self.accumulation)
        return [(self.micro_batch(index, rank), index) for index in indices]

    def weighed(self, net, batch, rank):
        """The loss and the `num_items` of one of `batches`, or of a batch of the `dataset`."""
        inputs, index = batch if self.dataset is None else (batch, None)
        inputs = move_data_to_device(inputs, next(net.parameters()).device)
        found = self.loss(net, inputs, index, rank)
        return found if isinstance(found, tuple) else (found, None)


@dataclass
class Result:
    """A finished run. `config`, `ring` and `scaler` are None after a run of the stock classes."""

    net: nn.Module
    weights: dict
    """As the checkpoint holds them."""
    optimizer_state: dict
    checkpoint: Path
    config: rtx.RTXConfig | None = None
    ring: rtx.Ring | None = None
    scaler: rtx.LossScaler | None = None


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


_folders = []


def shared_folder():
    """A new folder, the same on all ranks. They call this together."""
    if own_rank() == 0:
        _folders.append(tempfile.TemporaryDirectory())
    name = _folders[-1].name if _folders else None
    return Path(gathered(name)[0] if dist.is_initialized() else name)
