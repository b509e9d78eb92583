"""The base of the strategies of the Trainer and of Fabric."""

import contextlib
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._checkpoint import Ranks, write_checkpoint
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning as private
from lightning_rtx._config import ConfigSource, RTXConfig, resolve_config, unknown_name
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends import registry
from lightning_rtx._frontends.ring import Ring
from lightning_rtx._session import (
    Session,
    World,
    check_link,
    check_no_other_hook,
    prepare_environment,
    shelter_spawned_workers,
    starting_group,
    usable_backend,
)

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class StrategyBase:
    """The config, the registered names and the start-up. It comes before a `DDPStrategy`."""

    _precision_class: ClassVar[type[Any]]
    _stands_for_one_device = False
    """Whether the script has asked for one device and no DDP, so that its model is not wrapped."""

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        stock = next(base for base in type(self).__mro__ if base.__name__ == "DDPStrategy")
        _check_names(ddp_kwargs, stock)
        self._set_up(config, ddp_kwargs)
        super().__init__(**ddp_kwargs)

    def _set_up(self, config: ConfigSource, given: dict[str, Any]) -> None:
        self.config, self._given = config, given
        self._plugin: Any = None

    def _take_over(self, config: ConfigSource) -> None:
        """Do what `__init__` has not, on a connected stock strategy that was given this class."""
        self._set_up(config, {"timeout": private.timeout(self)})

    @property
    def config(self) -> RTXConfig:
        return self._config

    @config.setter
    def config(self, source: ConfigSource) -> None:
        self._config = resolve_config(source)

    @property
    def ring(self) -> Ring | None:
        """The ring of the current or latest run. It is None before that, or if it is disabled."""
        return self._plugin and self._plugin._latest_ring()

    @property
    def _session(self) -> Session:
        return self._plugin._session

    @property
    def _latest_session(self) -> Session | None:
        """For hooks that the framework also calls before the first run."""
        return self._plugin and self._plugin._latest_session

    @property
    def num_nodes(self) -> int:
        """The script's own number, or torchrun's if the script leaves it at 1."""
        if private.num_nodes(self) != 1 or not dist.is_torchelastic_launched():
            return private.num_nodes(self)
        ranks, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return max(1, ranks // local)

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        private.num_nodes.set(self, num_nodes)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        registry.register(strategy_registry, cls)

    def synchronize_workers(self) -> None:
        """Under local steps, complete an exchange, so that all ranks hold one model.

        All ranks call this together. Without local steps it does nothing.
        """
        if self._latest_session:
            self._latest_session.synchronize_workers()

    def _take_plugin(self, plugin: Any) -> Any:
        """The framework assigns the plugin that its flag stands for, and gets ours in its place.

        None stays None, since a plugin that a strategy brings along would override that flag.
        """
        self._plugin = plugin and self._precision_class._replacing(plugin)
        if self._plugin:
            with contextlib.suppress(ConfigError):  # raised at setup, unless it is mended by then
                self._configure_plugin()
        return self._plugin

    def _configure_plugin(self) -> None:
        devices = getattr(self, "parallel_devices", None)  # which `__init__` sets after the plugin
        self._plugin._has_strategy = True
        self._plugin._configure(self.config.amp, devices[0].type if devices else None)

    @private.group_backend.override
    def _choose_backend(self) -> str:
        return usable_backend(private.group_backend(super())())

    def _start_group(self, stock_start: Callable[[], None]) -> None:
        prepare_environment()
        with contextlib.ExitStack() as stack:
            # LightningCLI passes the default, which then says nothing.
            if self._given.get("timeout") in (None, dist.default_pg_timeout):
                private.timeout.set(self, stack.enter_context(starting_group(self.config.ring)))
            stock_start()
        check_link(self._world().device)

    def _check_no_other_hook(self) -> None:
        check_no_other_hook(
            self.config, **{name: self._given.get(name) for name in _HOOK_ARGUMENTS}
        )

    def _make_ddp(self: Any, module: Module, keywords: dict[str, Any]) -> DistributedDataParallel:
        """Make DDP on the current stream.

        Lightning makes it on a new one. DDP's hooks then run there, and nothing orders them behind
        the optimizer's step unless autograd hands them a gradient.
        """
        cards = None if self.root_device.type == "cpu" else [self.root_device.index]
        return DistributedDataParallel(module, device_ids=cards, **keywords)

    def _world(self: Any) -> World:
        return World(self.world_size, self.num_processes, self.root_device)

    def _collective(self, *, is_barrier: bool = False) -> AbstractContextManager[None]:
        return (
            self._latest_session.collective(is_barrier=is_barrier)
            if self._latest_session
            else contextlib.nullcontext()
        )

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._collective(is_barrier=True):
            super().barrier(*args, **kwargs)  # type: ignore[misc]

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            return super().broadcast(*args, **kwargs)  # type: ignore[misc]

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            if (
                self._latest_session
                and self._latest_session.data
                and self._latest_session.data.config.shares
            ):
                name = "the shape of all_gather's tensor, which elasticity.shares may change"
                self._latest_session.require_same({name: list(tensor.shape)}, tensor.device)
            return super().all_gather(tensor, *args, **kwargs)  # type: ignore[misc]

    def _building_on_card(self) -> AbstractContextManager[Any]:
        session = self._latest_session
        return session.building_on_card() if session else contextlib.nullcontext()

    def process_dataloader(self, dataloader: Any) -> Any:
        shelter_spawned_workers(dataloader)
        return dataloader

    @contextlib.contextmanager
    def _mapping_checkpoints(self: Any) -> Iterator[None]:
        """Map a checkpoint into memory, where each rank of a machine would read all of it."""

        def load(original: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
            if not (os.path.isfile(path) and zipfile.is_zipfile(path)):
                return original(path, **kwargs)
            return torch.load(
                path, "cpu", mmap=True, weights_only=kwargs.get("weights_only", False)
            )

        with contextlib.closing(Overrides()) as overrides:
            is_stock = type(self.checkpoint_io).__name__ == "TorchCheckpointIO"
            if is_stock and self._latest_session and self._latest_session.checkpointer.maps_files:
                overrides.put(self.checkpoint_io, "load_checkpoint", load)
            yield

    def _write(self: Any, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
        """Write so that a kill cannot harm the checkpoint before.

        Lightning writes in the temporary folder and then moves the file, which across file systems
        is a copy over the old one. The user's own I/O plugin, and a remote store, are left alone.
        """
        if not self.is_global_zero:
            return
        if type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and options is None:
            system, local = url_to_fs(str(path))
            if isinstance(system, LocalFileSystem):
                write_checkpoint(checkpoint, Path(local))
                return
        self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)


def calling_ranks() -> Ranks:
    """Tell which ranks make the save or the load that the caller is part of.

    The frameworks' own calls end in a barrier, so all ranks make them. A script may also call the
    strategy's methods on whichever ranks it likes.
    """
    return "all" if private.is_in_save_or_load() else "unknown"


def saving_ranks() -> Ranks:
    """As `calling_ranks`, except that one rank may save by itself after an exception."""
    return "unknown" if sys.exc_info()[1] else calling_ranks()


def unwrapped(module: Module) -> Module:
    return module.module if isinstance(module, DistributedDataParallel) else module


def _check_names(given: dict[str, Any], strategy: type[Any]) -> None:
    """`DDPStrategy` would swallow a misspelt keyword."""
    known = {
        *inspect.signature(strategy).parameters,
        *inspect.signature(DistributedDataParallel).parameters,
    } - {"kwargs", "module", "device_ids"}
    for name in sorted(given.keys() - known):
        for section, fields in RTXConfig().to_dict().items():
            if name == section or name in fields:
                inner = "..." if name == section else f"{{'{name}': {given[name]!r}}}"
                raise ConfigError(
                    f"'{name}' belongs in the config: RTXStrategy({{'{section}': {inner}}})."
                )
        raise unknown_name("RTXStrategy argument", name, sorted(known))
