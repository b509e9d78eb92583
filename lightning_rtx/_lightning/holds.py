"""Keep what Lightning does after a step from counting a skipped one."""

import math
from typing import Any

import lightning.pytorch as pl


class SchedulerHold:
    """Lightning steps a scheduler on every `frequency`th batch, which no batch is of infinity."""

    def __init__(self) -> None:
        self._held: list[tuple[Any, int]] = []

    def hold(self, trainer: pl.Trainer) -> None:
        self.release()
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step":
                self._held.append((config, config.frequency))
                config.frequency = math.inf  # type: ignore[assignment]

    def release(self) -> None:
        while self._held:
            config, frequency = self._held.pop()
            config.frequency = frequency


def hold_weight_averaging(trainer: pl.Trainer, kind: type[Any], global_step: int) -> None:
    """The callback updates once `global_step` has passed its latest update."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, kind):
            callback._latest_update_step = global_step
