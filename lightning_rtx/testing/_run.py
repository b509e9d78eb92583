"""Train one rank of a comparison, and record what could explain a difference."""

import logging
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_rtx._comm.tensors import as_real
from lightning_rtx._compat.modules import is_batch_norm
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx._frontends.trainer import RTXStrategy
from lightning_rtx._step.gradients import full_tensor
from lightning_rtx.testing._cards import trainer_shape

_SKETCH = 64


@dataclass(frozen=True)
class Trial:
    """What both runs of a comparison train: the model, the global batches and the settings."""

    make_module: Callable[[], pl.LightningModule]
    dataset: Dataset[Any]
    batches: list[list[int]]
    """The sample indices of each step."""
    config: RTXConfig
    find_unused_parameters: bool
    trainer_kwargs: dict[str, Any]

    def shares(self, world_size: int) -> Tensor:
        """Give the sample indices by step, micro-batch and rank."""
        accumulation = self.trainer_kwargs.get("accumulate_grad_batches", 1)
        return torch.tensor(self.batches).view(len(self.batches), accumulation, world_size, -1)


@dataclass
class Run:
    """What one rank recorded while it trained. `merged` fills in the losses of all ranks."""

    micro_batches: list[tuple[int, float, float]] = field(default_factory=list)
    """The step, the loss and the weight of each micro-batch."""
    is_half: bool = False
    losses: list[float] = field(default_factory=list)
    rates: dict[int, list[float]] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    start: dict[str, Tensor] = field(default_factory=dict)
    """A sketch of each weight before the first step."""
    batch_means: dict[str, Tensor] = field(default_factory=dict)
    """The mean of the first batch that each unsynchronised BatchNorm layer saw."""
    gradients: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """A sketch of each gradient, by step and parameter. Only `_GradientRecorder` fills it."""


def sketch(tensor: Tensor) -> Tensor:
    """Project a tensor onto a few sums with random signs.

    Two sketches are about as far apart as their tensors, and are small enough to send.
    """
    flat = as_real(full_tensor(tensor).to_dense()).flatten().double()
    signs = torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return nn.functional.pad(flat * signs, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH).sum(0)


def seed_all(seed: int) -> None:
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


class _Recorder(pl.Callback):
    """Fills a `Run` with the initial weights, and each step's losses, rates and skips."""

    def __init__(self) -> None:
        self.run = Run()
        self._skips = 0

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.run.is_half = "16" in trainer.precision_plugin.precision
        weights = module.state_dict().items()
        self.run.start = {
            name: sketch(value) for name, value in weights if isinstance(value, Tensor)
        }
        for name, layer in module.named_modules():
            if is_batch_norm(layer) and not isinstance(layer, nn.SyncBatchNorm):
                layer.register_forward_pre_hook(partial(self._note_mean, name))

    def _note_mean(self, name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if (layer.training or layer.running_mean is None) and name not in self.run.batch_means:
            values = inputs[0].detach().to("cpu", torch.float64)
            self.run.batch_means[name] = values.transpose(0, 1).flatten(1).mean(1)

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: Any, batch: Any, index: int
    ) -> None:
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        step = index // trainer.accumulate_grad_batches
        self.run.rates[step] = [float(group.get("lr") or 0) for group in groups]

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss")
        if loss is None:
            raise ConfigError("training_step must return its loss, for the losses to be compared.")
        # Lightning has divided the loss by the accumulation.
        accumulation = trainer.accumulate_grad_batches
        step, weight = index // accumulation, outputs.get("num_items")
        weight = 1.0 if weight is None else float(weight)
        self.run.micro_batches.append((step, float(loss) * accumulation, weight))
        before, self._skips = self._skips, trainer.precision_plugin.scaler.skipped_steps
        if self._skips > before:
            self.run.skipped.add(step)


class _GradientRecorder(_Recorder):
    """Also sketches every gradient, and stops the run after `last_step`."""

    def __init__(self, last_step: int) -> None:
        super().__init__()
        self._last_step = last_step

    def on_before_optimizer_step(self, trainer: Any, module: nn.Module, optimizer: Any) -> None:
        step = trainer.fit_loop.batch_idx // trainer.accumulate_grad_batches
        found = {n: sketch(p.grad) for n, p in module.named_parameters() if p.grad is not None}
        self.run.gradients[step] = found | self.run.gradients.get(step, {})
        trainer.should_stop |= step >= self._last_step


def fit(rank: int, trial: Trial, callback: pl.Callback) -> None:
    """Train a new model on this rank's share of the trial's batches."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"lightning\.")
    warnings.filterwarnings("ignore", "A run of .* is too short for local_steps")
    mine = trial.shares(dist.get_world_size())[:, :, rank].flatten(0, 1)
    loader = DataLoader(trial.dataset, batch_sampler=mine.tolist())
    seed_all(0)
    module, kwargs = trial.make_module(), dict(trial.trainer_kwargs)
    callbacks = kwargs.pop("callbacks", None) or []
    trainer = pl.Trainer(
        strategy=RTXStrategy(trial.config, find_unused_parameters=trial.find_unused_parameters),
        use_distributed_sampler=False,
        callbacks=[*(callbacks if isinstance(callbacks, list) else [callbacks]), callback],
        **trainer_shape() | kwargs,
    )
    trainer.fit(module, loader)


def record(rank: int, trial: Trial, gradients_until: int | None = None) -> Run:
    """Train and record. With `gradients_until`, also sketch gradients and end at that step."""
    recorder = _Recorder() if gradients_until is None else _GradientRecorder(gradients_until)
    fit(rank, trial, recorder)
    return recorder.run


def merged(ranks: Sequence[Run], steps: int) -> Run:
    """Give the first rank's record, with each step's loss as the weighted mean over all ranks."""
    totals, weights = [0.0] * steps, [0.0] * steps
    for step, loss, weight in (each for run in ranks for each in run.micro_batches):
        totals[step] += loss * weight
        weights[step] += weight
    done = len({step for step, *_ in ranks[0].micro_batches})
    if done != steps:
        raise RTXError(
            f"The run on {len(ranks)} rank(s) ended after {done} of {steps} steps. Remove "
            "the callback or the Trainer limit that stopped it."
        )
    ranks[0].losses = [t / w if w else 0.0 for t, w in zip(totals, weights, strict=True)]
    return ranks[0]
