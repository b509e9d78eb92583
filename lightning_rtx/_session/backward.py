"""Scale and weigh each loss, and record its backward pass in the gradients' states."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator, Lap, SingleRank, activity, laps
from lightning_rtx._comm.activity import AGREEMENT, BACKWARD
from lightning_rtx._compat import autograd
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._errors import ConfigError
from lightning_rtx._session.models import Models
from lightning_rtx._step import optimizers
from lightning_rtx._step.accumulation import BackwardRecord, counts_of
from lightning_rtx._step.counts import Counts, MicroBatch, is_fp16_safe, snapped
from lightning_rtx._step.grad_state import GradStates, Phase
from lightning_rtx._step.graph import EmptyLosses, reach_of
from lightning_rtx._step.run_state import RunState


class Observer(Protocol):
    """A front end's view of each run of autograd, for what the user does to `.grad` in between."""

    def before_backward(self, micro_batch: MicroBatch) -> None: ...

    def after_backward(self) -> None: ...


class RetryStep(Exception):
    """Leaves the user's code after a backward in which another rank has run out of memory."""


class BackwardPasses:
    """The half of a step that runs up to the agreement.

    A loss is multiplied by the loss scale and by its weight. A hook on it then enters the pass as
    autograd starts, so that it counts however the user calls `backward`.
    """

    def __init__(
        self, models: Models, grads: GradStates, state: RunState, data: ElasticData | None
    ) -> None:
        self.models, self.grads, self.state, self.data = models, grads, state, data
        self.last = MicroBatch()
        """The micro-batch of the latest pass."""
        self.has_batch_norm = False
        """Whether a traced pass has run through BatchNorm."""
        self._empty_losses = EmptyLosses()
        self._backward_id, self._first_record = -1, BackwardRecord(Counts())
        self._has_normaliser = False
        self.reached: set[Tensor] = set()
        """The leaves behind the loss of a backward that has run out of memory."""
        self._must_retry = False
        self.has_run_unprepared = False
        self._exchanges_before: int | None = None
        """It is set for a backward that follows no call of a DDP model, and may not exchange."""

    @property
    def exchanges(self) -> int:
        """The backward passes in which this process has begun to exchange gradients."""
        return activity.exchanges.total()

    def run_unprepared(
        self, loss: Tensor, micro_batch: MicroBatch, backward: Callable[[Tensor], object]
    ) -> None:
        """Run a backward that reaches no prepared model, as a stock framework does."""
        self.state.sync_scale_tensor()
        scale, self.has_run_unprepared = self.state.scale.value, True
        for state in self.grads.states:
            if state.is_aside:
                state.accumulate(self.normaliser * self.last.accumulation / scale)
        factor = scale * micro_batch.divided_by / micro_batch.accumulation
        with autograd.without_autocast():
            scaled = loss if factor == 1 else (loss.float() if scale != 1 else loss) * factor
        backward(scaled)

    def run(
        self,
        loss: Tensor | None,
        micro_batch: MicroBatch,
        backward: Callable[[Tensor], object],
        observer: Observer | None,
        is_replaced: bool,
    ) -> None:
        """Scale and weigh the loss, and run its backward. See `Session.backward`."""
        models, self._must_retry = self.models, False
        if loss is None:
            micro_batch = replace(micro_batch, num_items=0)
            loss = models.sync.complete_forward(self.empty_loss([]))
        elif not (micro_batch.counts.weight or is_replaced):
            loss = self.empty_loss([loss])
        weight = micro_batch.counts.weight
        with ExitStack() as stack:
            hook_factor = self._hook_gradients(weight, stack)
            (scaled,) = self.scale([loss], micro_batch, observer, hook_factor=hook_factor)
            stack.enter_context(optimizers.forbidding_steps())
            stack.enter_context(models.sync.around_backward(is_empty=not weight))
            stack.enter_context(models.transforms.backward())
            try:
                backward(scaled)
            except torch.OutOfMemoryError:
                self.reached = reach_of([scaled]).leaves
                raise
            finally:
                activity.section = None
        if self._must_retry:
            raise RetryStep

    def _hook_gradients(self, weight: float, stack: ExitStack) -> float | None:
        """If the weight would leave the range of fp16, let hooks apply it to the fp32 gradients.

        Returns the factor that they apply, or None if there are no such gradients.
        """
        if not self.models.store.has_full_fp32_gradients:
            return None
        if not (weight and self._is_out_of_range(weight)):
            return 1.0
        factor = weight / self.normaliser
        for parameter in self.grads.parameters():
            if parameter.requires_grad:
                hook = parameter.register_hook(lambda g: None if g is None else g * factor)
                stack.enter_context(hook)
        return factor

    def empty_loss(self, roots: list[Tensor], *, touch_all: bool = False) -> Tensor:
        """The loss of a micro-batch that weighs nothing. Its forward is taken back."""
        self._end_micro_batch(keep=False)
        called = self.models.ddp_sync.calls(is_complete=bool(roots) or touch_all)
        return self._empty_losses.make(roots, self.models, called, touch_all=touch_all)

    def scale(
        self,
        losses: Sequence[Tensor],
        micro_batch: MicroBatch,
        observer: Observer | None = None,
        *,
        hook_factor: float | None = None,
    ) -> list[Tensor]:
        """Return the tensors to call backward on. The pass is entered when autograd reaches them.

        The losses of an empty micro-batch must come from `empty_loss`. `hook_factor` is the part of
        the loss's weight that gradient hooks apply, to keep fp16 in range.
        """
        self._empty_losses.remove_hooks()
        self._end_micro_batch(keep=True)
        self.models.warn_of_no_optimizer()
        self.state.sync_scale_tensor()
        counts = micro_batch.counts
        if self.models.ddp_sync.has_joined:
            self._check_join(counts)
        if hook_factor is None:
            self.share_normaliser(counts, losses[0].device)
            if counts.weight > self.normaliser and self._is_out_of_range(counts.weight):
                counts = counts._replace(out_of_range=1)
        multiplier = self.normaliser * micro_batch.accumulation / self.state.scale.value
        weight = counts.weight * micro_batch.divided_by
        factor = snapped(weight / multiplier / (hook_factor or 1)) if weight else 1.0
        record = BackwardRecord(counts, reached=self._reached_parameters(losses))
        if micro_batch.samples is not None and micro_batch.index is not None and not counts.stated:
            record.index = micro_batch.index, micro_batch.offset
        with autograd.without_autocast():  # or amp's white list could make these products half
            scaled = [(x.float() if x.itemsize < 4 and not x.dim() else x) * factor for x in losses]
            if weight:
                sums = [loss.detach().sum(dtype=torch.float64) for loss in losses]
                record.loss = sum(sums[1:], sums[0]) * weight
        entered: set[int] = set()

        def enter(gradient: Tensor | None) -> None:
            backward = autograd.backward_id()
            if backward not in entered:
                entered.add(backward)
                if not weight and gradient is not None and gradient.is_cuda:
                    # DDP's hooks run on the stream on which it was made. Autograd orders that
                    # behind this one only with a gradient, and an empty loss gives none.
                    torch.cuda.current_stream(gradient.device).synchronize()
                self._begin_backward(record.copy(), micro_batch, multiplier, observer)

        for loss in scaled:
            if loss.requires_grad:
                loss.register_hook(enter)
        return scaled

    def _check_join(self, counts: Counts) -> None:
        obstacles = {
            "num_items, or a loss of None": counts.stated or not counts.weight,
            "elasticity": self.data,
            "sharding": self.models.layout.stage,
            "local_steps": self.models.local_steps,
        }
        for name in filter(obstacles.get, obstacles):
            raise ConfigError(
                f"DDP's join cannot be used with {name}, for which every rank must take part in "
                "every step. Drop one of them."
            )

    def _begin_backward(
        self,
        record: BackwardRecord,
        micro_batch: MicroBatch,
        multiplier: float,
        observer: Observer | None,
    ) -> None:
        """Autograd has reached a scaled loss, and has written no gradient of it yet."""
        models, backward = self.models, autograd.backward_id()
        if backward != self._backward_id:  # scaled losses may be added up, and then share one run
            self._backward_id, self._first_record = backward, record
            if observer:
                observer.before_backward(micro_batch)
            self._exchanges_before = None
            if models.ring is not None and not models.sync.unfinished():
                models.ring.before_backward()
                is_ours = models.config.ring.enable and not models.store.sharded
                if is_ours and not models.ddp_sync.awaits_backward:
                    self._exchanges_before = self.exchanges
            activity.section = BACKWARD
            laps.switch(Lap.BACKWARD)
            # This comes before DDP waits for its exchange.
            autograd.at_end_of_backward(partial(self._end_compute, micro_batch.vote))
            record.is_synced = models.sync.begin_backward(partial(self._end_backward, observer))
            is_hook_counting = (
                models.ring and models.ring.config.enable and not models.store.sharded
            )
            if record.is_synced and not (is_hook_counting or models.ddp_sync.has_joined):
                activity.count_exchange(models.comm.members)
        first = self._first_record
        if (
            bool(record.counts.weight) != bool(first.counts.weight)
            and self._empty_losses.drops_gradients
        ):
            raise ConfigError(
                "A loss with num_items=0 was added to one with weight, in a model with custom "
                "autograd functions. Call backward on each by itself."
            )
        self.last = replace(micro_batch, vote=None) if micro_batch.vote else micro_batch
        record.is_synced = first.is_synced
        models.store.masters.downcast(self.grads.begin_backward(record, multiplier))
        if models.ring is not None and models.ring.config.has_feedback:
            # The step's total is not known yet, so each rank goes by its own share of it.
            mine = counts_of(self.grads.accumulation.sharing(record))
            share = self.relative_share(micro_batch) or 1
            factor = micro_batch.factor(mine, 1) * share if mine.weight else None
            self.state.residuals.begin_backward(multiplier, factor)

    def relative_share(self, micro_batch: MicroBatch) -> float:
        """Return how many times an even share of the micro-batch's step this rank has."""
        return self.data.relative_share(micro_batch.index) if self.data else 1.0

    def _end_compute(self, vote: Callable[[], bool] | None) -> None:
        self.models.stopwatch.stop()
        # Where the ring is off, DDP now waits for its own all-reduce.
        settings = self.models.ring.config if self.models.ring else self.models.config.ring
        laps.switch(Lap.COMPUTE if settings.enable else Lap.RANKS)
        self._must_retry = bool(vote and self._first_record.is_synced and not vote())

    def _end_backward(self, observer: Observer | None) -> None:
        activity.section = None
        laps.switch(Lap.COMPUTE)
        if self.models.local_steps is not None:
            self.models.local_steps.check_all_steps_seen()
        if self._exchanges_before == self.exchanges:
            self._first_record.is_synced = False
        is_synced = self._first_record.is_synced or self.models.comm.size == 1
        is_in_flight = is_synced and self.models.sync.unfinished()
        if is_synced and not (is_in_flight or self._must_retry):
            self.make_gradients_true()
        if observer:
            observer.after_backward()

    def make_gradients_true(self) -> None:
        """After the step's last backward, divide by the total weight, so that `.grad` can be read.

        All ranks call this together. In fp16 the gradients stay scaled, as under `GradScaler`.
        """
        if self.state.scale.is_active or not self.last.closes_step:
            return
        comm, width = self._comm, len(Counts._fields)
        states = [state for state in self.grads.states if not state.is_aside]
        self.models.sync.finish_backward(comm)
        mine = [number for state in states for number in self.grads.pass_counts(state)]
        comm = self.models.sync.averaging_group(comm)
        with activity.waiting(AGREEMENT):
            rows = self.all_gather(mine, comm)
        for index, state in enumerate(states):
            total = Counts.total(Counts._make(row[index * width :][:width]) for row in rows)
            if total.weight and state.phase is Phase.ACCUMULATING:
                state.rescale(1 / self.last.factor(total, comm.size))
            state.is_true |= state.decision is None

    @property
    def _comm(self) -> Communicator:
        """Under `join`, a rank that has no more batches takes part in DDP's collectives only."""
        return SingleRank() if self.models.ddp_sync.has_joined else self.models.comm

    def note_all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """The user has averaged these tensors by hand. If they are gradients, that is the sync."""
        records = self.grads.accumulation.records
        if records and not records[-1].is_synced:
            held = {id(parameter.grad) for parameter in self.grads.parameters()}
            if not held.isdisjoint(map(id, tensors)):
                self.note_exchange()

    def note_exchange(self) -> None:
        """The gradients have been averaged, after a backward that did not do so itself."""
        for record in self.grads.accumulation.records[-1:]:
            record.is_synced = True
        self.make_gradients_true()

    def _end_micro_batch(self, *, keep: bool) -> None:
        self.models.buffers.end_micro_batch(keep=keep)
        self.models.transforms.end_micro_batch(keep=keep)

    def _reached_parameters(self, losses: Sequence[Tensor]) -> set[Tensor] | None:
        if not self.grads.needs_tracing:
            return None
        reach = reach_of(losses)
        self.has_batch_norm |= reach.has_batch_norm
        return None if reach.has_hidden else reach.leaves or None

    @property
    def normaliser(self) -> float:
        """The weight whose loss is multiplied by the loss scale alone."""
        return self.state.normaliser or (self.data.usual_weight if self.data else 1.0)

    def _is_out_of_range(self, weight: float) -> bool:
        return self.state.scale.is_active and not is_fp16_safe(weight / self.normaliser)

    def share_normaliser(self, counts: Counts, device: torch.device) -> None:
        """On the first fp16 backward, all-gather `num_items` to choose a loss normaliser.

        A large token count would otherwise overflow.
        """
        if self.state.scale.is_active and not self._has_normaliser:
            self._has_normaliser = True
            if self.models.store.sharded:
                self.models.store.sharded.end_forward()
            total = Counts.total(map(Counts._make, self.all_gather(counts, device=device)))
            if total.weight and self._is_out_of_range(total.heaviest):
                self.state.normaliser = total.normaliser

    def all_gather(
        self,
        numbers: Sequence[float],
        comm: Communicator | None = None,
        device: torch.device | None = None,
    ) -> list[list[float]]:
        """All-gather numbers that the host knows, by default over all ranks that agree on steps."""
        comm, ring = comm or self._comm, self.models.ring
        if ring is not None and comm is ring.comm:
            comm = ring.host_comm
        parameter = next(self.models.parameters(), None)
        device = device or (self.models.world.device if parameter is None else parameter.device)
        return comm.all_gather_known(numbers, device)
