"""The settings: their fields, their validation and their files."""

from lightning_rtx._config.model import flatten, unknown_name
from lightning_rtx._config.root import ConfigSource, RTXConfig, resolve_config
from lightning_rtx._config.sections import RingConfig

__all__ = ["ConfigSource", "RTXConfig", "RingConfig", "flatten", "resolve_config", "unknown_name"]
