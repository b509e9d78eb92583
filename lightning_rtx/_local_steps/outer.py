"""The outer optimizer of local steps, which applies the workers' mean change to shared weights.

Only a worker's leader holds its state, in host memory. Pieces of that pass through the card.
Products and sums are separate operations, since a fused one rounds otherwise on another processor.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._comm import PlanCache, codec_for, tiling
from lightning_rtx._comm.codecs.feedback import Feedback, residual_dtype
from lightning_rtx._comm.codecs.wire import Codec
from lightning_rtx._comm.executors import Exchange
from lightning_rtx._comm.plan import Plan
from lightning_rtx._config import LocalStepsConfig
from lightning_rtx._local_steps.fragments import MOST_ELEMENTS, Piece, deal
from lightning_rtx._local_steps.workers import Workers
from lightning_rtx._params.host_memory import allocated_bytes, check_host_memory
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.partition import buckets_of
from lightning_rtx._step.gradients import checksum

_KEPT_PLANS = 4096


class _State(NamedTuple):
    """What a leader holds for one parameter, or for some of its rows."""

    shared: Tensor
    momentum: Tensor
    residual: Tensor | None


@dataclass
class Fragment:
    """The pieces of the weights that one step has sent, while their changes are on their way."""

    buckets: list[list[Piece]]
    sent: dict[Piece, Tensor]
    """On a leader, the worker's weights as they were when it sent their change."""
    wait: Callable[[], None]

    def leave_out(self, numbers: Container[int]) -> None:
        """Apply nothing of this fragment to the parameters with these numbers."""
        self.buckets = [[p for p in bucket if p.number not in numbers] for bucket in self.buckets]


