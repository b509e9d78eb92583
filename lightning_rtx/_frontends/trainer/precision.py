"""The Trainer's precision plugin, which turns Lightning's hooks into a `Session`'s steps."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_rtx._compat import lightning as private
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.lightning import saving_ranks, unwrapped
from lightning_rtx._frontends.lightning_precision import PrecisionBase
from lightning_rtx._frontends.trainer.resume import PendingEpochWork
from lightning_rtx._frontends.trainer.training_step import WeightedStep
from lightning_rtx._session import ElasticData, MicroBatch, Session, World

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision as _Base
else:
    _Base = object

_KEY, _STOCK_KEY = "RTXPrecision", "MixedPrecision"
_WRAPPERS = (
    pl.core.optimizer.LightningOptimizer,
    pytorch_lightning.core.optimizer.LightningOptimizer,
)
_STEP_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
"""These run between the last backward and the step."""
_BACKWARD_HOOKS = (
    "backward",
    "on_after_backward",
    "on_before_backward",
    "optimizer_step",
    "optimizer_zero_grad",
)
"""These may read, edit or zero gradients before the agreement."""


class TrainerPrecision(PrecisionBase, _Base):
    """Mixed into the `Precision` of either import of Lightning.

    Lightning calls `train_step_context` and `backward` for each micro-batch. For a step's last one
    it makes both calls from the closure that it gives `optimizer_step`.
    """

    _front_end = "a Trainer"
    _epoch_work: PendingEpochWork | None = None
    """Our strategy sets it for an elastic fit. Only this plugin sees a save on every rank."""
    _coming_data: ElasticData | None = None
    """Under another strategy, the elasticity callback sets it before the run begins."""

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        super().__init__(precision, **amp_fields)
        self._fitting: Any = None
        """The module, during a fit."""
        self._step: WeightedStep | None = None
        self._window: set[int] = set()
        """The indices of the micro-batches of the step under way."""
        self._is_observed = False
        """Whether the user's code may touch gradients between two backward passes."""
        self._is_observed_anywhere = False
        """The same for any rank as the fit began, since a callback may exist on one rank only."""
        self._held_schedulers: list[tuple[Any, int]] = []

    def _begin_run(
        self, config: RTXConfig | None, world: World, data: ElasticData | None, **options: Any
    ) -> Session:
        """Each of `fit`, `validate`, `test` and `predict` is a run. It starts from fp32 weights."""
        if self._latest_session:
            self._latest_session.restore_exact_weights()
        return super()._begin_run(config, world, data, **options)

    def convert_module(self, module: Any) -> Module:
        if not self._has_strategy:  # which has begun the run before a checkpoint was loaded
            world = World(module.trainer.world_size, device=module.trainer.strategy.root_device)
            data, self._coming_data = self._coming_data, None
            self._begin_run(None, world, data)
        module = self._stock.convert_module(module)
        self._session.convert_model(module)
        return module

    def connect(
        self, model: Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[Module, list[Optimizer], list[Any]]:
        module, session = unwrapped(model), self._session
        if not isinstance(module, pl.LightningModule | pytorch_lightning.LightningModule):
            raise ConfigError(
                f"RTXPrecision cannot guard a model inside {type(model).__name__}. Use it with the "
                "strategies 'rtx' and 'ddp', or on one device."
            )
        trainer = module.trainer
        self._cast_on(trainer.strategy.root_device.type)
        if trainer.state.fn != "fit":
            return model, optimizers, lr_schedulers
        if not (trainer.global_step and self._has_strategy):
            self._state.clear_residuals()
        if not self._has_strategy:
            session.adopt_model(module, model)
        for optimizer in optimizers:
            session.prepare_optimizer(optimizer, trainer.accumulate_grad_batches)
        if module.automatic_optimization:
            session.promise_every_backward()
        self._fitting, self._step = module, WeightedStep(module, session)
        is_observed = b"1" if self._user_overrides(_BACKWARD_HOOKS) else b"0"
        self._is_observed_anywhere = b"1" in session.all_gather_bytes(is_observed)
        return model, optimizers, lr_schedulers

    @contextlib.contextmanager
    def val_step_context(self) -> Iterator[None]:
        with self.forward_context(), self._session.calling(self._fitting):
            yield

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        module, session = self._fitting, self._session
        assert self._step is not None
        self._release_schedulers()
        self._is_observed = self._user_overrides(_BACKWARD_HOOKS)
        session.snapshot_buffers()
        if module.automatic_optimization:
            weighted = self._step.installed(self._accumulated_micro_batch())
            with self.forward_context(), session.calling(module), weighted:
                yield
        else:
            with self.forward_context():
                yield
            self._end_batch(module.trainer, module.trainer.global_step)

    def _micro_batch(self, **known: Any) -> MicroBatch:
        return self._session.micro_batch_at(self._fitting.trainer.fit_loop.batch_idx, **known)

    def _enter_batch(self) -> None:
        """Count a batch under automatic optimisation. Lightning zeroes at a step's first one."""
        trainer = self._fitting.trainer
        index = trainer.fit_loop.batch_idx
        if index % trainer.accumulate_grad_batches == 0:
            self._window.clear()
            if not self._is_observed:
                self._session.note_zeroed()
        self._window.add(index)

    def _accumulated_micro_batch(self) -> MicroBatch:
        """Describe a micro-batch of automatic optimisation, where Lightning divides the loss."""
        trainer, session = self._fitting.trainer, self._session
        if session.part is None:
            self._enter_batch()
        is_observed = self._is_observed or self._is_observed_anywhere
        accumulation, merge = trainer.accumulate_grad_batches, session.config.gradient_merge
        return self._micro_batch(
            accumulation=accumulation,
            divided_by=accumulation,
            window=len(self._window) if session.data else accumulation,
            reduction="sum" if merge.enable and not merge.avg else "mean",
            closes_step=is_observed and not loops.should_accumulate(trainer.fit_loop)(),
        )

    def pre_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        if self._fitting is None:
            raise ConfigError("With Fabric, use lightning_rtx.fabric.RTXPrecision.")
        return tensor if self._session.part else self._call_before_backward(tensor, module)

    def post_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        return tensor if self._session.part else self._call_after_backward(tensor, module)

    def _call_before_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:
        """The hooks run once for a batch, also if it is run as several micro-batches."""
        return super().pre_backward(tensor, module)

    def _call_after_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:
        return super().post_backward(tensor, module)

    def backward(  # type: ignore[override]
        self,
        tensor: Tensor,
        model: pl.LightningModule,
        optimizer: Any,
        *args: Any,
        num_items: Any = None,
        **kwargs: Any,
    ) -> None:
        assert self._step is not None
        is_automatic, micro_batch = model.automatic_optimization, self._step.micro_batch
        if not is_automatic:
            micro_batch = self._micro_batch().with_num_items(num_items)
        self._session.backward(
            tensor,
            micro_batch,
            lambda scaled: model.backward(scaled, *args, **kwargs),
            is_observed=self._is_observed,
            is_replaced=is_automatic,
        )
        if not is_automatic:  # another forward may follow
            self._session.snapshot_buffers()

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: pl.LightningModule, closure: Any, **kwargs: Any
    ) -> Any:
        optimizer, session, trainer = _unwrap(optimizer), self._session, model.trainer
        stock = framework_of(trainer).core.optimizer
        if isinstance(optimizer, private.mock_optimizer(stock)):
            return super().optimizer_step(optimizer, model, closure, **kwargs)

        def before_step() -> None:
            if self._user_overrides(_STEP_HOOKS):
                session.unscale(optimizer, is_observed=False)
            private.after_closure(self)(model, optimizer)

        run = partial(optimizer.step, **kwargs)
        if closure is stock.do_nothing_closure:  # manual optimisation, with no closure given
            run, closure = partial(run, closure=closure), None
        result = session.step(optimizer, closure, run, before_step)
        if model.automatic_optimization:
            self._end_batch(trainer, trainer.global_step + 1)
        else:
            # Autocast is still on, and before Lightning 2.6 it keeps its casts of the old weights.
            torch.clear_autocast_cache()
            session.snapshot_buffers()
        return result

    @private.clip_gradients.override
    def _clip_in_either_import(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # Each import's own method passes over a module of the other, without a word.
        stock = framework_of(model.trainer).plugins.Precision
        private.clip_gradients(stock)(self, model, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, clip_val, in_step=not self._user_overrides(_STEP_HOOKS))

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, clip_val, norm_type="value")

    def _clip(self, optimizer: Optimizer, limit: float, **how: Any) -> None:
        self._session.clip([_unwrap(optimizer)], limit, is_observed=self._is_observed, **how)

    def _end_batch(self, trainer: pl.Trainer, global_step: int) -> None:
        decisions = self._session.end_batch()
        if not decisions:
            return
        self._window.clear()
        if not any(decision.is_clean for decision in decisions):
            self._hold_schedulers(trainer)
            loops.skip_weight_averaging(trainer, global_step)
        loops.log(trainer, self._session.metrics)

    def _hold_schedulers(self, trainer: pl.Trainer) -> None:
        """Lightning steps a scheduler on every `frequency`th batch, so infinity holds it still."""
        self._release_schedulers()
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step":
                self._held_schedulers.append((config, config.frequency))
                config.frequency = math.inf  # type: ignore[assignment]

    def _release_schedulers(self) -> None:
        while self._held_schedulers:
            config, frequency = self._held_schedulers.pop()
            config.frequency = frequency

    def _user_overrides(self, hooks: tuple[str, ...]) -> bool:
        """Return whether the user's code runs in one of these hooks.

        Lightning does not say who reads gradients. Where nobody can, they need not be unscaled
        before the step, which saves a pass over them.
        """
        module = self._fitting
        framework = framework_of(module.trainer)
        owners = [(module, framework.LightningModule)]
        owners += [(callback, framework.Callback) for callback in module.trainer.callbacks]
        is_subclass = TrainerPrecision not in type(self).__bases__
        return (
            is_subclass
            or not module.automatic_optimization
            or any(
                getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
                for owner, base in owners
                for hook in hooks
                if hasattr(base, hook)
            )
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning files a subclass's state under that class's name.
        checkpoint[_KEY] = self.state_dict()
        if self.scaler.is_enabled():
            checkpoint[_STOCK_KEY] = self.state_dict()
        session = self._latest_session
        if session is None:  # as in the process that has spawned the ranks
            return
        with session.checkpointer.saving(saving_ranks(), writes=True):
            checkpoint[_KEY] |= session.checkpointer.flat_run_state()
            if not self._has_strategy and (session.amp.level == "o2" or session.data):
                for model in session.modules():
                    checkpoint["state_dict"] = session.checkpointer.model_state(model)
        if self._epoch_work:
            self._epoch_work.save(checkpoint)

    def forward_context(self) -> AbstractContextManager[Any]:
        return super().forward_context() if self._latest_session else self._stock.forward_context()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._epoch_work:
            self._epoch_work.load(checkpoint)
        self._session.checkpointer.load_weights_state(
            checkpoint.get(_KEY, {}), is_model_loaded=True
        )
        for key in (_KEY, _STOCK_KEY, "native_amp_scaling_state"):
            if key in checkpoint:
                self.load_state_dict(checkpoint[key])
                return

    def teardown(self) -> None:
        if self._latest_session:
            self._latest_session.release_models(
                orderly=False
            )  # a strategy that shards has done so already
        self._release_schedulers()
        self._fitting = self._step = self._epoch_work = None
        self._window.clear()


def _unwrap(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, _WRAPPERS) else optimizer
