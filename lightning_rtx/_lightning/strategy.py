"""The Trainer's strategy: DDP with the ring as its communication hook."""

import contextlib
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.fabric.strategies import _StrategyRegistry
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._config import ConfigSource, RTXConfig, accumulation_for, flatten, resolve_config
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import ddp_arguments, saving, termination, torchrun
from lightning_rtx._lightning.elasticity import TrainerElasticity
from lightning_rtx._lightning.overrides import Overrides
from lightning_rtx._lightning.precision import TrainerPrecision
from lightning_rtx._lightning.training_step import NoBatch
from lightning_rtx._ring.hook import parameter_facts
from lightning_rtx._ring.peers import Peers, duration
from lightning_rtx._ring.ring import Ring, close_after, describe_ring

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_START_METHODS = {"rtx": "popen", "rtx_spawn": "spawn", "rtx_notebook": "fork"}
_START_SECONDS = 300.0


class TrainerStrategy(_Base):
    """Mixed into the `DDPStrategy` of either import of Lightning."""

    strategy_name = "rtx"
    framework: ClassVar[ModuleType]
    precision_class: ClassVar[type[TrainerPrecision]]
    elasticity_class: ClassVar[type[TrainerElasticity]]

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        ddp_arguments.check_names(ddp_kwargs)
        self.config = config
        super().__init__(**ddp_kwargs)
        self.ring: Ring | None = None
        """The ring of the current or latest `fit`. None before that, or with `ring.enable` off."""
        self._given = ddp_kwargs
        self._user_ddp_kwargs = self._ddp_kwargs
        self._merged: tuple[int, int] | None = None
        """The Trainer's accumulation before and after the config changed it."""
        self._overrides = Overrides()
        self._has_started = False

    @property
    def config(self) -> RTXConfig:
        return self._config

    @config.setter
    def config(self, source: ConfigSource) -> None:
        self._config = resolve_config(source)

    @property
    def precision_plugin(self) -> Any:
        return self._precision_plugin or self.framework.plugins.Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        # The Trainer assigns the plugin that its flag stands for. None stays None, since a plugin
        # that a strategy brings along would silently override that flag.
        self._precision_plugin = plugin and self.precision_class._replacing(plugin)
        if plugin:
            with contextlib.suppress(ConfigError):  # raised at setup, unless it is mended by then
                self._configure_precision()

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        self._num_nodes = torchrun.nodes(num_nodes)

    def _configure_precision(self) -> None:
        device = self.parallel_devices[0].type if self.parallel_devices else None
        self.precision_plugin._configure(self.config.amp, device)

    @classmethod
    def register_strategies(cls, strategy_registry: _StrategyRegistry) -> None:
        for name, start_method in _START_METHODS.items():
            for suffix, extra in [
                ("", {}),
                ("_find_unused_parameters_true", {"find_unused_parameters": True}),
            ]:
                strategy_registry.register(
                    name + suffix,
                    cls,
                    description=f"DDP over a compressed ring, with start method '{start_method}'",
                    override=True,
                    start_method=start_method,
                    **extra,
                )

    def setup_environment(self) -> None:
        torchrun.warn_of_shared_store()
        super().setup_environment()
        assert self.lightning_module is not None
        self._configure_precision()
        if self.lightning_module.trainer.state.fn == "fit":
            self._merge_gradients(self.lightning_module)
            self._elasticity()
            self._has_started = False

    def _elasticity(self) -> TrainerElasticity | None:
        trainer: Any = self.lightning_module and self.lightning_module.trainer
        found = [item for item in trainer.callbacks if isinstance(item, TrainerElasticity)]
        if len(found) > 1:
            raise ConfigError("The Trainer has two ElasticityCallbacks. Keep one.")
        if not found and self.config.elasticity.enabled:
            found.append(self.elasticity_class())
            trainer.callbacks.insert(0, found[0])
        return found[0] if found else None

    def _merge_gradients(self, module: pl.LightningModule) -> None:
        trainer, merge = module.trainer, self.config.gradient_merge
        if merge.enable and not module.automatic_optimization:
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

    def setup_distributed(self) -> None:
        if dist.is_initialized() or self._given.get("timeout") is not None:
            super().setup_distributed()
            return
        # Starting the other ranks may take longer than a short timeout meant for training.
        self._timeout = duration(max(self.config.ring.timeout, _START_SECONDS))
        super().setup_distributed()
        self._timeout = duration(self.config.ring.timeout)
        dist.distributed_c10d._set_pg_timeout(self._timeout)

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        if isinstance(self.model, DistributedDataParallel):
            transaction = self.precision_plugin._transaction
            termination.install(trainer, transaction, self._overrides, self.framework)

    def process_dataloader(self, dataloader: object) -> object:
        """With the training loader, the accumulation is final."""
        module = self.lightning_module
        if module is not None and module.trainer.training and not self._has_started:
            self._has_started = True
            self._refuse_static_accumulation(module.trainer)
            self.framework.utilities.rank_zero_info(self._start_line())
        return dataloader

    def _refuse_static_accumulation(self, trainer: pl.Trainer) -> None:
        if self._user_ddp_kwargs.get("static_graph") and trainer.accumulate_grad_batches > 1:
            raise ConfigError(
                "static_graph=True cannot be combined with accumulate_grad_batches="
                f"{trainer.accumulate_grad_batches}: torch's DDP fails on that pair. Drop one of "
                "them."
            )

    def _start_line(self) -> str:
        size, device = self.world_size, self.root_device
        parts = [
            f"{size} rank{'s' * (size > 1)} on {device.type}",
            describe_ring(self.config.ring, size, device),
            f"precision {self.precision_plugin.precision}",
        ]
        if elasticity := self._elasticity():
            parts.append(str(elasticity.plan))
        return "lightning-rtx: " + ", ".join(parts)

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module is not None
        assert dist.group.WORLD is not None
        # Before DDP's own comparison, which raises on some ranks and leaves the others waiting.
        Peers(dist.group.WORLD, max(self.config.ring.timeout, _START_SECONDS)).require_same(
            {
                **flatten(self.config),
                "precision": self.precision_plugin.precision,
                "accumulate_grad_batches": module.trainer.accumulate_grad_batches,
                **parameter_facts(module),
            },
            self.root_device,
        )
        self.ring = None
        self._ddp_kwargs = self._user_ddp_kwargs
        if self.config.ring.enable:
            ddp_arguments.refuse_other_hooks(self._given)
            self._ddp_kwargs = ddp_arguments.tuned_defaults(self._user_ddp_kwargs)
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

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch = super().batch_to_device(batch, *args, **kwargs)
        module = self.lightning_module
        if batch is None and module and module.trainer.training and module.automatic_optimization:
            return NoBatch()
        return batch

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        io = self.checkpoint_io
        if self.is_global_zero and not saving.save_durably(
            io, checkpoint, filepath, storage_options
        ):
            super().save_checkpoint(checkpoint, filepath, storage_options)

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
