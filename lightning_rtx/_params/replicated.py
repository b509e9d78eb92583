"""Stages 1 and 2: every rank holds whole weights, and gets the rows that the others have stepped.

With `param_compression`, an owner sends the difference between its master and the weight. All
ranks, the owner too, add the same rounded difference. What the rounding loses is part of the next.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._comm.plan import Plan
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._compat.hooks import before_calls
from lightning_rtx._compat.modules import (
    outside_compiled_code,
    tensors_in,
    without_subclass_dispatch,
)
from lightning_rtx._config import ShardingConfig
from lightning_rtx._params.all_gather import AllGather, Packing
from lightning_rtx._params.collecting import collect_rows
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.modules import repeated_blocks, untracked
from lightning_rtx._params.shard import ShardGroup
from lightning_rtx._params.shard_lender import ShardLender
from lightning_rtx._params.sharded_tensor import reads_only_metadata
from lightning_rtx._step.gradients import checksum

_BUCKETS, _LEAST_BUCKET, _MOST_BUCKET = 8, 1 << 17, {"cpu": 1 << 21, "cuda": 1 << 24}
_waits: dict[Tensor, Callable[[], None]] = {}
"""For each parameter whose new values are on their way, the call that waits for them."""


class _Arriving(nn.Parameter):
    """A parameter between a step and its first use, which waits for the values and ends this."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not reads_only_metadata(func):
            _arrive(tensors_in((args, kwargs)))
        with without_subclass_dispatch():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _arrive([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _arrive([self])
        return self.__reduce_ex__(protocol)


def _arrive(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if type(tensor) is _Arriving:
            tensor.__class__ = nn.Parameter  # type: ignore[assignment]
            _waits.pop(tensor)()


class ReplicatedWeights:
    """Keeps the whole weights of all ranks the same, bit for bit."""

    def __init__(
        self, masters: Masters, gather: AllGather, group: ShardGroup, config: ShardingConfig
    ) -> None:
        self._masters, self._gather, self._group, self._config = masters, gather, group, config
        self._overlaps = config.enable_overlap and not masters.offloads and c10d.can_count_uses()
        self._in_flight: list[Callable[[], None]] = []
        self._latest: list[Callable[[], None]] = []
        """The waits for all that the last step has sent."""
        self._deferred: dict[Tensor, Callable[[], None]] = {}
        self._order: dict[Tensor, int] = {}
        self._names: dict[str, Tensor] = {}
        self._saved: Mapping[str, Any] = {}
        self._hooks = ExitStack()

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._order)

    def add_model(self, model: nn.Module, number: int) -> None:
        for name, parameter in model.named_parameters(str(number)):
            self._names[name] = parameter
            self._order.setdefault(parameter, len(self._order))
        # An extension's kernel or a compiled graph would not ask a parameter before it reads it.
        blocks = repeated_blocks(model, layers=True) if self._overlaps else []
        inside = {parameter for block in blocks for parameter in block.parameters()}
        outside = [parameter for parameter in model.parameters() if parameter not in inside]
        for module, needed in [(model, outside), *((b, [*b.parameters()]) for b in blocks)]:
            hook = outside_compiled_code(partial(self._before_call, needed))
            self._hooks.enter_context(before_calls(module, hook, prepend=True))
        # Those are needed first, wherever the model has them.
        self._order |= {p: self._order[p] - len(self._order) for p in outside}

    def _before_call(self, needed: Sequence[Tensor], *_: object) -> None:
        self.restore_saved()
        if self._deferred:
            _arrive(needed)

    def wait(self) -> None:
        _arrive(list(self._deferred))
        self._deferred = {}
        while self._in_flight:
            self._in_flight.pop(0)()

    def wait_from_any_thread(self) -> None:
        """Afterwards, the masters know which rows the last step has published."""
        for wait in self._latest:
            wait()

    def buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        self._latest = []
        partition, given = self._masters.partition, self._config.param_bucket_size_numel
        sent = [
            p
            for p in parameters
            if partition.is_sharded(p) and (p.requires_grad or p.grad is not None) and p.numel()
        ]
        share = max(sum(map(Tensor.numel, sent)) // _BUCKETS, _LEAST_BUCKET)
        least = given if given > 1 else min(share, _MOST_BUCKET[self._gather.device.type])
        return partition.buckets(sorted(sent, key=self._order.__getitem__), least)

    def publish(self, bucket: Sequence[Tensor]) -> None:
        """Start to send these parameters' rows. The ring writes the result into the weights."""
        masters, is_lossy = self._masters, self._gather.is_lossy
        can_defer = self._overlaps and all(map(_has_no_alias, bucket))
        with untracked():
            if is_lossy:
                _give_masters(masters, bucket)
            torch.autograd.graph.increment_version(bucket)
            weights = {parameter: parameter.data for parameter in bucket}
            packings = self._gather.packings(bucket, in_fp32=is_lossy)
        wait = self._gather.start(partial(self._send_rows, packings, weights))
        if is_lossy:
            self._latest.append(wait)
        if can_defer:
            self._deferred |= dict.fromkeys(bucket, wait)
        elif masters.offloads:  # so that the host never steps beside a copy
            wait()
        else:
            self._in_flight.append(wait)

    def _send_rows(
        self,
        packings: Sequence[Packing],
        weights: Mapping[Tensor, Tensor],
        exchange: Callable[[Plan, Tensor], None],
    ) -> None:
        """This runs on the ring's thread or stream. It reads no parameter, only their aliases."""
        masters, shard_of, is_lossy = (
            self._masters,
            self._masters.partition.shard_of,
            self._gather.is_lossy,
        )
        for packing in packings:
            flat = packing.empty(self._gather.device)
            views = packing.views(flat)
            own = {p: rows for p in views if (rows := shard_of(p, weights[p])) is not None}
            for parameter, rows in own.items():
                target: Any = shard_of(parameter, views[parameter])
                if not is_lossy:
                    target.copy_(rows)
                else:
                    torch.sub(
                        masters.values[parameter].to(target.device, target.dtype), rows, out=target
                    )
            exchange(packing.plan, flat)
            for parameter, view in views.items():
                if is_lossy:
                    weights[parameter].add_(view)
                else:
                    weights[parameter].copy_(view)
            if is_lossy:
                for parameter, rows in own.items():
                    masters.note_published(parameter, rows)

    def end_step(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)()
        _waits.update(self._deferred)
        for parameter in self._deferred:
            parameter.__class__ = _Arriving

    def overwrite(self, parameters: Sequence[Tensor]) -> None:
        masters, group = self._masters, self._group
        group.require_all_ranks()
        for parameter in (p for p in parameters if masters.partition.is_sharded(p)):
            if parameter.requires_grad:
                rows, counts = masters.rows_of(parameter), masters.partition.row_counts(parameter)
                exact = masters.values.get(parameter, rows)
                whole = collect_rows(group.world, exact, counts, parameter.shape, parameter.dtype)
                parameter.detach().copy_(whole)
                if rows is not None and masters.is_followed(parameter):
                    masters.note_published(parameter, rows)

    def state_dict(self, lender: ShardLender | None, *, is_wanted: bool) -> dict[str, Any]:
        """The weights that follow masters. A checkpoint's model holds those masters instead.

        Each comes with a checksum of its master, so that it is restored only beside that one.
        A rank that is alone gives the `lender`.
        """
        self.wait()
        self.restore_saved()
        masters, sums = self._masters, {}
        named = {
            n: p for n, p in self._names.items() if masters.is_followed(p) and p in masters.mastered
        }
        if lender is not None:
            return {
                name: (p.detach(), int(checksum(lender.fetch_exact(p).to(p.dtype))))
                for name, p in (named if is_wanted else {}).items()
            }
        for name, parameter in named.items():
            if (rows := masters.rows_of(parameter)) is not None:
                sums[name] = int(checksum(masters.exact(parameter, rows).to(rows.dtype)))
        ranks = self._group.world.all_gather_object(sums)[: self._group.degree] if named else []
        return {
            name: (parameter.detach(), sum(theirs.get(name, 0) for theirs in ranks))
            for name, parameter in named.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """They are restored at the next forward, since the model may not be loaded before."""
        self._saved = saved if self._gather.is_lossy else {}

    def restore_saved(self) -> None:
        masters, saved, self._saved = self._masters, self._saved, {}
        for name, (weight, expected) in saved.items():
            with untracked():
                self.wait()
                parameter = self._names.get(name)
                if parameter is None or not masters.is_followed(parameter):
                    continue
                if (parameter.shape, parameter.dtype) != (weight.shape, weight.dtype):
                    continue
                if not (int(checksum(parameter)) - expected) % 2 ** (
                    8 * parameter.dtype.to_real().itemsize
                ):
                    masters.mastered.add(parameter)
                    if (rows := masters.rows_of(parameter)) is not None:
                        masters.optimizer_param(parameter, rows)
                    parameter.data.copy_(weight)
                    if rows is not None:
                        masters.note_published(parameter, rows)

    def close(self, *, orderly: bool) -> None:
        self._hooks.close()
        if orderly:
            self.wait()
        for parameter in self._deferred:
            parameter.__class__ = nn.Parameter
            _waits.pop(parameter, None)
        self._deferred, self._in_flight = {}, []


def _give_masters(masters: Masters, parameters: Sequence[Tensor]) -> None:
    """Those that were not stepped need a master too, or their difference would undo an edit."""
    for parameter in parameters:
        masters.mastered.add(parameter)
        rows = masters.rows_of(parameter) if parameter.grad is None else None
        if rows is not None:
            masters.optimizer_param(parameter, rows)


def _has_no_alias(parameter: Tensor) -> bool:
    """Whether only the parameter itself can read its memory. The count includes this function's."""
    return type(parameter) is nn.Parameter and c10d.use_count(parameter.untyped_storage()) <= 2
