"""Save into a folder so that a kill or a full disk leaves the save before, whole.

No rank waits for another, or knows which others save. The rank that writes the weights commits the
save by its manifest. Until then, whatever is overwritten in place has a copy, which `recovery`
puts back.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lightning_rtx._checkpoint import manifest, recovery, undo
from lightning_rtx._config.storage import FORMAT, Draft, sync
from lightning_rtx._errors import RTXError, SaveError

_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO
InPlace = Literal["nothing", "hooks", "all"]
"""What a save writes into the folder itself. The framework writes the rest into a draft."""
_Stats = dict[str, list[int]]


@dataclass(frozen=True)
class Saver:
    """Who saves, and when."""

    rank: int
    run: str | None
    """It is the same on all ranks and different in each run, or None before the ranks have met."""
    step: int
    """The steps that the ranks of this run have taken together."""

    @property
    def save_name(self) -> str | None:
        return self.run and f"{self.run}-{self.step}"


class FolderSave:
    """The part in a save of the rank that writes the weights.

    The framework writes its files under `draft`, or in place. User code always writes in place.
    """

    def __init__(self, folder: Path, saver: Saver, draft: Draft, *, writes_in_place: bool) -> None:
        self._folder, self._saver, self._draft = folder, saver, draft
        self._before = _stats(folder) if writes_in_place else None
        self.draft, self.is_committed = draft.path, False

    def sync(self) -> list[str]:
        """Put what has been written on the disk. Give the files that were written in place."""
        self.draft.mkdir(parents=True, exist_ok=True)  # the user's code may have emptied the folder
        in_place = [] if self._before is None else list(_changed(self._folder, self._before))
        for path in [*(self._folder / name for name in in_place), *self.draft.iterdir()]:
            with contextlib.suppress(FileNotFoundError):  # another program's temporary file
                sync(path)
        return in_place

    def commit(self) -> None:
        """From here on, a load finds this save and not the one before."""
        folder, in_place = self._folder, self.sync()
        in_place = [name for name in in_place if not manifest.is_of_a_rank(name)]
        paths = {name: folder / name for name in in_place}
        paths |= {path.name: path for path in self.draft.iterdir()}
        states = [n for n in paths if manifest.is_state(n) and not manifest.is_of_a_rank(n)]
        random_states = filter(manifest.RANDOM_STATES.fullmatch, states)
        content = {
            "format": FORMAT,
            "save": self._saver.save_name,
            "commit": os.urandom(8).hex(),
            "files": {name: manifest.fingerprint(paths[name]) for name in states},
            "modified": {name: paths[name].stat().st_mtime_ns for name in random_states},
            "in_place": in_place,
        }
        (self.draft / manifest.MANIFEST).write_text(json.dumps(content, indent=1), encoding="utf-8")
        sync(self.draft / manifest.MANIFEST)
        sync(self.draft)
        recovery.finish_commit(folder)
        self.draft.rename(folder / recovery.COMMIT)
        self.is_committed = True
        sync(folder)
        recovery.finish_commit(folder)
        undo.discard(folder)
        for mark in (recovery.NEW, recovery.FIRST):
            (folder / mark).unlink(missing_ok=True)
        sync(folder.parent)
        self._draft.close()

    def remove(self, other: Path) -> None:
        """Delete an older checkpoint, so that a kill does not leave a part of it under its name."""
        with contextlib.closing(Draft(self._folder, "removed")) as draft:
            shutil.move(other, draft.path)


@contextlib.contextmanager
def saving_weights(
    folder: Path, saver: Saver, in_place: InPlace, *, replaces_all: bool = False
) -> Iterator[FolderSave]:
    """The save is committed when the block ends, unless the block has done that.

    With `replaces_all`, the folder's present files do not outlast the commit.
    """
    folder, writes_in_place = folder.resolve(), in_place != "nothing"
    # transformers goes on from the save before by itself, and must find the folder that was chosen.
    journal = contextlib.nullcontext() if in_place == "all" else recovery.journalled(folder)
    with journal, naming_a_full_disk(folder, folder):
        _make(folder)
        recovery.finish_commit(folder)
        if not (is_over_another := manifest.is_checkpoint(folder)):
            recovery.mark_as_first(folder, is_in_place=in_place == "all")
        with contextlib.closing(Draft(folder, "files")) as draft:
            draft.path.mkdir()
            try:
                if replaces_all:
                    undo.move_everything(folder, saver.rank)
                elif is_over_another and writes_in_place:
                    undo.keep_copies(folder, saver.rank, _may_be_overwritten(folder))
                with naming_a_full_disk(folder, draft.path):  # while the draft still fills it
                    save = FolderSave(folder, saver, draft, writes_in_place=writes_in_place)
                    yield (save)
                    if not save.is_committed:
                        save.commit()
            except BaseException:
                if not (folder / recovery.COMMIT).exists():
                    undo.restore(folder, saver.rank)
                    if folder.exists() and not manifest.is_checkpoint(folder):
                        recovery.remove_frameworks_files(folder)
                raise


def _make(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / recovery.NEW).touch()


def _may_be_overwritten(folder: Path) -> list[str]:
    """The files that the save before has written in place, or might have."""
    if "in_place" in (found := manifest.manifest_of(folder)):
        return [name for name in manifest.files_in(folder) if name in found["in_place"]]
    return [
        name
        for name in manifest.files_in(folder)
        if not manifest.is_of_a_rank(name)
        if name == "trainer_state.json" or manifest.fingerprint(folder / name) is not None
    ]


@contextlib.contextmanager
def saving_own_files(
    folder: Path, saver: Saver, names: Sequence[str], *, has_hooks: bool
) -> Iterator[None]:
    """The part of any other rank. It writes in place: the files `names`, and its hooks' files."""
    folder = folder.resolve()
    _make(folder)
    record = folder / f".rtx-files-{saver.rank}.json"
    before = _stats(folder) if has_hooks else {}
    if saver.save_name and manifest.manifest_of(folder).get("save") not in (None, saver.save_name):
        # The record may also list a file that another rank was writing at that time.
        stats = manifest.read_json(record) if has_hooks else {}

        def is_intact(name: str) -> bool:
            return name in names or _stat(folder / name) == stats[name]

        with contextlib.suppress(FileNotFoundError):  # the save has just been committed
            own = [*names, *filter(is_intact, filter(before.__contains__, stats))]
            undo.keep_copies(folder, saver.rank, own, is_intact)
    yield
    if has_hooks:
        changed = _changed(folder, before)
        own_stats = {name: stat for name, stat in changed.items() if not manifest.is_state(name)}
        own_stats.pop(manifest.MANIFEST, None)
        if own_stats:
            record.write_text(json.dumps(own_stats), encoding="utf-8")
    found = manifest.manifest_of(folder)
    if found:
        (folder / recovery.NEW).unlink(missing_ok=True)
        if found["save"] == saver.save_name:
            undo.discard(folder, saver.rank)


