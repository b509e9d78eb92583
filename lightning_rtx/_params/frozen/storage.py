"""The memory of one frozen weight on a card, which is empty while the weight is not needed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._params.frozen.host import HostBytes, bytes_of
from lightning_rtx._params.host_memory import check_own_host_memory
from lightning_rtx._step.gradients import have_same_bits

SETTING = "offload.frozen"


class Geometry(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, values: Tensor) -> Tensor:
        """Return such a tensor in the storage of these bytes."""
        empty = torch.empty(0, dtype=self.dtype, device=values.device)
        return empty.set_(values.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(eq=False)
class Block:
    """Storages that come to the card together, and leave it together."""

    lookahead: int = 1
    """While this block computes, later ones are uploaded until they make up so many bytes."""
    is_resident: bool = False
    has_module: bool = False
    """Whether the calls of a module announce it."""
    successors: dict[tuple[bool, "Block | None"], "Block | None"] = field(default_factory=dict)
    """The block that came next, by whether that was in backward and by the block before."""
    storages: weakref.WeakKeyDictionary["OffloadedStorage", None] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes for storage in self.storages)

    def add(self, storage: "OffloadedStorage") -> None:
        storage.block.storages.pop(storage, None)
        self.storages[storage], storage.block = None, self


class OffloadedStorage:
    """A storage that is resized to nothing and filled again, so that all views of it stay valid.

    That is why it does not matter where a kernel's author has kept a weight for backward. The
    values come from `host`, or else `fill` writes them.
    """

    def __init__(self, card: torch.UntypedStorage, block: Block) -> None:
        self.card, self.block = bytes_of(card), block
        self.nbytes, self.device = card.nbytes(), card.device
        self.host: HostBytes | None = None
        self.fill: Callable[[Tensor], object] | None = None
        self.source: OffloadedStorage | None = None
        """For a cast of a weight to another dtype, that weight."""
        self.casts: weakref.WeakSet[OffloadedStorage] = weakref.WeakSet()
        self.is_loaded = True
        self.is_edited = False
        """Whether the card has newer values than the host."""
        self.stays = False
        """Whether it has become ordinary memory of the card, for good."""
        self.filled_digest = ""
        """That of the values from `fill`, if it has been edited since."""
        self.edits = 0
        self.largest_input = 0
        """The most values in a tensor with which an op has combined it."""

    def allocate(self) -> None:
        self.card.untyped_storage().resize_(self.nbytes)
        self.is_loaded = True

    def free(self) -> None:
        self.card.untyped_storage().resize_(0)
        self.is_loaded = self.is_edited = False

    def write_back(self) -> None:
        """Keep an edit. One that has changed nothing, as a resume's, takes no memory."""
        now = HostBytes(download(self.card))
        if self.host is None:
            is_same = now.digest == self.filled_digest
        else:
            is_same = have_same_bits(now.values, self.host.values)
        if not is_same:
            self.host, self.fill = now, None
        self.is_edited = False


def download(values: Tensor) -> Tensor:
    check_own_host_memory(values.nbytes)
    with torch.inference_mode(False):
        return values.to("cpu", copy=True)
