"""How and when the ranks' gradients meet: in DDP's buckets, or at the owners of shards.

The third way, local steps, is in `local_sync`.
"""

import contextlib
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, Stopwatch
from lightning_rtx._compat import ddp as private
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.sharded import ShardedModels
from lightning_rtx._session.ddp import check_static_graph
from lightning_rtx._session.reducer import Reducer
from lightning_rtx._step import gradients
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import Report, StepDecision

_Model = weakref.ref[DistributedDataParallel]
_MOST_FORWARDS = 64


class GradSync:
    """What a step needs to know of the exchange. This base is for ranks that exchange nothing."""

    def __init__(self) -> None:
        self.local_parameters: set[int] = set()
        """The ids of those that the user has told DDP to leave to each rank."""

    def complete_forward(self, loss: Tensor) -> Tensor:
        """Join the collectives of a forward that this rank has left out, or left half way."""
        return loss

    def end_forward(self) -> None:
        """Afterwards, no rank waits for another's parameters."""

    def backward(self, *, is_empty: bool) -> AbstractContextManager[None]:
        """The context in which a front end runs a backward."""
        return contextlib.nullcontext()

    def begin_backward(self, then: Callable[[], None]) -> bool:
        """Call this as autograd starts. It calls `then` once the gradients are final.

        Returns whether all ranks exchange gradients in this backward.
        """
        private.after_reducer(then)
        return False

    def unfinished(self) -> RuntimeError | None:
        """If the exchange has begun and still waits for some gradients, an error that says so."""
        return None

    def complete_gradients(self, comm: Communicator) -> None:
        """See to the gradients that the exchange has left out. All ranks call this together."""

    def end_evaluation(self, *, only_if_begun: bool = False) -> None:
        """Afterwards, no rank that had more batches to evaluate waits for this one's parameters."""

    def calling(self, model: nn.Module) -> AbstractContextManager[None]:
        """The context for a method of the model other than its `forward`."""
        return contextlib.nullcontext()

    def share_buffers(self) -> None:
        """Take the first rank's buffers now, if the next forward would."""

    def accumulating(self, *, syncs: bool) -> AbstractContextManager[None]:
        """The context of a forward and its backward. Unless it `syncs`, nothing is exchanged."""
        return contextlib.nullcontext()

    # What matters only where not all ranks average their gradients

    def groups(self, comm: Communicator) -> Sequence[range]:
        """The runs of `comm`'s ranks that have one gradient each."""
        return [range(comm.size)]

    def averaging(self, comm: Communicator) -> Communicator:
        """This rank's one of the `groups`."""
        return comm

    @property
    def has_begun(self) -> bool:
        """Whether the groups have trained apart, so that their weights may differ."""
        return False

    def row(self, optimizer: Optimizer, share: float) -> Sequence[float]:
        """What to add to the agreement. This rank has `share` times an even part of the step."""
        return ()

    def follow(
        self,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
        last: MicroBatch,
    ) -> StepDecision:
        """Take what all ranks have added to the agreement, and give the final decision."""
        return decision

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """The context of a step that is not skipped."""
        return contextlib.nullcontext()

    def end_batch(self, decisions: Sequence[StepDecision]) -> None:
        """All optimizers have stepped or skipped."""

    def synchronize(self, *, is_joint: bool = False, may_defer: bool = False) -> None:
        """Give all groups one model. Unless the call `is_joint`, some ranks may never make it.

        With `may_defer`, it does nothing between a forward and its backward.
        """

    def check_replicas(self) -> None:
        """Raise on all ranks if they differ in what the groups share."""

    def expect(self, steps: float) -> None:
        """The run will end after so many steps."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """An empty state stands for a checkpoint that has none."""

    def end_run(self) -> None:
        """The run ends without an error."""

    def close(self) -> None:
        """Remove the hooks."""


@dataclass
class _Forward:
    """A call of a DDP model whose backward is still to come."""

    model: _Model
    syncs: bool
    is_finished: bool = False


class DDPSync(GradSync):
    """DDP averages the gradients, through the ring or by its own all-reduce."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.shares_buffers_first = False
        """Whether to broadcast buffers ahead of DDP, so that the stopwatch can leave that out."""
        self.reducers: list[Reducer] = []
        self._stopwatch = stopwatch
        self._models: list[_Model] = []
        self._frozen: list[gradients.Reference] = []
        self._forwards: deque[_Forward] = deque(maxlen=_MOST_FORWARDS)
        self._seen: set[tuple[_Model, ...]] = set()
        """The sequences of calls that have led to a backward."""
        self._is_averaged, self._syncs = True, False
        self.has_called_model = False
        """Whether this batch has called a DDP model with gradients on."""

    def watch(self, model: DistributedDataParallel) -> None:
        self._models.append(weakref.ref(model))
        self.reducers.append(Reducer(model))
        for name, parameter in model.module.named_parameters():
            if name in model.parameters_to_ignore:
                self.local_parameters.add(id(parameter))
            elif not parameter.requires_grad:
                self._frozen.append(gradients.weakly(parameter))

    def before_call(self, model: DistributedDataParallel) -> None:
        self.has_called_model = True
        if not model.require_backward_grad_sync and private.is_recording_static_graph(model):
            check_static_graph(True, "more than 1")
        self._forwards.append(_Forward(weakref.ref(model), model.require_backward_grad_sync))
        if self.shares_buffers_first:
            self._share_buffers_of(model)
        (self._stopwatch.stop if private.will_broadcast_buffers(model) else self._stopwatch.start)()

    def share_buffers(self) -> None:
        for model in self._living():
            self._share_buffers_of(model)

    def _share_buffers_of(self, model: DistributedDataParallel) -> None:
        if private.will_broadcast_buffers(model):
            with self._stopwatch.paused():
                private.broadcast_buffers(model)

    def _living(self) -> list[DistributedDataParallel]:
        return [model for each in self._models if (model := each()) is not None]

    @contextlib.contextmanager
    def accumulating(self, *, syncs: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in () if syncs else self._living():
                stack.enter_context(model.no_sync())
            yield

    @property
    def would_sync(self) -> bool:
        return all(model.require_backward_grad_sync for model in self._living())

    @property
    def has_joined(self) -> bool:
        return any(map(private.has_joined, self._living()))

    @property
    def awaits_backward(self) -> bool:
        """Whether a DDP model has been called since the last backward, or is being called."""
        return bool(self._forwards) or private.running_model() is not None

    def close(self) -> None:
        for reducer in self.reducers:
            reducer.unfollow()

    def forget_forwards(self) -> None:
        self._forwards.clear()

    def after_call(self, model: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            self._stopwatch.start()
        for forward in self._forwards:
            forward.is_finished |= forward.model() is model

    def complete_forward(self, loss: Tensor) -> Tensor:
        """DDP's forward broadcasts buffers, rebuilds its buckets and arms the reducer."""
        begun = len(self._forwards)
        for reference in self._calls_left_out():
            if (model := reference()) is not None:
                self.before_call(model)
        for index, forward in enumerate(self._forwards):
            if (model := forward.model()) is None:
                continue
            if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules()):
                raise ConfigError(
                    "backward(None) cannot be used with SyncBatchNorm, in whose forward and "
                    "backward the other ranks wait. Run the model, and give its loss num_items=0."
                )
            loss = private.replay_forward(model, loss, forward.syncs, has_begun=index < begun)
        return loss

    def calls(self, *, is_complete: bool) -> list[DistributedDataParallel]:
        """The models that this micro-batch calls, in order. Its forward may not be complete."""
        begun = [forward.model for forward in self._forwards]
        found = (each() for each in (begun if is_complete else [*begun, *self._calls_left_out()]))
        return [model for model in found if model is not None]

    def _calls_left_out(self) -> tuple[_Model, ...]:
        """The other ranks are taken to call the models as this one did in earlier batches."""
        begun = tuple(forward.model for forward in self._forwards)
        models = [model for model in self._models if model() is not None]
        known = self._seen or {tuple(models)[:1]} if len(models) < 2 else self._seen
        rests = {calls[len(begun) :] for calls in known if calls[: len(begun)] == begun}
        is_finished = bool(begun) and self._forwards[-1].is_finished
        if len(models) < 2 or len(rests) == 1 or (is_finished and (not rests or () in rests)):
            return min(rests, key=len, default=())
        raise ConfigError(
            "backward(None) came before this rank's forward had finished, and it is not known "
            f"which of the {len(models)} prepared models the other ranks have called. Run the "
            "forward on any batch, and give its loss num_items=0."
        )

    def begin_backward(self, then: Callable[[], None]) -> bool:
        super().begin_backward(then)
        if self._forwards:  # otherwise this is one more backward of the same forward passes
            self._syncs = any(forward.syncs for forward in self._forwards)
            self._seen.add(tuple(forward.model for forward in self._forwards))
            self._forwards.clear()
        if (around := private.running_model()) is not None:  # Lightning's manual optimisation
            self._syncs = around.require_backward_grad_sync
        self._is_averaged = False
        return self._syncs

    def unfinished(self) -> RuntimeError | None:
        return next(filter(None, map(private.unfinished_reduction, self._living())), None)

    @torch.no_grad()
    def complete_gradients(self, comm: Communicator) -> None:
        """DDP leaves out the parameters that were frozen when it was made."""
        is_averaged, self._is_averaged = self._is_averaged or comm.size == 1, True
        found = (reference() for reference in (() if is_averaged else self._frozen))
        if not (unfrozen := [p for p in found if p is not None and p.requires_grad]):
            return
        warnings.warn(
            "Some parameters were frozen when the model was wrapped, so DDP and the ring leave "
            "their gradients out. The backend's own all-reduce carries them, uncompressed and "
            "after backward. A run that starts or resumes with them unfrozen is faster.",
            stacklevel=1,
        )
        has_gradient = [parameter.grad is not None for parameter in unfrozen]
        comm.all_reduce(counts := torch.tensor(has_gradient, device=unfrozen[0].device).int())
        for parameter, count in zip(unfrozen, counts.tolist(), strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                comm.all_reduce(mean := own.to_dense().contiguous() / comm.size)
                parameter.grad = mean.to_sparse(1) if own.is_sparse else own.copy_(mean)


class ShardedSync(GradSync):
    """In stages 2 and 3, every backward reduces the gradients to the ranks that own their rows."""

    def __init__(self, sharded: ShardedModels, local_parameters: set[int]) -> None:
        self._sharded, self.local_parameters = sharded, local_parameters
        self._then: list[Callable[[], None]] = []

    def end_forward(self) -> None:
        self._sharded.end_forward()

    def complete_gradients(self, comm: Communicator) -> None:
        self._sharded.adopt_gradients()

    def end_evaluation(self, *, only_if_begun: bool = False) -> None:
        self._sharded.end_evaluation(only_if_begun=only_if_begun)

    @contextlib.contextmanager
    def backward(self, *, is_empty: bool) -> Iterator[None]:
        self._then.clear()
        with self._sharded.backward(is_empty=is_empty):
            yield
        for then in self._then:
            then()

    def begin_backward(self, then: Callable[[], None]) -> bool:
        self._then[:] = [then]
        return True

    def calling(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._sharded.calling(model)
