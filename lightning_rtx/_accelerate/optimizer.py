"""The prepared optimizer and scheduler."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_rtx._loop.driver import Driver
from lightning_rtx._params.masters import full_optimizer_state


class GuardedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Optimizer, device_placement: bool, driver: Driver) -> None:
        super().__init__(optimizer, device_placement)
        self._driver = driver

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        result = self._driver.step(self.optimizer, closure)
        self._is_overflow = self._driver.scaler.last_step_skipped  # which holds the scheduler
        return result

    def state_dict(self) -> dict[str, Any]:
        """With sharding it gathers the shards, so all ranks call it together."""
        return full_optimizer_state(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        """The optimizer's own extra methods."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the run, so it guards its steps alone."""
        return super().__getstate__() | {"_driver": self._driver.detached()}


class SchedulerStart:
    """A prepared scheduler as the script has made it, for this world size.

    Accelerate steps a scheduler once for each process, so scripts stretch a schedule by their
    number. A saved state holds the old lengths and the old position.
    """

    def __init__(self, prepared: AcceleratedScheduler) -> None:
        self._prepared, scheduler = prepared, prepared.scheduler
        self._state = copy.deepcopy(scheduler.state_dict())
        self._groups = [
            copy.deepcopy({name: value for name, value in group.items() if name != "params"})
            for group in scheduler.optimizer.param_groups
        ]

    def rescale(self, old_size: int, new_size: int) -> None:
        """After a load. Replays the new schedule, since many go on from the last rate."""
        prepared, scheduler = self._prepared, self._prepared.scheduler
        is_stretched = prepared.step_with_optimizer and not prepared.split_batches
        if old_size == new_size or not is_stretched or isinstance(scheduler, ReduceLROnPlateau):
            return
        position = round(scheduler.last_epoch * new_size / old_size)
        scheduler.load_state_dict(copy.deepcopy(self._state))
        for group, start in zip(scheduler.optimizer.param_groups, self._groups, strict=False):
            group.update(copy.deepcopy(start))
        last = min(position, getattr(scheduler, "total_steps", position))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of steps without the optimizer's
            for _ in range(scheduler.last_epoch, last):
                scheduler.step()