@contextlib.contextmanager
def appearing_whole(folder: Path, rank: int) -> Iterator[Path]:
    """Give a place to write files which then move into the folder, whose save may be committed."""
    own = folder / f"{recovery.RANK}{rank}"
    own.mkdir(parents=True, exist_ok=True)
    try:
        yield own
        for path in list(own.iterdir()):
            sync(path)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(own, ignore_errors=True)


def _stats(folder: Path) -> _Stats:
    return {name: stat for name in manifest.files_in(folder) if (stat := _stat(folder / name))}


def _stat(path: Path) -> list[int]:
    """What changes when a file is written. It is empty for a file that is gone."""
    with contextlib.suppress(FileNotFoundError):
        found = path.stat()
        return [found.st_size, found.st_mtime_ns, found.st_ino]
    return []


def _changed(folder: Path, before: _Stats) -> _Stats:
    return {name: stat for name, stat in _stats(folder).items() if before.get(name) != stat}


@contextlib.contextmanager
def naming_a_full_disk(checkpoint: object, folder: Path) -> Iterator[None]:
    """Turn an error of the disk under `folder` into a `SaveError`. Others pass as they are."""
    try:
        yield
    except RTXError:
        raise
    except Exception as error:
        reason = next((e for e in (error, error.__context__) if isinstance(e, OSError)), None)
        # These writers do not pass the system's own reason on.
        if type(error) is RuntimeError or type(error).__name__ == "SafetensorError":
            reason = reason or _probe(folder)
        if reason is None or reason.errno not in _DISK_ERRORS:
            raise
        failure = SaveError(
            f"The checkpoint {checkpoint} was not saved: {reason}. Earlier ones are unharmed."
        )
        failure.errno = reason.errno
        raise failure from error


def _probe(folder: Path) -> OSError | None:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(1 << 21))
    except OSError as error:
        return error
    return None
