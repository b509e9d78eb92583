"""Train on one card and on several with the same global batches, and compare the losses."""

import logging
import random
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_rtx._config import ConfigSource, RTXConfig, resolve_config
from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx._lightning.public import RTXStrategy
from lightning_rtx.testing._cards import trainer_shape
from lightning_rtx.testing._report import ParityReport
from lightning_rtx.testing._spawn import DEFAULT_TIMEOUT, spawn

_DECIDED_HERE = ("strategy", "devices", "num_nodes", "max_steps", "use_distributed_sampler")
_QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
}


@dataclass(frozen=True)
class _Trial:
    make_module: Callable[[], pl.LightningModule]
    dataset: Dataset[Any]
    batches: list[list[int]]
    """The sample indices of each step."""
    config: RTXConfig
    find_unused_parameters: bool
    trainer_kwargs: dict[str, Any]


def compare_losses(
    make_module: Callable[[], pl.LightningModule],
    dataset: Dataset[Any],
    *,
    global_batch_size: int,
    steps: int,
    world_size: int = 2,
    delta: float = 1e-3,
    config: ConfigSource = None,
    find_unused_parameters: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **trainer_kwargs: Any,
) -> ParityReport:
    """Train `make_module()` for `steps` on one rank and on `world_size`, from the same seed.

    Step k takes the dataset's next `global_batch_size` samples, in order, and wraps around at its
    end. `make_module` and `dataset` must be picklable. `timeout` is in seconds, for each run.
    """
    trainer_kwargs = {"accelerator": "cpu", **_QUIET, **trainer_kwargs, "max_epochs": 1}
    accumulation = trainer_kwargs.get("accumulate_grad_batches", 1)
    _check(global_batch_size, steps, world_size, accumulation, delta, trainer_kwargs)
    if isinstance(make_module, torch.nn.Module) or not callable(make_module):
        raise ConfigError(
            f"make_module is a {type(make_module).__name__}. Give a class or a function that makes "
            "a new LightningModule, so that each run starts afresh."
        )
    if isinstance(dataset, IterableDataset | DataLoader) or not len(dataset):  # type: ignore[arg-type]
        raise ConfigError("dataset must be a map-style dataset with at least one sample.")
    order = torch.arange(steps * global_batch_size) % len(dataset)  # type: ignore[arg-type]
    batches = order.view(steps, global_batch_size).tolist()
    trial = _Trial(
        make_module,
        dataset,
        batches,
        resolve_config(config),
        find_unused_parameters,
        trainer_kwargs,
    )
    backend = "gloo" if trainer_kwargs["accelerator"] == "cpu" else "nccl"
    single, multi = (
        _step_means(spawn(_train, size, trial, timeout=timeout, backend=backend), steps)
        for size in (1, world_size)
    )
    return ParityReport(single, multi, world_size, delta)


def assert_loss_parity(
    make_module: Callable[[], pl.LightningModule], dataset: Dataset[Any], **arguments: Any
) -> ParityReport:
    """As `compare_losses`, but raise `AssertionError`, with the report, if a step diverges."""
    report = compare_losses(make_module, dataset, **arguments)
    if report.first_divergent_step is not None:
        raise AssertionError(report)
    return report


def _check(
    batch: int, steps: int, ranks: int, accumulation: int, delta: float, trainer: dict[str, Any]
) -> None:
    counts = {
        "global_batch_size": batch,
        "steps": steps,
        "world_size": ranks,
        "accumulate_grad_batches": accumulation,
    }
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name}={count!r} is not allowed: give a positive integer.")
    if not delta >= 0:
        raise ConfigError(f"delta={delta!r} is not allowed: give a number of at least 0.")
    if batch % (ranks * accumulation):
        raise ConfigError(
            f"global_batch_size={batch} cannot be split evenly over {ranks} ranks with "
            f"accumulation {accumulation}. Give a multiple of {ranks * accumulation}."
        )
    for name in _DECIDED_HERE:
        if name in trainer:
            raise ConfigError(
                f"The comparison sets the Trainer's {name} itself. Use its own arguments."
            )


_Record = tuple[int, float, float]
"""A micro-batch's step, loss and weight."""


class _Recorder(pl.Callback):
    def __init__(self) -> None:
        self.records: list[_Record] = []

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss")
        if loss is None:
            raise ConfigError("training_step must return its loss, for the losses to be compared.")
        # Lightning has divided the loss by the accumulation.
        accumulation = trainer.accumulate_grad_batches
        weight = outputs.get("num_items")
        weight = 1.0 if weight is None else float(weight)
        self.records.append((index // accumulation, float(loss) * accumulation, weight))


def _train(rank: int, trial: _Trial) -> list[_Record]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)
    size, kwargs = dist.get_world_size(), trial.trainer_kwargs
    accumulation = kwargs.get("accumulate_grad_batches", 1)
    parts = torch.tensor(trial.batches).view(len(trial.batches) * accumulation, size, -1)
    loader = DataLoader(trial.dataset, batch_sampler=parts[:, rank].tolist())

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    module = trial.make_module()
    recorder = _Recorder()
    callbacks = kwargs.pop("callbacks", None) or []
    trainer = pl.Trainer(
        strategy=RTXStrategy(trial.config, find_unused_parameters=trial.find_unused_parameters),
        use_distributed_sampler=False,
        callbacks=[*(callbacks if isinstance(callbacks, list) else [callbacks]), recorder],
        **trainer_shape() | kwargs,
    )
    trainer.fit(module, loader)
    return recorder.records


def _step_means(ranks: list[list[_Record]], steps: int) -> list[float]:
    totals: dict[int, float] = defaultdict(float)
    weights: dict[int, float] = defaultdict(float)
    for step, loss, weight in (record for records in ranks for record in records):
        totals[step] += loss * weight
        weights[step] += weight
    if len(weights) != steps:
        raise RTXError(
            f"The run on {len(ranks)} rank(s) ended after {len(weights)} of {steps} steps. Remove "
            "the callback or the Trainer limit that stopped it."
        )
    return [totals[step] / weights[step] if weights[step] else 0.0 for step in range(steps)]
