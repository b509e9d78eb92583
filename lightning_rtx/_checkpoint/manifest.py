"""Tell what a folder holds: whether it is a checkpoint, and of which save."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from lightning_rtx._config.storage import DRAFT_SUFFIX, check_format

MANIFEST, STATE = "lightning_rtx.manifest.json", "lightning_rtx.pt"
FIRST_MANIFEST = "lightning_rtx.json"
"""The manifest's name in 0.3.0. A file of that name may also be the user's config."""
RANDOM_STATES = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth")
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model([_-][\dof-]+)?\.(safetensors|bin)")
_OTHER_STATES = re.compile(
    r"(optimizer|scheduler)(_\d+)?\.(bin|pt)|custom_checkpoint_\d+\.pkl|lightning_rtx\.pt"
)
_SAMPLE_BYTES = 1 << 14


def is_state(name: str) -> bool:
    """Whether a framework, or this package, stores weights or other state under this name."""
    return any(each.fullmatch(name) for each in (_WEIGHTS, _OTHER_STATES, RANDOM_STATES))


def is_of_a_rank(name: str) -> bool:
    """Whether another rank than the first has written this file, at a time of its own."""
    return bool(RANDOM_STATES.fullmatch(name)) and any(d in name for d in "123456789")


def is_checkpoint(folder: Path) -> bool:
    """Whether a save has ended in the folder. Each framework has a file that comes last."""
    if manifest_of(folder) or (folder / "random_states_0.pkl").exists():
        return True
    return bool(read_json(folder / "trainer_state.json"))


def read_json(path: Path) -> dict[str, Any]:
    """The mapping in a file, or an empty one if the file is missing or was cut short."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def manifest_of(folder: Path) -> dict[str, Any]:
    """The save's name and its files' fingerprints. A stock checkpoint has none."""
    for name in (MANIFEST, FIRST_MANIFEST):
        manifest = read_json(folder / name)
        if manifest.keys() >= {"format", "save", "files"}:
            check_format(f"The checkpoint {folder}", manifest["format"])
            return manifest
    return {}


def files_in(folder: Path) -> list[str]:
    """The names of all files under the folder, except those with which we keep track of saves."""
    found: list[str] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_bookkeeping(name)]
        relative = Path(parent).relative_to(folder)
        found += [(relative / name).as_posix() for name in files if not _is_bookkeeping(name)]
    return sorted(found)


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(".rtx-") or name.endswith(DRAFT_SUFFIX)


def fingerprints(folder: Path) -> dict[str, int | None]:
    """The fingerprint of each file that `is_state`."""
    return {name: fingerprint(folder / name) for name in os.listdir(folder) if is_state(name)}


def fingerprint(path: Path) -> int | None:
    """A checksum of a file's tensors, which is quick to get. Other kinds of file have none.

    It leaves out their names and order, since scripts often write the same weights once more.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, MemoryError, zipfile.BadZipFile):
        if path.suffix == ".safetensors":
            return _joined(_sampled_tensors(path))
        with zipfile.ZipFile(path) as archive:  # as `torch.save` writes
            sums = {entry.filename.partition("/")[2]: entry.CRC for entry in archive.infolist()}
        tensors = {crc for name, crc in sums.items() if name.startswith("data/")}
        return _joined(tensors or {sums["data.pkl"]})
    return None


def _sampled_tensors(path: Path) -> set[int]:
    sums = set()
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), 1 << 27)
        header = json.loads(file.read(length))
        for first, end in (each["data_offsets"] for each in header.values() if "dtype" in each):
            file.seek(8 + length + max(first, (first + end - _SAMPLE_BYTES) // 2))
            sums.add(zlib.crc32(file.read(min(end - first, _SAMPLE_BYTES))))
    return sums


def _joined(sums: set[int]) -> int:
    return zlib.crc32(repr(sorted(sums)).encode())


def is_saved_over(folder: Path) -> bool:
    """Whether a stock framework has saved here since we did, so that our own file is outdated.

    Every save rewrites the random state. In a copy of the folder its time may be lost. Then it is
    taken for a save that several files have changed, and not only weights.
    """
    manifest = manifest_of(folder)
    for name, nanoseconds in manifest.get("modified", {}).items():
        if (folder / name).exists() and (folder / name).stat().st_mtime_ns == nanoseconds:
            return False
    changed = [
        name
        for name, expected in manifest.get("files", {}).items()
        if expected is not None and is_state(name) and name != STATE
        if (folder / name).exists() and fingerprint(folder / name) != expected
    ]
    return len(changed) > 1 and not all(map(_WEIGHTS.fullmatch, changed))
