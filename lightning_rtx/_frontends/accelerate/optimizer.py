"""The prepared optimizer and scheduler."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import PartialState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_rtx._compat import accelerate as private
from lightning_rtx._compat.old_pickles import upgraded
from lightning_rtx._session import Session


class GuardedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The prepared optimizer. Its step is taken on every rank or on none."""

    def __init__(self, optimizer: Optimizer, device_placement: bool, session: Session) -> None:
        super().__init__(optimizer, device_placement)
        self._session = session

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded(state))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        result = self._session.step_in_loop(self.optimizer, closure)
        private.is_overflow.set(self, self._session.state.last_step_skipped)  # for the scheduler
        return result

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients:
            self._session.note_zeroed(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        """With sharding it gathers the shards."""
        return self._session.checkpointer.optimizer_state(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        """Pass on the optimizer's own extra methods."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)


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

    @property
    def _is_stretched(self) -> bool:
        return bool(self._prepared.step_with_optimizer and not self._prepared.split_batches)

    def warn_of_pace(self, size: int) -> None:
        """Nothing tells whether the script has stretched its schedule."""
        if self._is_stretched and PartialState().is_main_process:
            warnings.warn(
                f"Accelerate steps a prepared scheduler once for each process, here {size} time(s) "
                "in each step, so the pace of the learning rate's schedule depends on the world "
                "size unless the script multiplies its lengths by num_processes. For one step of "
                "the scheduler in each step, give step_scheduler_with_optimizer=False, and step it "
                "if accelerator.sync_gradients and not accelerator.optimizer_step_was_skipped.",
                stacklevel=1,
            )

    def move_to_world_size(self, old_size: int, new_size: int) -> None:
        """After a load, replay the new schedule, since many compute a rate from the one before."""
        scheduler = self._prepared.scheduler
        if old_size == new_size or not self._is_stretched:
            return
        self.warn_of_pace(new_size)
        if isinstance(scheduler, ReduceLROnPlateau):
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
