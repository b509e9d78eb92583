"""Give the ranks the first one's frozen weights, and each machine one copy of them."""

import contextlib
import functools
import socket
import warnings
from collections.abc import Mapping, Sequence

import psutil
import torch
from torch import Tensor

from lightning_rtx._comm import Communicator
from lightning_rtx._compat import memfd
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.frozen.host import Address, HostBytes, Segment
from lightning_rtx._params.frozen.index import Index
from lightning_rtx._params.frozen.storage import SETTING, OffloadedStorage, download
from lightning_rtx._params.frozen.tensor import storage_of
from lightning_rtx._params.frozen.uploader import uploader_of
from lightning_rtx._params.modules import untracked
from lightning_rtx._params.partition import buckets_of

_SEGMENTS, _LEAST_SEGMENT = 16, 1 << 24
"""A rank frees its own copies after each segment, so the peak is only one segment higher."""
_NOT_SHARED = (
    f"{SETTING} cannot share host memory between the ranks of this machine, so each keeps a copy "
    "of the frozen weights. Sharing needs Linux, and one container for a machine's ranks."
)


def take_first(parts: Mapping[str, Tensor], comm: Communicator) -> None:
    """Do what DDP's broadcast would, but send only the tensors in which the ranks differ."""
    if comm.size == 1:
        return
    hosts = {name: _on_host(part) for name, part in parts.items()}
    sizes = {f"the bytes of {name}": len(host.values) for name, host in hosts.items()}
    comm.require_same(sizes, comm.comm_device())
    digests = comm.all_gather_object([host.digest for host in hosts.values()])
    for (name, part), first, *others in zip(parts.items(), *digests, strict=True):
        if all(other == first for other in others):
            continue
        values = hosts.pop(name).values.clone()
        comm.share(values, 0)
        if (storage := storage_of(part)) is not None:
            uploader_of(storage.device).replace(storage, HostBytes(values))
        else:
            with untracked():
                part.detach().copy_(values.view(part.dtype).view(part.shape))


def _on_host(part: Tensor) -> HostBytes:
    if (storage := storage_of(part)) is not None:
        return uploader_of(storage.device).on_host(storage)
    with untracked():
        return HostBytes(download(part.detach().reshape(-1).contiguous().view(torch.uint8)))


class HostMemory:
    """Moves a process's own copies into segments, in which a machine stores equal bytes once."""

    def __init__(self) -> None:
        self._index: Index | None = None
        self._room = 0
        """The bytes that may still be loaded before this rank's own copies fill a segment."""

    def use_index_at(self, address: Address) -> bool:
        """Return whether this process can reach it."""
        if self._index is None or self._index.address.name != address.name:
            with contextlib.suppress(OSError):
                self._index = Index(Segment.at(address))
        return self._index is not None and self._index.address.name == address.name

    def share_together(self, device: torch.device, comm: Communicator) -> None:
        """Agree on each machine's index, and `share`. All ranks call this together."""
        if self._index is None and memfd.IS_AVAILABLE:
            self._index = Index(Segment.new("rtx-index"))
        machine = socket.gethostname()
        ranks = comm.all_gather_object((machine, self._index and self._index.address))
        first = next(address for theirs, address in ranks if theirs == machine)
        if not (first and self.use_index_at(first)) and comm.size > 1:
            warnings.warn(_NOT_SHARED, stacklevel=1)
        fault = None
        try:
            self.share(device)
        except ConfigError as error:
            fault = str(error)
        if fault := next(filter(None, comm.all_gather_object(fault)), None):
            raise ConfigError(fault)

    def share_while_loading(self, new: Sequence[OffloadedStorage]) -> None:
        """Call this after each layer. It acts once this rank's own copies fill a segment."""
        self._room -= _nbytes(new)
        if self._room > 0:
            return
        storages = _on_this_host(new[0].device)
        own = [each for each in storages if each.host and each.host.takes_own_memory]
        self._room = _segment_bytes(storages) - _nbytes(own)
        if self._room <= 0:
            self._share(own, _nbytes(storages))

    def share(self, device: torch.device) -> None:
        storages = _on_this_host(device)
        own = [each for each in storages if each.is_edited or not (each.host and each.host.segment)]
        for run in buckets_of(own, lambda each: each.nbytes, _segment_bytes(storages)):
            self._share(run, _nbytes(storages))

    def _share(self, storages: Sequence[OffloadedStorage], total: int) -> None:
        if (index := self._index) is None:
            return
        hosts = [uploader_of(storage.device).on_host(storage) for storage in storages]
        wanted = {host.digest: host.values for host in hosts}
        try:
            with index.locked():
                places = {digest: found for digest in wanted if (found := index.find(digest))}
                missing = {digest: wanted[digest] for digest in wanted if digest not in places}
                places |= _write(missing, index) if missing else {}
        except OSError as error:
            raise _too_little(total, error) from None
        for storage, host in zip(storages, hosts, strict=True):
            segment, offset = places[host.digest]
            segment.lock(storage.device)
            storage.host = host.moved_to(segment, offset)


@functools.cache
def host_memory() -> HostMemory:
    return HostMemory()


def _on_this_host(device: torch.device) -> list[OffloadedStorage]:
    return [storage for storage in uploader_of(device).storages if storage.host is not None]


def _nbytes(storages: Sequence[OffloadedStorage]) -> int:
    return sum(storage.nbytes for storage in storages)


def _segment_bytes(storages: Sequence[OffloadedStorage]) -> int:
    return max(_nbytes(storages) // _SEGMENTS, _LEAST_SEGMENT)


def _write(values: Mapping[str, Tensor], index: Index) -> dict[str, tuple[Segment, int]]:
    if sum(map(len, values.values())) > psutil.virtual_memory().available:
        raise OSError("too little is free")
    segment = Segment.new("lightning-rtx")
    offsets = {digest: segment.append(each) for digest, each in values.items()}
    index.publish(segment, offsets)
    return {digest: (segment, offset) for digest, offset in offsets.items()}


def _too_little(total: int, error: OSError) -> ConfigError:
    free = psutil.virtual_memory().available
    return ConfigError(
        f"{SETTING} needs at least {total / 2**30:.3g} GiB of shared host memory on "
        f"{socket.gethostname()}, which has {free / 2**30:.3g} GiB free, and could not get it: "
        f"{error}. Free some, quantise the base, or spread it over the cards by sharding.stage 3 "
        "without offload.frozen."
    )
