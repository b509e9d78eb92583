"""Check that the ranks still hold the same step, optimizer state and weights.

They may have resumed from different checkpoints, and GeForce memory has no error correction.
"""

import hashlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm import as_real
from lightning_rtx._compat.autograd import is_dense, local_shard
from lightning_rtx._errors import AgreedRingError
from lightning_rtx._session.backward import BackwardPasses
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.models import Models
from lightning_rtx._session.solo import Solo
from lightning_rtx._step.decision import Report, StepDecision
from lightning_rtx._step.extension import PendingStep, StepExtension
from lightning_rtx._step.gradients import checksum, parameters_of
from lightning_rtx._step.optimizers import is_from_torch

EVERY_STEPS, _EVERY_SECONDS = 100, 600.0
_Key = tuple[str, bool]
"""A name, and whether only some ranks hold the same value: those of one shard, or of one worker."""
_Values = dict[_Key, Any]
_FROZEN, _TRAINED, _MASTER = "the frozen weights", "the weights", "the fp32 master"


class _Wishes(NamedTuple):
    """What a rank adds to the agreement. The ranks may differ in each."""

    is_due: float
    has_loaded: float
    """The run has just started or resumed, so replicas that differ are an error."""
    has_stepped_apart: float
    """The rank has taken a step on gradients of its own, so the replicas are meant to differ."""


class ReplicaCheck(StepExtension):
    """Compares checksums at a run's first step, after a load, and then now and then."""

    def __init__(
        self, passes: BackwardPasses, solo: Solo, traits: LoopTraits, *, has_loaded: bool
    ) -> None:
        self._passes, self._solo, self._traits = passes, solo, traits
        self._has_loaded = has_loaded
        self._steps_left, self._deadline, self._has_warned = 0, 0.0, False
        self._last: _Values = {}
        """This rank's checksums at the last check."""
        self._written: set[_Key] = set()
        """The frozen weights that the script writes by itself, such as a codebook or an average."""

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._has_loaded, self._steps_left = True, 0
        self._passes.state.has_stepped_apart = False

    def report(self, step: PendingStep) -> _Wishes:
        is_apart = self._passes.state.has_stepped_apart
        if step.is_alone:
            return _Wishes(False, False, is_apart)
        has_loaded, self._has_loaded = self._has_loaded, False
        self._steps_left -= 1
        is_time = self._steps_left < 0 or time.monotonic() > self._deadline
        return _Wishes(has_loaded or (is_time and not self._has_warned), has_loaded, is_apart)

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        state, wishes = self._passes.state, _Wishes._make(map(any, zip(*rows, strict=True)))
        if wishes.is_due and len(rows) > 1 and not wishes.has_stepped_apart:
            self.compare(has_loaded=bool(wishes.has_loaded))
        state.has_stepped_apart = bool(
            wishes.has_stepped_apart or step.is_alone or decision.ranks_differ
        )
        return decision

    def _counters(self) -> dict[str, Any]:
        data, steps = self._passes.data, self._passes.state.steps
        counters = {**self._traits.counters(), "the number of steps": steps}
        if data and data.sampler is not None:
            counters["the epoch and the step in the data"] = data.position
        return counters

    def compare(self, *, has_loaded: bool) -> None:
        """Warn once if the ranks differ. All call this together.

        If a rank `has_loaded`, all raise where they differ in a counter or the trained weights.
        """
        models, facts = self._passes.models, self._counters()
        optimizers = [o for o in self._passes.grads.optimizers if not self._solo.is_aside(o)]
        self._steps_left, self._deadline = EVERY_STEPS - 1, time.monotonic() + _EVERY_SECONDS
        models.store.wait()
        try:
            if models.local_steps is not None:
                models.local_steps.check_replicas()
        except AgreedRingError as error:
            if has_loaded:
                raise
            self._warn(str(error))
        comm = models.comm
        values: _Values = {(name, False): value for name, value in facts.items() if has_loaded}
        values |= _replicated(models, optimizers)
        values = {key: value for key, value in values.items() if key not in self._written}
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        mine = values | dict(zip(tensors, _numbers(map(checksum, tensors.values())), strict=True))
        degree = models.layout.degree if models.layout.stage else 1
        groups = models.sync.all_averaging_groups(comm)
        firsts = [group.start + i % degree for group in groups for i in group]
        parts = ([item for item in mine.items() if item[0][1] == s] for s in (False, True))
        digest = b"".join(hashlib.sha256(repr(part).encode()).digest() for part in parts)
        found, last, self._last = comm.gather(digest, models.world.device), self._last, mine
        if all(d[:32] == found[0][:32] and d == found[firsts[i]] for i, d in enumerate(found)):
            return
        kept = {key for key, value in mine.items() if last.get(key) == value}
        rows = comm.all_gather_object(_Row(mine, kept))
        differences = dict(_differences(rows, firsts))
        # A fault in memory changes one frozen tensor, on some ranks. A script changes more.
        frozen = [key for key in differences if key[0].startswith(_FROZEN)]
        if len(frozen) > 1 or not any(row.kept.issuperset(frozen) for row in rows):
            self._written.update(frozen)
        said = {
            key[0]: f"Ranks {comm.members[a]} and {comm.members[b]} differ in {key[0]}"
            + ("" if key in tensors else f": {rows[a].sums.get(key)} and {rows[b].sums.get(key)}")
            for key, (a, b) in differences.items()
            if key not in self._written
        }
        for name, text in said.items():
            if has_loaded and (name in facts or name.startswith((_TRAINED, _MASTER))):
                raise AgreedRingError(
                    f"{text}. They have loaded different checkpoints, or the script has treated "
                    "them differently. Resume all ranks from one checkpoint."
                )
        for text in said.values():
            self._warn(
                f"{text}. The script or its optimizer treats them differently, unlike cards round "
                "differently, or a card's memory has failed. The run goes on, as under DDP."
            )

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(text, stacklevel=1)


