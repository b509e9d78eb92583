"""`RTXConfig`, the forms in which it may be given, and its files, which are never executed."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from pydantic import Field
from typing_extensions import Self

from lightning_rtx._config import deepspeed
from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.model import Settings
from lightning_rtx._config.report import ReportConfig
from lightning_rtx._config.sections import (
    AmpConfig,
    GradientMergeConfig,
    LocalStepsConfig,
    RingConfig,
)
from lightning_rtx._config.storage import replacing
from lightning_rtx._config.transforms import (
    OffloadConfig,
    QatConfig,
    RecomputeConfig,
    ShardingConfig,
    TuningConfig,
)
from lightning_rtx._errors import ConfigError

PATH_VARIABLE = "LIGHTNING_RTX_CONFIG"
_MAX_BYTES = 1 << 20


class RTXConfig(Settings):
    """All settings, by section: `RTXConfig(ring={"compression": "none"})`."""

    ring: RingConfig = Field(default_factory=RingConfig)
    amp: AmpConfig = Field(default_factory=AmpConfig)
    elasticity: ElasticityConfig = Field(default_factory=ElasticityConfig)
    gradient_merge: GradientMergeConfig = Field(default_factory=GradientMergeConfig)
    recompute: RecomputeConfig = Field(default_factory=RecomputeConfig)
    sharding: ShardingConfig = Field(default_factory=ShardingConfig)
    offload: OffloadConfig = Field(default_factory=OffloadConfig)
    local_steps: LocalStepsConfig = Field(default_factory=LocalStepsConfig)
    qat: QatConfig = Field(default_factory=QatConfig)
    tuning: TuningConfig = Field(default_factory=TuningConfig)
    report: ReportConfig = Field(default_factory=ReportConfig)

    def __init__(self, /, **sections: Any) -> None:
        super().__init__(**sections)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON file. One of DeepSpeed's is read as by `from_deepspeed`."""
        with opened(path) as content:
            return cls._from_mapping(content)

    @classmethod
    def from_deepspeed(
        cls, path_or_dict: Mapping[str, Any] | str | os.PathLike[str], *, zero: bool = False
    ) -> Self:
        """Carry over DeepSpeed's elasticity, fp16, bf16 and accumulation, and warn of the rest.

        With `zero`, the ZeRO stage becomes `sharding`, and `offload_optimizer` becomes `offload`.
        """
        if isinstance(path_or_dict, Mapping):
            return cls._from_mapping(path_or_dict, as_deepspeed=True, zero=zero)
        if not isinstance(path_or_dict, str | os.PathLike):
            raise ConfigError(f"from_deepspeed got {path_or_dict!r}. It takes a path or a mapping.")
        with opened(path_or_dict) as content:
            return cls._from_mapping(content, as_deepspeed=True, zero=zero)

    @classmethod
    def _from_mapping(
        cls, content: Mapping[str, Any], *, as_deepspeed: bool = False, zero: bool = False
    ) -> Self:
        if not (as_deepspeed or deepspeed.is_deepspeed(content, cls.model_fields)):
            return cls(**{str(name): section for name, section in content.items()})
        sections, left = deepspeed.translate(content, zero=zero)
        config = cls(**sections)
        if left:
            warnings.warn(
                f"These DeepSpeed settings were not carried over: {', '.join(left)}.", stacklevel=3
            )
        return config

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every field: as JSON if the name ends in `.json`, else as YAML."""
        _write_mapping(Path(path).expanduser(), self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return every field, in plain nested dictionaries."""
        return self.model_dump()


ConfigSource: TypeAlias = RTXConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def resolve_config(source: ConfigSource) -> RTXConfig:
    """Return the config for `source`. An `RTXConfig` is not copied, so later edits to it act."""
    if source is None:
        source = os.environ.get(PATH_VARIABLE) or {}
    if isinstance(source, RTXConfig):
        return source
    if isinstance(source, str | os.PathLike):
        return RTXConfig.load(source)
    if isinstance(source, Mapping):
        return RTXConfig._from_mapping(source)
    raise ConfigError(f"config={source!r} is not allowed: give an RTXConfig, a mapping or a path.")


def as_yaml(sections: Mapping[str, dict[str, Any]]) -> str:
    """Give text to paste into a config file, with a line for each section."""
    style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": math.inf}
    return "".join(f"{name}: {yaml.safe_dump(each, **style)}" for name, each in sections.items())


class _Loader(yaml.SafeLoader):
    """YAML's safe loader, except that 010 is read as 10 and not as the octal 8."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield the mapping in a YAML or JSON file, and add the file's name to any `ConfigError`."""
    try:
        yield _read_mapping(Path(path).expanduser())
    except ConfigError as error:
        raise type(error)(f"{path}: {error}") from None


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The file cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError("The file is over 1 MB, which is too large for a config.")
    try:
        content = _parse(raw.decode(json.detect_encoding(raw)))
    except ConfigError:
        raise
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"The file is not valid YAML or JSON: {error}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"The file holds a {type(content).__name__}, not a mapping of sections.")
    return {str(key): value for key, value in content.items()}


def _write_mapping(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that a failed write leaves the old one whole."""
    if path.suffix.lower() == ".json":
        text = json.dumps(content, indent=2) + "\n"
    else:
        text = yaml.safe_dump(content, sort_keys=False)
    try:
        with replacing(path.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise ConfigError(f"{path}: The file cannot be written: {error.strerror}.") from None


def _parse(text: str) -> Any:
    # JSON first: YAML refuses the tabs that JSON allows.
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError:
        pass
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    _check_nodes(root)
    try:
        return loader.construct_document(root)
    except ValueError as error:  # such as a date that does not exist
        raise yaml.YAMLError(error) from None


def _check_nodes(root: yaml.Node) -> None:
    """Refuse duplicate keys, and aliases that expand past the size limit."""
    pending, size = [root], 0
    while pending:
        node = pending.pop()
        size += 8 + len(node.value)
        if size > _MAX_BYTES:
            raise ConfigError("The file's aliases expand to over 1 MB.")
        if isinstance(node, yaml.MappingNode):
            _unique((k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode))
            pending.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dictionary of `pairs`, and raise if a key appears twice."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"The key '{key}' appears twice. Keep one.")
        found[key] = value
    return found
