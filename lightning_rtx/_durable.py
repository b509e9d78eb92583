"""What is stored: the number of its format, and drafts, by which nothing is ever half written."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from lightning_rtx._errors import RTXError

FORMAT = 1
"""Every stored state carries this number. A later version must read every earlier one."""
DRAFT_SUFFIX = ".rtx-draft"
_LOCK, _OWNER = ".rtx-lock", ".rtx-owner"
_LOCKING_SECONDS = 1.0


def check_format(what: str, found: int, error: type[RTXError] = RTXError) -> None:
    if found > FORMAT:
        raise error(
            f"{what} has format {found}, and this version reads up to {FORMAT}. Upgrade "
            "lightning-rtx."
        )


class Draft:
    """A hidden folder in `parent`, in which a file or folder is written before it gets its place.

    Processes that give the same `run` and `number` share one. It removes the drafts that kills have
    left there. With `sole_writer`, that includes any other run's draft of the same name.
    """

    def __init__(
        self, parent: Path, name: str, run: str, number: str = "0", *, sole_writer: bool = False
    ) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        for other in parent.glob(f".*{DRAFT_SUFFIX}"):
            is_superseded = sole_writer and other.name.rsplit(".", 2)[0] == f".{name}"
            if run not in other.name and (is_superseded or _is_abandoned(other)):
                _remove(other)
            elif run not in other.name:
                with contextlib.suppress(OSError):  # an empty one, whose lock a kill has prevented
                    other.rmdir()
        self._folder = parent / f".{name}.{run}-{number}{DRAFT_SUFFIX}"
        self._folder.mkdir(exist_ok=True)
        self.path = self._folder / name
        self._lock = FileLock(self._folder / _LOCK, timeout=0)
        with contextlib.suppress(OSError, NotImplementedError):  # held by another, or unsupported
            self._lock.acquire()
        self._folder.mkdir(exist_ok=True)  # another run may have found it empty just now

    def claim(self) -> bool:
        """Return true in the first of the processes that share it to call this."""
        with contextlib.suppress(FileExistsError):
            (self._folder / _OWNER).touch(exist_ok=False)
            return True
        return False

    def siblings(self) -> list[Path]:
        """What was written beside `path`."""
        return [p for p in self._folder.iterdir() if p.name not in (_LOCK, _OWNER, self.path.name)]

    def close(self, *, removes: bool = True) -> None:
        self._lock.release()
        if removes:
            _remove(self._folder)

    def probe(self) -> OSError | None:
        """After a failed write, get the system's own reason, which `torch.save` does not give."""
        try:
            files = [each for each in self._folder.rglob("*") if each.is_file()]
            for path in sorted(files, key=lambda each: each.stat().st_size)[-1:]:
                with path.open("ab", buffering=0) as file:
                    for _ in range(2):  # the first write may be cut short without an error
                        file.write(bytes(1 << 20))
        except FileNotFoundError:
            return None
        except OSError as error:
            return error
        return None


def remove_abandoned_drafts(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for draft in filter(_is_abandoned, parent.glob(f".*{DRAFT_SUFFIX}")):
            _remove(draft)


def _is_abandoned(draft: Path) -> bool:
    """Whether no process holds its lock. A new one gets a moment to take it."""
    with contextlib.suppress(OSError, NotImplementedError):
        if (draft / _LOCK).exists() or time.time() - draft.stat().st_mtime > _LOCKING_SECONDS:
            with FileLock(draft / _LOCK, timeout=0):
                return True
    return False


def _remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):  # 0.2.0's drafts are files
        draft.unlink()


def sync(path: Path) -> None:
    """Put a file or a folder's entries on the disk. Not every system can do that for a folder."""
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Write a file so that a kill or a power cut leaves the old one or the new one, whole.

    The draft lies beside the target, since a move between file systems is a copy.
    """
    run = os.urandom(4).hex()
    with contextlib.closing(Draft(path.parent, path.name, run, sole_writer=sole_writer)) as draft:
        with draft.path.open("wb") as file:
            yield file
        sync(draft.path)
        draft.path.replace(path)
    sync(path.parent)
