"""The Trainer's elasticity callback: it translates Lightning's loops into an `ElasticData`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
from lightning.fabric.utilities.data import sized_len

from lightning_rtx._config import ElasticityConfig, RTXConfig, merge
from lightning_rtx._data import loaders
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._data.run import ElasticData, refuse_summing
from lightning_rtx._errors import ElasticityConfigError
from lightning_rtx._lightning import progress
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.overrides import Overrides
from lightning_rtx._lightning.precision import TrainerPrecision

_KEY = "ElasticityCallback"
_OlderCallback: Any = pytorch_lightning.Callback  # a second base, so that both Trainers take it


class ElasticityCallback(pl.Callback, _OlderCallback):  # type: ignore[misc]
    """Holds one global batch on any number of ranks, and resumes exactly in mid-epoch.

    Args:
        **elasticity_fields: The fields of the config's `elasticity` section.
    """

    __module__ = "lightning_rtx"

    def __init__(self, *, enabled: bool = True, **elasticity_fields: Any) -> None:
        # LightningCLI finds the fields by this call, and passes every one with its default.
        if not ElasticityConfig(enabled=enabled, **elasticity_fields).enabled:
            raise ElasticityConfigError(
                "elasticity.enabled=False is not allowed in the callback, which enables it. "
                "Leave the callback out."
            )
        self.plan: BatchPlan | None = None
        """Made in `setup`, and final once the training loader is known."""
        self._fields = elasticity_fields
        self._run: ElasticData | None = None
        self._overrides = Overrides()
        self._replaced: dict[str, tuple[Any, Any]] = {}
        """The Trainer's settings that we changed: the user's value, and ours."""
        self._is_resuming = False
        self._plateaus: dict[int, float] = {}
        self._batch: tuple[int, int, int, bool] | None = None
        """Of the micro-batch under way: epoch, index, the progress before it, is it the last."""
        self._has_validated = False

    @property
    def state_key(self) -> str:
        return _KEY

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        config = getattr(trainer.strategy, "config", None)
        config = config if isinstance(config, RTXConfig) else RTXConfig()
        section = merge(config.elasticity, self._fields, "the ElasticityCallback")
        run = self._run = ElasticData(section, trainer.global_rank, trainer.world_size)
        refuse_summing(config)
        run.refuse_hand_set(
            "accumulate_grad_batches", self._own(trainer, "accumulate_grad_batches")
        )
        for callback in trainer.callbacks:
            if isinstance(callback, framework_of(trainer).callbacks.GradientAccumulationScheduler):
                raise ElasticityConfigError(
                    "GradientAccumulationScheduler cannot be used with elasticity, which holds the "
                    "global batch. Remove one of them."
                )
        run.position = trainer.current_epoch, 0
        self._is_resuming, self._plateaus, self._batch = False, {}, None
        self._apply_plan(trainer)
        # By the strategy's own hook, Lightning has replaced the sampler and forced shuffling.
        self._overrides.put(
            trainer._data_connector, "_prepare_dataloader", partial(self._load, trainer)
        )

    def _load(
        self,
        trainer: pl.Trainer,
        prepare: Callable[..., Any],
        loader: Any,
        shuffle: bool,
        mode: Any,
    ) -> Any:
        run = self._run
        if mode != "train" or run is None:
            return prepare(loader, shuffle=shuffle, mode=mode)
        if not self._is_resuming:
            run.position, self._batch = (trainer.current_epoch, 0), None
        plugin, ours = trainer.precision_plugin, None
        if (
            "dataloader_iter"
            in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            run.accept(loader, "training_step takes its iterator")
        elif isinstance(plugin, TrainerPrecision) or loaders.obstacle(loader):
            shards = not trainer._accelerator_connector.use_distributed_sampler
            ours = run.adopt(loader, may_be_sharded=shards)
        else:
            name = type(trainer.strategy).__name__
            loader = run.resize(
                loader, f"{name} cannot weigh micro-batches as strategy='rtx' does."
            )
        if isinstance(plugin, TrainerPrecision):
            plugin._transaction.usual_weight = run.usual_weight
            plugin._samples = lambda: run.samples_in(trainer.fit_loop.batch_idx)
        loader = prepare(loader, shuffle=shuffle, mode=mode) if ours is None else ours
        self._apply_plan(trainer)
        batches = sized_len(loader)
        limit = self._own(trainer, "limit_train_batches")
        limit = progress.limit_in_steps(limit, batches, run.plan.accumulation_steps)
        self._replace(trainer, "limit_train_batches", limit)
        return loader

    def _apply_plan(self, trainer: pl.Trainer) -> None:
        assert self._run is not None
        self.plan = self._run.plan
        if self.plan.accumulation_steps > 1 and not trainer.lightning_module.automatic_optimization:
            raise ElasticityConfigError(
                f"The run needs {self.plan}, but under manual optimisation Lightning does not "
                "accumulate. Use more ranks, or allow a micro batch of a rank's whole share."
            )
        self._replace(trainer, "accumulate_grad_batches", self.plan.accumulation_steps)

    def _own(self, trainer: pl.Trainer, name: str) -> Any:
        """The user's value of a Trainer setting, also in a second fit."""
        now = getattr(trainer, name)
        theirs, ours = self._replaced.get(name, (now, now))
        return theirs if ours == now and type(ours) is type(now) else now

    def _replace(self, trainer: pl.Trainer, name: str, value: Any) -> None:
        self._replaced[name] = self._own(trainer, name), value
        setattr(trainer, name, value)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run, loop = self._run, trainer.fit_loop
        assert run is not None
        assert loop._combined_loader is not None
        if (count := len(loop._combined_loader.flattened)) > 1:
            raise ElasticityConfigError(
                f"Elasticity cannot be used with {count} training loaders, since a step's samples "
                "must be one batch. Join them in one dataset."
            )
        if not self._is_resuming:
            return
        if run.position[1] * run.plan.accumulation_steps >= trainer.num_training_batches:
            run.seek((run.position[0] + 1, 0))
            loop._resuming_from_checkpoint = False  # so that Lightning starts the loader anew
        epoch, step = run.position
        progress.enter_epoch(trainer, epoch)
        for index, value in self._plateaus.items():
            scheduler: Any = trainer.lr_scheduler_configs[index].scheduler
            pl_module.lr_scheduler_step(scheduler, value)
        self._plateaus = {}

        def reset(original: Callable[[], None]) -> None:
            original()
            if self._is_resuming:
                self._is_resuming = False
                progress.enter_step(trainer, epoch, step)

        self._overrides.put(loop.epoch_loop, "reset", reset)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self._run is not None
        self._run.check_batch(batch)
        is_last = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        self._batch = trainer.current_epoch, batch_idx, _progress(trainer), is_last
        self._has_validated = False

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        step = batch_idx // trainer.accumulate_grad_batches + 1
        progress.validate_by_steps(trainer, None if trainer.fit_loop._should_accumulate() else step)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_validated = True

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (run := self._run) is None:
            return
        plateaus = self._plateaus
        if self._batch is not None:
            epoch, index, before, is_last = self._batch
            has_stepped = _progress(trainer) > before
            run.position = epoch, index // run.plan.accumulation_steps + has_stepped
            if has_stepped and is_last:
                run.position = epoch + 1, 0
                is_known = self._has_validated or trainer.current_epoch > epoch
                plateaus = progress.unheard_plateaus(trainer, epoch) if is_known else {}
        checkpoint["callbacks"][_KEY] = run.state() | {"plateaus": plateaus}
        if isinstance(plugin := trainer.precision_plugin, TrainerPrecision):
            # A step that is under way will be run again, so its forward passes must not count.
            weights = checkpoint.get("current_model_state", checkpoint["state_dict"])
            plugin._transaction.statistics.rewind(pl_module, weights)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or (run := self._run) is None or "loops" not in checkpoint:
            return
        if state := checkpoint["callbacks"].get(_KEY):
            run.load(state)
            self._plateaus = state["plateaus"]
        else:
            run.seek(progress.stock_position(checkpoint))
            run.warn_of_stock_checkpoint()
        progress.rewind_epochs(checkpoint, *run.position)
        self._is_resuming, self._batch = True, None

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._overrides.clear()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._overrides.clear()


def _progress(trainer: pl.Trainer) -> int:
    """A number that grows when a step is over."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
