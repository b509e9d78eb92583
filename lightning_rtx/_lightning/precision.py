"""The Trainer's precision plugin: it translates Lightning's hooks into the transaction."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm.ring import Ring, link_residuals
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import holds, metrics
from lightning_rtx._lightning.casting import Casting
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.training_step import WeighedStep
from lightning_rtx._step import gradients, residual_state, stepping
from lightning_rtx._step.backward import counts_of
from lightning_rtx._step.counts import Reduction
from lightning_rtx._step.metrics import StepMetrics
from lightning_rtx._step.refusals import refuse_lbfgs
from lightning_rtx._step.scaler import alone, find_comm

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision as _Base
else:
    _Base = object

_KEY, _STOCK_KEY = "RTXPrecision", "MixedPrecision"
_WRAPPERS = (
    pl.core.optimizer.LightningOptimizer,
    pytorch_lightning.core.optimizer.LightningOptimizer,
)
_GRADIENT_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")


class TrainerPrecision(Casting, _Base):
    _front_end = "a Trainer"

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        super().__init__(precision, **amp_fields)
        self._schedulers = holds.SchedulerHold()
        self._forget_fit()

    def _forget_fit(self) -> None:
        # The strategy and the elasticity callback set these two, before `connect`.
        self._averages = True
        self._samples: Callable[[], int | None] | None = None
        self._fitting: Any = None
        self._weighed: WeighedStep | None = None
        self._metrics: StepMetrics | None = None
        self._schedulers.release()
        self._transaction.forget_run()
        self._transaction.find_comm, self._transaction.usual_weight = alone, 1.0

    def connect(
        self, model: Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[Module, list[Optimizer], list[Any]]:
        ddp = model if isinstance(model, DistributedDataParallel) else None
        module: Any = ddp.module if ddp else model
        if not isinstance(module, pl.LightningModule | pytorch_lightning.LightningModule):
            raise ConfigError(
                f"RTXPrecision cannot guard a model inside {type(model).__name__}. Use it with the "
                "strategies 'rtx' and 'ddp', or on one device."
            )
        trainer, transaction = module.trainer, self._transaction
        self._cast_on(trainer.strategy.root_device.type)
        if trainer.state.fn != "fit":
            return model, optimizers, lr_schedulers
        transaction.forget_run()
        transaction.watch(module)
        if not (trainer.global_step and self._has_strategy):
            transaction.residuals.clear()
        transaction.expect(optimizers)
        if not self._has_strategy:
            self._link(None, ddp.process_group if ddp else None)
            self._transforms.distribute(module, model, None, {})
        for optimizer in optimizers:
            refuse_lbfgs(optimizer, transaction.scale.is_active, trainer.accumulate_grad_batches)
            self._transforms.add_optimizer(optimizer)
        self._fitting, self._weighed = module, WeighedStep(module, self._backward)
        return model, optimizers, lr_schedulers

    def _link(self, ring: Ring | None, group: Any) -> None:
        """Say with whom the steps are agreed. No group stands for one device."""
        if ring:
            link_residuals(ring, self._transaction.residuals)
        self._transaction.find_comm = partial(find_comm, ring, group) if group else alone
        self._metrics = StepMetrics(self.scaler, ring)

    def convert_module(self, module: Module) -> Module:
        if not self._has_strategy:  # which has done so before a checkpoint was loaded
            self._transforms.release()
        return super().convert_module(module)

    @contextlib.contextmanager
    def val_step_context(self) -> Iterator[None]:
        with self.forward_context(), self._transforms.calling(self._fitting):
            yield

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        module, transaction = self._fitting, self._transaction
        assert module is not None
        assert self._weighed is not None
        self._schedulers.release()
        transaction.statistics.remember()
        if not module.automatic_optimization:
            transaction.reduction = Reduction()
            with self.forward_context():
                yield
            self._end_batch(module.trainer, module.trainer.global_step)
            return
        accumulation = module.trainer.accumulate_grad_batches
        transaction.reduction = Reduction("mean" if self._averages else "sum", accumulation)
        weighed = self._weighed.installed(self._sample_count())
        with self.forward_context(), self._transforms.calling(module), weighed:
            yield

    def pre_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        if self._fitting is None:
            raise ConfigError("With Fabric, use lightning_rtx.fabric.RTXPrecision.")
        return super().pre_backward(tensor, module)

    def backward(  # type: ignore[override]
        self,
        tensor: Tensor,
        model: pl.LightningModule,
        optimizer: Any,
        *args: Any,
        num_items: Any = None,
        **kwargs: Any,
    ) -> None:
        assert self._weighed is not None
        if model.automatic_optimization:
            counts = self._weighed.counts
        else:
            counts = counts_of(num_items, self._sample_count())
            tensor = tensor if counts.weight else self._backward.empty_loss([tensor])
        with self._backward.running(tensor, counts) as scaled:
            model.backward(scaled, *args, **kwargs)
        if not model.automatic_optimization:  # another forward may follow
            self._transaction.statistics.remember()

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: pl.LightningModule, closure: Any, **kwargs: Any
    ) -> Any:
        optimizer = self._unwrap(optimizer)
        if type(optimizer).__name__ == "_MockOptimizer":  # `configure_optimizers` returned None
            return super().optimizer_step(optimizer, model, closure, **kwargs)

        def after_closure() -> None:
            if self._user_sees_gradients():
                self._transaction.unscale(optimizer)
            self._after_closure(model, optimizer)

        run = partial(optimizer.step, **kwargs)
        result = stepping.step(self._transaction, optimizer, closure, after_closure, run)
        if model.automatic_optimization:
            self._end_batch(model.trainer, model.trainer.global_step + 1)
        else:
            self._transaction.statistics.remember()
        return result

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # Each import's own method passes over a module of the other, without a word.
        framework_of(model.trainer).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        in_step = not self._user_sees_gradients()
        stepping.clip(self._transaction, self._unwrap(optimizer), clip_val, in_step=in_step)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._transaction.unscale(self._unwrap(optimizer))
        gradients.clip_by_value(gradients.parameters_of(optimizer), clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning files a subclass's state under that class's name.
        checkpoint[_KEY] = self.state_dict() | residual_state.gathered(self._transaction)
        if not self._has_strategy and self._transforms.amp.level == "o2":
            for model in self._transforms.models:
                checkpoint["state_dict"] = self._transforms.weights.state_dict(model)
        if self.scaler.is_enabled():
            checkpoint[_STOCK_KEY] = self.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in (_KEY, _STOCK_KEY, "native_amp_scaling_state"):
            if key in checkpoint:
                self.load_state_dict(checkpoint[key])
                return

    def teardown(self) -> None:
        self._transforms.finish(orderly=False)  # a strategy that shards has done so already
        self._forget_fit()

    def _end_batch(self, trainer: pl.Trainer, global_step: int) -> None:
        decisions = self._transaction.update()
        if decisions and not any(decision.is_clean for decision in decisions):
            self._schedulers.hold(trainer)
            averaging = framework_of(trainer).callbacks.WeightAveraging
            holds.hold_weight_averaging(trainer, averaging, global_step)
        if decisions and self._metrics:
            metrics.publish(trainer, self._metrics.read())

    def _sample_count(self) -> int | None:
        return self._samples() if self._samples else None

    def _user_sees_gradients(self) -> bool:
        """Whether any of the user's code runs between the agreement and the step."""
        module: Any = self._fitting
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
                for hook in _GRADIENT_HOOKS
                if hasattr(base, hook)
            )
        )

    def _unwrap(self, optimizer: Any) -> Optimizer:
        is_wrapped = isinstance(optimizer, _WRAPPERS)
        return optimizer.optimizer if is_wrapped else optimizer
