"""`RTXConfig`, and the forms in which a config may be given."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

from pydantic import Field

from lightning_rtx._config.files import read_mapping, write_mapping
from lightning_rtx._config.model import Settings
from lightning_rtx._config.sections import AmpConfig, GradientMergeConfig, RingConfig
from lightning_rtx._errors import ConfigError

_PATH_VARIABLE = "LIGHTNING_RTX_CONFIG"


class RTXConfig(Settings):
    """All settings, by section: `RTXConfig(ring={"compression": "none"})`."""

    ring: RingConfig = Field(default_factory=RingConfig)
    amp: AmpConfig = Field(default_factory=AmpConfig)
    gradient_merge: GradientMergeConfig = Field(default_factory=GradientMergeConfig)

    def __init__(self, /, **sections: Any) -> None:
        super().__init__(**sections)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON file."""
        try:
            return cls(**read_mapping(Path(path).expanduser()))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every field: as JSON if the name ends in `.json`, else as YAML."""
        write_mapping(Path(path).expanduser(), self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain nested dictionaries."""
        return self.model_dump()


ConfigSource: TypeAlias = RTXConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def resolve_config(source: ConfigSource) -> RTXConfig:
    """The config that `source` stands for. An `RTXConfig` is kept, so later edits to it act."""
    if source is None:
        source = os.environ.get(_PATH_VARIABLE) or {}
    if isinstance(source, RTXConfig):
        return source
    if isinstance(source, str | os.PathLike):
        return RTXConfig.load(source)
    if isinstance(source, Mapping):
        return RTXConfig(**{str(name): section for name, section in source.items()})
    raise ConfigError(f"config={source!r} is not allowed: give an RTXConfig, a mapping or a path.")