class OuterOptimizer:
    """All ranks make the same calls."""

    def __init__(
        self, config: LocalStepsConfig, workers: Workers, masters: Masters, device: torch.device
    ) -> None:
        self.parameters: list[Tensor] = []
        self.fragments: list[list[Piece]] = [[] for _ in range(config.every)]
        self._config, self._workers, self._masters, self._device = config, workers, masters, device
        self._ring = workers.outer
        self._route = self._ring.route(device) if self._ring else None
        self._states: list[_State] = []
        self._compressions: list[str] = []
        self._plans: PlanCache[Plan] = PlanCache(_KEPT_PLANS)

    def check_host_memory(self, parameters: Sequence[Tensor]) -> None:
        """Raise on all ranks if a machine has no room for the state of these parameters."""
        needed = 0.0
        if self._ring:
            is_pinned = self._device.type == "cuda"
            sizes = list(map(self._nbytes, parameters))
            copies = 2.5 if self._ring.config.has_feedback else 2
            needed = copies * sum(allocated_bytes(size, is_pinned=is_pinned) for size in sizes)
            # Each fragment that is on its way has a copy, which rounding may double.
            fragments = min(self._config.delay + 1, self._config.every)
            needed += (2 if is_pinned else 1) * sum(sizes) * fragments / self._config.every
        remedy = "On one machine, each rank is a worker and holds all the state."
        check_host_memory("local_steps.enable", needed, self._workers.world, remedy)

    def _nbytes(self, parameter: Tensor) -> int:
        return self._masters.shape_of(parameter).numel() * _dtype_of(parameter).itemsize

    def add_parameters(
        self, parameters: Sequence[Tensor], saved: Sequence[Mapping[str, Tensor]]
    ) -> None:
        """Take parameters on which all workers agree, each with its part of a `state_dict`."""
        first = len(self.parameters)
        self.parameters += parameters
        shapes = map(self._masters.shape_of, parameters)
        deal(self.fragments, dict(enumerate(shapes, first)))
        if self._ring is None:
            return
        config = self._ring.config
        compression = config.compression_for(sum(map(self._nbytes, self.parameters)))
        self._compressions += [compression] * len(parameters)
        for parameter, parts in zip(parameters, saved, strict=True):
            weights = self._masters.read(parameter)
            residual = None
            if config.has_feedback:
                residual = self._empty_on_host(weights, residual_dtype(weights.dtype)).zero_()
            state = _State(
                self._empty_on_host(weights), self._empty_on_host(weights).zero_(), residual
            )
            state.shared.copy_(weights)
            for name, target in (("offset", state.shared), ("momentum", state.momentum)):
                if name in parts and parts[name].shape == target.shape:
                    target.add_(parts[name].to(target))
            self._states.append(state)

    def reset_shared(self, numbers: Collection[int]) -> None:
        """Make these parameters' present values the shared ones. Nothing may be on its way."""
        if self._ring is None:
            return
        for number in numbers:
            self._states[number].shared.copy_(self._masters.read(self.parameters[number]))

    def _empty_on_host(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or like.dtype
        return torch.empty(like.shape, dtype=dtype, device="cpu", pin_memory=like.is_cuda)

    def _read(self, piece: Piece) -> Tensor:
        return self._masters.read(self.parameters[piece.number], piece.rows)

    def _state_of(self, piece: Piece) -> _State:
        state = self._states[piece.number]
        return _State._make(each if each is None else each[piece.rows] for each in state)

    def shared_rows(self, piece: Piece) -> Tensor:
        return self._state_of(piece).shared

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)

    def send_fragment(
        self,
        pieces: Sequence[Piece],
        weight: float,
        *,
        steps: bool,
        withheld: Container[Tensor] = frozenset(),
        plain: Container[int] = frozenset(),
    ) -> Fragment:
        """Start to average the workers' changes, this one's times `weight`.

        With `steps`, the mean then moves the shared weights. Without, it is only for `apply_mean`.
        For the `withheld` parameters this worker sends no change, and keeps it. Those with the
        `plain` numbers move by the mean itself, without momentum.
        """
        by_dtype: dict[torch.dtype, list[Piece]] = {}
        for piece in pieces:
            by_dtype.setdefault(self._dtype_of(piece), []).append(piece)
        buckets = [
            bucket
            for alike in by_dtype.values()
            for bucket in buckets_of(alike, lambda piece: piece.numel, MOST_ELEMENTS)
        ]
        if not (self._route and pieces):
            return Fragment(buckets, {}, lambda: None)
        sent = {}
        for piece in pieces:
            source = values = self._read(piece)
            if self.parameters[piece.number] in withheld:
                source = self._to_device(self._state_of(piece).shared)
            sent[piece] = self._empty_on_host(values).copy_(source, non_blocking=True)
        plans = [
            self._plans.get(tuple(bucket), partial(self._plan, bucket, sent)) for bucket in buckets
        ]

        def task(exchange: Exchange) -> None:
            for bucket, plan in zip(buckets, plans, strict=True):
                means = self._mean_changes({p: sent[p] for p in bucket}, weight, plan, exchange)
                for piece, mean in means.items():
                    if steps and piece.number in plain:
                        self._add_mean(self._state_of(piece), mean)
                    elif steps:
                        self._step(self._state_of(piece), mean)
                    else:
                        mean.add_(self._to_device(self._state_of(piece).shared))
                        sent[piece].copy_(mean, non_blocking=True)

        return Fragment(buckets, sent, self._route.executor.start(task))

    def _dtype_of(self, piece: Piece) -> torch.dtype:
        return _dtype_of(self.parameters[piece.number])

    def _codec_of(self, piece: Piece) -> Codec:
        return codec_for(self._compressions[piece.number], self._dtype_of(piece))

    def _plan(self, bucket: Sequence[Piece], sent: Mapping[Piece, Tensor]) -> Plan:
        assert self._ring is not None
        assert self._route is not None
        dtype = self._dtype_of(bucket[0])
        layouts = (tiling.parameter_layout(sent[p].shape, self._codec_of(p)) for p in bucket)
        return self._route.planner.plan(tiling.balance(layouts, self._ring.world_size), dtype)

    def _mean_changes(
        self, sent: Mapping[Piece, Tensor], weight: float, plan: Plan, exchange: Exchange
    ) -> dict[Piece, Tensor]:
        """This runs on the ring's thread or stream, and touches no parameter."""

        def views(flat: Tensor) -> dict[Piece, Tensor]:
            parts = zip(sent, flat.split([piece.numel for piece in sent]), strict=True)
            return {piece: part.view(sent[piece].shape) for piece, part in parts}

        flat = torch.empty(plan.numel, dtype=self._dtype_of(next(iter(sent))), device=self._device)
        changes, residuals = views(flat), {}
        for piece, change in changes.items():
            state = self._state_of(piece)
            torch.sub(self._to_device(sent[piece]), self._to_device(state.shared), out=change).mul_(
                weight
            )
            if state.residual is not None and plan.is_lossy:
                residuals[piece] = state.residual
        feedback = None
        if residuals:
            kept = torch.cat([self._to_device(each).flatten() for each in residuals.values()])
            feedback = Feedback(kept, self._codec_of(next(iter(sent))).decay, 1.0)
        exchange(plan, flat, feedback)
        if feedback:
            for piece, error in views(feedback.residuals).items():
                residuals[piece].copy_(error, non_blocking=True)
        return changes

    def _step(self, state: _State, change: Tensor) -> None:
        """Take a step of SGD with Nesterov momentum, along the change."""
        rate, decay = self._config.outer_lr, self._config.outer_momentum
        momentum = (self._to_device(state.momentum) * decay).add_(change)
        state.momentum.copy_(momentum, non_blocking=True)
        update = (momentum * decay).add_(change).mul_(rate)
        state.shared.copy_(update.add_(self._to_device(state.shared)), non_blocking=True)

    def _add_mean(self, state: _State, change: Tensor) -> None:
        state.momentum.copy_(torch.zeros_like(change), non_blocking=True)
        state.shared.copy_(change.add_(self._to_device(state.shared)), non_blocking=True)

    def apply_fragment(self, fragment: Fragment) -> None:
        """Give the worker the new shared weights, plus what it has learnt since it sent."""

        def values(piece: Piece) -> Tensor:
            learnt = self._read(piece) - self._to_device(fragment.sent[piece])
            return learnt.add_(self._to_device(self._state_of(piece).shared))

        self._write(fragment, values)

    def apply_mean(self, fragment: Fragment) -> None:
        """Give the worker the mean of all workers' weights, from a fragment that took no step."""
        self._write(fragment, lambda piece: self._to_device(fragment.sent[piece]))

    def _write(self, fragment: Fragment, values: Callable[[Piece], Tensor]) -> None:
        fragment.wait()
        comm = self._workers.inner.comm
        for bucket in filter(None, fragment.buckets):
            sizes = [piece.numel for piece in bucket]
            if self._ring:
                flat = torch.cat([values(piece).reshape(-1) for piece in bucket])
            else:
                flat = torch.empty(sum(sizes), dtype=self._dtype_of(bucket[0]), device=self._device)
            with comm.contact(0):
                comm.broadcast(flat)
            for piece, part in zip(bucket, flat.split(sizes), strict=True):
                self._masters.write(self.parameters[piece.number], part, piece.rows)

    def wait(self, fragments: Sequence[Fragment]) -> None:
        """Afterwards, the host may read and write the state."""
        for fragment in fragments:
            fragment.wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def checksum(self) -> int | None:
        """Sum up the shared weights and the momentum. Other ranks than leaders give None."""
        sums = (int(checksum(each)) for state in self._states for each in state[:2])
        return sum(sums) if self._ring else None

    def state_dict(self, *, is_one_model: bool) -> dict[Tensor, dict[str, Tensor]]:
        """The shared weights are kept as an offset, so they follow the checkpoint's own weights."""
        saved = {}
        for parameter, state in zip(self.parameters, self._states, strict=False):
            saved[parameter] = {"momentum": state.momentum.clone()}
            if is_one_model:
                saved[parameter]["offset"] = state.shared - self._masters.read(parameter).cpu()
        return saved


def _dtype_of(parameter: Tensor) -> torch.dtype:
    """The type in which a parameter's changes travel, and its state is kept."""
    return torch.promote_types(parameter.dtype.to_real(), torch.float32)
