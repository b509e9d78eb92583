"""What is stored: the number of its format, and drafts, by which nothing is ever half written."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from lightning_rtx._errors import RTXError

FORMAT = 1
"""Every stored state carries this number. A later version must read every earlier one."""
DRAFT_SUFFIX = ".rtx-draft"
_LOCK, _OWNER = ".rtx-lock", ".rtx-owner"


def check_format(what: str, found: int, error: type[RTXError] = RTXError) -> None:
    if found > FORMAT:
        raise error(
            f"{what} has format {found}, and this version reads up to {FORMAT}. Upgrade "
            "lightning-rtx."
        )


class Draft:
    """A hidden folder in `parent`, in which a file or folder is written before it gets its place.

    Processes that give the same `key` share one. It removes the drafts that kills have left there.
    """

    def __init__(self, parent: Path, name: str, key: str | None = None) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = parent / f".{key or os.urandom(8).hex()}{DRAFT_SUFFIX}"
        remove_abandoned_drafts(parent, self._folder)
        self.path = self._folder / name
        self._lock = FileLock(self._folder / _LOCK, timeout=0)
        self._folder.mkdir(exist_ok=True)
        with contextlib.suppress(OSError, NotImplementedError):  # held by another, or unsupported
            self._lock.acquire()
        self._folder.mkdir(exist_ok=True)  # another run may have found it empty just now

    def claim(self) -> bool:
        """Return true in the first of the processes that share it to call this."""
        with contextlib.suppress(FileExistsError):
            (self._folder / _OWNER).touch(exist_ok=False)
            return True
        return False

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)


def remove_abandoned_drafts(parent: Path, own: Path | None = None) -> None:
    for draft in _drafts_in(parent):
        with contextlib.suppress(OSError):
            if draft != own and _is_abandoned(draft):
                shutil.rmtree(draft)
            elif draft != own:
                draft.rmdir()  # if it is empty, since a kill has come before its lock


def has_living_draft(parent: Path) -> bool:
    return any((each / _LOCK).exists() and not _is_abandoned(each) for each in _drafts_in(parent))


def _drafts_in(parent: Path) -> list[Path]:
    try:
        return list(parent.glob(f".*{DRAFT_SUFFIX}"))
    except OSError:
        return []


def _is_abandoned(draft: Path) -> bool:
    """Whether it holds anything, and no process holds its lock."""
    with contextlib.suppress(OSError, NotImplementedError):
        if any(draft.iterdir()):
            with FileLock(draft / _LOCK, timeout=0):
                return True
    return False


def sync(path: Path) -> None:
    """Put a file or a folder's entries on the disk. Not every system can do that for a folder."""
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a kill or a power cut leaves the old one or the new one, whole.

    The draft lies beside the target, since a move between file systems is a copy.
    """
    with contextlib.closing(Draft(path.parent, path.name)) as draft:
        with draft.path.open("wb") as file:
            yield file
        sync(draft.path)
        draft.path.replace(path)
    sync(path.parent)
