"""One rank's part in a run of the comparison, and what it notes on the way."""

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
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx._lightning.public import RTXStrategy
from lightning_rtx._step.gradients import whole
from lightning_rtx.testing._cards import trainer_shape

_SKETCH = 64


@dataclass(frozen=True)
class Trial:
    make_module: Callable[[], pl.LightningModule]
    dataset: Dataset[Any]
    batches: list[list[int]]
    """The sample indices of each step."""
    config: RTXConfig
    find_unused_parameters: bool
    trainer_kwargs: dict[str, Any]

    def shares(self, world_size: int) -> Tensor:
        """The sample indices by step, micro-batch and rank."""
        accumulation = self.trainer_kwargs.get("accumulate_grad_batches", 1)
        return torch.tensor(self.batches).view(len(self.batches), accumulation, world_size, -1)


@dataclass
class Run:
    """As one rank saw it. `merged` makes its losses those of all."""

    micro_batches: list[tuple[int, float, float]] = field(default_factory=list)
    """Each one's step, loss and weight."""
    is_half: bool = False
    losses: list[float] = field(default_factory=list)
    rates: dict[int, list[float]] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    start: dict[str, Tensor] = field(default_factory=dict)
    """A sketch of each weight before the first step."""
    batch_means: dict[str, Tensor] = field(default_factory=dict)
    """By which each unsynchronised BatchNorm layer first normalised."""
    gradients: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """Sketches, by step and parameter, if they were asked for."""


def sketch(tensor: Tensor) -> Tensor:
    """Sums with random signs. Two sketches are about as far apart as their tensors."""
    flat = as_real(whole(tensor).to_dense()).flatten().double()
    signs = torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return nn.functional.pad(flat * signs, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH).sum(0)


def seed_all(seed: int) -> None:
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


class _Recorder(pl.Callback):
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
            is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
            if is_batch_norm and not isinstance(layer, nn.SyncBatchNorm):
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
    def __init__(self, last_step: int) -> None:
        super().__init__()
        self._last_step = last_step

    def on_before_optimizer_step(self, trainer: Any, module: nn.Module, optimizer: Any) -> None:
        step = trainer.fit_loop.batch_idx // trainer.accumulate_grad_batches
        found = {n: sketch(p.grad) for n, p in module.named_parameters() if p.grad is not None}
        self.run.gradients[step] = found | self.run.gradients.get(step, {})
        trainer.should_stop |= step >= self._last_step


def fit(rank: int, trial: Trial, callback: pl.Callback) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"lightning\.")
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
    """With `gradients_until`, the run also sketches its gradients, and ends at that step."""
    recorder = _Recorder() if gradients_until is None else _GradientRecorder(gradients_until)
    fit(rank, trial, recorder)
    return recorder.run


def merged(ranks: Sequence[Run], steps: int) -> Run:
    """The first rank's, with each step's loss as the weighted mean over all."""
    totals, weights = [0.0] * steps, [0.0] * steps
    for step, loss, weight in (each for run in ranks for each in run.micro_batches):
        totals[step] += loss * weight
        weights[step] += weight
    if (done := len({step for step, *_ in ranks[0].micro_batches})) != steps:
        raise RTXError(
            f"The run on {len(ranks)} rank(s) ended after {done} of {steps} steps. Remove "
            "the callback or the Trainer limit that stopped it."
        )
    ranks[0].losses = [t / w if w else 0.0 for t, w in zip(totals, weights, strict=True)]
    return ranks[0]
