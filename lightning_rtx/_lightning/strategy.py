"""The Trainer's strategy: DDP with the ring as its communication hook."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch.distributed as dist
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.ring import Ring, close_after, comm_of
from lightning_rtx._config import ConfigSource, accumulation_for
from lightning_rtx._errors import AGREED_ERRORS, ConfigError
from lightning_rtx._lightning import averaging, saving, spawning, termination, tuning
from lightning_rtx._lightning.casting import Casting
from lightning_rtx._lightning.elasticity import ElasticityCallback
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.lockstep import Lockstep
from lightning_rtx._lightning.overrides import Overrides
from lightning_rtx._lightning.ranks import Ranks
from lightning_rtx._lightning.training_step import NoBatch
from lightning_rtx._params.masters import full_optimizer_state
from lightning_rtx._step import start
from lightning_rtx._transforms import qat
from lightning_rtx._transforms.run import Transforms

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class TrainerStrategy(Ranks, _Base):
    """Mixed into the `DDPStrategy` of either import of Lightning."""

    strategy_name = "rtx"

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        gradient_as_bucket_view: bool | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        # Named, since LightningCLI would otherwise pass DDP's default as if the user had set it.
        if gradient_as_bucket_view is not None:
            ddp_kwargs["gradient_as_bucket_view"] = gradient_as_bucket_view
        super().__init__(config, **ddp_kwargs)
        self.ring: Ring | None = None
        """The ring of the current or latest `fit`. None before that, or with `ring.enable` off."""
        self._merged: tuple[int, int] | None = None
        """The Trainer's accumulation before and after the config changed it."""
        self._overrides = Overrides()
        self._has_started = self._has_failed = self._will_tune = False

    @property
    def precision_plugin(self) -> Any:
        return self._precision_plugin or self._precision_class._plugins.Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = self._own_plugin(plugin)

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _transforms(self) -> Transforms:
        return self.precision_plugin._transforms

    @property
    def _is_fitting(self) -> bool:
        return self._trainer.state.fn == "fit"

    def setup_environment(self) -> None:
        super().setup_environment()
        self._transforms.release()
        self._configure(self.precision_plugin)
        self._transforms.start(self.config, self._world())
        self._has_failed = self._has_started = False
        self._will_tune = self._is_fitting and self.config.tuning.enable
        if self._will_tune:
            tuning.check(self.lightning_module)
        if self._is_fitting:
            averaging.prepare(self._trainer, self._transforms)
            self._merge_gradients()
            self._elasticity()

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = spawning.launcher_for(self)

    def setup_distributed(self) -> None:
        self._start_group(super().setup_distributed)

    def _elasticity(self) -> ElasticityCallback | None:
        callbacks = self._trainer.callbacks
        found = [item for item in callbacks if isinstance(item, ElasticityCallback)]
        if len(found) > 1:
            raise ConfigError("The Trainer has two ElasticityCallbacks. Keep one.")
        if not found and self.config.elasticity.enabled:
            found.append(ElasticityCallback())
            callbacks.insert(0, found[0])
        return found[0] if found else None

    def _merge_gradients(self) -> None:
        trainer, merge = self._trainer, self.config.gradient_merge
        if merge.enable and not trainer.lightning_module.automatic_optimization:
            raise ConfigError(
                "gradient_merge cannot be used with manual optimisation, where training_step "
                "decides when to step. Accumulate there, and turn the section off."
            )
        flag = trainer.accumulate_grad_batches
        if self._merged and flag == self._merged[1]:
            flag = self._merged[0]
        trainer.accumulate_grad_batches = accumulation_for(flag, "accumulate_grad_batches", merge)
        self._merged = flag, trainer.accumulate_grad_batches
        self.precision_plugin._averages = merge.avg or not merge.enable

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        if self._is_fitting:
            termination.install(trainer, self.precision_plugin._transaction, self._overrides)
            if self.world_size > 1:
                group, timeout = self._group, self.config.ring.timeout
                comm = comm_of(self.ring) if self.ring else Communicator(group, timeout)
                Lockstep(trainer, comm, self._overrides)

    @property
    def _group(self) -> Any:
        return self._user_ddp_kwargs.get("process_group") or dist.group.WORLD

    def model_to_device(self) -> None:
        if not (self._is_fitting and self._transforms.replaces_ddp) or self._will_tune:
            super().model_to_device()

    def configure_ddp(self) -> None:
        start.require_same_run(
            self.config,
            self._trainer.lightning_module,
            self.root_device,
            precision=self.precision_plugin.precision,
            accumulate_grad_batches=self._trainer.accumulate_grad_batches,
        )
        self.ring = None
        if self._will_tune:
            start.share_state(self._trainer.lightning_module, self.world_size)
        else:
            self._distribute()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._will_tune:
            self._will_tune = False
            tuning.tune(self._trainer, self._user_ddp_kwargs, batch, batch_idx)
            self._distribute()

    def _distribute(self) -> None:
        module, given = self._trainer.lightning_module, self._user_ddp_kwargs
        self._choose_ddp_kwargs(module)
        if not self._transforms.replaces_ddp:
            super().configure_ddp()
        if self.config.ring.enable:  # not in `__init__`: a spawning launcher pickles the strategy
            self.ring = start.ring_for(self.config, given.get("process_group"))
        self.precision_plugin._link(self.ring, self._group)
        self._transforms.distribute(
            module, module if self.model is None else self.model, self.ring, given
        )

    def _register_ddp_hooks(self) -> None:
        if not self.config.ring.enable:
            super()._register_ddp_hooks()

    def process_dataloader(self, dataloader: object) -> object:
        """With the training loader, the accumulation and the plan are final."""
        trainer = self._trainer
        if trainer.training and not self._has_started:
            self._has_started = True
            start.refuse_static_accumulation(self._ddp_kwargs, trainer.accumulate_grad_batches)
            plan = elasticity.plan if (elasticity := self._elasticity()) else None
            facts = self.world_size, self.root_device, self.precision_plugin.precision, plan
            framework_of(trainer).utilities.rank_zero_info(start.start_line(self.config, *facts))
        return dataloader

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch = super().batch_to_device(batch, *args, **kwargs)
        module = self.lightning_module
        if batch is None and module and module.trainer.training and module.automatic_optimization:
            return NoBatch()
        return batch

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._transforms.weights.state_dict(self._trainer.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._transforms.stage:
            return full_optimizer_state(optimizer, wanted=self.is_global_zero)
        return super().optimizer_state(optimizer)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        self._transforms.quantize(module := self._trainer.lightning_module)
        qat.load_ranges(module, checkpoint.get(qat.CHECKPOINT_KEY, {}))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.is_global_zero:
            if self.lightning_module and (ranges := qat.ranges_of(self.lightning_module)):
                checkpoint = checkpoint | {qat.CHECKPOINT_KEY: ranges}
            saving.save(self.checkpoint_io, checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        is_at_setup = isinstance(exception, ConfigError) and not self._has_started
        self._has_failed = not (is_at_setup or isinstance(exception, AGREED_ERRORS))
        if self.ring is not None:
            close_after(self.ring, exception)

    def teardown(self) -> None:
        self._overrides.clear()
        if isinstance(self.precision_plugin, Casting):
            self._transforms.finish(orderly=not self._has_failed)
            if self._start_method != "popen" and not self._has_failed:
                self._transforms.release()  # the main process gets only the `state_dict`
        if self.ring is not None:
            self.ring.close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "ring": None}
