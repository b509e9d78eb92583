"""Train on one card and on several with the same global batches, and explain any difference."""

import copy
import math
import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_rtx._config import ConfigSource, accumulation_for, resolve_config
from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx.testing import _causes
from lightning_rtx.testing._causes import Cause, Difference, probe
from lightning_rtx.testing._run import Run, Trial, merged, record
from lightning_rtx.testing._spawn import DEFAULT_TIMEOUT, RankPool, pack

_WIDTH = 100
_ACCUMULATION = "accumulate_grad_batches"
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
class ParityReport:
    """The losses of the two runs of `compare_losses`, and the reasons why they differ."""

    single: list[float]
    """Each step's loss on one card."""
    multi: list[float]
    """Each step's loss on several cards, as the ranks' weighted mean."""
    world_size: int
    delta: float
    causes: list[Cause] = field(default_factory=list)
    """The list is empty if the losses agree, or if no cause was found."""
    _difference: Difference | None = None

    @property
    def first_differing_parameter(self) -> str | None:
        """The first parameter whose gradient differs, if the losses diverge for no known cause."""
        return self._difference.parameter if self._difference else None

    @property
    def _gaps(self) -> list[float]:
        # A loss that is not finite agrees with nothing.
        gaps = (abs(one - many) for one, many in zip(self.single, self.multi, strict=True))
        return [math.inf if math.isnan(gap) else gap for gap in gaps]

    @property
    def max_delta(self) -> float:
        return max(self._gaps)

    @property
    def first_divergent_step(self) -> int | None:
        """The first step, counted from 0, at which the losses differ by more than `delta`."""
        return next((step for step, gap in enumerate(self._gaps) if gap > self.delta), None)

    def __str__(self) -> str:
        first = self.first_divergent_step
        verdict = "agree at every step" if first is None else f"first diverge at step {first}"
        lines = [
            f"The losses on 1 and {self.world_size} ranks {verdict}: the largest difference is "
            f"{self.max_delta:.3g}, and {self.delta:g} is allowed.",
            f"{'step':>6} {'single':>12} {'multi':>12} {'difference':>12}",
        ]
        start = max(0, (first or 0) - 3)
        rows = list(enumerate(zip(self.single, self.multi, self._gaps, strict=True)))
        for step, (one, many, gap) in rows[start : start + 12]:
            lines.append(f"{step:>6} {one:>12.6g} {many:>12.6g} {gap:>12.3g}")
        return "\n".join(lines + ([] if first is None else self._explanation()))

    def _explanation(self) -> list[str]:
        if self.causes:
            rows = [
                textwrap.fill(
                    text, _WIDTH, initial_indent=f"{label:<10}", subsequent_indent=" " * 10
                )
                for cause in self.causes
                for label, text in zip(("", "cause", "evidence", "fix"), ("", *cause), strict=True)
            ]
            return rows
        if found := self._difference:
            return [
                "",
                f"No known cause was found. The first gradient to differ is that of "
                f"'{found.parameter}', by {found.share:.2%} at step {found.step}.",
                "Look for code that reads the rank or the world size, or mixes a batch's samples.",
            ]
        return [
            "",
            "No known cause was found, and up to that step no parameter's gradient differs by more "
            "than rounding.",
            "Training may magnify rounding, or the loss may have a term without a gradient.",
        ]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw both curves and their difference in a matplotlib figure. With `path`, save it."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise RTXError("plot needs matplotlib: pip install matplotlib") from None
        figure = Figure(figsize=(7, 5), layout="constrained")
        curves, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        curves.plot(self.single, label="1 rank")
        curves.plot(self.multi, "--", label=f"{self.world_size} ranks")
        curves.set(ylabel="loss", title=", ".join(cause.code for cause in self.causes))
        curves.legend()
        gaps.plot(self._gaps, ".-", color="black")
        gaps.axhline(self.delta, color="red", linestyle=":", label="allowed")
        gaps.set_yscale("symlog", linthresh=self.delta / 100 or 1e-9)
        gaps.set(xlabel="step", ylabel="difference", ylim=(0, None))
        gaps.legend()
        if path is not None:
            figure.savefig(path)
        return figure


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
    If the losses diverge, up to five more runs look for the report's `causes`.
    """
    trainer_kwargs = {"accelerator": "cpu", **_QUIET, **trainer_kwargs, "max_epochs": 1}
    config = copy.copy(resolve_config(config))
    config.report.enable, config.report.path = False, None
    flag = trainer_kwargs.get(_ACCUMULATION, 1)
    accumulation = trainer_kwargs[_ACCUMULATION] = accumulation_for(
        flag, _ACCUMULATION, config.gradient_merge
    )
    _check_arguments(global_batch_size, steps, world_size, accumulation, delta, trainer_kwargs)
    if isinstance(make_module, torch.nn.Module) or not callable(make_module):
        raise ConfigError(
            f"make_module is a {type(make_module).__name__}. Give a class or a function that makes "
            "a new LightningModule, so that each run starts afresh."
        )
    if isinstance(dataset, IterableDataset | DataLoader) or not len(dataset):  # type: ignore[arg-type]
        raise ConfigError("dataset must be a map-style dataset with at least one sample.")
    order = torch.arange(steps * global_batch_size) % len(dataset)  # type: ignore[arg-type]
    batches = order.view(steps, global_batch_size).tolist()
    trial = Trial(
        make_module,
        dataset,
        batches,
        config,
        find_unused_parameters,
        trainer_kwargs,
    )
    backend = "gloo" if trainer_kwargs["accelerator"] == "cpu" else "nccl"
    pack(record, (trial,))  # what cannot be pickled is refused before any process starts
    cuda = backend == "nccl"
    with RankPool(1, backend, cuda=cuda) as one, RankPool(world_size, backend, cuda=cuda) as many:
        return _Comparison(one, many, trial, timeout).report(world_size, delta)


class _Comparison:
    """Runs a trial on one rank and on several, and then again to look for causes.

    The same processes do every run, since starting them takes longer than most runs.
    """

    def __init__(self, one: RankPool, many: RankPool, trial: Trial, timeout: float) -> None:
        self._one, self._many, self._trial, self._timeout = one, many, trial, timeout
        config = copy.copy(trial.config)
        config.local_steps.enable = False
        self._in_step = replace(trial, config=config)
        config = copy.copy(config)
        self._is_lossy = config.ring.enable and config.ring.compression != "none"
        config.ring.compression = "none"
        self._exact = replace(trial, config=config)

    def _call(self, pool: RankPool, function: Callable[..., Any], *args: Any) -> list[Any]:
        return pool.run(pack(function, args), self._timeout)

    def _run(self, pool: RankPool, trial: Trial) -> Run:
        return merged(self._call(pool, record, trial), len(trial.batches))

    def report(self, world_size: int, delta: float) -> ParityReport:
        single, multi = self._run(self._one, self._trial), self._run(self._many, self._trial)
        report = ParityReport(single.losses, multi.losses, world_size, delta)
        if (step := report.first_divergent_step) is None:
            return report
        causes, before, config = [], report, self._trial.config
        reruns = [
            (
                config.local_steps.enable,
                self._in_step,
                partial(_causes.local_steps, config.local_steps.every),
            ),
            (self._is_lossy, self._exact, partial(_causes.compression, config.ring.compression)),
        ]
        for applies, trial, describe in reruns:
            if not (applies and step):  # the first loss comes before any exchange
                continue
            multi = self._run(self._many, trial)
            after = replace(report, multi=multi.losses)
            gap, new_gap = before._gaps[step], after._gaps[step]
            if new_gap <= min(delta, gap / 2) or after.first_divergent_step is None:
                causes.append(describe(step, gap, new_gap))
            before, step = after, after.first_divergent_step
            if step is None:
                return replace(report, causes=causes)
        causes += _causes.recorded(single, multi, world_size, step)
        causes += self._call(self._one, probe, self._exact, world_size, step)[0]
        if causes:
            return replace(report, causes=causes)
        runs = (self._call(pool, record, self._exact, step)[0] for pool in (self._one, self._many))
        return replace(report, _difference=_causes.first_difference(*runs))


def assert_loss_parity(
    make_module: Callable[[], pl.LightningModule], dataset: Dataset[Any], **arguments: Any
) -> ParityReport:
    """Run `compare_losses`, and raise `AssertionError` with its report if a step diverges."""
    report = compare_losses(make_module, dataset, **arguments)
    if report.first_divergent_step is not None:
        raise AssertionError(report)
    return report


def _check_arguments(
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
