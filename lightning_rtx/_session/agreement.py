"""The message in which the ranks decide on a step, and all that travels in it."""

import itertools
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, activity, named_range
from lightning_rtx._comm.activity import AGREEMENT
from lightning_rtx._compat.autograd import has_pre_step_hooks
from lightning_rtx._errors import WarnOnce
from lightning_rtx._session.backward import BackwardPasses
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.solo import Solo
from lightning_rtx._session.world import check_device
from lightning_rtx._step import gradients
from lightning_rtx._step.accumulation import BackwardRecord, counts_of, loss_of
from lightning_rtx._step.decision import (
    Outcome,
    Report,
    Request,
    StepDecision,
    decide,
    decide_again,
)
from lightning_rtx._step.extension import PendingStep, StepExtension
from lightning_rtx._step.grad_state import GradState, Phase

_NOT_AVERAGED = (
    "DDP has not averaged this step's gradients. If the ranks' gradients differ, the replicas will "
    "drift apart. DDP averages only the parameters of a prepared model, in a backward that follows "
    "a call of that model itself. Call that model, and not its parts; or, before each step, pass "
    "the gradients to ring.all_reduce."
)
_NOT_SCALED = (
    "An optimizer's gradients were divided by the loss scale, but no loss was multiplied by it. "
    "Call backward on scaler.scale(loss), or use the front end's own backward."
)
_SOME_UNCOUNTED = (
    "Some backward passes of a step have num_items, and others do not. The step's gradient is the "
    "weighted mean of all, in which those others weigh 1, or their samples under elasticity. Give "
    "num_items to each. For a gradient penalty, multiply by get_scale() in place of calling scale."
)


