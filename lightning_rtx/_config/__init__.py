"""The settings: their fields, their validation and their files."""

from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.model import changed, check, flatten, merge, near_names, unknown_name
from lightning_rtx._config.reconcile import accumulation_for, precision_for
from lightning_rtx._config.root import ConfigSource, RTXConfig, resolve_config
from lightning_rtx._config.sections import (
    CASTING_FIELDS,
    AmpConfig,
    GradientMergeConfig,
    RingConfig,
    refuse_both_lists,
)
from lightning_rtx._config.transforms import (
    SKIP_QUANT,
    QatConfig,
    RecomputeConfig,
    ShardingConfig,
    TuningConfig,
)

__all__ = [
    "CASTING_FIELDS",
    "SKIP_QUANT",
    "AmpConfig",
    "ConfigSource",
    "ElasticityConfig",
    "GradientMergeConfig",
    "QatConfig",
    "RTXConfig",
    "RecomputeConfig",
    "RingConfig",
    "ShardingConfig",
    "TuningConfig",
    "accumulation_for",
    "changed",
    "check",
    "flatten",
    "merge",
    "near_names",
    "precision_for",
    "refuse_both_lists",
    "resolve_config",
    "unknown_name",
]
