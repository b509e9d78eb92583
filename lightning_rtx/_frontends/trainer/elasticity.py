"""The Trainer's elasticity callback. It keeps Lightning's loops in step with an `ElasticData`."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
from lightning.fabric.utilities.data import sized_len

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._config import ElasticityConfig, RTXConfig, merge
from lightning_rtx._errors import ElasticityConfigError
from lightning_rtx._frontends.lightning_loader import keeping_place
from lightning_rtx._frontends.trainer import resume
from lightning_rtx._frontends.trainer.loop_patches import LoopPatches
from lightning_rtx._frontends.trainer.micro_batches import MicroBatchLoop
from lightning_rtx._frontends.trainer.precision import TrainerPrecision
from lightning_rtx._session import BatchPlan, ElasticData, World, elastic_data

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
        """It is made in `setup`, and is final once the training loader is known."""
        self._fields = elasticity_fields
        self._data: ElasticData | None = None
        self._overrides = Overrides()
        self._micro_batches: MicroBatchLoop | None = None
        self._replaced: dict[str, tuple[Any, Any]] = {}
        """The Trainer's settings that we changed: the user's value, and ours."""
        self._is_resuming, self._resumed_at = False, (0, 0)
        self._begun_epochs = 0
        """The epochs whose start hooks had been called when the loaded checkpoint was saved."""
        self._plateaus: dict[int, float] = {}
        self._batch: tuple[int, int, int, bool] | None = None
        """The micro-batch's epoch and index, the progress before it, and whether it is the last."""
        self._has_validated = False

    @property
    def state_key(self) -> str:
        return _KEY

    def _plan_fit(self, trainer: Any) -> ElasticData:
        """Our strategy calls this before it begins its session. Under another, `setup` does."""
        config = getattr(trainer.strategy, "config", None)
        config = copy.copy(config) if isinstance(config, RTXConfig) else RTXConfig()
        config.elasticity = merge(config.elasticity, self._fields, "the ElasticityCallback")
        self._data = elastic_data(config, World(trainer.world_size))
        return self._data

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._overrides.close()
        plugin = trainer.precision_plugin
        is_guarded = isinstance(plugin, TrainerPrecision)
        data = plugin._session.data if is_guarded and plugin._has_strategy else None
        data = data or self._plan_fit(trainer)
        if is_guarded and not plugin._has_strategy:
            plugin._coming_data = data
        data.check_not_hand_set(
            "accumulate_grad_batches", self._own(trainer, "accumulate_grad_batches")
        )
        for callback in trainer.callbacks:
            if isinstance(callback, framework_of(trainer).callbacks.GradientAccumulationScheduler):
                raise ElasticityConfigError(
                    "GradientAccumulationScheduler cannot be used with elasticity, which holds the "
                    "global batch. Remove one of them."
                )
        self._prepare_micro_batches(trainer, data)
        data.seek((trainer.current_epoch, 0))
        self._is_resuming, self._plateaus, self._batch = False, {}, None
        self._begun_epochs = 0
        self._apply_plan(trainer)
        LoopPatches(
            prepare_loader=partial(self._prepare_loader, trainer),
            start_epoch=partial(self._start_epoch, trainer),
            reset_batch_counts=partial(self._reset_batch_counts, trainer),
            make_closure=self._micro_batches.make_closure if self._micro_batches else None,
        ).install(trainer, self._overrides)

    def _prepare_micro_batches(self, trainer: Any, data: ElasticData) -> None:
        plugin, module = trainer.precision_plugin, trainer.lightning_module
        obstacles = {
            f"{type(trainer.strategy).__name__} without RTXPrecision": not isinstance(
                plugin, TrainerPrecision
            ),
            "manual optimisation": not module.automatic_optimization,
            "a training_step that takes dataloader_iter": takes_iterator(module),
        }
        obstacle = next((name for name, applies in obstacles.items() if applies), None)
        if obstacle and data.config.recover_oom:
            raise ElasticityConfigError(
                f"elasticity.recover_oom cannot be used with {obstacle}, where a step that has run "
                "out of memory cannot be run again. Turn it off."
            )
        self._micro_batches = None
        if not obstacle and (data.config.recover_oom or data.config.shares):
            data.allow_grouped_micro_batches()
            self._micro_batches = MicroBatchLoop(trainer, plugin)

    def _prepare_loader(
        self,
        trainer: pl.Trainer,
        prepare: Callable[..., Any],
        loader: Any,
        shuffle: bool,
        mode: Any,
    ) -> Any:
        data = self._data
        if mode != "train" or data is None:
            return prepare(loader, shuffle=shuffle, mode=mode)
        if not self._is_resuming:
            data.set_position((trainer.current_epoch, 0))
            self._batch = None
        plugin = trainer.precision_plugin
        ours: Any = None
        if takes_iterator(trainer.lightning_module):
            data.accept(loader, "training_step takes its iterator")
        elif isinstance(plugin, TrainerPrecision):
            shards = not loops.accelerator_connector(trainer).use_distributed_sampler
            ours = data.adopt(loader, may_be_sharded=shards)
        else:
            name = type(trainer.strategy).__name__
            loader = data.resize(
                loader, f"{name} cannot weigh micro-batches as strategy='rtx' does."
            )
        if self._micro_batches and data.config.shares and data.is_run_in_parts:
            ours = self._micro_batches.grouped(ours, data)
        if ours is None:
            ours = keeping_place(prepare(loader, shuffle=shuffle, mode=mode), data)
        self._apply_plan(trainer)
        batches = sized_len(ours)
        limit = self._own(trainer, "limit_train_batches")
        limit = loops.limit_in_steps(limit, batches, data.plan.accumulation_steps)
        self._replace(trainer, "limit_train_batches", limit)
        return ours

    def _apply_plan(self, trainer: pl.Trainer) -> None:
        assert self._data is not None
        self.plan = self._data.plan
        if self.plan.accumulation_steps > 1 and not trainer.lightning_module.automatic_optimization:
            raise ElasticityConfigError(
                f"The run needs {self.plan}, but under manual optimisation Lightning does not "
                "accumulate. Use more ranks, or allow a micro batch of a rank's whole share."
            )
        self._replace(trainer, "accumulate_grad_batches", self.plan.accumulation_steps)

    def _own(self, trainer: pl.Trainer, name: str) -> Any:
        """Return the user's value of a Trainer setting, also in a second fit."""
        now = getattr(trainer, name)
        theirs, ours = self._replaced.get(name, (now, now))
        return theirs if ours == now and type(ours) is type(now) else now

    def _replace(self, trainer: pl.Trainer, name: str, value: Any) -> None:
        self._replaced[name] = self._own(trainer, name), value
        setattr(trainer, name, value)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data, loop = self._data, trainer.fit_loop
        assert data is not None
        count = len(loops.training_loaders(trainer))
        if count > 1:
            raise ElasticityConfigError(
                f"Elasticity cannot be used with {count} training loaders, since a step's samples "
                "must be one batch. Join them in one dataset."
            )
        if not self._is_resuming:
            return
        if data.position[1] * data.plan.accumulation_steps >= trainer.num_training_batches:
            data.seek((data.position[0] + 1, 0))
            loops.is_resuming.set(loop, False)  # so that Lightning starts the loader anew
        self._resumed_at = data.position
        loops.enter_epoch(trainer, data.position[0])
        for index, value in self._plateaus.items():
            scheduler: Any = trainer.lr_scheduler_configs[index].scheduler
            pl_module.lr_scheduler_step(scheduler, value)
        self._plateaus = {}

    def _start_epoch(self, trainer: pl.Trainer, original: Callable[[], None]) -> None:
        has_begun = trainer.current_epoch < self._begun_epochs
        with resume.without_epoch_start_hooks(trainer) if has_begun else nullcontext():
            original()

    def _reset_batch_counts(self, trainer: pl.Trainer, original: Callable[[], None]) -> None:
        original()
        if self._is_resuming:
            self._is_resuming = False
            loops.enter_step(trainer, *self._resumed_at)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self._data is not None
        self._data.begin_batch(batch, is_first=not batch_idx)
        is_last = loops.is_last_batch(trainer.fit_loop.epoch_loop)()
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
        is_accumulating = loops.should_accumulate(trainer.fit_loop)()
        loops.validate_by_steps(trainer, None if is_accumulating else step)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_validated = True

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (data := self._data) is None:
            return
        plateaus = self._plateaus
        if self._batch is not None:
            epoch, index, before, is_last = self._batch
            has_stepped = _progress(trainer) > before
            data.set_position((epoch, index // data.plan.accumulation_steps + has_stepped))
            if has_stepped and is_last:
                data.set_position((epoch + 1, 0))
                is_known = self._has_validated or trainer.current_epoch > epoch
                plateaus = loops.pending_plateau_metrics(trainer, epoch) if is_known else {}
        checkpoint["callbacks"][_KEY] = data.state_dict() | {"plateaus": plateaus}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = self._data
        if trainer.state.fn != "fit" or data is None or "loops" not in checkpoint:
            return
        state = checkpoint["callbacks"].get(_KEY)
        data.load_state_dict(state)
        if state:
            is_strategys = resume.KEY in checkpoint and hasattr(trainer.strategy, "config")
            self._plateaus = {} if is_strategys else state["plateaus"]
        else:
            data.seek(loops.stock_position(checkpoint))
        epoch, step = data.position
        self._begun_epochs = max(loops.epoch_counts(checkpoint)["ready"], epoch + (step > 0))
        loops.rewind_epochs(checkpoint, epoch, step)
        self._is_resuming, self._batch = True, None

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._overrides.close()
        self._micro_batches = None


def takes_iterator(module: pl.LightningModule) -> bool:
    return "dataloader_iter" in inspect.signature(module.training_step).parameters


def _progress(trainer: pl.Trainer) -> int:
    """Return a number that grows when a step is over."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
