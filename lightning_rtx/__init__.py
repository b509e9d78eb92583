"""Data-parallel training on a slow link. Importing the package registers `strategy="rtx"`."""

from lightning.pytorch.strategies import StrategyRegistry as _StrategyRegistry

from lightning_rtx._config import RTXConfig
from lightning_rtx._elastic.deepspeed import compute_elastic_config
from lightning_rtx._elastic.planner import BatchPlan
from lightning_rtx._errors import (
    ConfigError,
    DivergenceError,
    ElasticityConfigError,
    ElasticityError,
    ElasticityIncompatibleWorldSize,
    RingError,
    RTXError,
)
from lightning_rtx._lightning.public import ElasticityCallback, RTXPrecision, RTXStrategy
from lightning_rtx._ring.ring import Ring
from lightning_rtx._step.scaler import LossScaler

__version__ = "0.1.0"
__all__ = [
    "BatchPlan",
    "ConfigError",
    "DivergenceError",
    "ElasticityCallback",
    "ElasticityConfigError",
    "ElasticityError",
    "ElasticityIncompatibleWorldSize",
    "LossScaler",
    "RTXConfig",
    "RTXError",
    "RTXPrecision",
    "RTXStrategy",
    "Ring",
    "RingError",
    "compute_elastic_config",
]

RTXStrategy.register_strategies(_StrategyRegistry)
