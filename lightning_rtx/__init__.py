"""Data-parallel training on a slow link. Importing the package registers `strategy="rtx"`."""

from lightning.pytorch.strategies import StrategyRegistry as _StrategyRegistry

from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError, DivergenceError, RingError, RTXError
from lightning_rtx._lightning.public import RTXPrecision, RTXStrategy
from lightning_rtx._ring.ring import Ring
from lightning_rtx._step.scaler import LossScaler

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "DivergenceError",
    "LossScaler",
    "RTXConfig",
    "RTXError",
    "RTXPrecision",
    "RTXStrategy",
    "Ring",
    "RingError",
]

RTXStrategy.register_strategies(_StrategyRegistry)
