"""Leave the casting of weights, inputs and ops to Lightning's own plugins."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch.nn import Module

from lightning_rtx._config import AmpConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._step import mode
from lightning_rtx._step.scaler import LossScaler
from lightning_rtx._transforms.amp import Amp
from lightning_rtx._transforms.run import transforms_of

if TYPE_CHECKING:
    from lightning.fabric.plugins import Precision as _Base
else:
    _Base = object

_DOUBLE, _NAME = "64-true", "the precision plugin"


class Casting(_Base):
    """What the plugins of the Trainers and of Fabric share. Each mixes it into its own base."""

    _plugins: ClassVar[ModuleType]
    """The framework's package of plugins."""
    _front_end: ClassVar[str]

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        if precision not in mode.PRECISIONS:
            raise mode.refuse_precision(precision)
        self.scaler = LossScaler()
        """Fixed at 1 outside fp16."""
        self._transaction, self._backward = self.scaler._transaction, self.scaler._backward
        self._transforms = transforms_of(self.scaler)
        self._has_strategy = False
        """Whether ours runs it, which links it to the ranks and gathers a checkpoint's weights."""
        self._flag, self._given, self._device_type = precision, mode.Given(_NAME, amp_fields), "cpu"
        self._configure(AmpConfig())

    @classmethod
    def _replacing(cls, plugin: Any) -> Self:
        """Ours, in place of the stock plugin that a precision flag stands for."""
        if isinstance(plugin, Casting):
            if plugin._front_end != cls._front_end:
                raise ConfigError(f"With {cls._front_end}, use {cls.__module__}.RTXPrecision.")
            return plugin  # type: ignore[return-value]
        stock = ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision")
        if type(plugin) not in [getattr(cls._plugins, name) for name in stock]:
            raise ConfigError(
                f"The precision plugin {type(plugin).__name__} cannot be used with lightning-rtx, "
                f"whose own plugin guards each step. Use one of {', '.join(mode.PRECISIONS)}, or "
                "subclass RTXPrecision."
            )
        ours = cls("32-true" if plugin.precision == _DOUBLE else plugin.precision)
        ours._flag = plugin.precision
        ours._given = mode.following(_NAME, getattr(plugin, "scaler", None))
        ours._configure(AmpConfig())
        return ours

    def _configure(self, config: AmpConfig, device_type: str | None = None) -> None:
        name, amp = mode.configure(self.scaler, self._flag, config, self._given)
        self._transforms.amp = Amp(amp, name)
        self.precision = name  # type: ignore[assignment]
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

    def convert_module(self, module: Module) -> Module:
        module = self._stock.convert_module(module)
        self._transforms.convert(module)
        return module

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.module_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._transforms.casting(self._stock.forward_context(), self._device_type)

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._stock.convert_output(data)

    def state_dict(self) -> dict[str, Any]:
        return self.scaler._numbers()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state_dict)
