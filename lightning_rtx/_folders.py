"""Put a checkpoint's folder in place as a whole, and tell later that its files are of one save.

A new folder is one rename. A folder that exists may hold the user's own files, or be a mount point.
There the rename of the draft to `.rtx-commit` inside it decides the save, and `finish` then moves
the files. If a kill cuts that short, the next load or save finishes it.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

from lightning_rtx._durable import DRAFT_SUFFIX, FORMAT, check_format, sync
from lightning_rtx._errors import RTXError

MANIFEST, STATE = "lightning_rtx.json", "lightning_rtx.pt"
RANDOM_STATES = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth")
_COMMIT, _REPLACED = ".rtx-commit", ".rtx-replaced"
_FRAMEWORK_STATES = re.compile(
    rf"{RANDOM_STATES.pattern}|custom_checkpoint_\d+\.pkl|scaler\.pt|lightning_rtx\.pt"
)
"""Files that a load would take from an earlier save, which may have had no manifest."""
_WRITTEN_LAST = ("random_states_0.pkl", "trainer_state.json")
_SAMPLE_BYTES = 1 << 14


def draft_parent(folder: Path, outside: Path) -> Path:
    """Where to draft a folder: in `outside`, unless the folder has content or is another mount.

    Scripts take a folder that is not empty for a checkpoint.
    """
    there = folder if folder.exists() else folder.parent
    there.mkdir(parents=True, exist_ok=True)
    if there == folder and any(each.suffix != DRAFT_SUFFIX for each in folder.iterdir()):
        return folder
    try:  # Linux compares the mounts before it looks for the file
        (outside / _REPLACED).rename(there / _REPLACED)
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.EROFS):
            return there
    return outside if os.access(outside, os.W_OK) else there


def commit(draft: Path, folder: Path, save: str) -> None:
    """Make the draft's files the folder's checkpoint. Those of the save before are removed."""
    files = {name: fingerprint(draft / name) for name in files_in(draft)}
    manifest = {"format": FORMAT, "save": save, "files": files}
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    for path in [*draft.rglob("*"), draft]:
        if not path.is_symlink():
            sync(path)
    finish(folder)
    try:
        draft.rename(target := folder / _COMMIT if folder.exists() else folder)
    except OSError as error:  # a rank that saves by itself may have made the folder just now
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        draft.rename(target := folder / _COMMIT)
    sync(target.parent)
    finish(folder)


def is_pending(folder: Path) -> bool:
    return os.path.exists(folder / _COMMIT)


def finish(folder: Path) -> None:
    """Complete a save that was decided. It may be cut short and repeated."""
    pending = folder / _COMMIT
    if new := manifest_of(pending):
        names = {*new["files"], *manifest_of(folder).get("files", ())}
        names |= {each.name for each in folder.iterdir() if _FRAMEWORK_STATES.fullmatch(each.name)}
        # Accelerate would load the earlier weights, if those are in the format that it prefers.
        names |= {re.sub(r"^pytorch_(model.*)\.bin$", r"\1.safetensors", name) for name in names}
        # The old files go first, so that a stock framework could never read two saves.
        for name in sorted(names):
            if name not in new["files"] or os.path.lexists(pending / name):
                _move(folder / name, pending / _REPLACED / name)
        for name in new["files"]:
            _move(pending / name, folder / name)
        for each in pending.glob("**/"):  # a save may hold empty folders
            if not each.is_relative_to(pending / _REPLACED):
                (folder / each.relative_to(pending)).mkdir(exist_ok=True)
        sync(folder)
        _move(pending / MANIFEST, folder / MANIFEST)
    shutil.rmtree(pending, ignore_errors=True)


def add(draft: Path, folder: Path) -> None:
    """Put the draft's files beside those that the folder has."""
    for name in files_in(draft):
        _move(draft / name, folder / name)


def _move(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def files_in(folder: Path) -> list[str]:
    found = (each for each in folder.rglob("*") if each.is_symlink() or each.is_file())
    return sorted(each.relative_to(folder).as_posix() for each in found)


def manifest_of(folder: Path) -> dict[str, Any]:
    """The save's name and its files' fingerprints. A stock checkpoint has none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise RTXError(f"{folder / MANIFEST} is damaged: {error}") from None
    check_format(f"The checkpoint {folder}", manifest["format"])
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest["files"]):
        raise RTXError(f"{folder / MANIFEST} is damaged: it names a file outside its folder.")
    return manifest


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


def check(folder: Path) -> bool:
    """Raise if the folder mixes saves. Return false if a stock framework has saved over ours."""
    if folder.suffix == DRAFT_SUFFIX:
        raise RTXError(f"{folder} is a save that was never finished. Delete it, and load another.")
    changed = [
        path
        for name, expected in manifest_of(folder).get("files", {}).items()
        if expected is not None and name != "training_args.bin"
        if (path := folder / name).exists() and fingerprint(path) != expected
    ]
    if not changed:
        return True
    shared = [path for path in changed if not RANDOM_STATES.fullmatch(path.name)]
    latest = max(path.stat().st_mtime_ns for path in [folder / MANIFEST, *shared])
    marks = (folder / name for name in _WRITTEN_LAST if (folder / name).exists())
    is_resaved = len(shared) > 1 and any(mark.stat().st_mtime_ns >= latest for mark in marks)
    if is_resaved and folder / STATE not in changed:
        return False
    raise RTXError(
        f"{changed[0]} is damaged, or is from another save than the rest of its folder. Load "
        f"another checkpoint. If you have changed the file on purpose, delete {folder / MANIFEST}."
    )
