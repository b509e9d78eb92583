"""The settings: their fields, their validation and their files."""

from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.model import changed, check, flatten, merge, unknown_name
from lightning_rtx._config.reconcile import accumulation_for, precision_for
from lightning_rtx._config.root import ConfigSource, RTXConfig, resolve_config
from lightning_rtx._config.sections import AmpConfig, GradientMergeConfig, RingConfig

__all__ = [
    "AmpConfig",
    "ConfigSource",
    "ElasticityConfig",
    "GradientMergeConfig",
    "RTXConfig",
    "RingConfig",
    "accumulation_for",
    "changed",
    "check",
    "flatten",
    "merge",
    "precision_for",
    "resolve_config",
    "unknown_name",
]
