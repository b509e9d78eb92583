"""Data-parallel training on a slow link. Importing the package registers `strategy="rtx"`."""

from lightning.pytorch.strategies import StrategyRegistry as _StrategyRegistry

from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError, RingError, RTXError
from lightning_rtx._lightning.strategy import RTXStrategy
from lightning_rtx._ring.ring import Ring

__version__ = "0.1.0"
__all__ = ["ConfigError", "RTXConfig", "RTXError", "RTXStrategy", "Ring", "RingError"]

RTXStrategy.register_strategies(_StrategyRegistry)
