"""`RTXConfig`, and the forms in which a config may be given."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

from pydantic import Field

from lightning_rtx._config import deepspeed
from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.files import opened, write_mapping
from lightning_rtx._config.model import Settings
from lightning_rtx._config.sections import AmpConfig, GradientMergeConfig, RingConfig
from lightning_rtx._config.transforms import (
    QatConfig,
    RecomputeConfig,
    ShardingConfig,
    TuningConfig,
)
from lightning_rtx._errors import ConfigError

PATH_VARIABLE = "LIGHTNING_RTX_CONFIG"


class RTXConfig(Settings):
    """All settings, by section: `RTXConfig(ring={"compression": "none"})`."""

    ring: RingConfig = Field(default_factory=RingConfig)
    amp: AmpConfig = Field(default_factory=AmpConfig)
    elasticity: ElasticityConfig = Field(default_factory=ElasticityConfig)
    gradient_merge: GradientMergeConfig = Field(default_factory=GradientMergeConfig)
    recompute: RecomputeConfig = Field(default_factory=RecomputeConfig)
    sharding: ShardingConfig = Field(default_factory=ShardingConfig)
    qat: QatConfig = Field(default_factory=QatConfig)
    tuning: TuningConfig = Field(default_factory=TuningConfig)

    def __init__(self, /, **sections: Any) -> None:
        super().__init__(**sections)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON file. One of DeepSpeed's is read as by `from_deepspeed`."""
        with opened(path) as content:
            return cls._from_mapping(content)

    @classmethod
    def from_deepspeed(cls, path_or_dict: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """Carry over DeepSpeed's elasticity, fp16, bf16 and accumulation, and warn of the rest."""
        if isinstance(path_or_dict, Mapping):
            return cls._from_mapping(path_or_dict, as_deepspeed=True)
        if not isinstance(path_or_dict, str | os.PathLike):
            raise ConfigError(f"from_deepspeed got {path_or_dict!r}. It takes a path or a mapping.")
        with opened(path_or_dict) as content:
            return cls._from_mapping(content, as_deepspeed=True)

    @classmethod
    def _from_mapping(cls, content: Mapping[str, Any], *, as_deepspeed: bool = False) -> Self:
        if not (as_deepspeed or deepspeed.is_deepspeed(content, cls.model_fields)):
            return cls(**{str(name): section for name, section in content.items()})
        sections, left = deepspeed.translate(content)
        config = cls(**sections)
        if left:
            warnings.warn(
                f"These DeepSpeed settings were not carried over: {', '.join(left)}.", stacklevel=3
            )
        return config

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every field: as JSON if the name ends in `.json`, else as YAML."""
        write_mapping(Path(path).expanduser(), self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain nested dictionaries."""
        return self.model_dump(exclude=None if self.ring.bucket_mb else {"ring": {"bucket_mb"}})


ConfigSource: TypeAlias = RTXConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def resolve_config(source: ConfigSource) -> RTXConfig:
    """The config that `source` stands for. An `RTXConfig` is kept, so later edits to it act."""
    if source is None:
        source = os.environ.get(PATH_VARIABLE) or {}
    if isinstance(source, RTXConfig):
        return source
    if isinstance(source, str | os.PathLike):
        return RTXConfig.load(source)
    if isinstance(source, Mapping):
        return RTXConfig._from_mapping(source)
    raise ConfigError(f"config={source!r} is not allowed: give an RTXConfig, a mapping or a path.")
