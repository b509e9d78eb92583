"""Scale and weigh a loss, and enter its backward pass in the transaction."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._errors import ConfigError
from lightning_rtx._step import agreement
from lightning_rtx._step.counts import Counts, as_weight
from lightning_rtx._step.ledger import BackwardRecord
from lightning_rtx._step.refusals import no_steps
from lightning_rtx._step.transaction import Transaction
from lightning_rtx._step.weightless import EmptyMicroBatch


def counts_of(num_items: object, samples: int | None = None) -> Counts:
    """`samples` is what our sampler put in the micro-batch. With 0 it only fills a gap."""
    if num_items is None or samples == 0:
        return Counts.of(1 if samples is None else samples)
    return Counts.of(as_weight(num_items), stated=True)


class Backward:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._empty_batch = EmptyMicroBatch()
        self._has_normaliser = False
        self._task = -1
        self._task_weights: set[bool] = set()

    def empty_loss(self, losses: list[Tensor], *, touch_all: bool = False) -> Tensor:
        """The loss of a micro-batch that weighs nothing. Its forward is taken back."""
        self._transaction.end_micro_batch(keep=False)
        roots = [loss for loss in losses if loss.requires_grad]
        return self._empty_batch.loss(roots, self._transaction.models, touch_all=touch_all)

    @contextlib.contextmanager
    def running(self, loss: Tensor, counts: Counts) -> Iterator[Tensor]:
        """For a front end that runs the backward itself, in the block, on the loss that it gets.

        A weightless loss must be a `empty_loss` already.
        """
        transaction = self._transaction
        self._empty_batch.reset()
        transaction.end_micro_batch(keep=True)
        keeper = transaction.keeper
        keeper.barrier()
        if not keeper.can_weigh_late:
            counts = self._weigh_early(counts, loss.device)
        entry = transaction.entry_for(loss, counts)
        transaction.before_backward()
        transaction.record(entry)
        ratio = counts.weight / transaction.normaliser if counts.weight else 1.0
        with contextlib.ExitStack() as stack:
            stack.enter_context(no_steps())
            stack.enter_context(keeper.backward(is_empty=not counts.weight))
            if (
                counts.weight
                and keeper.can_weigh_late
                and transaction.is_out_of_range(counts.weight)
            ):
                # The ratio would eat the range of fp16, so it waits for the fp32 gradients.
                def weigh(gradient: Tensor | None, by: float = ratio) -> Tensor | None:
                    return None if gradient is None else gradient * by

                for parameter in set(transaction.parameters()):
                    if parameter.requires_grad:
                        stack.enter_context(parameter.register_hook(weigh))
                ratio = 1.0
            factor = transaction.scale.value * ratio
            yield loss if factor == 1 else _times(loss, factor)

    def scaled(self, losses: list[Tensor], counts: Counts) -> list[Tensor]:
        """For a user who runs the backward. The pass is entered if and when it starts."""
        transaction = self._transaction
        self._empty_batch.reset()
        transaction.keeper.barrier()
        counts = self._weigh_early(counts, losses[0].device)
        if counts.weight:
            transaction.end_micro_batch(keep=True)
            ratio = counts.weight / transaction.normaliser
            results = [_times(loss, transaction.scale.value * ratio) for loss in losses]
            whole = losses[0] if len(losses) == 1 else sum(_times(x, 1).sum() for x in losses)
        else:
            whole = self.empty_loss(losses)
            results = [whole.expand(loss.shape) for loss in losses]
        assert isinstance(whole, Tensor)
        entry = transaction.entry_for(whole, counts)
        entered: set[int] = set()

        def enter(_: Any) -> None:
            task = torch._C._current_graph_task_id()
            if task not in entered:
                entered.add(task)
                self._enter(entry, task)

        for result in results:
            if result.requires_grad:
                result.register_hook(enter)
        if not whole.requires_grad:
            transaction.record(entry)
        return results

    def _enter(self, entry: BackwardRecord, task: int) -> None:
        # Scaled losses may be added up, and then share one run of autograd.
        if task != self._task:
            self._task, self._task_weights = task, set()
            self._transaction.before_backward()
        self._task_weights.add(bool(entry.counts.weight))
        reached = None if entry.reached is None else set(entry.reached)
        self._transaction.record(dataclasses.replace(entry, reached=reached, stepped_by=set()))
        if len(self._task_weights) == 2 and self._empty_batch.runs_a_graph:
            raise ConfigError(
                "A loss with num_items=0 was added to one with weight, in a model with custom "
                "autograd functions. Call backward on each by itself."
            )

    def _weigh_early(self, counts: Counts, device: torch.device) -> Counts:
        """For a pass whose weight goes into its loss, where it may make fp16 overflow."""
        transaction = self._transaction
        self._share_normaliser(counts, device)
        is_heavy = counts.weight > transaction.normaliser
        return counts._replace(out_of_range=is_heavy and transaction.is_out_of_range(counts.weight))

    def _share_normaliser(self, counts: Counts, device: torch.device) -> None:
        """Before the first step nothing has been agreed, and fp16 cannot wait for that."""
        transaction = self._transaction
        if self._has_normaliser or not transaction.scale.is_active:
            return
        self._has_normaliser = True
        nothing = torch.zeros(0, dtype=torch.float64, device=device)
        rows = agreement.share(transaction.find_comm(), nothing, counts)
        total = Counts.total(map(Counts._make, rows))
        if total.weight and transaction.is_out_of_range(total.heaviest):
            transaction.change_units(transaction.scale, total.normaliser)


def _times(loss: Tensor, factor: float) -> Tensor:
    with torch._C._DisableAutocast():  # or amp's white list could make this product half
        return (loss.float() if loss.itemsize < 4 and not loss.dim() else loss) * factor
