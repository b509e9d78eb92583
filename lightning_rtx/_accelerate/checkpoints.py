"""The accelerator's methods that save a run and resume it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from lightning_rtx._accelerate import loader, state
from lightning_rtx._accelerate.optimizer import SchedulerStart
from lightning_rtx._loop.driver import Driver
from lightning_rtx._step.scaler import LossScaler


class Checkpoints(Accelerator):  # type: ignore[misc]
    scaler: LossScaler
    _driver: Driver
    _scheduler_starts: list[SchedulerStart]
    _has_loaded: bool

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole weights, and the masters under o2. With sharding, all ranks call it together."""
        return self._driver.transforms.weights.state_dict(
            self.unwrap_model(model) if unwrap else model
        )

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The elastic loader is at its place after `load_state`, and does not skip again."""
        run = self._driver.run
        if run is None or not isinstance(dataloader, loader.ElasticShard):
            return super().skip_first_batches(dataloader, num_batches)
        if not self._has_loaded:
            run.seek((run.position[0], num_batches // run.plan.accumulation_steps))
        return dataloader

    @contextlib.contextmanager
    def _without_scaler(self) -> Iterator[None]:
        """Accelerate would have every rank write the scaler's file, and fail without one."""
        scaler, self.scaler = self.scaler, None  # type: ignore[assignment]
        try:
            yield
        finally:
            self.scaler = scaler

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        def add_ours(
            models: list[nn.Module], weights: list[dict[str, Tensor]], folder: str
        ) -> None:
            if self._driver.run:  # a step that is under way will be run again
                for model, state_dict in zip(models, weights, strict=False):
                    self._driver.transaction.statistics.rewind(model, state_dict)
            on_each = self.project_configuration.save_on_each_node
            writes = self.is_local_main_process if on_each else self.is_main_process
            state.save(folder, self._driver, writes=writes, accelerator_step=self.step)

        with self._without_scaler(), self.register_save_state_pre_hook(add_ours):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        found: list[dict[str, Any] | None] = []

        def read_ours(models: list[Any], folder: str) -> None:
            found.append(state.load(folder, self._driver))
            if self._driver.transforms.shards > 1:
                models[:] = map(state.ShardedModel, models)

        if self._driver.transforms.stage:  # the whole state may not fit on a card
            kwargs.setdefault("map_location", "cpu")

        with self._without_scaler(), self.register_load_state_pre_hook(read_ours):
            super().load_state(*args, **kwargs)
        if saved := found[0]:
            # Accelerate keeps its own count in a file for each rank, which a new rank lacks.
            self.step: int = saved.get("accelerator_step", 0)
            self._has_loaded = bool(saved["elasticity"])
            for scheduler in self._scheduler_starts:
                scheduler.rescale(saved["world_size"], self.num_processes)
