"""Bring a folder back to one whole save, after a kill or an error has cut a save short."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lightning_rtx._checkpoint import undo
from lightning_rtx._checkpoint.manifest import (
    FIRST_MANIFEST,
    MANIFEST,
    RANDOM_STATES,
    files_in,
    is_checkpoint,
    is_of_a_rank,
    is_state,
    manifest_of,
    read_json,
)
from lightning_rtx._config.storage import has_living_draft, remove_abandoned_drafts, sync

COMMIT, _REPLACED = ".rtx-commit", ".rtx-replaced"
NEW, FIRST = ".rtx-new", ".rtx-first"
"""Until a commit, these files say that a save has made the folder, or is the first one in it."""
RANK = ".rtx-rank-"
"""With its number, a folder in which a rank writes its random state before it moves it out."""
_OTHER_NAMES = "scaler.pt", "trainer_state.json", "training_args.bin"
_NUMBERED = "checkpoints/checkpoint_*"
"""These are Accelerate's automatic names. It takes every entry beside them for a checkpoint."""
_log = logging.getLogger("lightning_rtx")


def finish_commit(folder: Path) -> None:
    """Move the files of a committed save into their places. It may be cut short and repeated."""
    pending = folder / COMMIT
    if not pending.exists():
        return
    manifests = [name for name in (MANIFEST, FIRST_MANIFEST) if (pending / name).exists()]
    names = [name for name in files_in(pending) if name not in manifests]
    # The old files go first, so that a stock framework could never read two saves.
    for name in names:
        if (folder / name).is_file() and not (folder / name).is_symlink():
            _move(folder / name, pending / _REPLACED / name)
    for name in names:
        _move(pending / name, (folder / name).resolve())
    sync(folder)
    if MANIFEST in manifests:
        remove_first_manifest(folder)
    for name in manifests:
        _move(pending / name, folder / name)
    shutil.rmtree(pending, ignore_errors=True)


def remove_first_manifest(folder: Path) -> None:
    if manifest_of(folder) and not (folder / MANIFEST).exists():
        (folder / FIRST_MANIFEST).unlink()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def needs_repair(folder: Path) -> bool:
    return folder.is_dir() and ((folder / COMMIT).exists() or undo.exists(folder))


def repair(folder: Path) -> None:
    """Complete a save that was committed, and take back one that was not."""
    if folder.is_dir() and not has_living_draft(folder):
        remove_abandoned_drafts(folder)
        finish_commit(folder)
        undo.restore(folder)


def recover(folder: Path, *, is_wanted: bool = False) -> str | None:
    """Repair a folder. If its first save never ended, clear that away and give a sentence on it.

    Only the rank that writes the weights may call this. On another's disk, no save ever ends.
    A folder that holds the user's files, or that the script has made, stays unless it `is_wanted`
    for a load.
    """
    repair(folder)
    is_new, first = (folder / NEW).exists(), folder / FIRST
    if not (is_new or first.exists()) or is_checkpoint(folder) or has_living_draft(folder):
        return None
    remove_frameworks_files(folder)
    # A script chooses among numbered folders by their names, and would choose this one for ever.
    is_chosen = (is_new or any(map(str.isdigit, folder.name))) and not _holds_more_than_a_save(
        folder
    )
    said = f"The save into {folder} was cut short"
    if not is_chosen:
        for mark in (NEW, FIRST):
            (folder / mark).unlink(missing_ok=True)
    elif is_wanted or (is_new and _holds_only_marks(folder)):
        aside = _clear_away(folder)
        said += f", and what it had written is now in {aside}" if aside else ""
    return f"{said}."


def mark_as_first(folder: Path, *, is_in_place: bool) -> None:
    """`is_in_place` says that the framework is about to write its files into the folder itself."""
    mark = {"earlier": os.listdir(folder), "is_in_place": is_in_place}
    (folder / FIRST).write_text(json.dumps(mark))


def remove_frameworks_files(folder: Path) -> None:
    """Delete what the framework has written in a first save that has not ended."""
    mark, is_new = read_json(folder / FIRST), (folder / NEW).exists()
    for name in os.listdir(folder):
        was_added = "earlier" in mark and name not in mark["earlier"]
        if RANDOM_STATES.fullmatch(name):
            # In a new folder, another rank writes its own at any time, whatever the mark says.
            is_frameworks = was_added or (is_new and is_of_a_rank(name))
        else:
            is_state_file = is_state(name) or name in _OTHER_NAMES
            is_frameworks = was_added and is_state_file and mark["is_in_place"]
        if is_frameworks:
            (folder / name).unlink(missing_ok=True)
    if mark:  # whatever gets such a name from now on is the user's
        (folder / FIRST).write_text("{}")


def _holds_only_marks(folder: Path) -> bool:
    return all(name in (NEW, FIRST) or name.startswith(RANK) for name in os.listdir(folder))


def _holds_more_than_a_save(folder: Path) -> bool:
    is_in_use = folder.is_mount() or Path.cwd().is_relative_to(folder.resolve())
    return is_in_use or any(each.is_dir() and is_checkpoint(each) for each in folder.iterdir())


def _clear_away(folder: Path) -> Path | None:
    """Remove the folder. If it holds anything but our marks, rename it, and give the new name."""
    is_accelerates, aside = folder.match(_NUMBERED), None
    if not _holds_only_marks(folder):
        parent = folder.parent.parent if is_accelerates else folder.parent
        aside = parent / f"{undo.UNFINISHED}-{os.urandom(4).hex()}-{folder.name[:50]}"
        shutil.move(folder, aside)
    else:
        shutil.rmtree(folder)
    if is_accelerates:
        with contextlib.suppress(OSError):  # unless it is empty
            folder.parent.rmdir()
    return aside


def _journal() -> Path:
    return user_cache_path("lightning-rtx") / "saves"


@contextlib.contextmanager
def journalled(folder: Path) -> Iterator[None]:
    """Note that a save is under way. The note stays unless the block ends well."""
    note = _journal() / f"{os.urandom(8).hex()}.path"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # then the next load recovers
            note.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(note.with_suffix(".lock")))
            note.write_bytes(os.fsencode(folder))
        yield
        _forget(note)


def recover_journalled() -> None:
    """Recover from each save that was cut short, before the script looks for its latest folder."""
    for note in _journal().glob("*.path"):
        with (
            contextlib.suppress(OSError, NotImplementedError),  # as while that save is under way
            FileLock(note.with_suffix(".lock"), timeout=0),
        ):
            path = os.fsdecode(note.read_bytes())
            said = recover(Path(path)) if path else None
            if said:
                _log.warning("lightning-rtx: %s", said)
            _forget(note)


def _forget(note: Path) -> None:
    for path in (note, note.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            path.unlink()
