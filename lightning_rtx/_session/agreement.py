"""The message in which the ranks decide on a step, and all that travels in it."""

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx import _notices
from lightning_rtx._compat.autograd import has_pre_step_hooks
from lightning_rtx._session.pace import Pace, Row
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
from lightning_rtx._step.grad_state import GradState, Phase

if TYPE_CHECKING:
    from lightning_rtx._session.session import Session

_NOT_AVERAGED = (
    "DDP has not averaged this step's gradients. If the ranks' gradients differ, the replicas will "
    "drift apart. DDP averages only the parameters of a prepared model, in a backward that follows "
    "a call of that model itself. Call that model, and not its parts; or, before each step, pass "
    "the gradients to ring.all_reduce."
)
_NOT_ELASTIC = (
    "elasticity.shares and elasticity.recover_oom do not act, since elasticity is off. Set "
    "elasticity.enabled, and give elasticity.global_batch_size."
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

    def __init__(self, session: "Session") -> None:
        self._session: Session = weakref.proxy(session)  # a cycle would keep models alive
        self._models, self._grads, self._passes = session.models, session.grads, session.passes
        self._run, self._pace, self._warned = (
            session.state,
            Pace(session.models),
            _notices.Warnings(),
        )
        self.requests = Request(0)
        """What this rank is to ask of all in the next agreement."""
        self.joint_steps = 0
        """The agreements so far in which all ranks have taken part."""

    @property
    def _solo(self) -> Solo:
        return self._session.solo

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
        comm, scale, last = self._solo.comm_of(state), self._run.scale.value, self._passes.last
        if not state.is_aside:
            models.sync.complete_gradients(comm)
        records, parameters = self._grads.records(state), state.parameters()
        check_device(parameters[0].device)  # a scaler by itself has known no device until now
        is_stale = state.phase is Phase.STEPPED and self._session.runs_every_backward
        if state.phase is Phase.STEPPED:
            state.accumulate(
                self._passes.normaliser * last.accumulation / (1 if is_stale else scale)
            )
        self._grads.claim(state)
        # Half gradients stay scaled if they can, so that no fp32 copy of all of them is needed.
        stays_scaled = models.store.steps_on_masters and not state.lent
        models.store.masters.upcast(() if stays_scaled else parameters)
        squares = state.squares(1.0 if is_stale or stays_scaled else 1 / scale)
        local, loss = models.sync.local_parameters, loss_of(records)
        replicated = squares[[id(p) not in local for p in parameters]] if local else squares
        measured = [
            squares.new_zeros(()) if loss is None else loss.to(squares.device),
            *_sum_and_largest(squares),
            replicated.clamp(min=1e-300).log().sum() / 2,
        ]
        overflowed = any(r.overflowed and not r.overflowed.isdisjoint(parameters) for r in records)
        known = (
            state.multiplier,
            overflowed,
            self._own_requests(optimizer, is_provisional=is_provisional),
            scale,
            self._passes.normaliser,
            *counts_of(records),
        )
        pace = Row() if state.is_alone else self._pace.row(self._session.data, last.index)
        added = models.sync.row(optimizer, self._passes.relative_share(last))
        rows = comm.all_gather_numbers(torch.stack(measured), (*known, *pace, *added))
        first = len(measured) + len(known)
        second = first + len(pace)
        reports = [Report.from_row(row[:first]) for row in rows]
        self._pace.follow(self._session.data, [Row._make(row[first:second]) for row in rows])
        groups = models.sync.groups(comm)
        decision = decide(reports, comm.members, last, models.store.shards, groups, comm.rank)
        decision = models.sync.follow(decision, reports, [row[second:] for row in rows], last)
        is_final = self.decides_once or decision.outcome is Outcome.EMPTY
        state.agree(decision, is_final=is_final)
        if is_final and decision.outcome in (Outcome.OVERFLOW, Outcome.BAD_LOSS):
            for record in records:
                record.overflowed = record.overflowed.union(parameters)
        if not state.is_aside:
            self._warn_of(decision, records, is_stale=is_stale)
            self._follow_replicas(state, decision, records)
        return decision

    @property
    def decides_once(self) -> bool:
        """`GradScaler` looks only as it unscales. Under local steps, a worker may omit a step."""
        return self._run.scale.is_active or self._models.worker_ring is not None

    def _own_requests(self, optimizer: Optimizer, *, is_provisional: bool) -> Request:
        requests, state = Request(0), self._grads.of(optimizer)
        if not self.decides_once:
            requests |= Request.LOOK_AGAIN if is_provisional else 0
            requests |= Request.HAS_STEP_HOOKS if has_pre_step_hooks(optimizer) else 0
        if state.is_aside:
            return requests
        requests |= self.requests | (0 if state.is_alone else self._session.replicas.requests())
        self.requests &= ~Request.OVERFLOW
        return requests | (Request.HAS_STEPPED_APART if self._run.has_stepped_apart else 0)

    def _warn_of(
        self, decision: StepDecision, records: Sequence[BackwardRecord], *, is_stale: bool
    ) -> None:
        may_be_scaled = decision.total.passes or is_stale or self._passes.has_run_unprepared
        if self._run.scale.value != 1 and decision.norm and not may_be_scaled:
            warnings.warn(_NOT_SCALED, stacklevel=1)
        if not self._session.data and (
            self._session.config.elasticity.shares or self._session.config.elasticity.recover_oom
        ):
            self._warned.warn_once(_NOT_ELASTIC)
        if decision.total.stated and any(r.counts.weight and not r.counts.stated for r in records):
            self._warned.warn_once(_SOME_UNCOUNTED)

    def _follow_replicas(
        self, state: GradState, decision: StepDecision, records: Sequence[BackwardRecord]
    ) -> None:
        """Compare the replicas when that is due, unless the script lets them differ."""
        self.joint_steps += not state.is_alone
        self._run.has_stepped_apart |= Request.HAS_STEPPED_APART in decision.requests
        is_due = Request.CHECK_REPLICAS in decision.requests and self._models.comm.size > 1
        if is_due and not self._run.has_stepped_apart:
            facts = {**self._session.position(), "the number of steps": self._run.steps}
            if self._session.data and self._session.data.sampler is not None:
                facts["the epoch and the step in the data"] = self._session.data.position
            shared = [each for each in self._grads.optimizers if not self._solo.is_aside(each)]
            has_loaded = Request.HAS_LOADED in decision.requests
            self._session.replicas.run(self._models, shared, facts, has_loaded=has_loaded)
        is_unsynced = bool(records) and not any(record.is_synced for record in records)
        is_under_no_sync = is_unsynced and self._models.ddp_sync.has_called_model
        if not is_under_no_sync and (decision.ranks_differ or (state.is_alone and is_unsynced)):
            self._warned.warn_once(_NOT_AVERAGED)
        self._run.has_stepped_apart |= state.is_alone or decision.ranks_differ

    def decide(self, optimizer: Optimizer) -> StepDecision:
        """Agree on the gradients that the optimizer would get now."""
        decision = self.agree(optimizer)
        return self.look_again(optimizer) if Request.LOOK_AGAIN in decision.requests else decision

    def look_again(self, optimizer: Optimizer) -> StepDecision:
        """Decide anew by the true gradients as they are now. All who agreed call this together."""
        decision, state = self.agree_and_unscale(optimizer), self._grads.of(optimizer)
        parameters, comm = state.parameters(), self._solo.comm_of(state)
        squares = gradients.squares(parameters, parameters[0].device)
        rows = comm.all_gather_numbers(torch.stack(_sum_and_largest(squares)), ())
        state.decision = decide_again(decision, rows, comm.members)
        return state.decision

    def agree_and_unscale(
        self, optimizer: Optimizer, *, is_provisional: bool = False
    ) -> StepDecision:
        decision = self.agree(optimizer, is_provisional=is_provisional)
        if (state := self._grads.of(optimizer)).multiplier != 1:
            self._models.store.masters.upcast(state.held)
        state.unscale()
        return decision


def _sum_and_largest(squares: Tensor) -> list[Tensor]:
    """The sum, and the index of the largest or of the first that is not finite."""
    return [squares.sum(), squares.nan_to_num(torch.inf, torch.inf).argmax().double()]
