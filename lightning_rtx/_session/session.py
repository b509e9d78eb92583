"""The `Session`: backward, the agreement, and the step or its rollback."""

import contextlib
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
from lightning_rtx._session.agreement import Agreement
from lightning_rtx._session.backward import BackwardPasses, Observer
from lightning_rtx._session.checkpointer import Checkpointer
from lightning_rtx._session.models import Models
from lightning_rtx._session.replicas import ReplicaCheck
from lightning_rtx._session.runner import Runner
from lightning_rtx._session.solo import Solo
from lightning_rtx._session.start_line import start_line
from lightning_rtx._session.state import RunState
from lightning_rtx._session.world import World
from lightning_rtx._step import gradients, optimizers
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import (
    Outcome,
    Request,
    StepDecision,
)
from lightning_rtx._step.grad_state import GradState, GradStates, Phase
from lightning_rtx._transforms import Amp

_STATISTICS_NOT_RESTORED = (
    "A batch with a loss that is not finite has run through BatchNorm, whose statistics this "
    "scaler cannot restore, since it knows no model. Attach the model to a Ring, and make the "
    "scaler with LossScaler(ring=ring)."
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
        self.runner, self.solo, self.agreement = Runner(self), Solo(self), Agreement(self)
        self.checkpoint = Checkpointer(self)
        self.decisions: list[StepDecision] = []
        """Those of the steps that were taken or skipped since `end_batch`."""
        self.metrics: dict[str, float] = {}
        """The `rtx/` metrics of the latest batch."""
        self.stop = Request(0)
        """What any rank has given to `request_stop`. It changes on all at the end of one batch."""
        self.position: Callable[[], Mapping[str, Any]] = dict
        """Gives the front end's own counters, which must be the same on all ranks."""
        self.replicas = ReplicaCheck()
        self.runs_every_backward = False
        """The front end knows that the user runs no backward past it."""
        self.can_stop = False
        """Signals are caught, so the ranks must agree on each step to stop at the same one."""
        self.untuned: list[tuple[nn.Module, Mapping[str, Any], Any]] = []
        """The arguments of `Models.distribute` for each model that waits for the tuner."""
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
        state = replace(self.state, residuals=type(self.state.residuals)(), patched_scaler=None)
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
        self.agreement.requests |= Request.STOP | (Request.REQUEUE if requeues else 0)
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
        self.solo.note_optimizers_aside()
        is_as_stock = micro_batch.num_items is None and self.solo.is_allowed
        if is_as_stock and loss is not None and not self.solo.reaches_prepared_model(loss):
            self.passes.run_unprepared(loss, micro_batch, run)
            return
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

    def agree(self, optimizer: Optimizer, *, is_provisional: bool = False) -> StepDecision:
        """Decide with the other ranks whether to step. See `Agreement.agree`."""
        return self.agreement.agree(optimizer, is_provisional=is_provisional)

    @property
    def _is_as_under_ddp(self) -> bool:
        """Whether `.grad` is whole, is not scaled, and is what the optimizer steps on."""
        models = self.models
        has_option = models.layout.stage or models.store.steps_on_masters or models.worker_ring
        return not (self.state.scale.is_active or has_option)

    def has_true_gradients(self, optimizer: Optimizer) -> bool:
        """Whether `.grad` needs nothing more before the user reads or clips it."""
        state = self.grads.of(optimizer)
        return self._is_as_under_ddp and state.is_true and state.decision is None

    def unscale(self, optimizer: Optimizer) -> None:
        """Make the optimizer's gradients the true ones. It may be repeated.

        In fp16 this decides the step, and the gradients of one that is skipped are zeros.
        """
        if not self.has_true_gradients(optimizer):
            self.agreement.agree_and_unscale(optimizer, is_provisional=True)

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
        owners = [owner for owner in owners if not self.has_true_gradients(owner)]
        if len(owners) == 1 and norm_type == 2 and trained[owners[0]] == set(chosen):
            state = self.grads.of(owners[0])
            if state.phase is not Phase.UNSCALED:  # so the agreement's norm is still right
                decision = self.agree(owners[0], is_provisional=not in_step)
                norm = decision.norm if decision.is_clean else math.nan
                if decision.is_clean:
                    state.clip(min(max_norm / (norm + 1e-6), 1.0))
                elif not (in_step or self.agreement.decides_once or max_norm == math.inf):
                    state.clip(norm)  # as in torch, where such a norm spoils all gradients
                if in_step:
                    return None
                self.unscale(owners[0])
                return torch.full((), norm, dtype=torch.float32, device=chosen[0].device)
        are_clean = [
            self.agreement.agree_and_unscale(o, is_provisional=True).is_clean for o in owners
        ]
        found = self.clip_as_they_are(chosen, max_norm, norm_type)
        is_zeroed = self.agreement.decides_once and not all(are_clean)
        return found * math.nan if is_zeroed and found is not None else found

    @property
    def may_clip_partial_sums(self) -> bool:
        """Whether, before a step's last backward, `.grad` is what it would be under DDP."""
        is_stated = any(record.counts.stated for record in self.grads.accumulation.records)
        is_reduced = self.models.layout.stage > 1
        return not (self.state.scale.is_active or self.data or is_stated or is_reduced)

    def clip_as_they_are(
        self, parameters: Sequence[Tensor], limit: float, norm_type: float | Literal["value"]
    ) -> Tensor | None:
        if norm_type == "value":
            return gradients.clip_by_value(parameters, limit)
        found = self.norm(parameters, norm_type)
        if limit != math.inf:  # with which scripts only measure the norm
            gradients.clip_by_norm(parameters, limit, found)
        return found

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
        """Run the closure and `before_step`, agree, and then `run` the optimizer's step or skip.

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
                before_step()
            decision = self.agreement.decide(optimizer)
            if isinstance(optimizer, LBFGS) and decision.total.weight:
                # Its line search branches on the loss, and all ranks must take the same branch.
                return torch.tensor(decision.loss, dtype=torch.float64, device="cpu")
            return loss

        def evaluate_again() -> tuple[Any, bool]:
            self._release(state)
            loss, is_clean = evaluate(), self.agreement.agree_and_unscale(optimizer).is_clean
            gradients.zero(() if is_clean else state.parameters())
            return loss, is_clean

        result, decision = evaluate(runs_first), self.agree(optimizer)
        has_hooks = Request.HAS_STEP_HOOKS in decision.requests and self._is_as_under_ddp
        if has_hooks and closure is None and not decision.is_clean:
            return self._step_if_hooks_mend(optimizer, run)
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

    def _step_if_hooks_mend(self, optimizer: Optimizer, run: Callable[..., Any]) -> Any:
        """Let the user's hooks see gradients that are not finite, and decide behind the last."""
        state, returned = self.grads.of(optimizer), None

        def look(*_: object) -> None:
            is_mended = state.decision is not None and state.decision.is_clean
            if not (is_mended or self.agreement.look_again(optimizer).is_clean):
                raise optimizers.SkippedError

        self.agreement.agree_and_unscale(optimizer)
        with (
            contextlib.suppress(optimizers.SkippedError),
            optimizer.register_step_pre_hook(look),
            self.models.transforms.stepping(),
        ):
            returned = run()
        self._finish_step(state)
        return returned

    def abort_step(self, optimizer: Optimizer) -> None:
        """Take back all that was done towards the optimizer's next step. No skip is counted."""
        self._end_step(self.grads.of(optimizer), factor=None, nan_loss=True)

    def _finish_step(self, state: GradState) -> None:
        decision, skips = state.decision, self.state.skips
        assert decision is not None
        nan_loss = decision.outcome is Outcome.BAD_LOSS
        if state.is_aside:
            self._release(state)
            gradients.zero(() if decision.is_clean else state.parameters())
            self.agreement.requests |= (
                Request.OVERFLOW if decision.outcome is Outcome.OVERFLOW else 0
            )
        else:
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
        if reason and (state.is_aside or self.world.comm().rank == 0):
            skips.log(reason)

    def _end_step(self, state: GradState, factor: float | None, nan_loss: bool) -> None:
        """Keep what the step did, with the decision's `factor`, or with None take it back."""
        models, parameters, keep = self.models, state.parameters(), factor is not None
        self.state.residuals.end_step(parameters, factor)
        self._release(state)
        if not keep:
            gradients.zero(parameters)  # a hook may have written to them since the agreement
        models.buffers.end_step(parameters, self.grads.others(state), keep=keep, nan_loss=nan_loss)
        models.transforms.end_step(self.solo.comm_of(state), keep=keep)
        models.store.end_step(keep=keep)

    def _release(self, state: GradState) -> None:
        parameters = state.parameters()
        self.grads.accumulation.release(state.number, parameters)
        self.models.store.masters.downcast(parameters)
        state.finish()

    def end_batch(
        self, keeps: Optimizer | None = None, *, is_from_scaler: bool = False
    ) -> list[StepDecision]:
        """Move the loss scale once, by the batch's decisions, and return those.

        The optimizer that it `keeps` has begun the next batch already.
        """
        kept = keeps and self.grads.of(keeps)
        decisions, self.decisions = self.decisions, []
        for state in self.grads.states:
            # It was unscaled, and then not stepped.
            if state.decision is not None and state is not kept and not state.is_aside:
                decisions.append(state.decision)
                self.state.residuals.end_step(state.parameters(), None)
                self._release(state)
        if decisions:
            _notices.note_training()
            self.grads.end_batch()
            self.state.end_batch(decisions, is_from_scaler=is_from_scaler)
            self.models.ddp_sync.has_called_model = False
            self.solo.end_batch()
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
