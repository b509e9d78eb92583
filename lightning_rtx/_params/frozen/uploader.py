"""Decide what is on a card: the block in use, and the one that is expected next.

An op's own storages are always loaded before it runs. So a wrong expectation costs an upload, and
never changes a result.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from lightning_rtx._compat.autograd import is_in_backward, without_dispatch
from lightning_rtx._params.frozen.host import HostBytes
from lightning_rtx._params.frozen.residency import Residency
from lightning_rtx._params.frozen.storage import Block, OffloadedStorage, download
from lightning_rtx._params.frozen.streams import Copies
from lightning_rtx._params.modules import untracked

_MOST_AHEAD = 16


class Uploader:
    """There is one for each device, since offloaded models come before a run and outlive it."""

    def __init__(self, device: torch.device) -> None:
        self.storages = weakref.WeakKeyDictionary[OffloadedStorage, None]()
        """Those of all weights, in the order in which they came."""
        self.residency = Residency(device)
        self.changes = 0
        """It grows whenever a weight comes or is edited."""
        self.undo: list[Callable[[], None]] | None = None
        """While a training forward may be taken back, the calls that undo its edits."""
        self._copies, self._lock = Copies(device), threading.RLock()
        self._visiting = weakref.WeakSet[OffloadedStorage]()
        """Those that are loaded, and not resident."""
        self._resident: list[Block] = []
        self._calls: list[Block | None] = []
        self._ops = 0
        self._previous: Block | None = None
        self._current: Block | None = None
        self._ahead: list[Block] = []
        self._is_backward = False

    @property
    def is_in_call(self) -> bool:
        return bool(self._calls)

    def is_in_use(self, storage: OffloadedStorage) -> bool:
        """Return whether an op, or the module that holds it, is running."""
        return bool(self._ops) or storage.block in self._calls

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, untracked(), without_dispatch():
            yield

    # Weights that come and go

    def add(self, storage: OffloadedStorage, host: HostBytes) -> None:
        """Take a storage whose values are on the host, and free its memory."""
        self.storages[storage] = None
        storage.block.add(storage)
        self.replace(storage, host)

    def move(self, storage: OffloadedStorage, block: Block) -> None:
        """Put a storage into another block, which is not resident."""
        block.add(storage)
        if storage.is_loaded:
            self._visiting.add(storage)

    def add_cast(self, storage: OffloadedStorage) -> None:
        self._visiting.add(storage)
        self._copies.note_filled(storage)

    def replace(self, storage: OffloadedStorage, host: HostBytes | None) -> None:
        with self._working():
            self.changes += 1
            storage.host = host
            if storage.stays and host is not None:
                storage.card.copy_(host.values)
            elif storage.is_loaded:
                self._free(storage)

    def on_host(self, storage: OffloadedStorage) -> HostBytes:
        """Return its present values."""
        with self._working():
            if storage.stays or storage.host is None:
                self._fetch([storage])
                return HostBytes(download(storage.card))
            if storage.is_edited:
                storage.write_back()
            return storage.host

    def keep_on_card(self, storage: OffloadedStorage) -> None:
        """Make it ordinary memory, which may then be read and written past us."""
        with self._working():
            self._fetch([storage])
            self._keep_casts_of(storage)
            storage.stays, storage.host, storage.fill = True, None, None
            self._visiting.discard(storage)
            self.storages.pop(storage, None)
            storage.block.storages.pop(storage, None)

    def _keep_casts_of(self, storage: OffloadedStorage) -> None:
        """A cast is a copy, which must not follow a later edit."""
        for cast in list(storage.casts):
            self._load([cast])
            cast.stays, cast.fill, cast.source = True, None, None
            self._visiting.discard(cast)
        storage.casts.clear()

    def before_edit(self, storage: OffloadedStorage) -> None:
        if storage.stays:
            return
        if storage.source is not None:
            storage.source.casts.discard(storage)
            self.keep_on_card(storage)
            return
        self._keep_casts_of(storage)
        if self._calls and self.undo is not None:
            self.undo.append(functools.partial(self.replace, storage, self.on_host(storage)))
        if storage.host is None and not storage.is_edited:
            storage.filled_digest = self.on_host(storage).digest
        storage.is_edited = True
        storage.edits += 1
        self.changes += 1

    # Calls and ops

    @contextlib.contextmanager
    def calling(self, block: Block | None) -> Iterator[None]:
        """Return the context of a module's call. Its kernels may read the block by address."""
        is_outermost = not self._calls and not is_in_backward()
        with self._working():
            if is_outermost:
                self._end_pass()
            if block is not None:
                self._enter(block, ())
                self._load(list(block.storages))
        self._calls.append(block)
        try:
            yield
        finally:
            self._calls.remove(block)
            if is_outermost:
                self._end_pass()

    @contextlib.contextmanager
    def running_op(self, storages: Sequence[OffloadedStorage], input_numel: int) -> Iterator[None]:
        """`input_numel` is the size of the largest of the op's other tensors."""
        with self._lock:
            with untracked():
                if self._calls:
                    self.residency.note_input(storages, input_numel)
                self._fetch(storages)
            self._ops += 1
            try:
                yield
            finally:
                self._ops -= 1

    def fetch(self, storage: OffloadedStorage) -> None:
        with self._working():
            self._fetch([storage])

    def _fetch(self, storages: Sequence[OffloadedStorage]) -> None:
        storages = [storage for storage in storages if not storage.stays]
        self._follow_residency(storages)
        if self._calls or is_in_backward():
            for storage in storages:
                if storage.block not in self._calls:
                    self._enter(storage.block, storages)
        elif not self._ops and not all(storage.is_loaded for storage in storages):
            self._end_pass()
            self._evict(storages)
        self._load(storages)

    def end_step(self) -> None:
        with self._working():
            self._end_pass()
            self.residency.end_step()
            self._follow_residency(())

    def set_budget(self, nbytes: int | None) -> None:
        with self._working():
            blocks = dict.fromkeys(each.block for each in self.storages if each.host is not None)
            self.residency.set_budget(nbytes, list(blocks))
            self._follow_residency(())
            self.residency.after_blocks_left()  # the whole base may have lain on the card

    # The order of the blocks

    def _enter(self, block: Block, needed: Collection[OffloadedStorage]) -> None:
        if is_in_backward() != self._is_backward:
            self._end_pass()
            self._is_backward = not self._is_backward
        if block is self._current:
            return
        self._learn(block)
        self._previous, self._current = self._current, block
        self.residency.note_block(block)
        self._ahead = self._expected_after(block)
        self._follow_residency(needed)
        self._evict(needed)
        for each in (block, *self._ahead):
            self._upload(each.storages)

    def _learn(self, following: Block | None) -> None:
        if (current := self._current) is not None:
            current.successors[self._is_backward, self._previous] = following
            if not self._is_backward:  # until it has been seen, backward is taken for the reverse
                current.successors.setdefault((True, following), self._previous)

    def _end_pass(self) -> None:
        self._learn(None)
        self._previous, self._current, self._ahead = None, None, []
        self._copies.settle()
        self.residency.note_peak()

    def _expected_after(self, block: Block) -> list[Block]:
        ahead: list[Block] = []
        previous, current, nbytes = self._previous, block, 0
        while nbytes < block.lookahead and len(ahead) < _MOST_AHEAD:
            following = current.successors.get((self._is_backward, previous))
            if following is None:
                break
            ahead.append(following)
            nbytes += 0 if following.is_resident else following.nbytes
            previous, current = current, following
        return ahead

    # Memory

    def _follow_residency(self, needed: Collection[OffloadedStorage]) -> None:
        if self._resident is self.residency.blocks:
            return
        left = [block for block in self._resident if not block.is_resident]
        self._resident = self.residency.blocks
        for block in left:
            self._visiting.update(each for each in block.storages if each.is_loaded)
        if left:
            self._evict(needed)
            self.residency.after_blocks_left()

    def _evict(self, needed: Collection[OffloadedStorage]) -> None:
        kept = {self._current, *self._ahead, *self._calls}
        for storage in list(self._visiting):
            if storage.block.is_resident and storage.host is not None:
                self._visiting.remove(storage)
            elif storage.block not in kept and storage not in needed:
                if storage.is_edited:
                    storage.write_back()
                self._free(storage)

    def _free(self, storage: OffloadedStorage) -> None:
        self._copies.before_free(storage)
        self._visiting.discard(storage)
        storage.free()

    def _upload(self, storages: Collection[OffloadedStorage]) -> None:
        missing = [each for each in storages if not each.is_loaded and each.host is not None]
        missing = list(dict.fromkeys(missing))
        self._copies.start(missing)
        self._visiting.update(missing)

    def _load(self, storages: Sequence[OffloadedStorage]) -> None:
        self._upload(storages)
        for storage in storages:
            if not storage.is_loaded:
                self._fill(storage)
            self._copies.before_use(storage)

    def _fill(self, storage: OffloadedStorage) -> None:
        assert storage.fill is not None
        if storage.source is not None:
            self._load([storage.source])
        storage.allocate()
        try:
            storage.fill(storage.card)
        except BaseException:
            storage.free()
            raise
        self._visiting.add(storage)
        self._copies.note_filled(storage)


@functools.cache
def uploader_of(device: torch.device) -> Uploader:
    return Uploader(device)
