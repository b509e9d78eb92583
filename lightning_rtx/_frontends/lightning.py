"""What the Trainer and Fabric share: the bases of their precision plugins and strategies."""

import contextlib
import functools
import inspect
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self

from lightning_rtx import _registry, _workers
from lightning_rtx._checkpoint.saving import naming_a_full_disk
from lightning_rtx._comm import (
    check_link,
    order_nccl_launches,
    starting_group,
    usable_backend,
)
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning as private
from lightning_rtx._config import AmpConfig, ConfigSource, RTXConfig, resolve_config, unknown_name
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._durable import replacing
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.ddp import Faces, Ring
from lightning_rtx._frontends.grad_scaler import follows_assigned_scaler
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._frontends.precision import (
    PRECISIONS,
    Given,
    check_precision,
    configure,
    following,
)
from lightning_rtx._params import gather_for_save
from lightning_rtx._session import RunState, Session, World
from lightning_rtx._session.ddp import check_no_other_hook, warn_of_shared_store

if TYPE_CHECKING:
    from lightning.fabric.plugins import Precision as _Base
else:
    _Base = object

_DOUBLE, _NAME = "64-true", "the precision plugin"
_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class PrecisionBase(_Base):
    """Holds the run's `Session`, and leaves casting to the stock plugin of the same precision.

    It also passes for that plugin, in `isinstance` and in its attributes, since callbacks such as
    `ThroughputMonitor` read the compute dtype so.
    """

    _plugins: ClassVar[ModuleType]
    """The framework's package of plugins."""
    _front_end: ClassVar[str]

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        check_precision(precision)
        self._loop = Loop(Session.bare(RunState(), size=1))
        self._faces = Faces(self._loop)
        self.scaler = self._faces.scaler
        """Outside fp16, its scale is fixed at 1."""
        self._has_strategy = False
        """Whether our strategy runs it, and so begins each session."""
        self._flag, self._given, self._device_type = precision, Given(_NAME, amp_fields), "cpu"
        self._configure(AmpConfig())

    @classmethod
    def _replacing(cls, plugin: Any) -> Self:
        """Make ours in place of the stock plugin that a precision flag stands for."""
        if isinstance(plugin, PrecisionBase):
            if plugin._front_end != cls._front_end:
                raise ConfigError(f"With {cls._front_end}, use {cls.__module__}.RTXPrecision.")
            return plugin  # type: ignore[return-value]
        stock = ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision")
        if type(plugin) not in [getattr(cls._plugins, name) for name in stock]:
            raise ConfigError(
                f"The precision plugin {type(plugin).__name__} cannot be used with lightning-rtx, "
                f"whose own plugin guards each step. Use one of {', '.join(PRECISIONS)}, or "
                "subclass RTXPrecision."
            )
        ours = cls("32-true" if plugin.precision == _DOUBLE else plugin.precision)
        ours._flag = plugin.precision
        ours._given = following(_NAME, getattr(plugin, "scaler", None))
        ours._configure(AmpConfig())
        return ours

    @property
    def _session(self) -> Session:
        return self._loop.session

    def _configure(self, config: AmpConfig, device_type: str | None = None) -> None:
        self._amp = configure(self._session.state, self._flag, config, self._given)
        self.precision = self._amp.precision  # type: ignore[assignment]
        self._cast_on(device_type or self._device_type)

    def _cast_on(self, device_type: str) -> None:
        plugins, name, self._device_type = self._plugins, self.precision, device_type
        if name.endswith("mixed"):
            scaler = self.scaler if name == "16-mixed" else None  # or it makes a GradScaler
            self._stock = plugins.MixedPrecision(name, device_type, scaler)
        elif name == "bf16-true":
            self._stock = plugins.HalfPrecision(name)
        else:
            self._stock = plugins.DoublePrecision() if name == _DOUBLE else plugins.Precision()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return _passing_for(type(self), type(vars(self).get("_stock", self)))  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if not follows_assigned_scaler(self, name, value):
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(stock := vars(self).get("_stock"), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(stock, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return object.__new__, (type(self),), state  # pickle would ask `__class__`

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.module_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        stock = self._stock.forward_context()
        return self._session.models.transforms.autocast(stock, self._device_type)

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._stock.convert_output(data)

    def state_dict(self) -> dict[str, Any]:
        return self._session.state.numbers()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state_dict)


@functools.cache
def _passing_for(ours: type[Any], stock: type[Any]) -> type[Any]:
    """A subclass of both under our name, which is the key of the plugin's state in a checkpoint."""
    names = {"__module__": ours.__module__, "__qualname__": ours.__qualname__}
    return ours if issubclass(ours, stock) else type(ours.__name__, (ours, stock), names)


class StrategyBase:
    """The config, the registered names and the start-up. It comes before a `DDPStrategy`."""

    _precision_class: ClassVar[type[Any]]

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
        return self._plugin and self._plugin._faces.ring

    @property
    def _session(self) -> Session:
        return self._plugin._session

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
        _registry.register(strategy_registry, cls)

    def synchronize_workers(self) -> None:
        """Under local steps, complete an exchange, so that all ranks hold one model.

        All ranks call this together. Without local steps it does nothing.
        """
        if self._plugin:
            self._session.models.synchronize(is_joint=True)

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
        warn_of_shared_store()
        order_nccl_launches()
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

    def _collective(self) -> AbstractContextManager[None]:
        return self._session.models.collective() if self._plugin else contextlib.nullcontext()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._collective():
            super().barrier(*args, **kwargs)  # type: ignore[misc]

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            return super().broadcast(*args, **kwargs)  # type: ignore[misc]

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            if self._plugin and (data := self._session.data) and data.config.shares:
                name = "the shape of all_gather's tensor, which elasticity.shares may change"
                self._world().comm().require_same({name: list(tensor.shape)}, tensor.device)
            return super().all_gather(tensor, *args, **kwargs)  # type: ignore[misc]

    def process_dataloader(self, dataloader: Any) -> Any:
        _workers.shelter_spawned_workers(dataloader)
        return dataloader

    def _save(self: Any, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
        if self._plugin and self._session.models.store.shards > 1:
            with self._session.models.explaining():
                checkpoint = gather_for_save(checkpoint, is_wanted=self.is_global_zero)
        if self.is_global_zero:
            self._write(checkpoint, path, options)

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
            if is_stock and self._plugin and self._session.models.maps_checkpoints:
                overrides.put(self.checkpoint_io, "load_checkpoint", load)
            yield

    def _write(self: Any, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
        """Write so that a kill cannot harm the checkpoint before.

        Lightning writes in the temporary folder and then moves the file, which across file systems
        is a copy over the old one. The user's own I/O plugin, and a remote store, are left alone.
        """
        if type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and options is None:
            system, local = url_to_fs(str(path))
            if isinstance(system, LocalFileSystem):
                with naming_a_full_disk(path, Path(local).parent), replacing(Path(local)) as file:
                    torch.save(checkpoint, file)
                return
        self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)


class FollowedLoader:
    """The training loader under elasticity. Each pass over it goes through `follow`."""

    def __init__(
        self, loader: Any, follow: Callable[..., Iterator[Any]], length: Callable[[], int]
    ) -> None:
        vars(self).update(vars(loader))  # where Fabric's own wrapper looks for attributes
        self._loader, self._follow, self._length = loader, follow, length

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        return self._follow(functools.partial(iter, self._loader))


def following_stream(loader: Any, data: ElasticData) -> Any:
    """Keep the place in a loader that has stayed as it is, if it has a state."""
    if stream := data.follow_stream(loader, getattr(loader, "dataset", None)):
        return FollowedLoader(loader, stream.follow, functools.partial(len, loader))
    return loader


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
