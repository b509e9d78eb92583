"""Read and write config files. Nothing in a file is ever executed."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_rtx._durable import replacing
from lightning_rtx._errors import ConfigError

_MAX_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """YAML 1.1 reads 010 as 8, which nobody means."""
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
    except (UnicodeError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"The file is not valid YAML or JSON: {error}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"The file holds a {type(content).__name__}, not a mapping of sections.")
    return {str(key): value for key, value in content.items()}


def write_mapping(path: Path, content: dict[str, Any]) -> None:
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
        return json.loads(text, object_pairs_hook=_json_object)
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


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_duplicates(key for key, _ in pairs)
    return dict(pairs)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse duplicate keys, and aliases that expand past the size limit."""
    pending, size = [root], 0
    while pending:
        node = pending.pop()
        size += 8 + len(node.value)
        if size > _MAX_BYTES:
            raise ConfigError("The file's aliases expand to over 1 MB.")
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates(k.value for k, _ in node.value if isinstance(k, yaml.ScalarNode))
            pending.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)


def _refuse_duplicates(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ConfigError(f"The key '{key}' appears twice. Keep one.")
        seen.add(key)
