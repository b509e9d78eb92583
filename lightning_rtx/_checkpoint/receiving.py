"""Bring rank 0's checkpoint to the ranks whose disks lack it."""

import contextlib
import os
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_rtx._checkpoint import manifest, recovery
from lightning_rtx._comm import Communicator
from lightning_rtx._config.storage import Draft, remove_abandoned_drafts
from lightning_rtx._errors import AgreedRingError

PIECE_BYTES = 1 << 25
_FILE = "."
"""The name under which a checkpoint of one file lists itself."""


class _Copy(NamedTuple):
    """A checkpoint as one rank's disk holds it."""

    path: Path
    save: str | None
    files: dict[str, int | None]
    """The fingerprints of the files that every rank loads."""

    @classmethod
    def on_disk(cls, path: Path | None) -> "_Copy | None":
        if path is None or not os.path.exists(path):
            return None
        if not path.is_dir():
            return cls(path, None, {_FILE: manifest.fingerprint(path)})
        found = manifest.fingerprints(path).items()
        files = {name: value for name, value in found if not manifest.RANDOM_STATES.fullmatch(name)}
        if not (files or manifest.is_checkpoint(path)):
            return None
        return cls(path, manifest.manifest_of(path).get("save"), files)

    def is_same_save(self, other: "_Copy") -> bool:
        return (self.save is not None and self.save == other.save) or self.files == other.files


@contextlib.contextmanager
def checkpoint_of_rank_zero(
    comm: Communicator, path: Path | None, *, is_latest: bool = False
) -> Iterator[Path | None]:
    """Give the path from which this rank is to load in the block. All ranks call this together.

    That is `path`, unless this rank lacks what rank 0 has there. A rank that names a whole
    checkpoint of its own keeps it, unless each `path` only stands for the latest on its disk.
    """
    _repair(comm, path)
    if comm.size == 1:
        yield path
        return
    mine = _Copy.on_disk(path)
    first = comm.broadcast_object(mine, 0)
    if first is None:
        _check_nobody_has_one(comm, mine)
        yield path
        return
    mine = mine or _Copy.on_disk(first.path)
    is_wanted = mine is None or not mine.files.keys() >= first.files.keys()
    is_stale = mine is not None and not is_wanted and not mine.is_same_save(first)
    if mine and is_stale and (mine.path == first.path or is_latest):
        is_wanted = True
        warnings.warn(
            f"{mine.path} on rank {comm.members[comm.rank]} is another save than {first.path} on "
            "rank 0, so it loads rank 0's.",
            stacklevel=1,
        )
    if not any(comm.all_gather_object(is_wanted)):
        yield mine and mine.path
        return
    with contextlib.ExitStack() as stack:
        errors, draft, target = _Errors(comm), None, None
        with errors.deferred():
            sizes = _sizes(first.path) if comm.rank == 0 else {}
        run, sizes = comm.broadcast_object((os.urandom(8).hex(), {} if errors.first else sizes), 0)
        with errors.deferred():
            if is_wanted:  # the ranks of one machine share one copy
                key = f"{run}-{zlib.crc32(f'{path and path.absolute()}'.encode())}"
                draft = Draft(Path(tempfile.gettempdir()), first.path.name, key)
                stack.callback(draft.close)
                target = draft.path if draft.claim() else None
        for name, size in sizes.items():
            _broadcast_file(comm, first.path / name, size, target and target / name, errors)
        with errors.deferred():
            if target and not is_stale and first.path.is_dir():
                _link_own_files(first.path, target)
        errors.raise_on_all(first.path)
        yield draft.path if draft else mine and mine.path
        comm.gather(b"0", comm.comm_device())  # nobody removes a copy that another still reads


def _sizes(path: Path) -> dict[str, int]:
    names = manifest.files_in(path) if path.is_dir() else [_FILE]
    return {name: (path / name).stat().st_size for name in names if (path / name).is_file()}


def _link_own_files(folder: Path, copy: Path) -> None:
    """Add what this machine's ranks have saved on their own disk, such as their random states."""
    for name in manifest.files_in(folder):
        if not (copy / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).symlink_to(folder.absolute() / name)


def _repair(comm: Communicator, path: Path | None) -> None:
    """Ranks may share a disk, so they take turns."""
    if path and comm.rank == 0:
        remove_abandoned_drafts(path.parent)
    for rank, is_due in enumerate(comm.all_gather_object(path and recovery.needs_repair(path))):
        if is_due:
            if path and rank == comm.rank:
                recovery.repair(path)
            comm.gather(b"0", comm.comm_device())


def _check_nobody_has_one(comm: Communicator, mine: _Copy | None) -> None:
    for rank, theirs in enumerate(comm.all_gather_object(mine and mine.path)):
        if theirs:
            raise AgreedRingError(
                f"Rank {comm.members[rank]} has the checkpoint {theirs}, but rank 0 has none, and "
                "the ranks resume from rank 0's. Make that machine the first, or copy the "
                "checkpoint to the first. To start afresh, delete it."
            )


class _Errors:
    """Holds back a rank's error with its disk, so that it still takes part in each collective."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.first = comm, ""

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.first = self.first or f"on rank {self._comm.members[self._comm.rank]}, {error}"

    def raise_on_all(self, path: Path) -> None:
        if failure := next(filter(None, self._comm.all_gather_object(self.first)), None):
            raise AgreedRingError(
                f"The checkpoint {path} could not be brought to all ranks: {failure}. It passes "
                "through the temporary folder, which TMPDIR chooses."
            )


def _broadcast_file(
    comm: Communicator, source: Path, size: int, target: Path | None, errors: _Errors
) -> None:
    buffer = torch.empty(min(size, PIECE_BYTES), dtype=torch.uint8, device="cpu")
    for start in range(0, size or 1, PIECE_BYTES):
        piece = buffer[: size - start]
        with errors.deferred():
            if comm.rank == 0:
                with source.open("rb") as reader:
                    reader.seek(start)
                    reader.readinto(piece.numpy().data)
        if size:
            sent = piece.to(comm.comm_device())
            comm.broadcast(sent)
            piece = sent.cpu() if target else piece
        with errors.deferred():
            if target and not errors.first:
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("ab") as writer:
                    writer.write(piece.numpy().data)
