"""Local steps, as in Streaming DiLoCo: workers train apart, and exchange their weights' changes.

Gradients meet only within a worker. All ranks still agree on each step, so they count the same
steps, and that count alone says when a fragment is sent and when it is applied.
"""

import atexit
import contextlib
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from lightning_rtx._comm import RingEngine
from lightning_rtx._comm.cards import HostCopies, on_host
from lightning_rtx._compat.autograd import is_dense
from lightning_rtx._compat.hooks import RunHook, before_calls
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import LocalStepsConfig, RTXConfig, check
from lightning_rtx._errors import AgreedRingError, ConfigError, RingError, WarnOnce
from lightning_rtx._health import Health, Meeting, NotYetError
from lightning_rtx._local_steps.edits import Edits, checksums
from lightning_rtx._local_steps.equalising import make_equal
from lightning_rtx._local_steps.fragments import Piece
from lightning_rtx._local_steps.mean import Held, OwnWeights, mean_of
from lightning_rtx._local_steps.outer import Fragment, OuterOptimizer
from lightning_rtx._local_steps.workers import Workers
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.modules import untracked
from lightning_rtx._step.decision import Report, StepDecision
from lightning_rtx._step.extension import PendingStep, StepExtension
from lightning_rtx._step.gradients import parameters_of

_LEAST_EXCHANGES, _FREQUENT_SYNCS = 20, 5
_ONE_WORKER = (
    "Under local_steps, these are one worker's own weights. To evaluate or save the model of all "
    "workers, first call synchronize_workers() on every rank."
)
_TOO_OFTEN = (
    "Under local_steps, each validation, save or barrier of the front end exchanges all weights, "
    "and they come every {} step(s). That undoes the saving of local_steps.every={}."
)
_TOO_SHORT = (
    "A run of {} steps is too short for local_steps.every={}: it has under {} exchanges, which "
    "costs much loss. Lower that setting, or turn local_steps off."
)
_open: "weakref.WeakSet[LocalSteps]" = weakref.WeakSet()


def check_local_steps(config: RTXConfig) -> None:
    check(config.local_steps)
    if not config.local_steps.enable:
        return
    conflicts = {
        "ring.enable=False, since the ring carries its exchanges": not config.ring.enable,
        "sharding.enable, since each rank steps the whole model": config.sharding.enable,
        "tuning.enable, which times an exchange of all ranks at every step": config.tuning.enable,
    }
    for conflict in filter(conflicts.get, conflicts):
        raise ConfigError(f"local_steps.enable cannot be used with {conflict}. Drop one of them.")


class _Row(NamedTuple):
    """What a rank adds to the agreement on a step."""

    steps: float
    has_edits: float
    share: float


