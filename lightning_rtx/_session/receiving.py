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

from lightning_rtx import _folders
from lightning_rtx._comm import Communicator
from lightning_rtx._durable import Draft, remove_abandoned_drafts
from lightning_rtx._errors import AgreedRingError

PIECE_BYTES = 1 << 25
_FILE = "."
"""The name under which a checkpoint of one file lists itself."""


class _Copy(NamedTuple):
    """A checkpoint as one rank's disk holds it."""

    path: Path
    save: str | None
    files: dict[str, tuple[int, int | None]]
    """Each file's size and fingerprint."""

    @classmethod
    def at(cls, path: Path | None) -> "_Copy | None":
        if path is None or not os.path.exists(path):
            return None
        manifest = _folders.manifest_of(path)
        names = [_FILE]
        if path.is_dir():
            names = [*manifest["files"], _folders.MANIFEST] if manifest else _folders.files_in(path)
        found = {name: path / name for name in names if (path / name).is_file()}
        files = {name: (f.stat().st_size, _folders.fingerprint(f)) for name, f in found.items()}
        return cls(path, manifest.get("save"), files) if files else None

    def is_same_save(self, other: "_Copy") -> bool:
        if self.save or other.save:
            return self.save == other.save
        common = self.files.keys() & other.files.keys()
        return bool(common) and all(self.files[name] == other.files[name] for name in common)

    def lacks(self, other: "_Copy") -> list[str]:
        """The other's files that a load needs, and that this one does not have."""
        names = other.files.keys() - self.files.keys() - {_folders.MANIFEST}
        return [name for name in names if not _folders.RANDOM_STATES.fullmatch(name)]


@contextlib.contextmanager
def checkpoint_of_rank_zero(
    comm: Communicator, path: Path | None, *, is_latest: bool = False
) -> Iterator[Path | None]:
    """Give the path from which this rank is to load in the block. All ranks call this together.

    That is `path`, unless this rank lacks what rank 0 has there. A rank that names a whole
    checkpoint of its own keeps it, unless each `path` only stands for the latest on its disk.
    """
    _finish_saves(comm, path)
    if comm.size == 1:
        yield path
        return
    mine = _Copy.at(path)
    first = comm.broadcast_object(mine, 0)
    if first is None:
        _check_nobody_has_one(comm, mine)
        yield path
        return
    mine = mine or _Copy.at(first.path)
    is_same = bool(mine and mine.is_same_save(first))
    wanted = mine.lacks(first) if mine and is_same else list(first.files)
    if mine and not is_same and not mine.lacks(first):
        if mine.path != first.path and not is_latest:
            wanted = []
        else:
            warnings.warn(
                f"{mine.path} on rank {comm.members[comm.rank]} is another save than "
                f"{first.path} on rank 0, so it loads rank 0's.",
                stacklevel=1,
            )
    wishes = comm.all_gather_object(wanted)
    if not any(wishes):
        yield mine and mine.path
        return
    with contextlib.ExitStack() as stack:
        run, draft, target = comm.broadcast_object(os.urandom(8).hex(), 0), None, None
        errors = _Errors(comm)
        with errors.held():
            if wanted:  # the ranks of one machine share one copy
                number = str(zlib.crc32(f"{path and path.absolute()}".encode()))
                parent = Path(tempfile.gettempdir())
                draft = Draft(parent, first.path.name, run, number)
                stack.callback(draft.close)
                target = draft.path if draft.claim() else None
        for name in sorted({name for wish in wishes for name in wish}):
            file = target / name if target and name in wanted else None
            _broadcast_file(comm, first.path / name, first.files[name][0], file, errors)
        with errors.held():
            for name in mine.files if target and mine and is_same else ():
                assert target is not None
                assert mine is not None
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (target / name).symlink_to(mine.path.absolute() / name)
        errors.raise_on_all(first.path)
        yield draft.path if draft else mine and mine.path
        comm.gather(b"0", comm.comm_device())  # nobody removes a copy that another still reads


def _finish_saves(comm: Communicator, path: Path | None) -> None:
    """Complete a save that a kill has cut short. Ranks may share a disk, so they take turns."""
    for folder in (path, path.parent) if path and comm.rank == 0 else ():
        remove_abandoned_drafts(folder)
    for rank, is_cut in enumerate(comm.all_gather_object(bool(path and _folders.is_pending(path)))):
        if is_cut:
            if path and rank == comm.rank:
                _folders.finish(path)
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
    def held(self) -> Iterator[None]:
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
        with errors.held():
            if comm.rank == 0:
                with source.open("rb") as reader:
                    reader.seek(start)
                    reader.readinto(piece.numpy().data)
        if size:
            comm.broadcast(sent := piece.to(comm.comm_device()))
            piece = sent.cpu() if target else piece
        with errors.held():
            if target and not errors.first:
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("ab") as writer:
                    writer.write(piece.numpy().data)
