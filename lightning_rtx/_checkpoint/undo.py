"""Keep copies of the files that a save is about to overwrite, until that save is committed.

Each rank has a folder of its own for them, since no rank knows how far the others are.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning_rtx._checkpoint.manifest import (
    files_in,
    fingerprint,
    is_state,
    manifest_of,
    read_json,
)
from lightning_rtx._config.storage import replacing, sync

_PREFIX, _ABOUT, _FILES = ".rtx-undo-", "about.json", "files"
UNFINISHED = ".rtx-unfinished"
"""What a user's code wrote in a save that was never committed is moved here, and not deleted."""


def keep_copies(
    folder: Path, rank: int, names: Iterable[str], is_intact: Callable[[str], bool] = lambda _: True
) -> None:
    """Copies that an earlier, unfinished save has kept of this same checkpoint stay as they are.

    `is_intact` is asked after each copy, since another rank may have begun to overwrite the file.
    """
    own = folder / f"{_PREFIX}{rank}"
    if _is_current(own):
        return
    shutil.rmtree(own, ignore_errors=True)
    base = _identity(folder)
    if present := [name for name in names if (folder / name).is_file()]:
        for name in present:
            copy = own / _FILES / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, copy)
            if is_intact(name):
                sync(copy)
            else:
                copy.unlink()
        _describe(own, base, is_moved=False)


def move_everything(folder: Path, rank: int) -> None:
    """Empty the folder, so that `restore` can fill it again."""
    discard(folder)
    kept = folder / f"{_PREFIX}{rank}" / _FILES
    kept.mkdir(parents=True, exist_ok=True)
    _describe(kept.parent, _identity(folder), is_moved=True)
    for entry in [each for each in folder.iterdir() if ".rtx-" not in each.name]:
        entry.rename(kept / entry.name)


def _describe(own: Path, base: list[Any], *, is_moved: bool) -> None:
    """`base` is the `_identity` of the checkpoint to which the files belong."""
    with replacing(own / _ABOUT) as file:
        file.write(json.dumps({"base": base, "is_moved": is_moved}).encode())


def _identity(folder: Path) -> list[Any]:
    """Something that changes when a save is committed, by us or by the stock Accelerator."""
    stock = [fingerprint(folder / name) for name in ("optimizer.bin", "random_states_0.pkl")]
    return [manifest_of(folder).get("commit"), *stock]


def _is_current(own: Path) -> bool:
    """Whether the copies are whole, and no save has been committed since they were made."""
    if not (about := read_json(own / _ABOUT)):
        return False
    pairs = zip(_identity(own.parent), about["base"], strict=True)
    return all(now == before or (now is None and about["is_moved"]) for now, before in pairs)


def exists(folder: Path) -> bool:
    return any(folder.glob(f"{_PREFIX}*"))


def restore(folder: Path, rank: int | None = None) -> None:
    """Put back the copies of one rank, or of all. It may be cut short and repeated."""
    found = sorted(folder.glob(f"{_PREFIX}{'*' if rank is None else rank}"))
    for own in [each for each in found if _is_current(each)]:
        for name in files_in(own / _FILES):
            _put_back(own / _FILES / name, folder / name, folder / UNFINISHED / name)
    for own in found:
        shutil.rmtree(own, ignore_errors=True)


def _put_back(copy: Path, target: Path, aside: Path) -> None:
    if target.exists() and _begins_with(target, copy):  # it is the same, or a log that has grown
        return
    if target.exists() and not (is_state(target.name) or target.is_symlink()):
        aside.parent.mkdir(parents=True, exist_ok=True)
        target.replace(aside)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(copy, target.resolve())


def _begins_with(path: Path, start: Path) -> bool:
    with path.open("rb") as whole, start.open("rb") as part:
        while piece := part.read(1 << 20):
            if whole.read(len(piece)) != piece:
                return False
    return True


def discard(folder: Path, rank: int | None = None) -> None:
    """Delete the copies of one rank, or of all that have finished making them."""
    for about in folder.glob(f"{_PREFIX}{'*' if rank is None else rank}/{_ABOUT}"):
        about.unlink(missing_ok=True)  # first, since a part of the copies must never be restored
        shutil.rmtree(about.parent, ignore_errors=True)
