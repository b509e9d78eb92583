"""`Session`: all that a front end can ask of a run."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._checkpoint import Checkpointer, Ranks
from lightning_rtx._comm import Lap, RingStats, Stopwatch, laps
from lightning_rtx._comm.activity import BARRIER, COLLECTIVE
from lightning_rtx._config import RTXConfig
from lightning_rtx._data import loader_workers, merging
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._data.position import Cursor
from lightning_rtx._errors import ElasticityConfigError, RingError, WarnOnce
from lightning_rtx._params import has_meta_tensors, make_whole
from lightning_rtx._session import tuning
from lightning_rtx._session.ddp import LazyDDP
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.metrics import Metrics
from lightning_rtx._session.models import Models, Wrap
from lightning_rtx._session.own_collectives import OwnCollectives
from lightning_rtx._session.own_loop import OwnLoop
from lightning_rtx._session.plain_ddp import PlainDDP
from lightning_rtx._session.reporting import Reporting
from lightning_rtx._session.ring_use import RingUse
from lightning_rtx._session.runner import Batch, Result, Runner, merged
from lightning_rtx._session.signals import StopSignals
from lightning_rtx._session.start_line import options_of, say, start_line
from lightning_rtx._session.steps import NormType, Steps, trained_among
from lightning_rtx._session.trial import Subject
from lightning_rtx._session.world import World
from lightning_rtx._step.counts import MicroBatch, Part
from lightning_rtx._step.decision import Request, StepDecision
from lightning_rtx._step.optimizers import check_lbfgs
from lightning_rtx._step.run_state import RunState
from lightning_rtx._transforms import Amp

_NOT_RETRIED = (
    "elasticity.recover_oom does not act on this backward, since a loop of your own cannot be run "
    "again from outside. Put forward and backward into a function, and call "
    "accelerator.retry_on_oom(function, batch) or fabric.strategy.retry_on_oom(function, batch)."
)
_NOT_CLIPPED = (
    "With num_items, elasticity or sharded gradients, only a step's complete gradients are "
    "clipped. The stock Accelerator would also have clipped this partial sum. Clip under `if "
    "accelerator.sync_gradients:`."
)


class Session:
    """One run. A front end makes it once the ranks are known, and turns its hooks into calls.

    Every rank makes the same calls, in the same order. A step is `backward` for each micro-batch,
    `clip` if wanted, `step` for each optimizer, and `end_batch`. Where a method takes
    `is_observed`, that says whether the user's code may have touched the gradients since our last
    call. It costs a look at them.

    Args:
        config: With None, the session only guards steps, and leaves the exchange to DDP.
        state: What the run starts from. It is updated in place, and outlives the run.
        data: With elasticity, the plan and the place in the data.
        infer_batch_end: Call `end_batch` once every optimizer has had its `step_in_loop`.
        on_batch_end: It is called after each `end_batch` that was inferred.
        print_banner: Print the start line at the first backward, when the plan is final.
        ring_of: A session whose ring, and whose attached models, this one uses.
    """

    def __init__(
        self,
        config: RTXConfig | None,
        amp: Amp,
        world: World,
        state: RunState,
        data: ElasticData | None = None,
        *,
        infer_batch_end: bool = False,
        on_batch_end: Callable[[], None] | None = None,
        print_banner: bool = False,
        ring_of: "Session | None" = None,
    ) -> None:
        self.config = config or RTXConfig(ring={"enable": False})
        self.amp, self.world, self.state, self.data = amp, world, state, data
        self._infer_batch_end, self._on_batch_end = infer_batch_end, on_batch_end
        self._print_banner = self._is_banner_due = print_banner
        self._traits, self._warn = LoopTraits(), WarnOnce()
        self._signals: StopSignals | None = None
        self._is_reported = config is not None or ring_of is not None
        self._has_old_models = False
        self._reporting: Reporting | None = None
        self._plain_ddp = ring_of._open_plain_ddp() if ring_of else None
        ring, shared = None, None
        if self._plain_ddp:
            ring, shared = self._plain_ddp.engine, self._plain_ddp.shared
        self._use_models(shared or Models(self.config, amp, world, state.residuals, ring))
        if self._plain_ddp:
            self._plain_ddp.add_scaler(self._steps.passes)
        loader_workers.shelter_forked_workers(self)

    def _use_models(self, models: Models, *, has_loaded: bool = True) -> None:
        data, self._models = self.data, models
        models.ddp_sync.shares_buffers_first = bool(data and data.config.shares == "auto")
        if data:
            data.check_stage(models.layout.stage)
        self._steps = Steps(models, self.state, self._traits, data, has_loaded=has_loaded)
        self._end_report()
        # A `Ring` reports by itself, unless the exchanges are those of local steps.
        is_seen = self.world.size is not None or models.config.local_steps.enable
        if is_seen and models.config.report.is_on and self._is_reported:
            self._reporting = self._steps.extensions.reporting = Reporting(models, self.state)
        self._runner, self._metrics = Runner(self._steps), Metrics(self.state, data, models.ring)
        if data:
            data.on_batch = partial(_begin_batch, models.stopwatch, self._runner.own_collectives)
        # A cycle would keep a deleted model's memory until the next collection.
        end_batch = weakref.WeakMethod(self._end_inferred_batch)
        self._loop = OwnLoop(self._steps, end_batch, infer_batch_end=self._infer_batch_end)
        self._ring_use = RingUse(models)
        self._untuned: list[tuning.Untuned] = []
        self.checkpointer = Checkpointer(self._steps)

    def _end_report(self) -> None:
        if self._reporting is not None:
            self._reporting.close()

    def restart(self, amp: Amp, world: World, data: ElasticData | None) -> None:
        """Begin anew, as after `free_memory`. The old models work until another is converted."""
        self.amp, self.world, self.data = amp, world, data
        self.state.clear_residuals()
        self._has_old_models, self._is_banner_due = self._models.has_been_used, self._print_banner
        self._use_models(self._models, has_loaded=not self._has_old_models)

    def close(self, error: BaseException | None = None) -> None:
        """End the exchange. After an `error` of this rank alone, the others are not waited for."""
        if self._runner.own_collectives:
            self._runner.own_collectives.close()
        if error is None:
            self._ring_use.end_run()
        self._end_report()
        if self._plain_ddp is not None:
            self._plain_ddp.end_report()
        self._models.close(error)
        self.release_signals()

    def release_models(self, *, orderly: bool) -> None:
        """Remove our hooks, and make the models whole unless the ranks are out of step."""
        self._traits.counters = dict
        self._models.release_models(orderly=orderly)

    def restore_exact_weights(self) -> None:
        """Give the released models their fp32 masters. All ranks call this together."""
        self._models.store.restore_exact()

    def __reduce__(self) -> tuple[Any, ...]:
        size = None if self.world.size is None and self._models.ring is None else 1
        amp = Amp(self.amp.config, self.amp.precision)
        return copy_of, (self.state, size, amp, self._infer_batch_end)

    # Setup

    @property
    def sharding_stage(self) -> int:
        return self._models.layout.stage

    @property
    def needs_lazy_ddp(self) -> bool:
        """Whether the script must get a `LazyDDP`, since the framework's own DDP will not do."""
        return self.config.tuning.enable or self.sharding_stage > 1

    @property
    def moves_models(self) -> bool:
        """Whether `prepare_model` moves a model to the card, since it must not lie there whole."""
        return self.sharding_stage == 3 and not self.config.tuning.enable

    def modules(self) -> Iterator[nn.Module]:
        """Iterate over the user's models that have been converted."""
        return iter(self._models)

    def building(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return the context in which a model adds its layers. All ranks enter it together."""
        return self._models.store.building(model)

    def building_on_card(self) -> AbstractContextManager[Any]:
        """Return the context in which a framework creates a model's tensors on the card."""
        return self._models.frozen.building() if self._models.frozen else contextlib.nullcontext()

    def will_materialise(self, model: nn.Module) -> bool:
        """Return whether the model is on the meta device, until `convert_model` fills it."""
        return self.sharding_stage == 3 and has_meta_tensors(model)

    def offload_frozen(self, model: nn.Module) -> None:
        """With `offload.frozen`, call this before a model is moved that has not been converted."""
        if self._models.frozen is not None and self.config.offload.frozen:
            self._models.frozen.place(model)

    def make_whole(self, model: nn.Module) -> None:
        """Gather the parameters that a run has left sharded. All ranks call this together."""
        make_whole(model)

    def quantize(self, model: nn.Module) -> None:
        """Apply qat alone, for a model that is loaded or copied before `convert_model`."""
        self._models.transforms.quantize(model)

    def convert_model(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        """Apply amp, recompute and qat. `others` are models of the run that are still to come."""
        if self._has_old_models:
            self._has_old_models = False
            self._drop_old_models(model)
        self._models.convert(model, others)

    def _drop_old_models(self, coming: nn.Module) -> None:
        """Free what was kept for the models from before `restart`. The ring goes on."""
        old, seen = self._models, self._loop.seen
        old.synchronize_workers()
        if coming in old:
            old.release_models(orderly=True)
            old.store.restore_exact()
        old.health.close()
        self._use_models(Models(self.config, self.amp, self.world, self.state.residuals, old.ring))
        for optimizer in old.optimizers:
            if optimizer in seen:
                self.prepare_optimizer(optimizer)

    def cast_calls(self, model: nn.Module) -> None:
        """Apply amp's lists in each call, for a front end that has no context around a forward."""
        self._models.transforms.cast_calls(model, self.world.device.type)

    def prepare_model(
        self, model: nn.Module, ddp_kwargs: Mapping[str, Any], wrap: Wrap, **facts: object
    ) -> None:
        """Join a converted model to the other ranks, now or after tuning.

        `facts` are settings of the front end that must be the same on all ranks.
        """
        self._models.check_same_on_all_ranks(model, **facts)
        if self.config.tuning.enable:
            self._models.broadcast(model)
            self._untuned.append(tuning.Untuned(model, ddp_kwargs, wrap))
        else:
            self._models.distribute(model, ddp_kwargs, wrap)

    def prepare_lazily(
        self,
        model: nn.Module,
        called: nn.Module,
        ddp_kwargs: Mapping[str, Any],
        call_copy: Callable[..., Any],
        accumulation: Callable[[], int],
        folder: Path,
        **facts: object,
    ) -> LazyDDP:
        """As `prepare_model`, where that `needs_lazy_ddp`. It tunes at the first batch.

        `called` is the model or its compiled form, and `call_copy` runs a copy of it for the tuner.
        """
        wrapper = LazyDDP(called, self.world.device, ddp_kwargs)

        def tune(args: Any, kwargs: Any) -> None:
            if not self.tune(Subject(model, call_copy, (args, kwargs), accumulation()), folder):
                raise SystemExit(0)

        wrapper.at_first_batch = tune if self.config.tuning.enable else None
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        if is_trained and self.world.size != 1:
            self.prepare_model(model, ddp_kwargs, wrapper.wrap, **facts)
        else:
            self.prepare_model(model, ddp_kwargs, lambda _: model, **facts)
        self._models.hook_forward(wrapper)
        return wrapper

    def adopt_model(self, model: nn.Module, wrapper: nn.Module) -> None:
        """Take a model that another strategy has set up, and may have put into a `wrapper`."""
        self._models.convert(model)
        self._models.distribute(model, {}, lambda _: wrapper)

    def prepare_optimizer(self, optimizer: Optimizer, accumulation: int | None = None) -> None:
        """With the `accumulation`, an optimizer that does not suit it is refused at once."""
        if accumulation is not None:
            check_lbfgs(optimizer, self.state.is_scaling, accumulation)
        self._steps.add_optimizer(optimizer)
        self._loop.add_optimizer(optimizer)

    def prepare_loader(self, loader: Any, **how: Any) -> Any | None:
        """Return a training loader in our order, if it can be. See `ElasticData.adopt`."""
        assert self.data is not None
        ours = self.data.adopt(loader, **how)
        self.data.check_first_batch(loader)
        return ours

    @property
    def cursor(self) -> Cursor | None:
        """With elasticity, the place of a script's own loop in a loader that has our order."""
        return self.data.cursor if self.data else None

    def promise_every_backward(self) -> None:
        """Note that the framework runs the loop, so that the user runs no backward past us."""
        self._traits.runs_every_backward = True

    def compare_counters(self, counters: Callable[[], Mapping[str, Any]]) -> None:
        """After a load, the ranks must agree on what this function returns."""
        self._traits.counters = counters

    def warn_if_too_few_steps(self, total_steps: Callable[[], float]) -> None:
        """The function is called only if the length of the run matters."""
        if self._models.local_steps is not None:
            self._models.local_steps.warn_if_too_few_steps(total_steps())

    @property
    def awaits_tuning(self) -> bool:
        return bool(self._untuned)

    def tune(self, subject: Subject, folder: Path) -> bool:
        """Run the tuner if a model waits for it. Return whether to go on and train."""
        waiting, self._untuned = self._untuned, []
        if not waiting:
            return True
        self._runner.skip_first_forward_check()
        return tuning.tune(self._models, waiting, subject, folder)

    def start_line(self) -> str:
        parts = [f"precision {self.amp.precision}", *options_of(self._models)]
        if self.data:
            parts.append(str(self.data))
        return start_line(self.config.ring, self.world, self._models.ring, self._models, *parts)

    def _print_banner_once(self) -> None:
        if self._is_banner_due and self.world.comm().rank == 0:
            say(self.start_line())
        self._is_banner_due = False

    # Forward and backward

    def autocast(
        self, stock_context: AbstractContextManager[Any], device_type: str
    ) -> AbstractContextManager[Any]:
        """Return the context of a forward, in the place of the framework's own autocast."""
        return self._models.transforms.autocast(stock_context, device_type)

    def calling(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return the context for a method of the model other than its `forward`."""
        return self._models.calling(model)

    def snapshot_buffers(self) -> None:
        """Call this before a training forward, whose effects a skipped step takes back."""
        laps.switch(Lap.COMPUTE)
        self._models.buffers.remember()
        if self._runner.own_collectives:
            self._runner.own_collectives.begin_forward()

    def end_forward(self) -> None:
        """Call this if the user's hooks run between a forward of `run_batches` and its backward."""
        self._runner.check_first_forward()

    def micro_batch(self, num_items: Any = None, **known: Any) -> MicroBatch:
        """Describe the batch that a script's own loop has in hand. See `MicroBatch` for `known`."""
        return self._loop.micro_batch(**known).with_num_items(num_items).narrowed(self.part)

    def micro_batch_at(self, batch: int, **known: Any) -> MicroBatch:
        """The same where the framework runs the loop, and tells the batch's number."""
        if self.data is None:
            return MicroBatch(batch, **known)
        index = self.data.indices_of(batch)[-1]
        return MicroBatch(index, self.data.samples_in(index), **known).narrowed(self.part)

    def empty_loss(self, roots: list[Tensor]) -> Tensor:
        """Return a loss without weight that reaches every parameter, and take its forward back."""
        return self._steps.passes.empty_loss(roots, touch_all=True)

    def backward(
        self,
        loss: Tensor | None,
        micro_batch: MicroBatch,
        run: Callable[[Tensor], object] = Tensor.backward,
        *,
        is_observed: bool = True,
        is_replaced: bool = False,
    ) -> None:
        """Scale and weigh the loss, and `run` its backward. None stands for an empty micro-batch.

        `is_replaced` says that the loss is from `empty_loss`, if the micro-batch has no weight.
        """
        self._print_banner_once()
        if self._infer_batch_end and self._recovers and self.part is None:
            warnings.warn(_NOT_RETRIED, stacklevel=1)
        self._ring_use.before_backward()
        self._runner.check_first_forward()
        observer = self._loop if is_observed else None
        self._steps.backward(loss, micro_batch, run, observer, is_replaced=is_replaced)

    def scale(self, losses: list[Tensor], num_items: Any) -> list[Tensor]:
        """Scale and weigh losses on which the script will call `backward` by itself."""
        vote = self.part.vote if self.part else None
        micro_batch, passes = MicroBatch(vote=vote).with_num_items(num_items), self._steps.passes
        if not micro_batch.counts.weight:
            empty = passes.empty_loss(losses)
            losses = [empty.expand(loss.shape) for loss in losses]
        return passes.scale(losses, micro_batch, self._loop)

    def note_zeroed(self, optimizer: Optimizer | None = None) -> None:
        """Note that the optimizer's gradients, or else all, have been zeroed."""
        grads = self._steps.grads
        if optimizer is not None:
            self._loop.zero_grad(optimizer)
        elif grads.accumulation.records:
            self._steps.discard_passes(grads.parameters(), is_all=True)

    # Batches that run in parts, for shares and for `recover_oom`

    @property
    def part(self) -> Part | None:
        """While `run_batches` calls the front end, the part of its batch that is in hand."""
        return self._runner.part

    @property
    def _recovers(self) -> bool:
        return bool(self.data and self.data.config.recover_oom)

    def run_batches(
        self,
        batches: Sequence[Batch],
        *,
        closes_step: bool,
        begin: Callable[[], None] = lambda: None,
        is_observed: bool = True,
    ) -> list[Result]:
        """Train on micro-batches that the front end counts as one batch. See `Runner.run`."""
        results = self._runner.run(batches, closes_step=closes_step, begin=begin)
        if is_observed:
            self._loop.after_backward()
        return results

    def retry_on_oom(
        self,
        train: Callable[[Any], Any],
        batch: Any,
        place: Callable[[Any], Any],
        syncs: bool | None = None,
    ) -> Any:
        """Run a script's own function as a `Batch`, and merge its results.

        `syncs` says whether the batch is its step's last, where neither the data nor DDP do.
        """
        if not self._recovers or self.part:
            return train(batch)
        syncs = self._models.ddp_sync.would_sync if syncs is None else syncs
        micro_batch = self.micro_batch(closes_step=syncs)
        self._loop.before_backward(micro_batch)
        ours = Batch(batch, micro_batch.index, lambda part: merging.detached(train(part)), place)
        return merged(self.run_batches([ours], closes_step=micro_batch.closes_step))

    # The step

    def agree(self, optimizer: Optimizer) -> None:
        """Decide with the other ranks whether to step. `step` does so if this was not called."""
        self._loop.agree(optimizer)

    def overflows(self) -> dict[Optimizer, bool]:
        """For each optimizer on whose gradients the ranks have agreed, whether it will skip."""
        grads = self._steps.grads
        decisions = {optimizer: grads.of(optimizer).decision for optimizer in grads.optimizers}
        return {each: not decision.is_clean for each, decision in decisions.items() if decision}

    def unscale(self, optimizer: Optimizer, *, is_observed: bool = True) -> None:
        """Make the gradients the true ones. In fp16, those of a step that is skipped are zeros."""
        if is_observed:
            self._loop.unscale(optimizer)
        else:
            self._steps.unscale(optimizer)

    def clip(
        self,
        optimizers: Sequence[Optimizer],
        limit: float,
        norm_type: NormType = 2,
        parameters: Iterable[Tensor] | None = None,
        *,
        in_step: bool = False,
        is_observed: bool = True,
    ) -> Any:
        """Clip the true gradients, and return their norm. See `Steps.clip`."""
        with self._loop.editing() if is_observed else contextlib.nullcontext():
            return self._steps.clip(optimizers, limit, norm_type, parameters, in_step=in_step)

    def clip_partial_sums(
        self, parameters: Iterable[Tensor], limit: float, norm_type: NormType
    ) -> Any:
        """Clip before a step's last backward. Only measure where `.grad` is not as under DDP."""
        steps, trained = self._steps, trained_among(parameters)
        if steps.may_clip_partial_sums:
            with self._loop.editing():
                return steps.clip_as_they_are(trained, limit, norm_type)
        order = math.inf if norm_type == "value" else norm_type
        norm = steps.norm(trained, order) / self.state.get_scale()
        # In fp16 the stock Accelerator raises, since it would unscale twice.
        is_silent = self.state.is_scaling or self._warn.has_given(_NOT_CLIPPED)
        if not is_silent and limit < norm < math.inf:
            self._warn(_NOT_CLIPPED)
        return norm

    def is_wrapper(self, optimizer: Optimizer) -> bool:
        """Return whether it stands for another optimizer, which a front end has prepared."""
        return self._steps.grads.is_wrapper(optimizer)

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
        return self._steps.step(optimizer, closure, run, before_step)

    def step_in_loop(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """As `step`, for a script's own loop. It also ends the batch, if that is over."""
        if self._steps.solo.is_aside(optimizer):
            return self.step(optimizer, closure, partial(optimizer.step, **kwargs))
        self._print_banner_once()
        if self.part:
            raise ElasticityConfigError(
                "The optimizer was stepped inside retry_on_oom, which may call its function "
                "several times. Keep forward and backward there, and step afterwards."
            )
        return self._loop.step(optimizer, closure, **kwargs)

    def end_batch(
        self, keeps: Optimizer | None = None, *, is_from_scaler: bool = False
    ) -> list[StepDecision]:
        """Move the loss scale once, by the batch's decisions, and return those.

        The optimizer that it `keeps` has begun the next batch already.
        """
        if self._steps.decisions:
            self._ring_use.before_end_of_batch()
        decisions = self._steps.end_batch(keeps, is_from_scaler=is_from_scaler)
        if decisions:
            ring = self._models.ring if self.config.ring.enable else None
            self._metrics.end_batch(
                ring, self._steps.passes.last.index or 0, self._runner.recoveries
            )
        self._runner.forget_finished_step()
        return decisions

    def _end_inferred_batch(self, keeps: Optimizer | None) -> None:
        if self.end_batch(keeps) and self._on_batch_end:
            self._on_batch_end()

    @property
    def metrics(self) -> dict[str, float]:
        """The `rtx/` metrics of the latest batch."""
        return self._metrics.latest | (self._reporting.metrics if self._reporting else {})

    # The other ranks

    @contextlib.contextmanager
    def collective(self, *, is_barrier: bool = False) -> Iterator[None]:
        """Enter this around a framework's collective, so that a wait or a failure is explained."""
        if self._runner.own_collectives:
            self._runner.own_collectives.before_any()
        if self._models.local_steps is not None:
            self._models.local_steps.before_wait()
        self.end_evaluation(only_if_begun=True)
        label = BARRIER if is_barrier else COLLECTIVE
        with self._models.stopwatch.paused(), self._models.health.waiting(label):
            yield

    def explaining(self) -> AbstractContextManager[None]:
        """Return a context that turns a transport's error into one that names the lost rank."""
        return self._models.explaining()

    def raise_if_rank_lost(self, error: BaseException | None) -> None:
        """If this is a transport's error, raise one in its place that names the lost rank."""
        if self._models.health.annotate(error):
            raise RingError(str(error)) from None

    def end_evaluation(self, *, only_if_begun: bool = False) -> None:
        """Afterwards, no rank that had more batches to evaluate waits for this one's parameters."""
        if self._models.store.sharded:
            self._models.store.sharded.end_evaluation(only_if_begun=only_if_begun)

    def synchronize_workers(self, ranks: Ranks = "all", *, may_defer: bool = False) -> None:
        """Under local steps, give all ranks one model, if all make this call.

        With `may_defer`, it does nothing between a forward and its backward.
        """
        self._models.synchronize_workers(is_joint=ranks == "all", may_defer=may_defer)

    def all_gather_bytes(self, payload: bytes) -> list[bytes]:
        """All ranks must give equally many."""
        return self._models.comm.gather(payload, self.world.device)

    def require_same(self, facts: Mapping[str, Any], device: torch.device) -> None:
        """Raise on every rank unless all give the same facts."""
        self.world.comm().require_same(facts, device)

    # Signals

    def expect_stop_requests(self) -> None:
        """Note that the front end catches signals by itself, and calls `request_stop`."""
        self._traits.can_stop = True

    def catch_signals(self, *, only_unhandled: bool = False) -> None:
        """From now on, a signal asks for a stop at the end of the step."""
        if self._signals is None:
            self._signals = StopSignals(self.request_stop, only_unhandled=only_unhandled)
        self.expect_stop_requests()

    def release_signals(self) -> None:
        signals, self._signals = self._signals, None
        if signals:
            self._traits.can_stop = False
            signals.close(has_stopped=self.is_stopping)

    def request_stop(self, *, requeues: bool = False) -> None:
        """Ask all ranks to stop after the step. A signal's handler may call this at any moment."""
        requests = Request.STOP | Request.REQUEUE if requeues else Request.STOP
        self._steps.agreement.requests |= requests
        loader_workers.ignore_lost_workers()

    @property
    def is_stopping(self) -> bool:
        """Whether any rank has asked for a stop. It changes on all at the end of one batch."""
        return bool(self._steps.stop)

    @property
    def is_requeueing(self) -> bool:
        return Request.REQUEUE in self._steps.stop

    def should_stop(self) -> bool:
        """As `is_stopping`, and catch signals from now on. Until then, they act as in stock."""
        self.catch_signals()
        return self.is_stopping

    def end_by_signal(self) -> NoReturn:
        """Close the run, and end as the signal would have ended the process."""
        assert self._signals is not None
        self._end_report()
        self._models.close()
        self._models.health.end()
        self._signals.end_process()

    # The ring, as a script uses it by itself

    @property
    def has_ring(self) -> bool:
        return self.config.ring.enable and self._models.ring is not None

    def open_ring(self) -> None:
        """All ranks make the first call together. `prepare_model` makes it too."""
        if self.world.size is None:
            self._models.open_users_ring()
        else:
            self._models.open_ring()

    def _open_plain_ddp(self) -> PlainDDP:
        engine = self._models.open_ring()
        if self._plain_ddp is None or self._plain_ddp.engine is not engine:
            is_users_own = self.world.size is None and engine.world_size > 1
            shared = self._models if is_users_own and self.config.local_steps.enable else None
            self._plain_ddp = PlainDDP(engine, self.config, shared)
        return self._plain_ddp

    @property
    def ring_stats(self) -> RingStats:
        return self._models.open_ring().stats

    def ring_joins(self, world: World) -> bool:
        """Return whether the ring's ranks are those of that world's group."""
        return self._models.comm.members == world.comm(world.group).members

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ring's ranks."""
        self._open_plain_ddp().all_reduce(tensors, self._steps.passes)

    def attach(self, model: DistributedDataParallel) -> None:
        """Send the gradients of a DDP model that the script has made through the ring."""
        self._open_plain_ddp().attach(model)


def _begin_batch(stopwatch: Stopwatch, own_collectives: OwnCollectives | None) -> None:
    stopwatch.start()
    if own_collectives:
        own_collectives.begin_forward()


def copy_of(state: RunState, size: int | None, amp: Amp, infer_batch_end: bool = False) -> Session:
    """Unpickle a session. The copy is outside the run: it has its scale, and knows no model."""
    return Session(None, amp, World(size), state, infer_batch_end=infer_batch_end)