class _Row(NamedTuple):
    """What a rank tells the others when their checksums differ."""

    sums: _Values
    kept: set[_Key]
    """What has not changed since the last check."""


def _differences(
    rows: Sequence[_Row], firsts: Sequence[int]
) -> Iterator[tuple[_Key, tuple[int, int]]]:
    for key in dict.fromkeys(key for row in rows for key in row.sums):
        for rank, row in enumerate(rows):
            first = firsts[rank] if key[1] else 0
            if repr(row.sums.get(key)) != repr(rows[first].sums.get(key)):
                yield key, (first, rank)


def _replicated(models: Models, optimizers: Sequence[Optimizer]) -> _Values:
    is_split = bool(models.layout.stage or models.local_steps)
    names = dict(_named_parameters(models))
    values: _Values = {}
    for number, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(parameters_of(optimizer)):
            if not models.has_been_used:  # otherwise, the others are each rank's own
                names.setdefault(parameter, f"{index} of optimizer {number}")
        for index, group in enumerate(optimizer.param_groups):
            if isinstance(group.get("lr"), float | Tensor):
                name = f"the learning rate of group {index} of optimizer {number}"
                values[name, False] = float(group["lr"])
        # Another optimizer may deal its state out over the ranks, as distributed Muon does.
        if not is_from_torch(optimizer):
            continue
        for parameter in filter(names.__contains__, parameters_of(optimizer)):
            state = optimizer.state.get(parameter)
            if not isinstance(state, dict):
                continue
            for kind in sorted(state, key=str):
                name = f"optimizer {number}'s '{kind}' for parameter {names[parameter]}"
                values[name, is_split] = state[kind]
    # Lightning freezes trained parameters too, while another optimizer has its turn.
    stepped = {parameter for optimizer in optimizers for parameter in optimizer.state}
    workers_differ = models.local_steps is not None and models.local_steps.has_stepped
    for parameter, name in names.items():
        is_own = local_shard(parameter) is not parameter or workers_differ
        is_frozen = not parameter.requires_grad and parameter not in stepped
        values[f"{_FROZEN if is_frozen else _TRAINED} of parameter {name}", is_own] = parameter
        if not is_frozen:
            values[f"{_MASTER} of {name}", is_split] = models.store.masters.values.get(parameter)
    plain = {key: _plain(value) for key, value in values.items()}
    return {key: value for key, value in plain.items() if value is not None}


def _named_parameters(models: Models) -> Iterator[tuple[Tensor, str]]:
    """Those that DDP keeps the same on all ranks."""
    for number, model in enumerate(models):
        if any(parameter.requires_grad for parameter in model.parameters()):
            # With `max_norm`, a rank's forward rescales the rows that its own batch uses.
            rescaled = {
                id(each.weight)
                for each in model.modules()
                if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm
            }
            for name, parameter in model.named_parameters():
                if id(parameter) not in rescaled and id(parameter) not in models.local_parameters:
                    yield parameter, f"'{name}' of model {number}" if number else f"'{name}'"


def _plain(value: object) -> Tensor | float | None:
    """A number, or a dense tensor without a subclass. Other values are not compared."""
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float) else None
    if nn.parameter.is_lazy(value):
        return None
    value = local_shard(value)
    if not is_dense(value):
        return None
    with torch.no_grad():
        return as_real(Tensor.as_subclass(value, Tensor).detach())


def _numbers(scalars: Iterator[Tensor]) -> list[Any]:
    found = list(scalars)  # all are queued before the host waits for the first
    return [each.item() for each in found]
