"""Put shards together on a rank that saves or evaluates by itself."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._comm.cards import HostCopies, on_host
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._compat.modules import map_tensors
from lightning_rtx._errors import RTXError
from lightning_rtx._health import Health, NotYetError
from lightning_rtx._params.collecting import join_states
from lightning_rtx._params.masters import Masters, reconciled
from lightning_rtx._params.modules import untracked
from lightning_rtx._params.partition import split_rows
from lightning_rtx._params.shard import Origin, Shard, ShardGroup
from lightning_rtx._params.sharded_tensor import ShardedTensor, shard_of

_OUT_OF_STEP = (
    "With sharding, this rank reads weights or an optimizer's state by itself, but {}. Make each "
    "edit on all ranks, and put a barrier such as wait_for_everyone() between this call and the "
    "next edit."
)


class _Part(NamedTuple):
    """What one rank holds of a parameter."""

    rows: Tensor | None
    """It is None where all ranks hold the whole weight."""
    master: Tensor | None
    published: Tensor | None
    script_edits: int


class ShardLender:
    """Gives this rank's rows to a rank that asks, and asks the other ranks of the group for theirs.

    Parameters and optimizers go by their numbers, which are the same on all ranks.
    """

    is_needed = True

    def __init__(
        self, masters: Masters, group: ShardGroup, health: Health, device: torch.device
    ) -> None:
        self.version = 0
        """It grows as a step begins and as it ends, so it is odd while the state changes."""
        self.wait_for_weights: Callable[[], None] = lambda: None
        """Any thread may call it, to wait for the weights that the last step has sent."""
        self._masters, self._health, self._copies = masters, health, HostCopies(device)
        first = group.world.rank - group.rank
        self._ranks, self._rank = range(first, first + group.degree), group.world.rank
        self._parameters: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._alive: list[Optimizer] = []
        """Between steps, these outlive the script's own references."""
        self._kept: dict[tuple[Origin, int], Tensor] = {}
        self._saves = 0
        self._state: tuple[object, Mapping[Any, Any]] = None, {}

    def add_parameters(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._numbers:
                self._numbers[parameter] = len(self._parameters)
                self._parameters.append(parameter)
            if isinstance(parameter, ShardedTensor):
                shard_of(parameter).origin = Origin(self._numbers[parameter])
        self.mark_written()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if all(each() is not optimizer for each in self._optimizers):
            self._optimizers.append(weakref.ref(optimizer))
            self._alive.append(optimizer)

    def number_of(self, optimizer: Optimizer) -> int | None:
        numbered = enumerate(self._optimizers)
        return next((number for number, each in numbered if each() is optimizer), None)

    def begin_change(self) -> None:
        self.version += 1
        self._alive, self._kept, self._state = [], {}, (None, {})

    def end_change(self) -> None:
        self._alive = [each for reference in self._optimizers if (each := reference())]
        self.mark_written()
        self.version += 1

    def mark_written(self) -> None:
        self._copies.mark_written()

    # Asking

    def fetch_shard(self, shard: Shard, *, keeps: bool = False) -> Tensor:
        """Return a tensor of stage 3 whole, in host memory. With `keeps`, it is fetched once."""
        origin = shard.origin
        assert origin is not None
        if origin.version not in (None, self.version):
            raise RTXError(_OUT_OF_STEP.format("they are a sharded copy from before a step"))
        key = origin, shard.script_edits
        if key in self._kept and keeps:
            return self._kept[key]
        own = _Part(on_host(shard.rows), None, None, shard.script_edits)
        whole = torch.empty(shard.shape, dtype=shard.rows.dtype, device="cpu")
        parts = self._fetch_parts(origin.number, own, has_masters=False)
        for target, part in zip(split_rows(whole, shard.row_counts), parts, strict=True):
            rows: Any = part.rows
            for dtype in origin.casts:
                rows = rows.to(dtype)
            target.copy_(rows)
        if keeps:
            self._kept[key] = whole
        return whole

    def fetch_exact(self, parameter: Tensor) -> Tensor:
        """Return a parameter whole, from its masters, in host memory."""
        number, counts = self._numbers[parameter], self._masters.partition.row_counts(parameter)
        parts = self._fetch_parts(number, self._part(number, has_masters=True), has_masters=True)
        whole = torch.empty(parameter.shape, dtype=self._masters.dtype_of(parameter), device="cpu")
        for owner, (target, part) in enumerate(zip(split_rows(whole, counts), parts, strict=True)):
            rows = part.rows
            if rows is None:
                rows = on_host(split_rows(parameter.detach(), counts)[owner])
            if target.numel():
                master, published = (_like(rows, each) for each in (part.master, part.published))
                target.copy_(reconciled(master, rows, published))
        return whole

    def _fetch_parts(self, number: int, own: _Part, *, has_masters: bool) -> list[_Part]:
        parts = self._fetch(["parameter", number, has_masters], own)
        for rank, part in zip(self._ranks, parts, strict=True):
            if part.script_edits != own.script_edits:
                raise RTXError(_OUT_OF_STEP.format(f"rank {rank} has made other edits to them"))
        return parts

    def fetch_states(
        self, optimizer: Optimizer, mine: Mapping[int, Any], parameters: Mapping[int, Tensor]
    ) -> dict[int, dict[Any, Any]]:
        """Return the whole state of these parameters, by their keys in the `state_dict`."""
        number, partition, joined = self.number_of(optimizer), self._masters.partition, {}
        self._saves += 1
        for key, parameter in parameters.items():
            states = [map_tensors(on_host, mine.get(key, {}))]
            if partition.is_sharded(parameter):
                found = self._fetch(["state", number, key, [self._rank, self._saves]], states[0])
                owned = zip(found, partition.row_counts(parameter), strict=True)
                states = [state if count else {} for state, count in owned]
            if any(states):
                joined[key] = join_states(states, parameter.shape)
        return joined

    def _fetch(self, request: Sequence[Any], own: Any) -> list[Any]:
        others = [rank for rank in self._ranks if rank != self._rank]
        answers = self._health.fetch([self.version, *request], others)
        answers.insert(self._ranks.index(self._rank), own)
        return answers

    # Answering

    def lend(self, *request: Any) -> Any:
        version, kind, *arguments = request
        if self.version < version:
            raise NotYetError
        with self._copies.reading(), untracked():
            if kind == "parameter":
                answer = self._part(arguments[0], has_masters=arguments[1])
            else:
                answer = self._state_of(*arguments)
        if self.version != version:
            raise RTXError(_OUT_OF_STEP.format("another rank has stepped or changed them since"))
        return answer

    def _part(self, number: int, *, has_masters: bool) -> _Part:
        parameter, masters = self._parameters[number], self._masters
        master = published = rows = None
        if has_masters:
            self.wait_for_weights()
            master, published = masters.values.get(parameter), masters.published.get(parameter)
        if isinstance(parameter, ShardedTensor):
            rows = on_host(local_shard(parameter))
            return _Part(rows, on_host(master), None, shard_of(parameter).script_edits)
        if not has_masters:  # the script has moved the model, which has made it whole
            counts = masters.partition.row_counts(parameter)
            rows = on_host(split_rows(parameter.detach(), counts)[masters.partition.rank])
        return _Part(rows, on_host(master), on_host(published), 0)

    def _state_of(self, number: int, key: int, save: object) -> Any:
        optimizer = self._optimizers[number]()
        if optimizer is None:
            raise RTXError("Its script has deleted the optimizer.")
        if self._state[0] != (number, save):
            self._state = (number, save), optimizer.state_dict()["state"]
        return map_tensors(on_host, self._state[1].get(key, {}))


def _like(rows: Tensor, values: Tensor | None) -> Tensor | None:
    return None if values is None else values.reshape(rows.shape)
