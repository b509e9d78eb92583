"""This rank's rows of a tensor, and the group of ranks that hold the others."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator
from lightning_rtx._comm.hierarchy import row_counts
from lightning_rtx._errors import RTXError
from lightning_rtx._health import Health, Meeting
from lightning_rtx._params.collecting import collect_rows
from lightning_rtx._params.partition import rows_in, split_rows


class ShardGroup:
    """The ranks among which tensors are cut. `world` may hold several such groups."""

    def __init__(self, world: Communicator, degree: int, health: Health) -> None:
        self.world, self.degree, self.rank = world, degree, world.rank % degree
        self._health = health
        self.is_building = False
        """While a model is being built, the first rank's values count."""

    def rows_by_rank(self, shape: torch.Size) -> list[int]:
        return row_counts(rows_in(shape), self.degree)

    def rows_of(self, whole: Tensor) -> Tensor:
        """This rank's rows, as a view that may be empty."""
        return split_rows(whole, self.rows_by_rank(whole.shape))[self.rank]

    def cut(self, whole: Tensor) -> "Shard":
        rows = self.rows_of(whole.detach()).clone(memory_format=torch.contiguous_format)
        return Shard(rows, whole.shape, self)

    def require_all_ranks(self, shape: torch.Size | None = None) -> None:
        """Raise where a collective would wait for ever."""
        if self.is_building:
            self.world.require_same({"the tensor that building the model has come to": shape})
        elif self._health.arrivals(Meeting.GATHER).absent:
            raise RTXError(
                f"Rank {self.world.rank} needs a whole tensor of which each rank holds some rows, "
                "and another rank has not come to the same operation. With sharding, read, copy "
                "and save such weights and gradients on all ranks. For a checkpoint, call the "
                "front end's own save or get_state_dict on all ranks."
            )

    def of_first_rank(self, whole: Tensor) -> Tensor:
        """Overwrite a tensor with the first rank's, and return it in contiguous form."""
        values = whole.detach().contiguous()
        self.world.share(values, 0)
        return values


class Owner(Protocol):
    """The run that gathers a parameter for its module's calls."""

    def fetch(self, shard: "Shard") -> Tensor | None:
        """Inside a forward or a backward, give the whole tensor without waiting for all ranks."""

    def on_edit(self, shard: "Shard") -> None: ...


@dataclass(eq=False)
class Shard:
    """This rank's rows of a tensor. Aliases, such as `data` and `detach()`, share one."""

    rows: Tensor
    shape: torch.Size
    group: ShardGroup
    owner: Owner | None = None
    edits: int = 0
    is_exposed: bool = False
    """Whether `data` has been read while the parameter was whole, so that it may be edited."""
    loaded: Tensor | None = None
    """While the model is being built, the whole tensor that was last copied into it."""

    def gather(self, device: torch.device | None) -> Tensor:
        counts = self.group.rows_by_rank(self.shape)
        return collect_rows(
            self.group.world, self.rows, counts, self.shape, self.rows.dtype, device
        )

    def note_edit(self) -> None:
        self.edits, self.loaded = self.edits + 1, None
        if self.owner:
            self.owner.on_edit(self)
