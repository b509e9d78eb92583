"""Local steps, as in Streaming DiLoCo: workers train apart, and exchange their weights' changes.

Gradients meet only within a worker. All ranks still agree on each step, so they count the same
steps, and that count alone says when a turn is sent and when it lands.
"""

import atexit
import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from lightning_rtx._comm import Communicator, RingEngine, Stopwatch, StoreBarrier, Workers, activity
from lightning_rtx._compat.autograd import is_dense
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import LocalStepsConfig
from lightning_rtx._errors import AgreedRingError, ConfigError, RingError
from lightning_rtx._hooks import RunHook
from lightning_rtx._modules import untracked
from lightning_rtx._notices import Warnings
from lightning_rtx._params.equalising import make_equal
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.outer import OuterOptimizer, Turn
from lightning_rtx._session.edits import Edits
from lightning_rtx._session.grad_sync import DDPSync
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import Report, StepDecision
from lightning_rtx._step.gradients import parameters_of

_LEAST_EXCHANGES, _HASTY_IN_A_ROW = 20, 5
_ONE_WORKER = (
    "Under local_steps, these are one worker's own weights, since not all ranks have come to "
    "complete an exchange. To evaluate or save the model of all workers, first call "
    "synchronize_workers() on every rank."
)
_TOO_OFTEN = (
    "Under local_steps, each validation, save or barrier of the front end exchanges all weights, "
    "and they come every {} step(s). That undoes the saving of local_steps.every={}."
)
_TOO_SHORT = (
    "A run of {} steps is too short for local_steps.every={}: it has under {} exchanges, which "
    "costs much loss. Lower that setting, or turn local_steps off."
)
_open: "weakref.WeakSet[LocalSync]" = weakref.WeakSet()


class _Row(NamedTuple):
    """What a rank adds to the agreement on a step."""

    steps: float
    has_edits: float
    share: float


