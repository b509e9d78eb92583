"""The settings: their fields, their validation and their files."""

# ruff: noqa: F401
from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.model import changed, check, flatten, merge, near_names, unknown_name
from lightning_rtx._config.root import ConfigSource, RTXConfig, as_yaml, resolve_config
from lightning_rtx._config.sections import (
    CASTING_FIELDS,
    AmpConfig,
    GradientMergeConfig,
    LocalStepsConfig,
    RingConfig,
    accumulation_for,
    check_op_lists,
    precision_for,
)
from lightning_rtx._config.transforms import (
    SKIP_QUANT,
    QatConfig,
    RecomputeConfig,
    ShardingConfig,
    TuningConfig,
)
