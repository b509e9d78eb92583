"""What the strategies of the Trainers and of Fabric share."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch.distributed as dist
from torch.nn import Module

from lightning_rtx._config import ConfigSource, RTXConfig, resolve_config
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import ddp_arguments
from lightning_rtx._lightning.casting import Casting
from lightning_rtx._step import start
from lightning_rtx._transforms.run import World

_START_METHODS = {"rtx": "popen", "rtx_spawn": "spawn", "rtx_notebook": "fork"}


class Ranks:
    """Comes before a `DDPStrategy` among a class's bases."""

    _precision_class: ClassVar[type[Any]]
    parallel_devices: Any
    _num_nodes: int
    _timeout: Any
    _ddp_kwargs: dict[str, Any]

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        stock = next(base for base in type(self).__mro__ if base.__name__ == "DDPStrategy")
        ddp_arguments.check_names(ddp_kwargs, stock)
        self.config = config
        super().__init__(**ddp_kwargs)
        self._given = ddp_kwargs
        self._user_ddp_kwargs = self._ddp_kwargs

    @property
    def config(self) -> RTXConfig:
        return self._config

    @config.setter
    def config(self, source: ConfigSource) -> None:
        self._config = resolve_config(source)

    @property
    def num_nodes(self) -> int:
        """The script's own number, or torchrun's if the script leaves it at 1."""
        if self._num_nodes != 1 or not dist.is_torchelastic_launched():
            return self._num_nodes
        ranks, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return max(1, ranks // local)

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        self._num_nodes = num_nodes

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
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

    def _own_plugin(self, plugin: Any) -> Any:
        """The framework assigns the plugin that its flag stands for, and gets ours in its place.

        None stays None, since a plugin that a strategy brings along would override that flag.
        """
        if plugin is not None:
            plugin = self._precision_class._replacing(plugin)
            with contextlib.suppress(ConfigError):  # raised at setup, unless it is mended by then
                self._configure(plugin)
        return plugin

    def _configure(self, plugin: Casting) -> None:
        device = self.parallel_devices[0].type if self.parallel_devices else None
        plugin._has_strategy = True
        plugin._configure(self.config.amp, device)

    def _start_group(self, stock_start: Callable[[], None]) -> None:
        start.warn_of_shared_store()
        # LightningCLI passes the default, which then says nothing.
        if self._given.get("timeout") not in (None, dist.default_pg_timeout):
            stock_start()
            return
        with start.starting_group(self.config) as self._timeout:
            stock_start()

    def _choose_ddp_kwargs(self, module: Module) -> None:
        if self.config.ring.enable:
            ddp_arguments.refuse_other_hooks(self._given)
        self._ddp_kwargs = start.ddp_arguments(self.config, self._user_ddp_kwargs, module)

    def _world(self: Any) -> World:
        return World(self.world_size, self.num_processes, self.root_device)
