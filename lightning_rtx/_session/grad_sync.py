"""How and when the ranks' gradients meet: in DDP's buckets, or at the owners of shards."""

import contextlib
import operator
import warnings
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import Communicator, Stopwatch
from lightning_rtx._compat import ddp as private
from lightning_rtx._errors import ConfigError
from lightning_rtx._local_steps import Workers
from lightning_rtx._params.sharded import ShardedModels
from lightning_rtx._session.ddp import check_static_graph
from lightning_rtx._session.reducer import Reducer
from lightning_rtx._step import gradients

_Model = weakref.ref[DistributedDataParallel]
_MOST_FORWARDS = 64


class GradSync(ABC):
    """What a step needs to know of the exchange of gradients."""

    @abstractmethod
    def begin_backward(self, then: Callable[[], None]) -> bool:
        """Call this as autograd starts. It calls `then` once the gradients are final.

        Returns whether all ranks exchange gradients in this backward.
        """

    @abstractmethod
    def finish_backward(self, comm: Communicator) -> None:
        """Average the gradients that the exchange has left out. All ranks call this together."""

    @abstractmethod
    def close(self) -> None:
        """Remove the hooks."""

    def no_sync(self) -> AbstractContextManager[None]:
        """Return a context for a forward and its backward that exchanges nothing, if it can."""
        return contextlib.nullcontext()

    def averaging_group(self, comm: Communicator) -> Communicator:
        """Return the ranks of `comm` with which this one averages its gradients."""
        return comm

    def all_averaging_groups(self, comm: Communicator) -> Sequence[range]:
        return [range(comm.size)]

    def around_backward(self, *, is_empty: bool) -> AbstractContextManager[None]:
        """Return the context in which a front end runs a backward."""
        return contextlib.nullcontext()

    def unfinished(self) -> RuntimeError | None:
        """If the exchange has begun and still waits for some gradients, return an error."""
        return None

    def complete_forward(self, loss: Tensor) -> Tensor:
        """Join the collectives of a forward that this rank has left out, or left half way."""
        return loss


@dataclass
class _Forward:
    """A call of a DDP model whose backward is still to come."""

    model: _Model
    syncs: bool
    is_finished: bool = False


class DDPSync(GradSync):
    """DDP averages the gradients, through the ring or by its own all-reduce."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.shares_buffers_first = False
        """Whether to broadcast buffers ahead of DDP, so that the stopwatch can leave that out."""
        self.workers: Workers | None = None
        """If it is set, gradients are averaged only within each of these."""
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

    def add_model(self, model: DistributedDataParallel) -> None:
        self._models.append(weakref.ref(model))
        self.reducers.append(Reducer(model))
        for name, parameter in model.module.named_parameters():
            if name not in model.parameters_to_ignore and not parameter.requires_grad:
                self._frozen.append(gradients.weakly(parameter))

    def averaging_group(self, comm: Communicator) -> Communicator:
        return self.workers.inner.comm if self.workers else comm

    def all_averaging_groups(self, comm: Communicator) -> Sequence[range]:
        return self.workers.ranks if self.workers else [range(comm.size)]

    def before_call(self, model: DistributedDataParallel) -> None:
        self.has_called_model = True
        if not model.require_backward_grad_sync and private.is_recording_static_graph(model):
            check_static_graph(True, "more than 1")
        self._forwards.append(_Forward(weakref.ref(model), model.require_backward_grad_sync))
        if self.shares_buffers_first:
            self._share_buffers_of(model)
        if private.will_broadcast_buffers(model):
            self._stopwatch.stop()
        else:
            self._stopwatch.start()

    def share_buffers(self) -> None:
        """Take the first rank's buffers now, if the next forward would."""
        for model in self._living():
            self._share_buffers_of(model)

    def _share_buffers_of(self, model: DistributedDataParallel) -> None:
        if private.will_broadcast_buffers(model):
            with self._stopwatch.paused():
                private.broadcast_buffers(model)

    def _living(self) -> list[DistributedDataParallel]:
        return [model for each in self._models if (model := each()) is not None]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in self._living():
                stack.enter_context(model.no_sync())
            yield

    @property
    def would_sync(self) -> bool:
        return all(model.require_backward_grad_sync for model in self._living())

    @property
    def has_joined(self) -> bool:
        return any(map(private.has_joined, self._living()))

    @property
    def has_pending_forward(self) -> bool:
        """Whether a DDP model has been called since the last backward."""
        return bool(self._forwards)

    @property
    def awaits_backward(self) -> bool:
        """The same, or whether one is being called."""
        return self.has_pending_forward or private.running_model() is not None

    def close(self) -> None:
        for reducer in self.reducers:
            reducer.remove_hooks()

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
        known = self._seen
        if not known and len(models) < 2:
            known = {tuple(models)}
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
        private.after_reducer(then)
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
    def finish_backward(self, comm: Communicator) -> None:
        """DDP leaves out the parameters that were frozen when it was made."""
        comm, was_averaged, self._is_averaged = self.averaging_group(comm), self._is_averaged, True
        if was_averaged or comm.size == 1:
            return
        unfrozen = list(filter(operator.attrgetter("requires_grad"), gradients.alive(self._frozen)))
        if not unfrozen:
            return
        warnings.warn(
            "Some parameters were frozen when the model was wrapped, so DDP and the ring leave "
            "their gradients out. The backend's own all-reduce carries them, uncompressed and "
            "after backward. A run that starts or resumes with them unfrozen is faster.",
            stacklevel=1,
        )
        has_gradient = [parameter.grad is not None for parameter in unfrozen]
        counts = torch.tensor(has_gradient, device=unfrozen[0].device).int()
        comm.all_reduce(counts)
        for parameter, count in zip(unfrozen, counts.tolist(), strict=True):
            if count:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                mean = own.to_dense().contiguous() / comm.size
                comm.all_reduce(mean)
                parameter.grad = mean.to_sparse(1) if own.is_sparse else own.copy_(mean)


class ShardedSync(GradSync):
    """In stages 2 and 3, every backward reduces the gradients to the ranks that own their rows."""

    def __init__(self, sharded: ShardedModels) -> None:
        self._sharded = sharded
        self._then: Callable[[], None] | None = None

    @contextlib.contextmanager
    def around_backward(self, *, is_empty: bool) -> Iterator[None]:
        self._then = None
        with self._sharded.backward(is_empty=is_empty):
            yield
        if self._then:
            self._then()

    def begin_backward(self, then: Callable[[], None]) -> bool:
        self._then = then
        return True

    def finish_backward(self, comm: Communicator) -> None:
        self._sharded.adopt_gradients()

    def close(self) -> None:
        self._then = None  # the parameter store removes the hooks, as it makes the models whole
