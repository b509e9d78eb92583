"""The `Session`: backward, the agreement, and the step or its rollback."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_rtx import _notices, _workers
from lightning_rtx._comm import RingEngine
from lightning_rtx._compat.autograd import has_step_hooks
from lightning_rtx._config import AmpConfig, RTXConfig
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._session import metrics
from lightning_rtx._session.backward import BackwardPasses, Observer
from lightning_rtx._session.checkpoint import Checkpoint
from lightning_rtx._session.models import Models
from lightning_rtx._session.pace import Pace, Row
from lightning_rtx._session.replicas import ReplicaCheck
from lightning_rtx._session.runner import Runner
from lightning_rtx._session.start_line import start_line
from lightning_rtx._session.state import RunState
from lightning_rtx._session.world import World, check_device
from lightning_rtx._step import gradients, optimizers
from lightning_rtx._step.accumulation import counts_of, loss_of
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import Outcome, Report, Request, StepDecision, decide
from lightning_rtx._step.grad_state import GradState, GradStates, Phase
from lightning_rtx._transforms import Amp

_NOT_AVERAGED = (
    "The ranks' gradients differ at the optimizer's step, so the replicas will drift apart. DDP "
    "averages only the parameters of a prepared model, in a backward that follows a call of that "
    "model itself outside no_sync. Call that model, and not its parts; or, before each step, pass "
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
_STATISTICS_NOT_RESTORED = (
    "A batch with a loss that is not finite has run through BatchNorm, whose statistics this "
    "scaler cannot restore, since it knows no model. Attach the model to a Ring, and make the "
    "scaler with LossScaler(ring=ring)."
)
_SOME_UNCOUNTED = (
    "Some backward passes of a step have num_items, and others do not. The step's gradient is the "
    "weighted mean of all, in which those others weigh 1, or their samples under elasticity. Give "
    "num_items to each. For a gradient penalty, multiply by get_scale() in place of calling scale."
)


class Session:
    """One run. A front end makes it at setup, translates its hooks into calls, and closes it.

    Every rank makes the same calls, in the same order. A step is `backward` for each micro-batch,
    `clip` if wanted, `step` for each optimizer, and `end_batch`.

    Args:
        state: What the run starts from. It is updated in place, and outlives the run.
        ring: An open ring to use, in place of one of its own.
        models: Those of the run before, if this one goes on with them.
    """

    def __init__(
        self,
        config: RTXConfig,
        amp: Amp,
        world: World,
        state: RunState,
        *,
        ring: RingEngine | None = None,
        models: Models | None = None,
    ) -> None:
        self.config, self.amp, self.world, self.state = config, amp, world, state
        self.models = models or Models(config, amp, world, state.residuals, ring)
        self.grads = GradStates(self.models.parameters)
        self.passes = BackwardPasses(self.models, self.grads, state)
        self.runner, self._pace = Runner(self), Pace(self.models)
        self.checkpoint = Checkpoint(self)
        self.decisions: list[StepDecision] = []
        """Those of the steps that were taken or skipped since `end_batch`."""
        self.metrics: dict[str, float] = {}
        """The `rtx/` metrics of the latest batch."""
        self.stop = Request(0)
        """What any rank has given to `request_stop`. It changes on all at the end of one batch."""
        self.position: Callable[[], Mapping[str, Any]] = dict
        """Gives the front end's own counters, which must be the same on all ranks."""
        self._requests, self.replicas = Request(0), ReplicaCheck()
        self.runs_every_backward = False
        """The front end knows that the user runs no backward past it."""
        self.untuned: list[tuple[nn.Module, Mapping[str, Any], Any]] = []
        """The arguments of `Models.distribute` for each model that waits for the tuner."""
        self._warned = _notices.Warnings()
        self._traffic = metrics.Traffic(self.models.ring)

    @classmethod
    def bare(
        cls,
        state: RunState,
        size: int | None,
        amp: Amp | None = None,
        ring: RingEngine | None = None,
        models: Models | None = None,
    ) -> "Session":
        """One that only guards steps, for a scaler by itself or a plugin before its run."""
        amp = amp or Amp(AmpConfig(), "32-true")
        config = RTXConfig(ring={"enable": False})
        return cls(config, amp, World(size), state, ring=ring, models=models)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is outside the run. It has the same scale, and knows no model."""
        size = None if self.world.size is None and self.models.ring is None else 1
        state = replace(self.state, residuals=type(self.state.residuals)())
        return self.bare, (state, size, Amp(self.amp.config, self.amp.precision))

    @property
    def data(self) -> ElasticData | None:
        """With elasticity, the plan and the place in the data. The front end assigns it."""
        return self.passes.data

    @data.setter
    def data(self, data: ElasticData | None) -> None:
        self.passes.data = data
        self.models.ddp_sync.shares_buffers_first = bool(data and data.config.shares == "auto")
        if data:
            data.check_stage(self.models.layout.stage)
            data.on_batch = self.models.stopwatch.start

    # Setup

    def prepare_model(
        self,
        model: nn.Module,
        ddp_kwargs: Mapping[str, Any],
        wrap: Callable[[dict[str, Any]], nn.Module],
        **facts: object,
    ) -> None:
        """Join a converted model to the other ranks, now or after tuning. See `Models.distribute`.

        `facts` are settings of the front end that must be the same on all ranks.
        """
        self.models.check_same_on_all_ranks(model, **facts)
        if self.config.tuning.enable:
            self.models.broadcast(model)
            self.untuned.append((model, ddp_kwargs, wrap))
        else:
            self.models.distribute(model, ddp_kwargs, wrap)

    def prepare_loader(self, loader: Any, *, may_be_sharded: bool = False) -> Any | None:
        """With elasticity, a training loader in our order, or None if it must stay as it is."""
        assert self.data is not None
        ours = self.data.adopt(loader, may_be_sharded=may_be_sharded)
        self.data.check_first_batch(loader)
        return ours

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        self.grads.of(optimizer)
        self.grads.knows_optimizers = True
        self.models.add_optimizer(optimizer)

    def start_line(self) -> str:
        parts = [f"precision {self.amp.precision}"]
        parts += [f"sharding stage {stage}"] if (stage := self.models.layout.stage) else []
        if self.models.worker_ring:
            workers = self.models.sync.groups(self.models.comm)
            every = self.config.local_steps.every
            parts += [f"local steps on {len(workers)} workers, exchanging every {every}"]
        parts += [str(self.data)] if self.data else []
        return start_line(self.config.ring, self.world, self.models.ring, *parts)

    def close(self, error: BaseException | None = None) -> None:
        """End the exchange. After an `error` of this rank alone, the others are not waited for."""
        if error is None:
            with self.models.explaining():
                self.models.sync.end_run()
        self.models.close_monitor(error)
        self.models.close_ring(error)

    def request_stop(self, *, requeues: bool = False) -> None:
        """Ask all ranks to stop after the step. A signal's handler may call this at any moment."""
        self._requests |= Request.STOP | (Request.REQUEUE if requeues else 0)
        _workers.ignore_lost_workers()

    # Backward

    def backward(
        self,
        loss: Tensor | None,
        micro_batch: MicroBatch,
        run: Callable[[Tensor], object] = Tensor.backward,
        observer: Observer | None = None,
        *,
        is_replaced: bool = False,
    ) -> None:
        """Scale and weigh the loss, and `run` its backward. None stands for an empty micro-batch.

        `is_replaced` says that the front end has called `passes.empty_loss`, if that was needed.
        """
        self.runner.end_forward()
        self.passes.run(loss, micro_batch, run, observer, is_replaced)

    def zero_grad(self, parameters: set[Tensor], *, is_all: bool, is_seen: bool = False) -> None:
        """Note that the user has zeroed these gradients, so their passes no longer count."""
        self.grads.accumulation.discard(parameters, is_all=is_all, is_seen=is_seen)
        self.state.residuals.discard(parameters)
        for state in self.grads.states:
            # A script may test the norm that clipping gave it, and leave the step out itself.
            if state.decision and not state.decision.is_clean and not self.grads.records(state):
                self._finish_step(state)

    # The step

    def agree(self, optimizer: Optimizer) -> StepDecision:
        """Decide with the other ranks whether to step. This is where the host waits for the card.

        `.grad` may still lack its final multiplier: call `unscale` before reading it.
        """
        state, models = self.grads.of(optimizer), self.models
        if state.decision is not None:
            return state.decision
        if error := models.sync.unfinished():  # other ranks may be waiting for those gradients
            raise error
        comm, scale, last = models.comm, self.state.scale.value, self.passes.last
        models.sync.complete_gradients(comm)
        records, parameters = self.grads.records(state), state.parameters()
        check_device(parameters[0].device)  # a scaler by itself has known no device until now
        is_stale = state.phase is Phase.STEPPED and self.runs_every_backward
        if state.phase is Phase.STEPPED:
            state.accumulate(
                self.passes.normaliser * last.accumulation / (1 if is_stale else scale)
            )
        self.grads.claim(state)
        # Half gradients stay scaled if they can, so that no fp32 copy of all of them is needed.
        stays_scaled = models.store.steps_on_masters and not state.lent
        models.store.masters.upcast(() if stays_scaled else parameters)
        squares = state.squares(1.0 if is_stale or stays_scaled else 1 / scale)
        local, loss = models.sync.local_parameters, loss_of(records)
        replicated = squares[[id(p) not in local for p in parameters]] if local else squares
        measured = [
            squares.new_zeros(()) if loss is None else loss.to(squares.device),
            squares.sum(),
            squares.nan_to_num(torch.inf, torch.inf).argmax().double(),
            replicated.clamp(min=1e-300).log().sum() / 2,
        ]
        overflowed = any(r.overflowed and not r.overflowed.isdisjoint(parameters) for r in records)
        known = (
            state.multiplier,
            overflowed,
            self._requests | (Request.CHECK_REPLICAS if self.replicas.is_due() else 0),
            scale,
            self.passes.normaliser,
            *counts_of(records),
        )
        pace = self._pace.row(self.data, last.index)
        added = models.sync.row(optimizer, self.passes.relative_share(last))
        rows = comm.all_gather_numbers(torch.stack(measured), (*known, *pace, *added))
        first = len(measured) + len(known)
        second = first + len(pace)
        reports = [Report.from_row(row[:first]) for row in rows]
        self._pace.follow(self.data, [Row._make(row[first:second]) for row in rows])
        groups = models.sync.groups(comm)
        decision = decide(reports, comm.members, last, models.store.shards, groups, comm.rank)
        decision = models.sync.follow(decision, reports, [row[second:] for row in rows], last)
        state.agree(decision)
        for record in records if decision.outcome in (Outcome.OVERFLOW, Outcome.BAD_LOSS) else ():
            record.overflowed = record.overflowed.union(parameters)
        if scale != 1 and decision.norm and not (decision.total.passes or is_stale):
            warnings.warn(_NOT_SCALED, stacklevel=1)
        if not self.data and (self.config.elasticity.shares or self.config.elasticity.recover_oom):
            self._warned.warn_once(_NOT_ELASTIC)
        if decision.ranks_differ:
            self._warned.warn_once(_NOT_AVERAGED)
        if decision.total.stated and any(r.counts.weight and not r.counts.stated for r in records):
            self._warned.warn_once(_SOME_UNCOUNTED)
        if Request.CHECK_REPLICAS in decision.requests and comm.size > 1:
            self._check_replicas()
        return decision

    def _check_replicas(self) -> None:
        facts = {**self.position(), "the number of steps": self.state.steps}
        if self.data and self.data.sampler is not None:
            facts["the epoch and the step in the data"] = self.data.position
        # A parameter outside the models may be meant to differ, and that has had its warning.
        only_models = _NOT_AVERAGED in self._warned
        self.replicas.run(self.models, self.grads.optimizers, facts, only_models=only_models)

    def unscale(self, optimizer: Optimizer) -> StepDecision:
        """Agree, and make the optimizer's gradients the true ones, or zeros. It may be repeated."""
        decision, state = self.agree(optimizer), self.grads.of(optimizer)
        if state.multiplier != 1:
            self.models.store.masters.upcast(state.held)
        state.unscale()
        return decision

    def clip(
        self,
        owners: Sequence[Optimizer],
        max_norm: float,
        norm_type: float | Literal["value"] = 2,
        parameters: Iterable[Tensor] | None = None,
        *,
        in_step: bool = False,
    ) -> Tensor | None:
        """Clip the true gradients of `parameters`, else of the `owners`, and return their norm.

        `in_step` says that nobody reads or edits them between the agreement and the step. Clipping
        then costs no pass of its own.
        """
        trained = {o: {p for p in gradients.parameters_of(o) if p.requires_grad} for o in owners}
        everything = (p for owner in owners for p in gradients.parameters_of(owner))
        chosen = self.trained(everything if parameters is None else parameters)
        owners = [owner for owner in owners if not trained[owner].isdisjoint(chosen)]
        if len(owners) == 1 and norm_type == 2 and trained[owners[0]] == set(chosen):
            state = self.grads.of(owners[0])
            if state.phase is not Phase.UNSCALED:  # so the agreement's norm is still right
                decision = self.agree(owners[0])
                if decision.is_clean:
                    state.clip(min(max_norm / (decision.norm + 1e-6), 1.0))
                if in_step:
                    return None
                self.unscale(owners[0])
                norm = decision.norm if decision.is_clean else math.nan
                return torch.full((), norm, dtype=torch.float32, device=chosen[0].device)
        are_clean = [self.unscale(owner).is_clean for owner in owners]
        if norm_type == "value":
            return gradients.clip_by_value(chosen, max_norm)
        found = self.norm(chosen, norm_type)
        gradients.clip_by_norm(chosen, max_norm, found)
        return found if all(are_clean) else found * math.nan

    def trained(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]

    def norm(self, parameters: Sequence[Tensor], order: float) -> Tensor:
        """The norm of `.grad` as it stands. With sharded gradients, all ranks call this."""
        if (shards := self.models.store.shards) > 1:
            self.models.sync.complete_gradients(self.models.comm)
        return gradients.norm(parameters, float(order), self.models.comm, shards)

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        run: Callable[..., Any] | None = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> Any:
        """Run the closure, agree, call `before_step`, and then `run` the optimizer's step or skip.

        If `before_step` reads the gradients, it must call `unscale` first.
        """
        run, store = run or optimizer.step, self.models.store
        optimizers.check_lbfgs(optimizer, self.state.scale.is_active, self.passes.last.accumulation)

        is_final = self.state.scale.is_active or store.steps_on_masters
        is_final = is_final or closure is None or optimizers.is_plain_fused(optimizer)
        # An optimizer such as SAM uses the gradients that the user has left, and evaluates later.
        records = self.grads.records(state := self.grads.of(optimizer))
        has_gradients = bool(records) and (records[-1].is_synced or self.models.comm.size == 1)
        is_ours_to_run = is_final or self.runs_every_backward or optimizers.is_from_torch(optimizer)
        runs_first = is_ours_to_run or not has_gradients

        def evaluate(runs_closure: bool = True) -> Any:
            with torch.enable_grad():
                loss = closure() if closure and runs_closure else None
            decision = self.agree(optimizer)
            with torch.enable_grad():
                before_step()
            if isinstance(optimizer, LBFGS) and decision.total.weight:
                # Its line search branches on the loss, and all ranks must take the same branch.
                return torch.tensor(decision.loss, dtype=torch.float64, device="cpu")
            return loss

        def evaluate_again() -> tuple[Any, bool]:
            self._release(state)
            return evaluate(), self.unscale(optimizer).is_clean

        result, decision = evaluate(runs_first), self.agree(optimizer)
        if store.steps_on_masters and has_step_hooks(optimizer):  # which may read the gradients
            self.unscale(optimizer)
        multiplier = state.unscale(in_step=True)
        if decision.is_clean and store.steps_on_masters:
            with self.models.sync.stepping(optimizer), self.models.transforms.stepping():
                returned = store.step(optimizer, run, multiplier)
        elif decision.is_clean:
            with (
                self.models.sync.stepping(optimizer),
                optimizers.multiplying(optimizer, multiplier),
            ):
                if is_final:
                    with self.models.transforms.stepping():
                        returned = run()
                else:
                    returned = optimizers.step_with_closure(
                        optimizer, run, result, evaluate_again, has_evaluated=runs_first
                    )
        else:
            returned = None
        self._finish_step(state)
        return result if returned is None else returned

    def abort_step(self, optimizer: Optimizer) -> None:
        """Take back all that was done towards the optimizer's next step. No skip is counted."""
        self._end_step(self.grads.of(optimizer), factor=None, nan_loss=True)

    def _finish_step(self, state: GradState) -> None:
        decision, skips = state.decision, self.state.skips
        assert decision is not None
        nan_loss = decision.outcome is Outcome.BAD_LOSS
        self._end_step(state, decision.factor if decision.is_clean else None, nan_loss)
        self.decisions.append(decision)
        if decision.is_clean:
            skips.count_step(state.number)
            return
        if nan_loss and self.passes.has_batch_norm and not any(True for _ in self.models):
            warnings.warn(_STATISTICS_NOT_RESTORED, stacklevel=1)
        scale, worst = self.state.scale, state.parameters()[decision.worst]
        name = self.models.name_of(worst)
        unnamed = f"the optimizer's parameter {decision.worst}, of shape {list(worst.shape)},"
        reason = skips.count_skip(
            state.number,
            decision,
            can_shrink=scale.can_shrink,
            limit=scale.rule.max_consecutive_skips,
            worst=f"parameter '{name}'" if name else unnamed,
        )
        if reason and self.world.comm().rank == 0:
            skips.log(reason)

    def _end_step(self, state: GradState, factor: float | None, nan_loss: bool) -> None:
        """Keep what the step did, with the decision's `factor`, or with None take it back."""
        models, parameters, keep = self.models, state.parameters(), factor is not None
        self.state.residuals.end_step(parameters, factor)
        self._release(state)
        if not keep:
            gradients.zero(parameters)  # a hook may have written to them since the agreement
        models.buffers.end_step(parameters, self.grads.others(state), keep=keep, nan_loss=nan_loss)
        models.transforms.end_step(models.comm, keep=keep)
        models.store.end_step(keep=keep)

    def _release(self, state: GradState) -> None:
        parameters = state.parameters()
        self.grads.accumulation.release(state.number, parameters)
        self.models.store.masters.downcast(parameters)
        state.finish()

    def end_batch(self, keeps: Optimizer | None = None) -> list[StepDecision]:
        """Move the loss scale once, by the batch's decisions, and return those.

        The optimizer that it `keeps` has begun the next batch already.
        """
        kept = keeps and self.grads.of(keeps)
        decisions, self.decisions = self.decisions, []
        for state in self.grads.states:
            if state.decision is not None and state is not kept:  # unscaled, and then not stepped
                decisions.append(state.decision)
                self.state.residuals.end_step(state.parameters(), None)
                self._release(state)
        if decisions:
            _notices.note_training()
            self.grads.end_batch()
            self.state.end_batch(decisions)
            self.models.sync.end_batch(decisions)
            for decision in decisions:
                self.stop |= decision.requests & (Request.STOP | Request.REQUEUE)
            self._read_metrics()
        if not self.grads.accumulation.records:
            self.models.buffers.clear()
        self.runner.end_step()
        return decisions

    def _read_metrics(self) -> None:
        self.metrics = metrics.of_steps(self.state)
        if self.data:
            index = self.passes.last.index or 0
            self.metrics |= metrics.of_data(self.data, index, self.runner.recoveries)
        if self.config.ring.enable and self.models.ring is not None:
            self.metrics |= self._traffic.read(self.models.ring)
