"""The Trainer's strategy: DDP with the ring as its communication hook."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._config import ConfigSource, accumulation_for
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import saving, termination
from lightning_rtx._lightning.elasticity import ElasticityCallback
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.lockstep import Lockstep
from lightning_rtx._lightning.overrides import Overrides
from lightning_rtx._lightning.ranks import Ranks
from lightning_rtx._lightning.training_step import NoBatch
from lightning_rtx._ring.peers import Peers
from lightning_rtx._ring.ring import Ring, close_after, peers_of
from lightning_rtx._step import start

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class TrainerStrategy(Ranks, _Base):
    """Mixed into the `DDPStrategy` of either import of Lightning."""

    strategy_name = "rtx"

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        super().__init__(config, **ddp_kwargs)
        self.ring: Ring | None = None
        """The ring of the current or latest `fit`. None before that, or with `ring.enable` off."""
        self._merged: tuple[int, int] | None = None
        """The Trainer's accumulation before and after the config changed it."""
        self._overrides = Overrides()
        self._has_started = False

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

    def setup_environment(self) -> None:
        super().setup_environment()
        self._configure(self.precision_plugin)
        if self._trainer.state.fn == "fit":
            self._merge_gradients()
            self._elasticity()
            self._has_started = False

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
        if isinstance(self.model, DistributedDataParallel):
            termination.install(trainer, self.precision_plugin._transaction, self._overrides)
            if self.world_size > 1:
                group, timeout = self.model.process_group, self.config.ring.timeout
                peers = peers_of(self.ring) if self.ring else Peers(group, timeout)
                Lockstep(trainer, peers, self._overrides)

    def configure_ddp(self) -> None:
        start.require_same_run(
            self.config,
            self._trainer.lightning_module,
            self.root_device,
            precision=self.precision_plugin.precision,
            accumulate_grad_batches=self._trainer.accumulate_grad_batches,
        )
        self.ring = None
        self._choose_ddp_kwargs(self._trainer.lightning_module)
        super().configure_ddp()

    def _register_ddp_hooks(self) -> None:
        if not self.config.ring.enable:
            super()._register_ddp_hooks()
            return
        assert isinstance(self.model, DistributedDataParallel)
        # Made here and not in `__init__`, because a spawning launcher pickles the strategy.
        self.ring = Ring(self._ddp_kwargs.get("process_group"), **self.config.ring.model_dump())
        self.ring.attach(self.model)
        self.precision_plugin._ring = self.ring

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

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.is_global_zero:
            saving.save(self.checkpoint_io, checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self.ring is not None:
            close_after(self.ring, exception)

    def teardown(self) -> None:
        self._overrides.clear()
        if self.ring is not None:
            self.ring.close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "ring": None}
