"""Copy storages to a card on a side stream, with no wait on the host."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lightning_rtx._comm import Lap, laps
from lightning_rtx._params.frozen.storage import OffloadedStorage

_NAME = "an upload of frozen weights"


@dataclass
class _Arrival:
    """The end of the copies into some storages, and the stream whose memory those are."""

    event: torch.cuda.Event
    owner: torch.cuda.Stream
    awaited_by: set[torch.cuda.Stream] = field(default_factory=set)

    def before(self, stream: torch.cuda.Stream) -> None:
        if stream not in self.awaited_by:
            with laps.during(Lap.UPLOAD, _NAME):
                stream.wait_event(self.event)
            self.awaited_by.add(stream)


class Copies:
    """The memory is the computing stream's, so torch's allocator reuses it for the next block."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_card = device, device.type == "cuda"
        self._arrivals = weakref.WeakKeyDictionary[OffloadedStorage, _Arrival]()
        self._under_way: set[OffloadedStorage] = set()
        """Their memory must not be freed before its stream has waited for the copy."""

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def start(self, storages: Sequence[OffloadedStorage]) -> None:
        """The copies follow all that has been queued so far, and overlap what comes next."""
        if not storages:
            return
        try:
            for storage in storages:
                storage.allocate()
        except torch.OutOfMemoryError:  # after which the batch may be run again
            for storage in storages:
                storage.free()
            raise
        if not self._is_card:
            with laps.during(Lap.UPLOAD, _NAME):
                _copy(storages)
            return
        owner = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(owner)
        with laps.during(Lap.UPLOAD, _NAME), torch.cuda.stream(self._stream):
            _copy(storages)
        arrival = _Arrival(self._stream.record_event(), owner)
        self._arrivals.update(dict.fromkeys(storages, arrival))
        self._under_way.update(storages)

    def note_filled(self, storage: OffloadedStorage) -> None:
        """The current stream has allocated and written it."""
        if self._is_card:
            owner = torch.cuda.current_stream(self._device)
            self._arrivals[storage] = _Arrival(owner.record_event(), owner, {owner})

    def before_use(self, storage: OffloadedStorage) -> None:
        if (arrival := self._arrivals.get(storage)) is None:
            return
        stream = torch.cuda.current_stream(self._device)
        arrival.before(stream)
        if stream == arrival.owner:
            self._under_way.discard(storage)
        else:
            storage.card.record_stream(stream)

    def settle(self) -> None:
        """Let go of storages that were uploaded in vain, so that their model can be freed."""
        for storage in self._under_way:
            arrival = self._arrivals[storage]
            arrival.before(arrival.owner)
        self._under_way.clear()

    def before_free(self, storage: OffloadedStorage) -> None:
        if (arrival := self._arrivals.pop(storage, None)) is not None:
            arrival.before(arrival.owner)
        self._under_way.discard(storage)


def _copy(storages: Sequence[OffloadedStorage]) -> None:
    for storage in storages:
        assert storage.host is not None
        storage.card.copy_(storage.host.values, non_blocking=True)
