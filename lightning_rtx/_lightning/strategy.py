"""The Trainer's strategy: DDP with the ring as its communication hook."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.fabric.strategies import _StrategyRegistry
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._config import ConfigSource, RTXConfig, flatten, resolve_config
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import ddp_arguments, metrics
from lightning_rtx._ring.hook import parameter_facts
from lightning_rtx._ring.peers import Peers, duration
from lightning_rtx._ring.ring import Ring, abandon, describe_ring
from lightning_rtx._ring.stats import RingStats

_START_METHODS = {"rtx": "popen", "rtx_spawn": "spawn", "rtx_notebook": "fork"}
_START_SECONDS = 300.0


class RTXStrategy(DDPStrategy):
    """DDP whose gradients travel through a compressed, overlapped ring.

    Args:
        config: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **ddp_kwargs: Any argument of `DDPStrategy` or `DistributedDataParallel`.
    """

    strategy_name = "rtx"

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        ddp_arguments.check_names(ddp_kwargs)
        super().__init__(**ddp_kwargs)
        self.config = config
        self.ring: Ring | None = None
        """The ring of the current or latest `fit`. None before that, or with `ring.enable` off."""
        self._given = ddp_kwargs
        self._user_ddp_kwargs = self._ddp_kwargs
        self._logged = RingStats()

    @property
    def config(self) -> RTXConfig:
        return self._config

    @config.setter
    def config(self, source: ConfigSource) -> None:
        self._config = resolve_config(source)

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
            rank_zero_info(self._start_line())

    def _start_line(self) -> str:
        size, device = self.world_size, self.root_device
        parts = [
            f"{size} rank{'s' * (size > 1)} on {device.type}",
            describe_ring(self.config.ring, size, device),
            f"precision {self.precision_plugin.precision}",
        ]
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
        if self._user_ddp_kwargs.get("static_graph") and module.trainer.accumulate_grad_batches > 1:
            raise ConfigError(
                "static_graph=True cannot be combined with accumulate_grad_batches="
                f"{module.trainer.accumulate_grad_batches}: torch's DDP fails on that pair. "
                "Drop one of them."
            )
        self.ring, self._logged = None, RingStats()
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

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: pl.LightningModule | Module | None = None,
        **kwargs: Any,
    ) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self.lightning_module is not None and self.lightning_module.automatic_optimization:
            self._log_step()
        return result

    def post_training_step(self) -> None:
        if self.lightning_module is not None and not self.lightning_module.automatic_optimization:
            self._log_step()

    def _log_step(self) -> None:
        if self.ring is not None and self.lightning_module is not None:
            before, self._logged = self._logged, self.ring.stats
            metrics.publish(
                self.lightning_module.trainer, metrics.ring_metrics(self._logged - before)
            )

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self.ring is not None:
            abandon(self.ring)

    def teardown(self) -> None:
        if self.ring is not None:
            self.ring.close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "ring": None}
