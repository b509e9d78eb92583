"""What must be inferred where the user writes the loop, since no framework tells us.

`model.zero_grad()` and `p.grad.zero_()` pass through no hook, and neither Fabric nor Accelerate
says when a batch is over. A `Loop` works both out, and tells the `Session`.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx import _notices, _workers
from lightning_rtx._compat import autograd
from lightning_rtx._config import RTXConfig
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._errors import ElasticityConfigError
from lightning_rtx._session import Session, World, tuning
from lightning_rtx._session.ddp import LazyDDP
from lightning_rtx._session.runner import Batch, merged
from lightning_rtx._session.signals import StopSignals
from lightning_rtx._session.trial import Subject
from lightning_rtx._step import gradients, merging
from lightning_rtx._step.counts import MicroBatch, as_num_items
from lightning_rtx._transforms import Amp

_SAMPLED_GRADIENTS, _SAMPLED_VALUES = 4, 4096
_NOT_RETRIED = (
    "elasticity.recover_oom does not act on this backward, since a loop of your own cannot be run "
    "again from outside. Put forward and backward into a function, and call "
    "accelerator.retry_on_oom(function, batch) or fabric.strategy.retry_on_oom(function, batch)."
)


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
        if (parameter := min(trained, key=Tensor.numel, default=None)) is None:
            return None
        if is_ours := parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return cls(parameter, _version(parameter), is_ours)

    def remove(self) -> bool:
        """Return whether the user has zeroed the gradient."""
        was_zeroed = _version(self.parameter) != self.version
        if self.is_ours and not was_zeroed:
            self.parameter.grad = None
        return was_zeroed


class Loop:
    """Follows a loop of the user's own. It outlives its sessions, so a scaler can hold on to it."""

    def __init__(self, session: Session) -> None:
        self.on_batch_end: Callable[[], None] | None = None
        self._signals: StopSignals | None = None
        _workers.shelter_forked_workers(self)
        self.begin(session)

    def begin(self, session: Session, *, ends_batches: bool = False, greets: bool = False) -> None:
        """With `ends_batches` nobody else will say so. With `greets` it prints the start line."""
        self.session, self._ends_batches, self._greets = session, ends_batches, greets
        self._sample, self._has_old_models = _Sample.of(()), False
        self._mark: _Mark | None = None
        session.can_stop = self._signals is not None
        self._index: int | None = None
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def __getstate__(self) -> tuple[Session, bool]:
        return self.session, self._ends_batches

    def __setstate__(self, state: tuple[Session, bool]) -> None:
        Loop.__init__(self, state[0])
        self._ends_batches = state[1]

    def catch_signals(self, *, only_unhandled: bool = False) -> None:
        """From now on, a signal asks for a stop at the end of the step."""
        if self._signals is None:
            self._signals = StopSignals(self._request_stop, only_unhandled=only_unhandled)
        self.session.can_stop = True

    def end_by_signal(self) -> NoReturn:
        assert self._signals is not None
        self._signals.end_process()

    def _request_stop(self) -> None:
        self.session.request_stop()

    def release_signals(self) -> None:
        signals, self._signals, self.session.can_stop = self._signals, None, False
        if signals:
            signals.close(has_stopped=bool(self.session.stop))

    @property
    def should_stop(self) -> bool:
        """A loop that never asks ends on a signal as it would without this package."""
        self.catch_signals()
        return bool(self.session.stop)

    def close(self) -> None:
        self.session.close()
        self.release_signals()

    def start_run(self, config: RTXConfig, amp: Amp, world: World, **seeds: int | None) -> None:
        """Begin a run of Fabric or Accelerate. A world size that does not fit is refused here.

        The script may go on with the models of the run before, until it prepares another.
        """
        old = self.session
        old.state.residuals.clear()
        models = old.models if old.config is config else None
        session = Session(config, amp, world, old.state, models=models)
        if config.elasticity.enabled:
            session.data = ElasticData(config, world.comm(), **seeds)
        self.begin(session, ends_batches=True, greets=True)
        self._has_old_models = session.models.has_been_used
        session.replicas.has_loaded = not self._has_old_models

    def convert(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        """As `Models.convert`. A run's first model frees what was kept for those of the last."""
        if self._has_old_models:
            self._has_old_models, old = False, self.session
            old.models.synchronize()
            if model in old.models:
                old.models.release(orderly=True)
                old.models.store.restore_exact()
            old.models.close_monitor()
            self.session = Session(old.config, old.amp, old.world, old.state, ring=old.models.ring)
            self.session.data, self.session.can_stop = old.data, old.can_stop
            for optimizer in old.models.optimizers:
                if optimizer in self._seen:
                    self.session.prepare_optimizer(optimizer)
        self.session.models.convert(model, others)

    @property
    def is_lazy(self) -> bool:
        """Whether the script must get a `LazyDDP`, since the framework's own DDP will not do."""
        return self.session.config.tuning.enable or self.session.models.layout.stage > 1

    def prepare_lazily(
        self,
        model: nn.Module,
        called: nn.Module,
        ddp_kwargs: Mapping[str, Any],
        call: Callable[..., Any],
        accumulation: Callable[[], int],
        folder: Path,
        **facts: object,
    ) -> LazyDDP:
        """`called` is the model or its compiled form, and `call` runs a copy of it for tuning."""
        session, wrapper = self.session, LazyDDP(called)
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        wrap = partial(wrapper.wrap, session.world.device)

        def tune(args: Any, kwargs: Any) -> None:
            if not tuning.tune(
                session, Subject(model, call, (args, kwargs), accumulation()), folder
            ):
                raise SystemExit(0)

        wrapper.at_first_batch = tune if session.config.tuning.enable else None
        needs_ddp = is_trained and session.world.size != 1
        session.prepare_model(model, ddp_kwargs, wrap if needs_ddp else lambda _: model, **facts)
        session.models.watch(wrapper)
        return wrapper

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """One that has all the parameters of an earlier one is taken to replace it."""
        self.session.prepare_optimizer(optimizer)
        mine = set(gradients.parameters_of(optimizer))
        for earlier in list(self._expected):
            if mine.issuperset(gradients.parameters_of(earlier)):
                self._expected.remove(earlier)
        self._expected.add(optimizer)
        self._seen.add(optimizer)

    def micro_batch(self, num_items: Any = None, **known: Any) -> MicroBatch:
        """What the front end knows of it, and under elasticity its place in the data."""
        data = self.session.data
        if data and (not data.has_loader or (data.cursor and data.cursor.index is None)):
            raise ElasticityConfigError(
                "With elasticity, a backward must be on a batch of the training loader, so that "
                "the global batch is held. Prepare that loader before any other, and iterate over "
                "what you get back."
            )
        if data and (cursor := data.cursor):
            samples = data.samples_in(cursor.index or 0)
            known |= {"index": cursor.index, "samples": samples, "closes_step": cursor.closes_step}
            cursor.uses += 1
        return MicroBatch(num_items=as_num_items(num_items), **known).narrowed(
            self.session.passes.part
        )

    def retry_on_oom(
        self, train: Callable[[Any], Any], batch: Any, place: Callable[[Any], Any], *, syncs: bool
    ) -> Any:
        """`syncs` says whether the batch is its step's last, where the data do not say so."""
        session, data = self.session, self.session.data
        if not (data and data.config.recover_oom) or session.passes.part:
            return train(batch)
        micro_batch = self.micro_batch(closes_step=syncs)
        self.before_backward(micro_batch)
        results = session.runner.run(
            [Batch(batch, micro_batch.index, lambda part: merging.detached(train(part)), place)],
            closes_step=micro_batch.closes_step,
        )
        self.after_backward()
        return merged(results)

    def backward(
        self, loss: Tensor | None, micro_batch: MicroBatch, *args: Any, **kwargs: Any
    ) -> None:
        self._greet()
        data = self.session.data
        if data and data.config.recover_oom and self.session.passes.part is None:
            warnings.warn(_NOT_RETRIED, stacklevel=1)
        self.session.backward(loss, micro_batch, lambda x: x.backward(*args, **kwargs), self)

    def _greet(self) -> None:
        if self._greets and self.session.world.comm().rank == 0:  # the plan is final by now
            _notices.say(self.session.start_line())
        self._greets = False

    def after_backward(self) -> None:
        """Note how the gradients were left."""
        grads = self.session.grads
        records = grads.accumulation.records
        reached = records[-1].reached if records else None
        self._sample = _Sample.of(reached or reversed(grads.states[0].parameters()))
        is_unseen = not any(record.counts.weight or record.is_synced for record in records)
        if records and is_unseen and self._mark is None:
            self._mark = _Mark.on(grads.parameters())

    def _remove_mark(self) -> None:
        mark, self._mark = self._mark, None
        if mark and mark.remove():
            self._discard(self.session.grads.parameters(), is_all=True, is_seen=True)

    def zero_grad(self, optimizer: Optimizer) -> None:
        """A front end whose optimizer wrapper sees this call tells us, and saves the inference."""
        grads = self.session.grads
        if grads.accumulation.records and not self.session.solo.is_aside(optimizer):
            self._remove_mark()
            zeroed = set(gradients.parameters_of(optimizer))
            trained = (parameter for parameter in grads.parameters() if parameter.requires_grad)
            is_all = not grads.may_have_several or zeroed.issuperset(trained)
            self._discard(zeroed, is_all=is_all, is_seen=True)
            self.after_backward()

    def before_backward(self, micro_batch: MicroBatch) -> None:
        """Tell the session which gradients the user has zeroed since the last backward."""
        self._remove_mark()
        grads = self.session.grads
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
            for record in () if was_zeroed else records:
                # A gradient that is zero throughout may be a true one, and then has its weight.
                reached = record.reached or held
                zeros -= (
                    reached if not record.stepped_by and reached <= zeros else record.overflowed
                )
            zeroed |= zeros
        if zeroed:
            is_all = len(zeroed) == len(held)
            self._discard(zeroed, is_all=is_all, is_seen=is_all and not grads.may_have_several)

    def _discard(self, zeroed: set[Tensor], *, is_all: bool, is_seen: bool = False) -> None:
        self.session.zero_grad(zeroed, is_all=is_all, is_seen=is_seen)
        if self._ends_batches and self.session.decisions and not self._stepped:
            self._end_batch()

    def agree(self, optimizer: Optimizer, *, is_provisional: bool = False) -> None:
        """Agree, and warn if the user has edited gradients that were not the true ones yet.

        That happens only where nothing has said which backward was the step's last.
        """
        state = self.session.grads.of(optimizer)
        was_edited = state.decision is None and self._sample.is_edited
        self._remove_mark()
        self.session.agree(optimizer, is_provisional=is_provisional)
        if was_edited and state.multiplier != 1 and not self.session.state.scale.is_active:
            warnings.warn(
                "Gradients were edited before their weights from num_items had been summed, so "
                "they were not the true ones yet. Call scaler.unscale_(optimizer) first. Or let "
                "the scaler know the model, with LossScaler(ring=ring) or strategy='rtx'.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        """Keep an edit of our own apart from the user's, whose zeroing must still be seen later."""
        self._remove_mark()
        was_zeroed = self._sample.is_edited and self._sample.is_zero
        yield
        if not was_zeroed:
            self.after_backward()

    def unscale(self, optimizer: Optimizer) -> None:
        if self.session.has_true_gradients(optimizer):
            return
        with self._editing():
            self.agree(optimizer, is_provisional=True)
            self.session.unscale(optimizer)

    def clip(self, *args: Any, **kwargs: Any) -> Any:
        """It takes the arguments of `Session.clip`."""
        with self._editing():
            return self.session.clip(*args, **kwargs)

    def clip_partial_sums(self, *args: Any) -> Any:
        """It takes the arguments of `Session.clip_as_they_are`."""
        with self._editing():
            return self.session.clip_as_they_are(*args)

    def step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """A batch is over once the last batch's optimizers have all stepped, or one steps again."""
        if self.session.solo.is_aside(optimizer):
            return self.session.step(optimizer, closure, partial(optimizer.step, **kwargs))
        self._greet()
        data = self.session.data
        if self.session.passes.part:
            raise ElasticityConfigError(
                "The optimizer was stepped inside retry_on_oom, which may call its function "
                "several times. Keep forward and backward there, and step afterwards."
            )
        cursor = data.cursor if data and data.cursor and data.cursor.index is not None else None
        if data and cursor and not cursor.closes_step:
            raise ElasticityConfigError(
                f"The optimizer was stepped in the middle of a step. The run needs {data.plan}."
            )
        if optimizer in self._stepped:
            self._expected = self._stepped.copy()
            self._end_batch(keeps=optimizer)
        if closure is None:
            self.agree(optimizer)
        result = self.session.step(optimizer, closure, partial(optimizer.step, **kwargs))
        if data and (cursor or not self._stepped):  # a stream counts a batch once
            data.end_step()
        # One that nobody had named belongs to the batch that was taken to be over.
        is_new = optimizer not in self._seen
        for known in (self._seen, self._expected, self._stepped):
            known.add(optimizer)
        if is_new or all(map(self.session.solo.is_aside, self._expected - self._stepped)):
            self._end_batch()
        return result

    def _end_batch(self, keeps: Optimizer | None = None) -> None:
        self._stepped.clear()
        if self.session.end_batch(keeps=keeps) and self.on_batch_end:
            self.on_batch_end()
