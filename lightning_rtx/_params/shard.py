"""This rank's rows of a tensor, and the group of ranks that hold the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator
from lightning_rtx._comm.hierarchy import row_counts
from lightning_rtx._errors import RTXError
from lightning_rtx._health import Health, Meeting
from lightning_rtx._params.collecting import collect_rows, placeholder
from lightning_rtx._params.partition import rows_in, split_rows


class Lender(Protocol):
    """See `ShardLender`."""

    @property
    def version(self) -> int: ...

    def fetch_shard(self, shard: "Shard", *, keeps: bool = False) -> Tensor: ...

    def mark_written(self) -> None: ...


class ShardGroup:
    """The ranks among which tensors are cut. `world` may hold several such groups."""

    def __init__(self, world: Communicator, degree: int, health: Health) -> None:
        self.world, self.degree, self.rank = world, degree, world.rank % degree
        self._health = health
        self.lender: Lender | None = None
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
        elif self._health.arrivals(Meeting.COLLECTIVE).absent:
            raise RTXError(
                f"Rank {self.world.rank} needs a whole tensor of which each rank holds some rows, "
                "and another rank has not come to the same operation. With sharding, read "
                "gradients on all ranks, and call an optimizer's own methods on all ranks."
            )

    def is_joint(self, subject: str) -> bool:
        """Return whether all ranks have come to gather this. If not, ask the `lender` for it."""
        return self._health.is_joint_gather(subject)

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

    def on_move(self) -> None:
        """The script has changed the parameter's shape, dtype or device."""


class Origin(NamedTuple):
    """Says how the other ranks' rows of a tensor follow from their rows of a parameter."""

    number: int
    casts: tuple[torch.dtype, ...] = ()
    version: int | None = None
    """For a copy, the lender's version when it was made."""


@dataclass(eq=False)
class Shard:
    """This rank's rows of a tensor. Aliases, such as `data` and `detach()`, share one."""

    rows: Tensor
    shape: torch.Size
    group: ShardGroup
    owner: Owner | None = None
    counts: Sequence[int] | None = None
    """Each rank's number of rows, if they are not dealt out evenly."""
    edits: int = 0
    script_edits: int = 0
    """Those outside the model's calls since the last step. They should be alike on all ranks."""
    is_exposed: bool = False
    """Whether `data` has been read while the parameter was whole, so that it may be edited."""
    loaded: Tensor | None = None
    """While the model is being built, the whole tensor that was last copied into it."""
    origin: Origin | None = None
    """It is None for a gradient, whose rows the other ranks do not lend."""

    @property
    def row_counts(self) -> Sequence[int]:
        return self.counts or self.group.rows_by_rank(self.shape)

    def rows_of(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a tensor of the same shape, as a view that may be empty."""
        return split_rows(whole, self.row_counts)[self.group.rank]

    def cut(self, whole: Tensor) -> "Shard":
        rows = self.rows_of(whole.detach()).clone(memory_format=torch.contiguous_format)
        return Shard(rows, self.shape, self.group, counts=self.counts)

    def cast(self, dtype: torch.dtype) -> "Shard":
        """Return a copy, which no longer follows the parameter."""
        made = Shard(self.rows.to(dtype), self.shape, self.group, counts=self.counts)
        if origin := self.past_origin():
            made.origin = origin._replace(casts=(*origin.casts, dtype))
            made.script_edits = self.script_edits
        return made

    def past_origin(self) -> Origin | None:
        """Return the origin of a tensor that keeps these values while the parameter moves on."""
        if self.origin is None or self.origin.version is not None or self.group.lender is None:
            return self.origin
        return self.origin._replace(version=self.group.lender.version)

    def is_joint(self) -> bool:
        """Return whether all ranks have come to this tensor. Raise if they must, and have not."""
        if self.origin is None or self.group.is_building:
            self.group.require_all_ranks(self.shape)
            return True
        return self.group.is_joint(f"{self.origin.number} {self.rows.dtype}")

    def whole(self, device: torch.device | None) -> Tensor:
        """As `gather`, on whichever ranks call it."""
        if self.is_joint():
            return self.gather(device)
        return placeholder(self.shape, self.rows.dtype) if device is None else self.fetch(device)

    def gather(self, device: torch.device | None) -> Tensor:
        """Return the whole tensor, or with None a placeholder. All ranks call this together."""
        world, dtype = self.group.world, self.rows.dtype
        return collect_rows(world, self.rows, self.row_counts, self.shape, dtype, device)

    def fetch(self, device: torch.device, *, keeps: bool = False) -> Tensor:
        """Return the whole tensor to a rank that is alone. See `fetch_shard` for `keeps`."""
        assert self.group.lender is not None
        return self.group.lender.fetch_shard(self, keeps=keeps).to(device, copy=keeps)

    def note_edit(self) -> None:
        self.edits, self.loaded = self.edits + 1, None
        if self.owner:
            self.owner.on_edit(self)

    def note_script_edit(self) -> None:
        self.script_edits += 1
        self.note_edit()
        if self.origin and self.group.lender:
            self.group.lender.mark_written()
