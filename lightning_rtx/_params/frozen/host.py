"""A frozen weight's bytes in host memory: this rank's own, or those that a machine shares."""

import contextlib
import functools
import hashlib
import os
import warnings
import weakref
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_rtx._compat import memfd

_ALIGNMENT = 512
_NOT_LOCKED = (
    "offload.frozen could not page-lock the frozen weights (CUDA error {}), so each upload holds "
    "up the host. The results are the same. WSL limits how much may be locked."
)


class Address(NamedTuple):
    """Tells another process of this machine where to find a `Segment`."""

    path: str
    name: str


class Segment:
    """Shared memory that has no name in any file system, and so ends with its last process."""

    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.address = Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)
        self.descriptor, self._is_locked = descriptor, False

    @staticmethod
    def new(kind: str) -> "Segment":
        return Segment(*memfd.create(kind))

    @staticmethod
    def at(address: Address) -> "Segment":
        """Raise `OSError` if it has gone, or cannot be seen, as from another container."""
        _check_name(address)
        segment = Segment(os.open(address.path, os.O_RDWR), address.name)
        _check_name(segment.address)  # the number may have been reused in between
        return segment

    def append(self, values: Tensor) -> int:
        """Return their offset. A write raises where one through a mapping would crash."""
        with open(self.descriptor, "wb", closefd=False) as file:
            end = file.seek(0, os.SEEK_END)
            offset = file.seek(end + -end % _ALIGNMENT)
            file.write(values.numpy().data)
        return offset

    @functools.cached_property
    def _mapping(self) -> torch.UntypedStorage:
        return self._map(os.fstat(self.descriptor).st_size, shared=True)

    def _map(self, nbytes: int, *, shared: bool) -> torch.UntypedStorage:
        path = f"/proc/self/fd/{self.descriptor}"
        return cast(torch.UntypedStorage, torch.UntypedStorage.from_file(path, shared, nbytes))

    def view(self, offset: int, nbytes: int) -> Tensor:
        return bytes_of(self._mapping[offset : offset + nbytes])

    def copy_on_write(self, offset: int, nbytes: int) -> Tensor:
        """Return a copy that takes no memory until it is edited."""
        return bytes_of(self._map(offset + nbytes, shared=False)[offset:])

    def lock(self, device: torch.device) -> None:
        """Page-lock this very memory, so that a card copies from it without the host's help."""
        if self._is_locked or device.type != "cuda":
            return
        mapping, self._is_locked = self._mapping, True
        with torch.cuda.device(device):
            error = int(torch.cuda.cudart().cudaHostRegister(mapping.data_ptr(), len(mapping), 0))
        if not error:
            weakref.finalize(self, _unlock, mapping, device, os.getpid()).atexit = False
            return
        with contextlib.suppress(RuntimeError):  # the next launch reports that error again
            torch.ones(1, device=device)
        warnings.warn(_NOT_LOCKED.format(error), stacklevel=1)


def _check_name(address: Address) -> None:
    if address.name not in os.readlink(address.path):
        raise FileNotFoundError(f"{address.path} is no longer {address.name}")


def _unlock(mapping: torch.UntypedStorage, device: torch.device, process: int) -> None:
    if os.getpid() == process:  # a loader's forked worker must not call CUDA
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(mapping.data_ptr())


class HostBytes:
    """Values that never change. An edit of a weight gives it other `HostBytes`."""

    def __init__(self, values: Tensor, segment: Segment | None = None, offset: int = 0) -> None:
        self.values, self.segment, self._offset = values, segment, offset

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.values.numpy().data).hexdigest()

    @property
    def takes_own_memory(self) -> bool:
        """It takes none in a segment, or in a checkpoint that has been mapped into memory."""
        return self.values.untyped_storage().resizable() and self.segment is None

    def moved_to(self, segment: Segment, offset: int) -> "HostBytes":
        """Return the same values at that place, which holds them already."""
        moved = HostBytes(segment.view(offset, len(self.values)), segment, offset)
        moved.digest = self.digest
        return moved

    def copy(self) -> Tensor:
        if self.segment is None:
            return self.values.clone()
        return self.segment.copy_on_write(self._offset, len(self.values))

    def for_another_weight(self) -> "HostBytes":
        if self.segment is None:
            return HostBytes(self.copy())
        return self.moved_to(self.segment, self._offset)

    @functools.cached_property
    def visible(self) -> Tensor:
        """What a script finds at the weight's address, which libraries compare to detect ties.

        Equal weights lie at one place in a segment, so each needs a mapping of its own.
        """
        return self.values if self.segment is None else self.copy()


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
