"""Try one setting after another, each beside the best so far, and write the winner down."""

import contextlib
import copy
import gc
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

from lightning_rtx._config import RTXConfig
from lightning_rtx._config.storage import replacing
from lightning_rtx._data.random_states import RandomStates
from lightning_rtx._errors import ConfigError
from lightning_rtx._session.ddp import BUCKET_MB, bucket_settings
from lightning_rtx._session.models import Models, Wrap
from lightning_rtx._session.start_line import say
from lightning_rtx._session.trial import Subject, time_steps

WINNER_FILE, RECORD_FILE = "rtx_tuned.yaml", "rtx_tuning.json"
_BUCKETS_MB, _STREAMS = (1.0, 4.0, 25.0), (1, 2, 4)
_BUFFER_SIZES = {"cpu": (None, 1 << 17, 1 << 21), "cuda": (None, 1 << 19, 1 << 21)}


@dataclass(frozen=True)
class Candidate:
    """The settings that the tuner varies."""

    stage: int
    bucket_mb: float | None
    buffer_size: int | None
    streams: int

    def write_to(self, config: RTXConfig) -> None:
        ring, config.sharding.stage = config.ring, self.stage
        ring.bucket_mb, ring.buffer_size, ring.streams = (
            self.bucket_mb,
            self.buffer_size,
            self.streams,
        )
        config.tuning.enable = config.sharding.enable_tuning = False


class Untuned(NamedTuple):
    """The arguments of `Models.distribute` for a model that waits for the tuner."""

    model: nn.Module
    ddp_kwargs: Mapping[str, Any]
    wrap: Wrap


def tune(models: Models, waiting: Sequence[Untuned], subject: Subject, folder: Path) -> bool:
    """Write the fastest settings into the config, and distribute the models that wait for them.

    All ranks call this together, on the first batch. It returns whether to go on and train.
    """
    _search(models, subject, waiting[0].ddp_kwargs, folder)
    models.drop_ring()  # one that the script has asked for has the old settings
    if not models.config.tuning.run_after_tuning:
        return False
    for each in waiting:
        models.distribute(*each)
    return True


def _search(models: Models, subject: Subject, ddp_kwargs: Mapping[str, Any], folder: Path) -> None:
    config, ring, comm = models.config, models.config.ring, models.world.comm()
    best = Candidate(config.sharding.stage, ring.bucket_mb, ring.buffer_size, ring.streams)
    steps: dict[Candidate, list[float]] = {}
    refusals: dict[Candidate, str] = {}

    def seconds(candidate: Candidate) -> float:
        return statistics.median(steps[candidate][config.tuning.profile_start_step - 1 :])

    choices = _choices(models, ddp_kwargs) if comm.size > 1 else {}
    for name, values in choices.items():
        for candidate in (replace(best, **{name: value}) for value in values):
            if candidate not in steps:
                try:
                    steps[candidate] = _try(models, subject, ddp_kwargs, candidate)
                except ConfigError as error:  # on all ranks alike
                    refusals[candidate] = str(error)
        if not steps:
            raise ConfigError(next(iter(refusals.values())))
        best = min(steps, key=seconds)
    best.write_to(config)
    if comm.rank == 0:
        _show({each: seconds(each) for each in steps}, refusals, best, config)
        if config.tuning.debug:
            record = [asdict(each) | {"step_seconds": taken} for each, taken in steps.items()]
            record += [asdict(each) | {"refused": reason} for each, reason in refusals.items()]
            with replacing(folder / RECORD_FILE) as file:
                file.write(json.dumps(record, indent=2).encode())
        if config.tuning.debug or not config.tuning.run_after_tuning:
            config.save(folder / WINNER_FILE)
            say(f"lightning-rtx: the tuned config is in {folder / WINNER_FILE}")
    comm.barrier()  # the files are there when any rank goes on


def _choices(models: Models, ddp_kwargs: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The codec is not among them, so no candidate is lossier than the user's own."""
    sharding = models.config.sharding
    stages = (sharding.tuning_range or (1, 2, 3)) if sharding.enable_tuning else (sharding.stage,)
    is_bucket_free = bucket_settings(models.config, ddp_kwargs).keys() <= {BUCKET_MB}
    return {
        "stage": tuple(stages),
        "bucket_mb": _BUCKETS_MB if is_bucket_free else (),
        "buffer_size": _BUFFER_SIZES[models.world.device.type],
        "streams": _STREAMS,
    }


def _try(
    models: Models, subject: Subject, ddp_kwargs: Mapping[str, Any], candidate: Candidate
) -> list[float]:
    config = copy.copy(models.config)
    candidate.write_to(config)
    config.elasticity.enabled = False
    try:
        with (
            _keeping_random_state(models.world.device),
            torch.autocast(models.world.device.type, enabled=False),
        ):
            return time_steps(models, subject, config, ddp_kwargs)
    except torch.OutOfMemoryError as error:
        advice = f"The tuner was trying {candidate}. Leave that stage out of tuning_range."
        error.args = (f"{error}\n{advice}",)
        raise
    finally:
        gc.collect()  # the copy, before the next is made


@contextlib.contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    states = RandomStates()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        states.restore()


def _show(
    seconds: dict[Candidate, float],
    refusals: dict[Candidate, str],
    best: Candidate,
    config: RTXConfig,
) -> None:
    if not seconds:
        say("lightning-rtx: one rank sends nothing, so there is nothing to tune")
        return
    table = Table("stage", "bucket_mb", "buffer_size", "streams", "step ms", "", box=box.MARKDOWN)
    for each, taken in seconds.items():
        values = (each.bucket_mb or "auto", each.buffer_size or "auto", each.streams)
        stage = each.stage if config.sharding.enable else "off"
        verdict = "winner" if each == best else ""
        table.add_row(*map(str, (stage, *values)), f"{taken * 1e3:.1f}", verdict)
    Console(stderr=True).print("lightning-rtx: tuning", table, highlight=False)
    for reason in dict.fromkeys(refusals.values()):
        say(f"Left out: {reason}")