class Agreement:
    """Measures an optimizer's gradients, and gathers one row of numbers from each rank."""

    def __init__(
        self,
        passes: BackwardPasses,
        solo: Solo,
        traits: LoopTraits,
        extensions: Iterable[StepExtension],
    ) -> None:
        self._passes, self._solo, self._traits, self._extensions = passes, solo, traits, extensions
        self._models, self._grads, self._run = passes.models, passes.grads, passes.state
        self._warn = WarnOnce()
        self.requests = Request(0)
        """What this rank is to ask of all in the next agreement."""
        self.joint_steps = 0
        """The agreements so far in which all ranks have taken part."""

    def agree(self, optimizer: Optimizer, *, is_provisional: bool = False) -> StepDecision:
        """Decide with the other ranks whether to step. This is where the host waits for the card.

        `.grad` may still lack its final multiplier: call `unscale` before reading it. Outside fp16,
        a decision that `is_provisional` is made again at the step, from the final gradients.
        """
        state, models = self._grads.of(optimizer), self._models
        if state.decision is not None:
            return state.decision
        if error := models.sync.unfinished():  # other ranks may be waiting for those gradients
            raise error
        state.is_aside = self._solo.is_aside(optimizer)
        state.is_alone = models.comm.size > 1 and self._solo.steps_alone(state)
        if not state.is_aside:
            models.sync.finish_backward(self._solo.comm_of(state))
        records = self._grads.records(state)
        is_stale = state.phase is Phase.STEPPED and self._traits.runs_every_backward
        with named_range("the gradients' norms"):
            measured = self._measure(state, records, is_stale=is_stale)
        requests = self._take_requests(optimizer, is_provisional=is_provisional)
        decision = self._gather_and_decide(
            optimizer, measured, self._known(state, records, requests)
        )
        is_final = self.decides_once or decision.outcome is Outcome.EMPTY
        state.agree(decision, is_final=is_final)
        if is_final and decision.outcome in (Outcome.OVERFLOW, Outcome.BAD_LOSS):
            for record in records:
                record.overflowed = record.overflowed.union(state.parameters())
        if not state.is_aside:
            self.joint_steps += not state.is_alone
            self._warn_of(state, decision, records, is_stale=is_stale)
        return decision

    def _measure(
        self, state: GradState, records: Sequence[BackwardRecord], *, is_stale: bool
    ) -> Tensor:
        """Return the numbers of a `Report` that lie on the card.

        With `is_stale`, the gradients are those that the last step has left, and are not scaled.
        """
        store, parameters, passes = self._models.store, state.parameters(), self._passes
        check_device(parameters[0].device)  # a scaler by itself has known no device until now
        scale = 1.0 if is_stale else self._run.scale.value
        if state.phase is Phase.STEPPED:
            state.accumulate(passes.normaliser * passes.last.accumulation / scale)
        self._grads.take_shared_params(state)
        # Half gradients stay scaled if they can, so that no fp32 copy of all of them is needed.
        stays_scaled = store.steps_on_masters and not state.shared_params
        if not stays_scaled:
            store.masters.upcast(parameters)
        squares = state.squares(1.0 if stays_scaled else 1 / scale)
        local, loss = self._models.local_parameters, loss_of(records)
        replicated = squares[[id(p) not in local for p in parameters]] if local else squares
        measured = [
            squares.new_zeros(()) if loss is None else loss.to(squares.device),
            *_sum_and_largest(squares),
            replicated.clamp(min=1e-300).log().sum() / 2,
        ]
        return torch.stack(measured)

    def _known(
        self, state: GradState, records: Sequence[BackwardRecord], requests: Request
    ) -> Sequence[float]:
        """Return the other numbers of a `Report`, which the host knows."""
        spoiled = (record.overflowed for record in records if record.overflowed)
        overflowed = any(not each.isdisjoint(state.parameters()) for each in spoiled)
        scale, normaliser = self._run.scale.value, self._passes.normaliser
        return state.multiplier, overflowed, requests, scale, normaliser, *counts_of(records)

    def _gather_and_decide(
        self, optimizer: Optimizer, measured: Tensor, known: Sequence[float]
    ) -> StepDecision:
        """All-gather this rank's report, followed by those of the extensions, and decide."""
        state, models, last = self._grads.of(optimizer), self._models, self._passes.last
        comm = self._solo.comm_of(state)
        step = PendingStep(optimizer, last, self._passes.relative_share(last), state.is_alone)
        extensions = [] if state.is_aside else list(self._extensions)
        parts = [known, *(extension.report(step) for extension in extensions)]
        rows = _all_gather(comm, measured, list(itertools.chain(*parts)))
        first, *ends = itertools.accumulate(map(len, parts[1:]), initial=len(measured) + len(known))
        reports = [Report.from_row(row[:first]) for row in rows]
        groups = models.sync.all_averaging_groups(comm)
        decision = decide(reports, comm.members, last, models.store.shards, groups, comm.rank)
        for extension, start, end in zip(extensions, [first, *ends], ends, strict=False):
            own_rows = [row[start:end] for row in rows]
            decision = extension.after_decision(step, decision, reports, own_rows)
        return decision

    @property
    def decides_once(self) -> bool:
        """Whether the first decision on a step stands, as under `GradScaler`."""
        return self._run.is_scaling or any(each.needs_one_decision for each in self._extensions)

    def _take_requests(self, optimizer: Optimizer, *, is_provisional: bool) -> Request:
        requests = Request(0)
        if not self.decides_once:
            if is_provisional:
                requests |= Request.LOOK_AGAIN
            if has_pre_step_hooks(optimizer):
                requests |= Request.HAS_STEP_HOOKS
        if not self._grads.of(optimizer).is_aside:
            requests |= self.requests
            self.requests &= ~Request.OVERFLOW
        return requests

    def _warn_of(
        self,
        state: GradState,
        decision: StepDecision,
        records: Sequence[BackwardRecord],
        *,
        is_stale: bool,
    ) -> None:
        may_be_scaled = decision.total.passes or is_stale or self._passes.has_run_unprepared
        if self._run.scale.value != 1 and decision.norm and not may_be_scaled:
            warnings.warn(_NOT_SCALED, stacklevel=1)
        if decision.total.stated and any(r.counts.weight and not r.counts.stated for r in records):
            self._warn(_SOME_UNCOUNTED)
        is_unsynced = bool(records) and not any(record.is_synced for record in records)
        is_under_no_sync = is_unsynced and self._models.ddp_sync.has_called_model
        if not is_under_no_sync and (decision.ranks_differ or (state.is_alone and is_unsynced)):
            self._warn(_NOT_AVERAGED)

    def final_decision(self, optimizer: Optimizer) -> StepDecision:
        """Agree on the gradients that the optimizer would get now."""
        decision = self.agree(optimizer)
        return self.look_again(optimizer) if Request.LOOK_AGAIN in decision.requests else decision

    def look_again(self, optimizer: Optimizer) -> StepDecision:
        """Decide anew by the true gradients as they are now. All who agreed call this together."""
        decision, state = self.agree_and_unscale(optimizer), self._grads.of(optimizer)
        parameters, comm = state.parameters(), self._solo.comm_of(state)
        squares = gradients.squares(parameters, parameters[0].device)
        rows = _all_gather(comm, torch.stack(_sum_and_largest(squares)), ())
        state.decision = decide_again(decision, rows, comm.members)
        return state.decision

    def agree_and_unscale(
        self, optimizer: Optimizer, *, is_provisional: bool = False
    ) -> StepDecision:
        decision = self.agree(optimizer, is_provisional=is_provisional)
        state = self._grads.of(optimizer)
        if state.multiplier != 1:
            self._models.store.masters.upcast(state.own_params)
        state.unscale()
        return decision


def _all_gather(comm: Communicator, measured: Tensor, known: Sequence[float]) -> list[list[float]]:
    with activity.waiting(AGREEMENT):
        return comm.all_gather_numbers(measured, known)


def _sum_and_largest(squares: Tensor) -> list[Tensor]:
    """The sum, and the index of the largest or of the first that is not finite."""
    return [squares.sum(), squares.nan_to_num(torch.inf, torch.inf).argmax().double()]
