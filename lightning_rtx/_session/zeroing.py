"""Find out which gradients a script has zeroed, so that their passes no longer count.

`model.zero_grad()` and `p.grad.zero_()` pass through no hook.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._compat import autograd
from lightning_rtx._session.steps import Steps
from lightning_rtx._step import gradients
from lightning_rtx._step.accumulation import BackwardRecord
from lightning_rtx._step.counts import MicroBatch

_SAMPLED_GRADIENTS, _SAMPLED_VALUES = 4, 4096


class _Sample(NamedTuple):
    """A few gradients as we left them. It holds no gradient, and is taken without a host wait."""

    parameters: list[gradients.Reference]
    versions: list[tuple[int, int] | None]
    is_nonzero: Tensor | None

    @classmethod
    def of(cls, parameters: Iterable[Tensor | None]) -> "_Sample":
        found = (p for p in parameters if p is not None and _values(p) is not None)
        chosen = list(itertools.islice(found, _SAMPLED_GRADIENTS))
        flags = [_values(p).any().to(chosen[0].device) for p in chosen]  # type: ignore[union-attr]
        is_nonzero = torch.stack(flags).any() if flags else None
        return cls(list(map(gradients.weakly, chosen)), list(map(_version, chosen)), is_nonzero)

    @property
    def is_edited(self) -> bool:
        return self.versions != [_version(each()) for each in self.parameters]

    @property
    def is_zero(self) -> bool:
        return not self.of(each() for each in self.parameters).is_nonzero


def _values(parameter: Tensor) -> Tensor | None:
    if parameter.grad is None:
        return None
    values = autograd.local_shard(parameter.grad).detach()
    values = autograd.sparse_values(values) if values.is_sparse else values
    if not values.numel():
        return None
    flat = values.view(-1) if values.is_contiguous() else values[0]
    return flat[:_SAMPLED_VALUES]


def _version(parameter: Tensor | None) -> tuple[int, int] | None:
    gradient = None if parameter is None else parameter.grad
    return None if gradient is None else (id(gradient), autograd.version_of(gradient))


class _Mark(NamedTuple):
    """One gradient after an empty backward, which has left no other by which to see a zeroing."""

    parameter: Tensor
    version: tuple[int, int] | None
    is_ours: bool
    """Whether the parameter had no gradient, so that this one must go again."""

    @classmethod
    def on(cls, parameters: Iterable[Tensor]) -> "_Mark | None":
        trained = (each for each in parameters if each.requires_grad)
        parameter = min(trained, key=Tensor.numel, default=None)
        if parameter is None:
            return None
        is_ours = parameter.grad is None
        if is_ours:
            parameter.grad = torch.zeros_like(parameter)
        return cls(parameter, _version(parameter), is_ours)

    def remove(self) -> bool:
        """Return whether the user has zeroed the gradient."""
        was_zeroed = _version(self.parameter) != self.version
        if self.is_ours and not was_zeroed:
            self.parameter.grad = None
        return was_zeroed


class ZeroingWatch:
    """Looks at the gradients before and after each backward, and tells `steps` what was zeroed."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._sample = _Sample.of(())
        self._mark: _Mark | None = None
        self._index: int | None = None

    def after_backward(self) -> None:
        """Note how the gradients were left."""
        grads = self._steps.grads
        records = grads.accumulation.records
        reached = records[-1].reached if records else None
        self._sample = _Sample.of(reached or reversed(grads.states[0].parameters()))
        is_unseen = not any(record.counts.weight or record.is_synced for record in records)
        if records and is_unseen and self._mark is None:
            self._mark = _Mark.on(grads.parameters())

    def _remove_mark(self) -> None:
        mark, self._mark = self._mark, None
        if mark and mark.remove():
            self._discard(self._steps.grads.parameters(), is_all=True, is_seen=True)

    def zero_grad(self, optimizer: Optimizer) -> None:
        """A front end whose optimizer wrapper sees this call tells us, and saves the inference."""
        grads = self._steps.grads
        if grads.accumulation.records and not self._steps.solo.is_aside(optimizer):
            self._remove_mark()
            zeroed = set(gradients.parameters_of(optimizer))
            trained = (parameter for parameter in grads.parameters() if parameter.requires_grad)
            is_all = not grads.may_have_several or zeroed.issuperset(trained)
            self._discard(zeroed, is_all=is_all, is_seen=True)
            self.after_backward()

    def before_backward(self, micro_batch: MicroBatch) -> None:
        """Tell `steps` which gradients the user has zeroed since the last backward."""
        self._remove_mark()
        grads = self._steps.grads
        is_next = micro_batch.index not in (None, self._index)
        self._index = micro_batch.index
        records = [r for r in grads.accumulation.records if r.counts.weight or r.is_synced]
        if not records:
            return
        is_traced = all(record.reached for record in records)
        held = grads.accumulation.reached if is_traced else grads.parameters()
        zeroed = {parameter for parameter in held if parameter.grad is None}
        # Looking at values makes the host wait for the card, so it is done only where it matters.
        # An edit through `data` leaves no other trace.
        is_edited = self._sample.is_edited
        is_weighted = micro_batch.samples is not None or any(r.counts.stated for r in records)
        was_zeroed = (
            len(zeroed) < len(held)
            and (is_edited or (is_weighted and not is_next))
            and (self._sample.is_nonzero or (is_edited and any(r.overflowed for r in records)))
            and self._sample.is_zero
        )
        if was_zeroed or (grads.may_have_several and len(zeroed) < len(held)):
            found = list(held)
            squares = gradients.squares(found, found[0].device).tolist()
            zeros = {p for p, each in zip(found, squares, strict=True) if each == 0}
            zeroed |= zeros if was_zeroed else _without_true_zeros(zeros, records, held)
        if zeroed:
            is_all = len(zeroed) == len(held)
            self._discard(zeroed, is_all=is_all, is_seen=is_all and not grads.may_have_several)

    def _discard(self, zeroed: set[Tensor], *, is_all: bool, is_seen: bool = False) -> None:
        self._steps.discard_passes(zeroed, is_all=is_all, is_seen=is_seen)

    def agree(self, optimizer: Optimizer, *, is_provisional: bool = False) -> None:
        """Agree, and warn if the user has edited gradients that were not the true ones yet.

        That happens only where nothing has said which backward was the step's last.
        """
        state = self._steps.grads.of(optimizer)
        was_edited = state.decision is None and self._sample.is_edited
        self._remove_mark()
        self._steps.agree(optimizer, is_provisional=is_provisional)
        if was_edited and state.multiplier != 1 and not self._steps.state.is_scaling:
            warnings.warn(
                "Gradients were edited before their weights from num_items had been summed, so "
                "they were not the true ones yet. Call scaler.unscale_(optimizer) first. Or let "
                "the scaler know the model, with LossScaler(ring=ring) or strategy='rtx'.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Keep an edit of our own apart from the user's, whose zeroing must still be seen later."""
        self._remove_mark()
        was_zeroed = self._sample.is_edited and self._sample.is_zero
        yield
        if not was_zeroed:
            self.after_backward()

    def unscale(self, optimizer: Optimizer) -> None:
        if self._steps.has_true_gradients(optimizer):
            return
        with self.editing():
            self.agree(optimizer, is_provisional=True)
            self._steps.unscale(optimizer)


def _without_true_zeros(
    zeros: set[Tensor], records: Iterable[BackwardRecord], held: set[Tensor]
) -> set[Tensor]:
    """A pass whose gradients are zero throughout may have given just that, and keeps its weight."""
    for record in records:
        reached = record.reached or held
        is_all_zero = not record.stepped_by and reached <= zeros
        zeros = zeros - (reached if is_all_zero else record.overflowed)
    return zeros