class LocalSteps(StepExtension):
    """Sends one fragment of the weights after each step. All ranks construct it together."""

    needs_one_decision = True  # since a script may leave a step out on some workers

    def __init__(
        self,
        config: LocalStepsConfig,
        engine: RingEngine,
        masters: Masters,
        health: Health,
        device: torch.device,
    ) -> None:
        self.workers = Workers(engine)
        self.workers_diverged = False
        """Whether the workers have trained since they last held one model."""
        self._config, self._engine, self._masters = config, engine, masters
        self._health, self._device = health, device
        self._names: dict[Tensor, str] = {}
        self._model_count = self._frequent_syncs = 0
        self._sharing_buffers: list[weakref.ref[DistributedDataParallel]] = []
        self._hooks, self._warn = contextlib.ExitStack(), WarnOnce()
        self._copies = HostCopies(device)
        self._own = OwnWeights(masters, self._copies)
        self.is_showing_mean = False
        self._reset_state({})
        health.set_lender(self)
        engine.before_close = weakref.WeakMethod(self._wait)
        _open.add(self)

    def _reset_state(self, saved: Mapping[str, Any]) -> None:
        self._outer = OuterOptimizer(self._config, self.workers, self._masters, self._device)
        self._steps = self._synchronized_at = int(saved.get("steps", 0))
        self._saved = dict(saved.get("parameters", {}))
        """The state of the parameters that have not been stepped since the checkpoint."""
        self._stepped_at: dict[Tensor, int] = {}
        self._in_flight: deque[tuple[int, Fragment]] = deque()
        self._adopted_at: dict[int, int] = {}
        self._plain: frozenset[int] = frozenset()
        """The numbers of the parameters that the script keeps editing. They get no momentum."""
        self._is_out_of_step = False
        """Whether the workers have sent different fragments, so that no exchange can follow."""
        self._edits, self._has_edits = Edits(), False
        self._version = self._edits.version
        self._samples = [[0.0] * len(self.workers.ranks) for _ in range(self._config.every)]
        """For each fragment, what each worker has trained on since it was last sent."""
        self._pending = [0.0] * len(self.workers.ranks)

    def add_model(self, model: DistributedDataParallel) -> None:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:
                raise ConfigError(
                    "SyncBatchNorm over all ranks cannot be used with local_steps, under which the "
                    "workers have different weights. Use BatchNorm, or give it a machine's group."
                )
        trained = [p for p in model.module.parameters() if p.requires_grad and p not in self._names]
        self._outer.check_host_memory(trained)
        for name, parameter in model.module.named_parameters():
            if name not in model.parameters_to_ignore:
                self._names.setdefault(parameter, f"{self._model_count}.{name}")
        self._model_count += 1
        if model.broadcast_buffers:  # DDP would send them between the machines before each forward
            model.broadcast_buffers = False
            self._sharing_buffers.append(weakref.ref(model))
        warn = outside_compiled_code(partial(self._warn_of_evaluation))
        self._hooks.enter_context(before_calls(model.module, warn))
        hook = RunHook(self._warn_if_diverged)
        self._hooks.enter_context(model.module.register_state_dict_pre_hook(hook))

    def _warn_of_evaluation(self, module: nn.Module, *_: object) -> None:
        if not (module.training or torch.is_grad_enabled()):
            self._warn_if_diverged()

    def _warn_if_diverged(self, *_: object) -> None:
        if self.workers_diverged and not self.is_showing_mean:
            self._warn(_ONE_WORKER)

    @property
    def has_stepped(self) -> bool:
        """Whether the workers have trained apart, so that their weights may differ."""
        return self.workers_diverged or bool(self._stepped_at)

    def check_all_steps_seen(self) -> None:
        """After a backward, raise if an optimizer steps parameters past the session."""
        if len(self._stepped_at) < len(self._names):
            named = self._names.items()
            self._edits.check_not_stepped(each for each in named if each[0] not in self._stepped_at)

    # Steps

    def report(self, step: PendingStep) -> Sequence[float]:
        if isinstance(step.optimizer, LBFGS):
            raise ConfigError(
                "LBFGS cannot be used with local_steps: each worker's line search would take "
                "another course. Choose another optimizer, or turn local_steps off."
            )
        self.before_wait()
        self._edits.values.look()
        has_edits = bool(self._edited(parameters_of(step.optimizer)))
        return _Row(self._steps, has_edits, step.share)

    def _edited(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return those with an edit that the outer momentum would carry on, and repeat."""
        edited = [p for p in self._edits.among(parameters) if p in self._stepped_at]
        plain = {self._outer.parameters[number] for number in self._plain} if edited else ()
        return [parameter for parameter in edited if parameter not in plain]

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        ours, workers = [_Row._make(row) for row in rows], self.workers
        counts = {int(row.steps) for row in ours}
        if len(counts) > 1:
            self._is_out_of_step = True
            raise AgreedRingError(
                f"The workers have taken {min(counts)} and {max(counts)} steps. Under local_steps "
                "each has its own loss and gradient norm, so a script must not decide by those "
                "whether to step. Load a checkpoint on all ranks, too."
            )
        self._has_edits = any(row.has_edits for row in ours)
        # Shares of one loss all have the same weight, whatever their samples.
        is_share = step.last.reduction == "shares"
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
                self._adopt_edits(self._edited(trained))
            if new := [p for p in dict.fromkeys(trained) if p not in self._stepped_at]:
                self._add_parameters(new)
        self.workers_diverged = True
        self._edits.note_edits(trained, self._steps)
        if self._plain and not self._steps % self._config.every:
            self._edits.note_edits(self._stepped_at, self._steps)
            self._forget_old_edits()
        self._stepped_at.update(dict.fromkeys(trained, self._steps))
        for samples in self._samples:
            samples[:] = map(sum, zip(samples, self._pending, strict=True))
        yield
        self._edits.values.after_write(self._stepped_at)
        self._edits.note_versions(trained)

    def _add_parameters(self, parameters: Sequence[Tensor]) -> None:
        self._make_equal(parameters)
        saved = [self._saved.pop(self._names[parameter], {}) for parameter in parameters]
        self._outer.add_parameters(parameters, saved)
        self.check_replicas()

    def _adopt_edits(self, edited: Sequence[Tensor]) -> None:
        """Start anew from the workers' mean, for the parameters that any rank has edited."""
        self._wait()
        parameters, mine = self._outer.parameters, set(edited)
        ranks = self.workers.world.all_gather_object(
            [number for number, parameter in enumerate(parameters) if parameter in mine]
        )
        if numbers := {number for theirs in ranks for number in theirs}:
            for _, fragment in self._in_flight:
                fragment.leave_out(numbers)
            self._make_equal([parameters[number] for number in sorted(numbers)])
            self._outer.reset_shared(numbers)
            since = self._steps - self._config.every
            self._plain |= {
                n for n in numbers if since < self._adopted_at.get(n, since) < self._steps
            }
            self._adopted_at.update(dict.fromkeys(numbers, self._steps))

    def _forget_old_edits(self) -> None:
        """Give the momentum back to the parameters whose edits have all been exchanged."""
        parameters, since = self._outer.parameters, self._steps - 2 * self._config.every
        mine = [
            n for n in sorted(self._plain) if self._edits.was_edited_since(parameters[n], since)
        ]
        self._plain = frozenset().union(*self.workers.world.all_gather_object(mine))

    def after_step(self, decisions: Sequence[StepDecision]) -> None:
        self.workers_diverged = True  # in their buffers, even after a skipped step
        if not any(decision.is_clean for decision in decisions):
            return
        config, outer, index = self._config, self._outer, self._steps % self._config.every
        since = self._steps - config.every  # a parameter that has been frozen must come to rest
        pieces = [
            piece
            for piece in outer.fragments[index]
            if self._stepped_at[outer.parameters[piece.number]] > since
        ]
        due = (fragment.buckets for step, fragment in self._in_flight if step <= self._steps)
        moved = itertools.chain(pieces, *itertools.chain(*due))
        touched = dict.fromkeys(outer.parameters[piece.number] for piece in moved)
        with _quietly():
            # An edit since the step must not reach the momentum. The next step adopts it.
            self._edits.values.look(touched)
            edited = set(self._edited([outer.parameters[piece.number] for piece in pieces]))
            weight = self._weight(self._samples[index])
            fragment = outer.send_fragment(
                pieces, weight, steps=True, withheld=edited, plain=self._plain
            )
            self._samples[index] = [0.0] * len(self.workers.ranks)
            self._in_flight.append((self._steps + config.delay, fragment))
            while self._in_flight and self._in_flight[0][0] <= self._steps:
                outer.apply_fragment(self._in_flight.popleft()[1])
            self._edits.values.after_write(touched)
            comm = self.workers.inner.comm
            if comm.size > 1:
                with comm.contact(0):
                    comm.broadcast_coalesced([each.data for _, each in self._buffers()])
        self._copies.mark_written()
        self._steps += 1

    def _weight(self, samples: Sequence[float]) -> float:
        """This worker's samples, over those of the average worker."""
        return samples[self.workers.own] * len(samples) / sum(samples) if any(samples) else 1.0

    def _wait(self) -> None:
        self._outer.wait([fragment for _, fragment in self._in_flight])

    def check_replicas(self) -> None:
        """Raise on all ranks if they differ in the shared weights or the momentum."""
        self._wait()
        sums = self.workers.world.all_gather_object(self._outer.checksum())
        if len(set(sums) - {None}) > 1:
            raise AgreedRingError(
                "The workers differ in the shared weights or the momentum of local_steps. They "
                "have loaded different checkpoints, or memory has failed. Resume all ranks from "
                "the checkpoint of rank 0."
            )

    # One model

    def synchronize(self, *, is_joint: bool = False, is_backward_due: bool = False) -> None:
        """Give all workers the mean of their weights, if all ranks come to this call.

        Args:
            is_joint: Whether all ranks are known to make the call.
            is_backward_due: Whether a forward has saved these weights, which must then stay.
        """
        if self._engine.is_closed or self._is_out_of_step or self.is_showing_mean:
            return
        self._edits.values.look()
        if not (self.workers_diverged or self._version != self._edits.version):
            return
        with _quietly():
            # Edits may be those of one rank, which then must not wait for the others.
            is_joint = is_joint and self.workers_diverged
            if not self._agree_to_average(is_joint=is_joint, is_backward_due=is_backward_due):
                return
            self._average()
        gap, self._synchronized_at = self._steps - self._synchronized_at, self._steps
        self.workers_diverged, self._version = False, self._edits.version
        if 4 * gap > self._config.every:
            self._frequent_syncs = 0
        elif gap:
            self._frequent_syncs += 1
        if self._frequent_syncs >= _FREQUENT_SYNCS:
            self._warn(_TOO_OFTEN, gap, self._config.every)

    def _agree_to_average(self, *, is_joint: bool, is_backward_due: bool) -> bool:
        """All ranks that come get the same answer.

        Joint callers meet too, since they may be at a barrier while the first rank is in a save.
        """
        while self._health.arrivals(Meeting.AVERAGE, is_joint=is_joint).have_all_come:
            edited = {self._names[p] for p in self._edited(self._outer.parameters)}
            found = self.workers.world.all_gather_object((is_joint, is_backward_due, edited))
            are_joint, are_due, edits = zip(*found, strict=True)
            if all(are_joint):
                return not any(are_due)
            # A rank that has edited weights by itself may have swapped a moving average in.
            if not any(are_due) and all(each == edited for each in edits):
                return True
            if not is_joint:
                break
        return False

    def _average(self) -> None:
        outer = self._outer
        self._adopt_edits(self._edited(outer.parameters))
        while self._in_flight:
            outer.apply_fragment(self._in_flight.popleft()[1])
        for pieces, samples in zip(outer.fragments, self._samples, strict=True):
            moved = [piece for piece in pieces if any(samples) and self._has_moved(piece.number)]
            if moved:
                outer.apply_mean(outer.send_fragment(moved, self._weight(samples), steps=False))
        self._make_rest_equal()
        self._edits.values.after_write(self._stepped_at)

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

    # A save by one rank

    @property
    def is_needed(self) -> bool:
        return self.workers_diverged and not (self._engine.is_closed or self._is_out_of_step)

    def before_wait(self) -> None:
        """A worker that saves alone may read the weights during the wait, edits included."""
        self._copies.mark_written()

    @contextlib.contextmanager
    def showing_mean(self) -> Iterator[None]:
        """After a `synchronize` that the other ranks have gone past, put the mean in the model.

        Afterwards the worker has its own weights again.
        """
        try:
            if self.is_needed and self.workers.outer and self._health.has_left(Meeting.AVERAGE):
                with _quietly():
                    self.is_showing_mean = self._write_mean()
            self._warn_if_diverged()
            yield
        finally:
            self.is_showing_mean = False
            self._own.restore()

    def _write_mean(self) -> bool:
        """Return False if a worker has edited its weights, perhaps to swap a moving average in."""
        self._wait()
        outer, workers = self._outer, self.workers
        leaders = [ranks[0] for ranks in workers.ranks if workers.world.rank not in ranks]
        shares: dict[int, dict[Piece, list[float]]] = defaultdict(dict)
        for pieces, samples in zip(outer.fragments, self._samples, strict=True):
            weights = samples if any(samples) else [1.0] * len(samples)
            for piece in pieces:
                shares[piece.number][piece] = [each / sum(weights) for each in weights]
        for number, parameter in enumerate(outer.parameters):
            held = self._health.fetch([self._steps, number], leaders)
            held.insert(workers.own, own := self.lend(self._steps, number))
            if number not in self._plain and any(each.is_edited for each in held):
                self._own.restore()
                return False
            self._own.replace(parameter, own, mean_of(held, shares[number], outer))
        return True

    def lend(self, *request: Any) -> Held:
        """Return what this worker holds of a parameter. See `_health.lending.Lender`."""
        steps, number = request
        if self._steps < steps:
            raise NotYetError
        parameter = self._outer.parameters[number]
        weight, master = self._own.of(parameter)
        with self._copies.reading():
            # This copy also waits for those of the pieces that were sent.
            recorded = on_host(self._edits.values.recorded(parameter))
        pending = (
            (piece, fragment.sent[piece])
            for _, fragment in self._in_flight
            for piece in itertools.chain(*fragment.buckets)
        )
        sent = {piece: values for piece, values in pending if piece.number == number}
        is_edited = recorded is not None and not checksums(weight).equal(recorded)
        return Held(weight, master, sent, is_edited)

    # Checkpoints and the end

    def state_dict(self) -> dict[str, Any]:
        with _quietly():
            with contextlib.suppress(RingError):  # a script may save what is left after a failure
                self._wait()
            is_one_model = self.is_showing_mean or not self.workers_diverged
            states = self._outer.state_dict(is_one_model=is_one_model)
        named = {self._names[parameter]: state for parameter, state in states.items()}
        return {"steps": self._steps, "parameters": self._saved | named}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._wait()
        self._reset_state(saved)

    def warn_if_too_few_steps(self, steps: float) -> None:
        _open.discard(self)
        if 0 < steps < _LEAST_EXCHANGES * self._config.every and not self.workers.world.rank:
            self._warn(_TOO_SHORT, int(steps), self._config.every, _LEAST_EXCHANGES)

    def close(self) -> None:
        """Remove the hooks."""
        self._hooks.close()
        self._edits.values.close()
        for model in (each() for each in self._sharing_buffers):
            if model is not None:
                model.broadcast_buffers = True

    def end_run(self) -> None:
        """Leave the script one model, as the run ends without an error."""
        self.synchronize()
        self._edits.values.close()
        if self in _open:
            self.warn_if_too_few_steps(self._steps)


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
        sync.warn_if_too_few_steps(sync._steps)
