"""A run's optimizer steps: backward, the agreement, and the step or its rollback."""

import contextlib
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_rtx._comm import activity
from lightning_rtx._compat.autograd import has_step_hooks
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._session.agreement import Agreement
from lightning_rtx._session.backward import BackwardPasses, Observer
from lightning_rtx._session.extensions import Extensions
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.models import Models
from lightning_rtx._session.solo import Solo
from lightning_rtx._step import gradients, optimizers
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import Outcome, Request, StepDecision
from lightning_rtx._step.grad_state import GradState, GradStates, Phase
from lightning_rtx._step.run_state import RunState

NormType = float | Literal["value"]
_STATISTICS_NOT_RESTORED = (
    "A batch with a loss that is not finite has run through BatchNorm, whose statistics this "
    "scaler cannot restore, since it knows no model. Attach the model to a Ring, and make the "
    "scaler with LossScaler(ring=ring)."
)


class Steps:
    """Makes each optimizer step a transaction: every rank takes it, or none does.

    A step is `backward` for each micro-batch, `clip` if wanted, `step` for each optimizer, and
    `end_batch`.

    Args:
        has_loaded: Whether the models' weights are new to the run, and must be the same on all.
    """

    def __init__(
        self,
        models: Models,
        state: RunState,
        traits: LoopTraits,
        data: ElasticData | None = None,
        *,
        has_loaded: bool = True,
    ) -> None:
        self.models, self.state, self.traits, self.data = models, state, traits, data
        self.grads = GradStates(models.parameters)
        self.passes = BackwardPasses(models, self.grads, state, data)
        self.solo = Solo(self.passes, traits)
        self.extensions = Extensions(self.passes, self.solo, traits, has_loaded=has_loaded)
        self.agreement = Agreement(self.passes, self.solo, traits, self.extensions)
        self.decisions: list[StepDecision] = []
        """Those of the steps that were taken or skipped since `end_batch`."""
        self.stop = Request(0)
        """What any rank has asked for. It changes on all at the end of one batch."""

    @property
    def joint_steps(self) -> int:
        return self.agreement.joint_steps

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.grads.of(optimizer)
        self.grads.knows_optimizers = True
        self.models.add_optimizer(optimizer)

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
        """See `Session.backward`."""
        self.solo.note_optimizers_aside()
        is_as_stock = micro_batch.num_items is None and self.solo.is_allowed
        if is_as_stock and loss is not None and not self.solo.reaches_prepared_model(loss):
            self.passes.run_unprepared(loss, micro_batch, run)
        else:
            self.passes.run(loss, micro_batch, run, observer, is_replaced)

    def discard_passes(
        self, parameters: set[Tensor], *, is_all: bool, is_seen: bool = False
    ) -> None:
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
        has_option = (
            models.store.layout.stage or models.store.steps_on_masters or models.local_steps
        )
        return not (self.state.is_scaling or has_option)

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
        norm_type: NormType = 2,
        parameters: Iterable[Tensor] | None = None,
        *,
        in_step: bool = False,
    ) -> Tensor | None:
        """Clip the true gradients of `parameters`, else of the `owners`, and return their norm.

        `in_step` says that nobody reads or edits them between the agreement and the step. Clipping
        then costs no pass of its own.
        """
        trained = {owner: trained_among(gradients.parameters_of(owner)) for owner in owners}
        everything = itertools.chain(*trained.values())
        chosen = trained_among(everything if parameters is None else parameters)
        ids = set(map(id, chosen))
        owners = [owner for owner in owners if not ids.isdisjoint(map(id, trained[owner]))]
        owners = [owner for owner in owners if not self.has_true_gradients(owner)]
        if len(owners) == 1 and norm_type == 2 and ids == set(map(id, trained[owners[0]])):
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
        is_reduced = self.models.store.layout.stage > 1
        return not (self.state.is_scaling or self.data or is_stated or is_reduced)

    def clip_as_they_are(
        self, parameters: Sequence[Tensor], limit: float, norm_type: NormType
    ) -> Tensor | None:
        if norm_type == "value":
            return gradients.clip_by_value(parameters, limit)
        found = self.norm(parameters, norm_type)
        if limit != math.inf:  # with which scripts only measure the norm
            gradients.clip_by_norm(parameters, limit, found)
        return found

    def norm(self, parameters: Sequence[Tensor], order: float) -> Tensor:
        """The norm of `.grad` as it stands. With sharded gradients, all ranks call this."""
        shards = self.models.store.shards
        if shards > 1:
            self.models.sync.finish_backward(self.models.comm)
        return gradients.norm(parameters, float(order), self.models.comm, shards)

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        run: Callable[..., Any] | None = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> Any:
        """See `Session.step`."""
        run, store = run or optimizer.step, self.models.store
        optimizers.check_lbfgs(optimizer, self.state.is_scaling, self.passes.last.accumulation)

        is_final = self.state.is_scaling or store.steps_on_masters
        is_final = is_final or closure is None or optimizers.is_plain_fused(optimizer)
        # An optimizer such as SAM uses the gradients that the user has left, and evaluates later.
        state = self.grads.of(optimizer)
        records = self.grads.records(state)
        has_gradients = bool(records) and (records[-1].is_synced or self.models.comm.size == 1)
        closure_comes_first = self.traits.runs_every_backward or optimizers.is_from_torch(optimizer)
        runs_first = is_final or closure_comes_first or not has_gradients

        def evaluate(runs_closure: bool = True) -> Any:
            with torch.enable_grad():
                loss = closure() if closure and runs_closure else None
                before_step()
            decision = self.agreement.final_decision(optimizer)
            if isinstance(optimizer, LBFGS) and decision.total.weight:
                # Its line search branches on the loss, and all ranks must take the same branch.
                return torch.tensor(decision.loss, dtype=torch.float64, device="cpu")
            return loss

        def evaluate_again() -> tuple[Any, bool]:
            self._clear_step(state)
            loss, is_clean = evaluate(), self.agreement.agree_and_unscale(optimizer).is_clean
            if not is_clean:
                gradients.zero(state.parameters())
            return loss, is_clean

        result, decision = evaluate(runs_first), self.agree(optimizer)
        has_hooks = Request.HAS_STEP_HOOKS in decision.requests and self._is_as_under_ddp
        if has_hooks and closure is None and not decision.is_clean:
            return self._step_if_hooks_mend(optimizer, run)
        if store.steps_on_masters and has_step_hooks(optimizer):  # which may read the gradients
            self.unscale(optimizer)
        multiplier = state.unscale(in_step=True)
        if decision.is_clean and store.steps_on_masters:
            with self._stepping(optimizer), self.models.transforms.stepping():
                returned = store.step(optimizer, run, multiplier)
        elif decision.is_clean:
            with (
                self._stepping(optimizer),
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

    @contextlib.contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for extension in self.extensions:
                stack.enter_context(extension.stepping(optimizer))
            yield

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
            self._clear_step(state)
            if not decision.is_clean:
                gradients.zero(state.parameters())
            if decision.outcome is Outcome.OVERFLOW:
                self.agreement.requests |= Request.OVERFLOW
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
        if reason and (state.is_aside or self.models.world.comm().rank == 0):
            skips.warn(reason)

    def _end_step(self, state: GradState, factor: float | None, nan_loss: bool) -> None:
        """Keep what the step did, with the decision's `factor`, or with None take it back."""
        models, parameters, keep = self.models, state.parameters(), factor is not None
        self.state.residuals.end_step(parameters, factor)
        self._clear_step(state)
        if not keep:
            gradients.zero(parameters)  # a hook may have written to them since the agreement
        models.buffers.end_step(parameters, self.grads.others(state), keep=keep, nan_loss=nan_loss)
        models.transforms.end_step(self.solo.comm_of(state), keep=keep)
        models.store.end_step(keep=keep)

    def _clear_step(self, state: GradState) -> None:
        parameters = state.parameters()
        self.grads.accumulation.mark_stepped(state.number, parameters)
        self.models.store.masters.downcast(parameters)
        state.end_step()

    def end_batch(
        self, keeps: Optimizer | None = None, *, is_from_scaler: bool = False
    ) -> list[StepDecision]:
        """See `Session.end_batch`."""
        kept = keeps and self.grads.of(keeps)
        decisions, self.decisions = self.decisions, []
        for state in self.grads.states:
            # It was unscaled, and then not stepped.
            if state.decision is not None and state is not kept and not state.is_aside:
                decisions.append(state.decision)
                self.state.residuals.end_step(state.parameters(), None)
                self._clear_step(state)
        if decisions:
            activity.on_training()
            self.grads.end_batch()
            self.state.end_batch(decisions, is_from_scaler=is_from_scaler)
            self.models.ddp_sync.has_called_model = False
            self.solo.end_batch()
            for extension in self.extensions:
                extension.after_step(decisions)
            for decision in decisions:
                self.stop |= decision.requests & (Request.STOP | Request.REQUEUE)
        if not self.grads.accumulation.records:
            self.models.buffers.clear()
        return decisions


def trained_among(parameters: Iterable[Tensor]) -> list[Tensor]:
    return gradients.distinct(filter(operator.attrgetter("requires_grad"), parameters))