class LocalSync(DDPSync):
    """All ranks make this together."""

    def __init__(
        self,
        config: LocalStepsConfig,
        engine: RingEngine,
        masters: Masters,
        barrier: StoreBarrier,
        stopwatch: Stopwatch,
        device: torch.device,
    ) -> None:
        super().__init__(stopwatch)
        self.workers = Workers(engine)
        self._config, self._engine, self._masters = config, engine, masters
        self._barrier, self._device = barrier, device
        self._names: dict[Tensor, str] = {}
        self._sharing_buffers: list[weakref.ref[DistributedDataParallel]] = []
        self._hooks, self._warned = contextlib.ExitStack(), Warnings()
        self._tried_at: object = None
        self._hasty, self.are_apart = 0, False
        self._begin({})
        engine.before_close = weakref.WeakMethod(self._wait)
        _open.add(self)

    def _begin(self, saved: Mapping[str, Any]) -> None:
        self._outer = OuterOptimizer(self._config, self.workers, self._masters, self._device)
        self._steps = self._synchronized_at = int(saved.get("steps", 0))
        self._saved = dict(saved.get("parameters", {}))
        """The state of the parameters that have not been stepped since the checkpoint."""
        self._stepped_at: dict[Tensor, int] = {}
        self._in_flight: deque[tuple[int, Turn]] = deque()
        self._edits, self._has_edits = Edits(self._config.every), False
        self._version = self._edits.version
        self._samples = [[0.0] * len(self.workers.ranks) for _ in range(self._config.every)]
        """For each turn, what each worker has trained on since that turn was last sent."""
        self._pending = [0.0] * len(self.workers.ranks)

    def watch(self, model: DistributedDataParallel) -> None:
        super().watch(model)
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:
                raise ConfigError(
                    "SyncBatchNorm over all ranks cannot be used with local_steps, under which the "
                    "workers have different weights. Use BatchNorm, or give it a machine's group."
                )
        trained = [p for p in model.module.parameters() if p.requires_grad and p not in self._names]
        self._outer.check_host_memory(trained)
        for name, parameter in model.module.named_parameters(str(len(self._models) - 1)):
            if id(parameter) not in self.local_parameters:
                self._names.setdefault(parameter, name)
        if model.broadcast_buffers:  # DDP would send them between the machines before each forward
            model.broadcast_buffers = False
            self._sharing_buffers.append(weakref.ref(model))
        hook = RunHook(outside_compiled_code(partial(self._before_forward)))
        self._hooks.enter_context(model.module.register_forward_pre_hook(hook))
        hook = RunHook(self._warn_if_apart)
        self._hooks.enter_context(model.module.register_state_dict_pre_hook(hook))

    def _before_forward(self, module: nn.Module, *_: object) -> None:
        if not (module.training or torch.is_grad_enabled() or activity.is_in_batch):
            self.synchronize()

    def _warn_if_apart(self, *_: object) -> None:
        if self.are_apart:
            self._warned.warn_once(_ONE_WORKER)

    @property
    def has_begun(self) -> bool:
        return self.are_apart or bool(self._stepped_at)

    # Gradients

    def groups(self, comm: Communicator) -> Sequence[range]:
        return self.workers.ranks

    def averaging(self, comm: Communicator) -> Communicator:
        return self.workers.inner.comm

    def begin_backward(self, then: Callable[[], None]) -> bool:
        def after() -> None:
            if len(self._stepped_at) < len(self._names):
                named = self._names.items()
                self._edits.check_unmoved(each for each in named if each[0] not in self._stepped_at)
            then()

        return super().begin_backward(after)

    def complete_gradients(self, comm: Communicator) -> None:
        super().complete_gradients(self.averaging(comm))

    # Steps

    def row(self, optimizer: Optimizer, share: float) -> Sequence[float]:
        if isinstance(optimizer, LBFGS):
            raise ConfigError(
                "LBFGS cannot be used with local_steps: each worker's line search would take "
                "another course. Choose another optimizer, or turn local_steps off."
            )
        self._edits.values.look()
        return _Row(self._steps, bool(self._edited(parameters_of(optimizer))), share)

    def _edited(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [p for p in self._edits.occasional(parameters, self._steps) if p in self._stepped_at]

    def follow(
        self,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
        last: MicroBatch,
    ) -> StepDecision:
        ours, workers = [_Row._make(row) for row in rows], self.workers
        if len(counts := {int(row.steps) for row in ours}) > 1:
            raise AgreedRingError(
                f"The workers have taken {min(counts)} and {max(counts)} steps. Under local_steps "
                "each has its own loss and gradient norm, so a script must not decide by those "
                "whether to step. Load a checkpoint on all ranks, too."
            )
        self._has_edits = any(row.has_edits for row in ours)
        # Shares of one loss all have the same weight, whatever their samples.
        is_share = last.reduction == "shares"
        weights = [
            row.share if is_share else report.counts.weight
            for row, report in zip(ours, reports, strict=True)
        ]
        self._pending = [sum(weights[rank] for rank in ranks) for ranks in workers.ranks]
        share = (self._pending[workers.own] / workers.inner.world_size if is_share else 1) or 1
        return replace(decision, factor=decision.factor / share, norm=decision.norm / share)

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        trained = [p for p in parameters_of(optimizer) if p.requires_grad and p in self._names]
        with _quietly():
            if self._has_edits:
                self._restart(self._edited(trained))
            if new := [p for p in dict.fromkeys(trained) if p not in self._stepped_at]:
                self._admit(new)
        self.are_apart = True
        self._edits.before_step(trained, self._steps)
        self._stepped_at.update(dict.fromkeys(trained, self._steps))
        for samples in self._samples:
            samples[:] = map(sum, zip(samples, self._pending, strict=True))
        yield
        self._edits.values.after_write(self._stepped_at)
        self._edits.after_step(trained)

    def _admit(self, parameters: Sequence[Tensor]) -> None:
        self._make_equal(parameters)
        saved = [self._saved.pop(self._names[parameter], {}) for parameter in parameters]
        self._outer.add(parameters, saved)
        self.check_replicas()

    def _restart(self, edited: Sequence[Tensor]) -> None:
        """Start anew from the workers' mean, for the parameters that any rank has edited."""
        self._wait()
        parameters, mine = self._outer.parameters, set(edited)
        ranks = self.workers.world.all_gather_object(
            [number for number, parameter in enumerate(parameters) if parameter in mine]
        )
        if numbers := {number for theirs in ranks for number in theirs}:
            for _, turn in self._in_flight:
                turn.buckets = [[p for p in b if p.number not in numbers] for b in turn.buckets]
            self._make_equal([parameters[number] for number in sorted(numbers)])
            self._outer.restart(numbers)

    def end_batch(self, decisions: Sequence[StepDecision]) -> None:
        self.are_apart = True  # in their buffers, even after a skipped step
        if not any(decision.is_clean for decision in decisions):
            return
        config, outer, index = self._config, self._outer, self._steps % self._config.every
        since = self._steps - config.every  # a parameter that has been frozen must come to rest
        pieces = [
            piece
            for piece in outer.turns[index]
            if self._stepped_at[outer.parameters[piece.number]] > since
        ]
        with _quietly():
            # An edit since the step must not reach the momentum. The next step adopts it.
            self._edits.values.look()
            edited = set(self._edited([outer.parameters[piece.number] for piece in pieces]))
            weight = self._weight(self._samples[index])
            turn = outer.send(pieces, weight, steps=True, withheld=edited)
            self._samples[index] = [0.0] * len(self.workers.ranks)
            self._in_flight.append((self._steps + config.delay, turn))
            while self._in_flight and self._in_flight[0][0] <= self._steps:
                outer.land(self._in_flight.popleft()[1])
            self._edits.values.after_write(self._stepped_at)
            if (comm := self.workers.inner.comm).size > 1:
                with comm.contact(0):
                    comm.broadcast_coalesced([each.data for _, each in self._buffers()])
        self._steps += 1

    def _weight(self, samples: Sequence[float]) -> float:
        """This worker's samples, over those of the average worker."""
        return samples[self.workers.own] * len(samples) / sum(samples) if any(samples) else 1.0

    def _wait(self) -> None:
        self._outer.wait([turn for _, turn in self._in_flight])

    def check_replicas(self) -> None:
        self._wait()
        sums = self.workers.world.all_gather_object(self._outer.checksum())
        if len(set(sums) - {None}) > 1:
            raise AgreedRingError(
                "The workers differ in the shared weights or the momentum of local_steps. They "
                "have loaded different checkpoints, or memory has failed. Resume all ranks from "
                "the checkpoint of rank 0."
            )

    # One model

    def synchronize(self, *, is_joint: bool = False, may_defer: bool = False) -> None:
        if self._engine.is_closed:
            return
        self._edits.values.look()
        if not (self.are_apart or self._version != self._edits.version):
            return
        with _quietly():
            # Edits may be those of one rank, which then must not wait for the others.
            if not self._may_exchange(is_joint=is_joint and self.are_apart, may_defer=may_defer):
                return
            self._restart(self._edited(self._outer.parameters))
            while self._in_flight:
                self._outer.land(self._in_flight.popleft()[1])
            for pieces, samples in zip(self._outer.turns, self._samples, strict=True):
                if moved := [p for p in pieces if any(samples) and self._has_moved(p.number)]:
                    self._outer.adopt(self._outer.send(moved, self._weight(samples), steps=False))
            self._make_rest_equal()
            self._edits.values.after_write(self._stepped_at)
        gap, self._synchronized_at = self._steps - self._synchronized_at, self._steps
        self.are_apart, self._version = False, self._edits.version
        if gap:
            self._hasty = (self._hasty + 1) * (4 * gap <= self._config.every)
        if self._hasty >= _HASTY_IN_A_ROW:
            self._warned.warn_once(_TOO_OFTEN, gap, self._config.every)

    def _may_exchange(self, *, is_joint: bool, may_defer: bool) -> bool:
        """All ranks that come get the same answer.

        Joint callers meet too, since they may be at a barrier while the first rank is in a save.
        """
        comm, barrier = self.workers.world, self._barrier
        while is_joint or self._tried_at != self._place():
            meeting = barrier.meet("exchange", None if is_joint else barrier.patience)
            if is_joint or len(meeting.present) == comm.size:
                edited = {self._names[p] for p in self._edited(self._outer.parameters)}
                found = comm.all_gather_object(
                    (is_joint, may_defer and bool(self._forwards), edited)
                )
                are_joint, are_due, edits = zip(*found, strict=True)
                # A backward that is due needs the weights of its forward. And a rank that has
                # edited weights by itself may have swapped others in, such as a moving average.
                if not any(are_due) and (all(are_joint) or all(each == edited for each in edits)):
                    return True
                if all(are_joint):
                    return False
            self._tried_at = self._place()
        self._warn_if_apart()
        return False

    def _place(self) -> object:
        return self._steps, activity.on_default_group(), activity.collectives.total()

    def _has_moved(self, number: int) -> bool:
        since = max(self._synchronized_at, self._steps - self._config.every)
        return self._stepped_at[self._outer.parameters[number]] >= since

    def _make_rest_equal(self) -> None:
        """Weights and running statistics are averaged. Other buffers are rank 0's, as under DDP."""
        means = [(p, True) for p in self._names if is_dense(p)]
        means += [
            (b, name.rpartition(".")[2].startswith("running_")) for name, b in self._buffers()
        ]
        averaged = {
            t: None for t, is_mean in means if is_mean and t.dtype.to_real().is_floating_point
        }
        self._make_equal(list(averaged), [tensor for tensor, _ in means if tensor not in averaged])

    def _make_equal(self, averaged: Sequence[Tensor], copied: Sequence[Tensor] = ()) -> None:
        workers, samples = self.workers, self._samples[self._steps % self._config.every]
        weight = self._weight(samples) / len(workers.ranks) / workers.inner.world_size
        make_equal(workers.world, self._masters, averaged, copied, weight)

    def _buffers(self) -> list[tuple[str, Tensor]]:
        models = (model for each in self._sharing_buffers if (model := each()) is not None)
        return [
            (name, buffer)
            for model in models
            for name, buffer in model.module.named_buffers()
            if name not in model.parameters_to_ignore and is_dense(buffer)
        ]

    # Checkpoints and the end

    def state_dict(self) -> dict[str, Any]:
        self.synchronize()
        with _quietly():
            with contextlib.suppress(RingError):  # a script may save what is left after a failure
                self._wait()
            states = self._outer.state_dict(is_one_model=not self.are_apart)
        named = {self._names[parameter]: state for parameter, state in states.items()}
        return {"steps": self._steps, "parameters": self._saved | named}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._wait()
        self._begin(saved)

    def expect(self, steps: float) -> None:
        _open.discard(self)
        if 0 < steps < _LEAST_EXCHANGES * self._config.every and not self.workers.world.rank:
            self._warned.warn_once(_TOO_SHORT, int(steps), self._config.every, _LEAST_EXCHANGES)

    def close(self) -> None:
        super().close()
        self._hooks.close()
        self._edits.values.close()
        for model in (each() for each in self._sharing_buffers):
            if model is not None:
                model.broadcast_buffers = True

    def end_run(self) -> None:
        self.synchronize()
        self._edits.values.close()
        if self in _open:
            self.expect(self._steps)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Work on weights past autograd, amp and inference mode, which the caller may have entered."""
    with torch.inference_mode(False), untracked():
        yield
    torch.clear_autocast_cache()


@atexit.register
def _warn_of_short_runs() -> None:
    """A loop of the user's own does not say how long it will be, nor need it say when it ends."""
    for sync in list(_open):
        sync.expect(sync._steps)
