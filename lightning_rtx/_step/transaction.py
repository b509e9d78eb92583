"""The life of a step: backward passes, the agreement, then the update or its rollback."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._config import AmpConfig, check
from lightning_rtx._step import agreement, gradients, thawed
from lightning_rtx._step.agreement import Outcome, StepDecision
from lightning_rtx._step.counts import Counts, Reduction, is_fp16_safe
from lightning_rtx._step.graph import reach_of
from lightning_rtx._step.keeper import StepHooks
from lightning_rtx._step.ledger import Accumulation, BackwardRecord, loss_of
from lightning_rtx._step.refusals import refuse_step_in_backward
from lightning_rtx._step.rule import Scale
from lightning_rtx._step.skips import Skips
from lightning_rtx._step.statistics import BufferSnapshot


@dataclass
class _Settled:
    """An optimizer whose gradients are final, and which has not stepped yet."""

    decision: StepDecision
    parameters: list[Tensor]
    multiplied: list[Tensor]
    factor: float
    entries: list[BackwardRecord]
    multiplier: float = 1.0
    """What `multiplied` are still to be multiplied by, so that several factors share a pass."""


@dataclass
class _Batch:
    """What has happened since the last update of the scale."""

    settled: dict[int, _Settled] = field(default_factory=dict)
    stepped: list[StepDecision] = field(default_factory=list)
    final: set[Tensor] = field(default_factory=set)
    """The parameters whose gradients are true ones, and must not be unscaled again."""
    has_newcomer: bool = False


class Transaction:
    """All ranks call `unscale`, `finish_step` and `update`, in the same order."""

    def __init__(self, amp: AmpConfig, find_comm: Callable[[], Communicator | None]) -> None:
        check(amp)
        self.scale = Scale.start(amp)
        self.stated_weight: float | None = None
        """What suited the `num_items` of the last step, if it had any."""
        self.usual_weight = 1.0
        """That of a full micro-batch without `num_items`."""
        self.skips = Skips()
        self.residuals = Residuals()
        self.find_comm = find_comm
        self.keeper = StepHooks()
        self.reduction = Reduction()
        self.wants_stop = False
        """Set on any rank, it makes `must_stop` true on all at the next agreement."""
        self.forget_run()

    @property
    def normaliser(self) -> float:
        """The weight whose loss is multiplied by the scale alone."""
        return self.stated_weight or self.usual_weight

    def forget_run(self) -> None:
        """Let go of the models and the optimizers. What a checkpoint holds stays."""
        self.models: list[nn.Module] = []
        self.statistics, self._thawed = BufferSnapshot(), thawed.Unfrozen()
        self.must_stop = False
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._knows_optimizers = self._has_leftovers = False
        self._accumulation, self._batch = Accumulation(), _Batch()

    def watch(self, model: nn.Module) -> None:
        if model not in self.models:
            self.models.append(model)
            self.statistics.watch(model)
            self._thawed.watch(model)

    def expect(self, optimizers: list[Optimizer]) -> None:
        """Say which optimizers there are. Otherwise the first batch shows it."""
        for optimizer in optimizers:
            self._index(optimizer)
        self._knows_optimizers, self._batch.has_newcomer = True, False

    def parameters(self) -> Iterator[Tensor]:
        """Of all known models and optimizers. One may come twice."""
        for model in self.models:
            yield from model.parameters()
        for _, optimizer in self._known():
            yield from gradients.parameters_of(optimizer)

    def entry_for(self, loss: Tensor, counts: Counts) -> BackwardRecord:
        reached = None
        if not self._knows_optimizers or len(self._optimizers) > 1 or self._has_leftovers:
            reach = reach_of([loss])
            reached = None if reach.has_hidden else reach.leaves or None
        value = loss.detach().sum(dtype=torch.float64) * counts.weight if counts.weight else None
        return BackwardRecord(counts, value, reached)

    def end_micro_batch(self, *, keep: bool) -> None:
        """Keep what its forward did to the model, or take that back."""
        self.statistics.end_micro_batch(keep=keep)
        self.keeper.end_micro_batch(keep=keep)

    def before_backward(self) -> None:
        """Once for each run of autograd, before it writes a gradient."""
        is_known = bool(self.models or self._optimizers)
        by_value = not self._knows_optimizers or len(self._optimizers) > 1
        self._accumulation.drop_zeroed(self.parameters() if is_known else None, by_value)

    def record(self, entry: BackwardRecord) -> None:
        batch = self._batch
        for index, settled in list(batch.settled.items()):
            if entry.reached is None or not entry.reached.isdisjoint(settled.parameters):
                # Clipped too early. The gradients go back to the units of the pass that is coming.
                gradients.multiply(settled.multiplied, 1 / settled.factor)
                self.keeper.downcast(settled.parameters)
                batch.final.difference_update(settled.multiplied)
                for earlier in settled.entries:
                    earlier.overflowed |= settled.decision.outcome is Outcome.OVERFLOW
                del batch.settled[index]
        batch.final = set() if entry.reached is None else batch.final - entry.reached
        self._accumulation.add(entry)
        if self.residuals.kept:
            # The step's total is not known yet, so each rank goes by its own share of it.
            mine = self._accumulation.counts_with(entry)
            factor = self.reduction.factor(mine, 1, self.normaliser)
            self.residuals.unit = self.scale.value / factor if mine.weight else 0.0

    def is_agreed(self, optimizer: Optimizer) -> bool:
        return self._index(optimizer) in self._batch.settled

    def unscale(self, optimizer: Optimizer) -> StepDecision:
        """Agree, and make the optimizer's gradients the true ones, or zeros. Idempotent."""
        decision = self.sync_found_inf(optimizer)
        settled = self._batch.settled[self._index(optimizer)]
        if (multiplier := self.take_multiplier(optimizer)) != 1:
            self.keeper.upcast(settled.multiplied)
            gradients.multiply(settled.multiplied, multiplier)
        return decision

    def defer_multiply(self, optimizer: Optimizer, factor: float) -> None:
        """Multiply agreed gradients, at the latest in `unscale`."""
        settled = self._batch.settled[self._index(optimizer)]
        if len(settled.multiplied) == len(settled.parameters):
            settled.multiplier *= factor
        else:
            gradients.multiply(settled.parameters, factor)

    def take_multiplier(self, optimizer: Optimizer) -> float:
        """The caller applies the factor to the optimizer's gradients."""
        settled = self._batch.settled[self._index(optimizer)]
        multiplier, settled.multiplier = settled.multiplier, 1.0
        return multiplier

    def sync_found_inf(self, optimizer: Optimizer) -> StepDecision:
        """As `unscale`, but a factor may stay owed. Until it is paid, nobody may read them."""
        index, batch = self._index(optimizer), self._batch
        if index in batch.settled:
            return batch.settled[index].decision
        parameters = gradients.parameters_of(optimizer)
        entries = self._accumulation.held_by(index, parameters)
        fresh = [p for p in parameters if p not in batch.final] if batch.final else parameters
        left_out = self._thawed.among(fresh) if self.keeper.shards == 1 else []
        if left_out and (comm := self.find_comm()):
            thawed.average(left_out, comm)
        # Half gradients stay scaled if they can, so that no fp32 copy of all of them is needed.
        waits = self.keeper.steps_on_masters and len(fresh) == len(parameters)
        self.keeper.upcast(() if waits else parameters)
        decision = self._vote(parameters, fresh, entries, unscales=not waits)
        factor = decision.factor / self.scale.value
        batch.settled[index] = _Settled(decision, parameters, fresh, factor, entries)
        if not decision.is_clean:
            gradients.zero(parameters)
        elif len(fresh) == len(parameters):
            self.defer_multiply(optimizer, factor if waits else decision.factor)
        else:  # the others are shared with an optimizer that came first
            gradients.multiply(fresh, decision.factor)
        batch.final.update(fresh)
        self.must_stop |= decision.stop
        return decision

    def _vote(
        self,
        parameters: list[Tensor],
        fresh: list[Tensor],
        held: list[BackwardRecord],
        *,
        unscales: bool,
    ) -> StepDecision:
        comm, device, inverse = self.find_comm(), parameters[0].device, 1 / self.scale.value
        if len(fresh) < len(parameters):
            gradients.multiply(fresh, inverse)
            inverse = 1.0
        squares = gradients.squares(parameters, device, inverse if unscales else 1.0)
        squares = squares if unscales else squares * inverse**2
        loss, nothing = loss_of(held), squares.new_zeros(())
        worst = squares.nan_to_num(torch.inf, torch.inf).argmax()
        measured = [nothing if loss is None else loss.to(device), squares.sum(), worst.double()]
        flags = any(entry.overflowed for entry in held), self.wants_stop
        known = *flags, self.scale.value, self.normaliser, *Counts.total(e.counts for e in held)
        rows = agreement.share(comm, torch.stack(measured), known)
        reports = [agreement.read_report(row) for row in rows]
        ranks = comm.members if comm else [0]
        decision = agreement.decide(reports, ranks, self.reduction, self.keeper.shards)
        if inverse != 1 and not decision.total.passes and any(p.grad is not None for p in fresh):
            warnings.warn(
                "An optimizer's gradients were divided by the loss scale, but no loss was "
                "multiplied by it. Call backward on scaler.scale(loss), or use the front end's own "
                "backward.",
                stacklevel=1,
            )
        return decision

    def reset(self, optimizer: Optimizer) -> None:
        """The optimizer has read its gradients, and will have them computed again."""
        index = self._index(optimizer)
        parameters = self._batch.settled.pop(index).parameters
        self._accumulation.release(index, parameters)
        self.keeper.downcast(parameters)

    def finish_step(self, optimizer: Optimizer) -> None:
        """After the optimizer has stepped, or in place of that if the verdict is not clean."""
        index, decision = self._index(optimizer), self.unscale(optimizer)
        settled = self._batch.settled[index]
        parameters = settled.parameters
        self.residuals.end_step(parameters, settled.factor if decision.is_clean else None)
        self.reset(optimizer)
        self._batch.stepped.append(decision)
        others = (p for i, o in self._known() if i != index for p in gradients.parameters_of(o))
        nan_loss = decision.outcome is Outcome.BAD_LOSS
        self.statistics.end_step(parameters, others, keep=decision.is_clean, nan_loss=nan_loss)
        self.keeper.end_step(keep=decision.is_clean)
        curable = self.scale.can_shrink or bool(decision.total.out_of_range)
        self.skips.count(index, decision, curable=curable and decision.outcome is Outcome.OVERFLOW)
        if not decision.is_clean:
            gradients.zero(parameters)  # a hook may have written to them since
            rank = dist.get_rank() if self.find_comm() else 0
            limit = self.scale.rule.max_consecutive_skips
            self.skips.report(index, decision, self._name(parameters, decision.worst), limit, rank)

    def update(self) -> list[StepDecision]:
        """End a batch: move the scale once, by the verdicts that it gives."""
        batch = self._batch
        decisions = batch.stepped + [settled.decision for settled in batch.settled.values()]
        if not decisions:
            return []
        for index, settled in batch.settled.items():
            self._accumulation.release(index, settled.parameters)
            self.residuals.end_step(settled.parameters, None)
            self.keeper.downcast(settled.parameters)
        self._accumulation.tidy()
        self._knows_optimizers, self._has_leftovers = True, bool(self._accumulation)
        overflows = [v for v in decisions if v.outcome is Outcome.OVERFLOW]
        scale = self.scale
        # An overflow that a jump in the weights explains moves the reference, and not the scale.
        if any(not decision.total.out_of_range for decision in overflows):
            scale = scale.adjust(overflowed=True)
        elif all(decision.is_clean for decision in decisions):
            scale = scale.adjust(overflowed=False)
        seen = Counts.total(v.total for v in decisions if v.is_clean or v.total.out_of_range)
        stated = seen.normaliser if seen.stated else None
        self.change_units(scale, stated if seen.weight else self.stated_weight)
        self._batch = _Batch()
        return decisions

    def is_batch_over(self) -> bool:
        """For a loop that does not say: there have been as many steps as optimizers."""
        batch = self._batch
        is_full = len(batch.stepped) >= sum(1 for _ in self._known())
        # An optimizer that nobody had named belongs to the batch that was taken to be over.
        return not batch.settled and (is_full or batch.has_newcomer)

    def change_units(self, scale: Scale, stated_weight: float | None) -> None:
        """Gradients that are still being summed follow, since their next pass will."""
        before = self.scale.value / self.normaliser
        self.scale, self.stated_weight = scale, stated_weight
        factor = self.scale.value / self.normaliser / before
        if factor != 1 and (self._accumulation or len(self._optimizers) > 1):
            pending = {*self.parameters(), *self._accumulation.reached} - self._batch.final
            gradients.multiply(pending, factor)

    def is_out_of_range(self, weight: float) -> bool:
        return self.scale.is_active and not is_fp16_safe(weight / self.normaliser)

    def _index(self, optimizer: Optimizer) -> int:
        for index, known in self._known():
            # A front end's wrapper stands for the optimizer whose groups it shows.
            if known is optimizer or known.param_groups is optimizer.param_groups:
                return index
        refuse_step_in_backward(optimizer)
        self._optimizers.append(weakref.ref(optimizer))
        self._batch.has_newcomer = True
        return len(self._optimizers) - 1

    def _known(self) -> Iterator[tuple[int, Optimizer]]:
        for index, normaliser in enumerate(self._optimizers):
            if (optimizer := normaliser()) is not None:
                yield index, optimizer

    def _name(self, parameters: list[Tensor], index: int) -> str:
        for model in self.models:
            for name, parameter in model.named_parameters():
                if parameter is parameters[index]:
                    return f"parameter '{name}'"
        return f"the optimizer's parameter {index}, of shape {list(parameters[index].shape)},"
