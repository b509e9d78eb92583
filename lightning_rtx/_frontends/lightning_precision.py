"""The base of the precision plugins of the Trainer and of Fabric."""

import functools
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import Self

from lightning_rtx._compat.old_pickles import upgraded
from lightning_rtx._config import AmpConfig, RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.grad_scaler import absorbs_assigned_scaler
from lightning_rtx._frontends.loss_scaler import scaler_of
from lightning_rtx._frontends.precision import (
    PRECISIONS,
    Given,
    check_precision,
    configure,
    like_scaler,
)
from lightning_rtx._frontends.ring import Ring, ring_of
from lightning_rtx._session import ElasticData, RunState, Session, World

if TYPE_CHECKING:
    from lightning.fabric.plugins import Precision as _Base
else:
    _Base = object

_DOUBLE, _NAME = "64-true", "the precision plugin"


class PrecisionBase(_Base):
    """Holds the run's `Session`, and leaves casting to the stock plugin of the same precision.

    It also passes for that plugin, in `isinstance` and in its attributes, since callbacks such as
    `ThroughputMonitor` read the compute dtype so.
    """

    _plugins: ClassVar[ModuleType]
    """The framework's package of plugins."""
    _front_end: ClassVar[str]
    _latest_session: Session | None = None
    """The session of the current or latest run."""
    _ring: Ring | None = None

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        check_precision(precision)
        self._state = RunState()
        self.scaler = scaler_of(self._state)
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
        ours._given = like_scaler(_NAME, getattr(plugin, "scaler", None))
        ours._configure(AmpConfig())
        return ours

    @property
    def _session(self) -> Session:
        """For hooks that the framework calls only during a run."""
        assert self._latest_session is not None
        return self._latest_session

    def _begin_run(
        self, config: RTXConfig | None, world: World, data: ElasticData | None, **options: Any
    ) -> Session:
        self._latest_ring()
        self._latest_session = Session(config, self._amp, world, self._state, data, **options)
        self.scaler._session = self._latest_session
        return self._latest_session

    def _latest_ring(self) -> Ring | None:
        self._ring = ring_of(self._latest_session, self._ring)
        return self._ring

    def _configure(self, config: AmpConfig, device_type: str | None = None) -> None:
        self._amp = configure(self._state, self._flag, config, self._given)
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
        if not absorbs_assigned_scaler(self, name, value):
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        stock = vars(self).get("_stock")
        if name.startswith("__") or not hasattr(stock, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(stock, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state: Any = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return object.__new__, (type(self),), state | {"_ring": None}  # or it asks `__class__`

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.module_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        stock = self._stock.forward_context()
        return self._session.autocast(stock, self._device_type)

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._stock.convert_output(data)

    def state_dict(self) -> dict[str, Any]:
        return self._state.numbers()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state_dict)


@functools.cache
def _passing_for(ours: type[Any], stock: type[Any]) -> type[Any]:
    """Make a subclass of both under our name, by which a checkpoint files the plugin's state."""
    names = {"__module__": ours.__module__, "__qualname__": ours.__qualname__}
    return ours if issubclass(ours, stock) else type(ours.__name__, (ours, stock), names)
