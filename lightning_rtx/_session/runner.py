"""Run a front end's forward and backward for it, and again if a rank runs out of memory.

Only the step's last backward exchanges gradients. A rank that fails before that batch starts the
step again by itself. One that fails in it sends the buckets that the others wait for, whatever they
hold. The ranks then vote, and all start the step again.
"""

import contextlib
import copy
import gc
import logging
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_rtx._comm import activity, wait_for_cards
from lightning_rtx._compat import autograd
from lightning_rtx._data import merging, splitting
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._data.sampler import UnevenSampler
from lightning_rtx._data.size_limit import SizeLimit
from lightning_rtx._errors import AgreedError, ElasticityConfigError, RingError
from lightning_rtx._session.backward import RetryStep
from lightning_rtx._session.own_collectives import (
    GATHERING,
    OwnCollectives,
    RefusedCollectiveError,
    oom_refusal,
)
from lightning_rtx._session.reducer import Reducer
from lightning_rtx._session.steps import Steps
from lightning_rtx._step.accumulation import BackwardRecord
from lightning_rtx._step.counts import Counts, Part
from lightning_rtx._step.graph import in_backward

_REMEDIES = "To need less memory, turn on recompute, sharding or offload in the config."
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_log = logging.getLogger("lightning_rtx")


@dataclass(frozen=True)
class Batch:
    """What the loader has given for one micro-batch, and how the front end trains on it."""

    content: Any
    index: int | None
    train: Callable[[Any], Any]
    """Runs forward and backward on the content or a part of it. Its result holds no graph."""
    place: Callable[[Any], Any]
    """Does to a batch from the loader what the front end has done to the content."""


class Result(NamedTuple):
    """What `Batch.train` has given for one part."""

    value: Any
    part: Part
    weight: float


class _Failure(NamedTuple):
    error: BaseException
    obstacle: str | None
    """Why smaller micro-batches cannot help, if they cannot."""


class _Vote(NamedTuple):
    has_failed: float
    gives_up: float
    """Whether this rank cannot run the step again."""
    needs_reset: float


class OutOfMemoryError(torch.OutOfMemoryError, AgreedError):
    """The ranks have agreed that no smaller micro-batch can help."""


class Runner:
    """Keeps a step's batches until it is over, and this rank's limit on their size."""

    def __init__(self, steps: Steps) -> None:
        self.part: Part | None = None
        """While it calls a front end, what it knows better of the micro-batch."""
        self.recoveries = 0
        """How often this rank has run a step again."""
        self._steps = steps
        self._limit = SizeLimit()
        self._earlier: list[Sequence[Batch]] = []
        self._records: set[BackwardRecord] = set()
        """Those of the `_earlier` batches."""
        self._failed_size = self._smallest_said = self._largest = 0
        self._obstacle: str | None = None
        self._collectives: int | None = None
        self._has_run = False
        self.own_collectives: OwnCollectives | None = None
        data = steps.data
        if (
            data
            and (data.config.shares or data.config.recover_oom)
            and steps.models.world.size != 1
        ):
            self.own_collectives = OwnCollectives(data)

    @property
    def _data(self) -> ElasticData:
        assert self._steps.data is not None
        return self._steps.data

    def run(
        self,
        batches: Sequence[Batch],
        *,
        closes_step: bool,
        begin: Callable[[], None] = lambda: None,
    ) -> list[Result]:
        """Train on micro-batches that the front end counts as one batch.

        `begin` is called before each try of them, so that it can forget what a failed one has left.
        """
        if not self._has_run:
            self._check_first_use()
        if not self._data.config.recover_oom:
            begin()
            return self._train(batches, closes_step)
        for reducer in self._reducers:
            reducer.register_hooks()
        can_repeat = self._can_repeat_step(batches)
        earlier: list[list[Batch]] = []
        # The user's code may edit a batch in place, so each further try gets a copy of a copy.
        kept = _copies(batches)
        while True:
            results, failure, votes = self._try(earlier, batches, closes_step, can_repeat, begin)
            if not any(vote.has_failed for vote in votes):
                break
            if any(vote.gives_up for vote in votes):
                self._give_up(failure, is_agreed=closes_step)
            self._take_back(is_reset=any(vote.needs_reset for vote in votes))
            earlier, batches = list(map(_copies, self._earlier)), _copies(kept)
        self._earlier.append(kept)
        self._records = set(self._steps.grads.accumulation.records) if can_repeat else set()
        self._say_what_changed()
        if closes_step:
            self._limit.count_good_step()
        return results

    def forget_finished_step(self) -> None:
        if not self._steps.grads.accumulation.records:
            self._earlier = []

    def _can_repeat_step(self, batches: Sequence[Batch]) -> bool:
        """Return whether running the earlier batches again would restore all that `.grad` holds."""
        accumulation, sampler = self._steps.grads.accumulation, self._data.sampler
        accumulation.drop_used()
        indices = [group[0].index or 0 for group in (*self._earlier[-1:], batches)]
        if not accumulation.records or (sampler and len(set(map(sampler.step_of, indices))) > 1):
            self._earlier, self._records = [], set()
        is_ours = set(accumulation.records) == self._records
        return is_ours and not any(record.stepped_by for record in self._records)

    def _try(
        self,
        earlier: Sequence[Sequence[Batch]],
        batches: Sequence[Batch],
        closes_step: bool,
        can_repeat: bool,
        begin: Callable[[], None],
    ) -> tuple[list[Result], _Failure | None, list[_Vote]]:
        passes, reducers = self._steps.passes, self._reducers
        results: list[Result] = []
        failure: _Failure | None = None
        votes: list[_Vote] = []
        is_stuck = False

        def vote() -> bool:
            """Return false if any rank has run out of memory, so that the step must be retried."""
            gives_up = not can_repeat or bool(failure and failure.obstacle)
            mine = _Vote(bool(failure), gives_up, is_stuck)
            votes[:] = map(_Vote._make, passes.all_gather(mine)) if closes_step else [mine]
            if any(each.needs_reset for each in votes):
                raise RetryStep  # before the reducer's own callback, which another rank has lost
            return not any(each.has_failed for each in votes)

        try:
            try:
                for group in earlier:
                    self._train(group, closes_step=False)
                begin()
                # With several models, a rank that fails could not tell the order of their buckets.
                results = self._train(batches, closes_step, vote, overlaps=len(reducers) < 2)
            except torch.OutOfMemoryError as error:
                # After a vote the others have gone on. The ring's buffers do not depend on a batch.
                if votes or isinstance(error, RingError):
                    raise
                traceback.clear_frames(error.__traceback__)  # which hold the activations
                failure = _Failure(error, self._obstacle)
            except RefusedCollectiveError as error:
                failure = _Failure(error, GATHERING)
            if failure:
                self._free_activations()
                is_stuck = any(reducer.is_stuck(passes.reached) for reducer in reducers)
            if not votes and closes_step and reducers:
                self._exchange_rest(vote)
            elif not votes:
                vote()
        except RetryStep:
            pass
        return results, failure, votes

    @property
    def _reducers(self) -> list[Reducer]:
        return [each for each in self._steps.models.ddp_sync.reducers if each.is_alive]

    def _exchange_rest(self, vote: Callable[[], bool]) -> None:
        """Take part in what is left of a backward in which the ranks exchange gradients."""
        passes, models = self._steps.passes, self._steps.models
        if not models.store.has_full_fp32_gradients:
            passes.share_normaliser(Counts(), models.world.device)
        is_good: list[bool] = []

        def send(reducer: Reducer, is_last: bool) -> None:
            if models.ring is not None and not models.sync.unfinished():
                models.ring.before_backward()
            if is_last:
                autograd.at_end_of_backward(lambda: is_good.append(vote()))
            reducer.send_rest(passes.reached)

        reducers = self._reducers
        for reducer in reducers:
            reducer.expect_backward()
            in_backward(partial(send, reducer, reducer is reducers[-1]))
        if all(is_good):
            passes.note_exchange()

    def _free_activations(self) -> None:
        self._collectives = None
        wait_for_cards()  # autograd has not joined the streams of a backward that has failed
        gc.collect()
        torch.cuda.empty_cache()
        if self._failed_size > 1:
            self._largest = max(self._largest, self._failed_size)
            self._limit.fail(self._failed_size)

    def _train(
        self,
        batches: Sequence[Batch],
        closes_step: bool,
        vote: Callable[[], bool] | None = None,
        *,
        overlaps: bool = True,
    ) -> list[Result]:
        steps, results = self._steps, []
        steps.models.ddp_sync.share_buffers()
        for batch in batches:
            samples = self._data.samples_in(batch.index or 0)
            size = splitting.samples_of(batch.content) or 1 if samples is None else samples
            self._failed_size, self._obstacle = size, None if size > 1 else _ONE_SAMPLE
            parts = self._parts(batch, size)
            obstacle = self._obstacle
            for span, content in parts:
                is_last = closes_step and batch is batches[-1] and span.stop == size
                fraction = (len(span) / size if size else 1) / len(batches)
                known = None if samples is None else len(span)
                part = Part(batch.index, span.start, known, fraction, is_last, len(span), vote)
                self._failed_size = len(span)
                self._obstacle = obstacle if len(span) > 1 else _ONE_SAMPLE
                value = self._train_part(batch, content, part, syncs=is_last and overlaps)
                results.append(Result(value, part, steps.passes.last.counts.weight))
        return results

    def _train_part(self, batch: Batch, content: Any, part: Part, *, syncs: bool) -> Any:
        for reducer in self._reducers:
            reducer.begin_pass(syncs=syncs)
        self.part = part
        if self.own_collectives:
            self.own_collectives.is_in_part = True
        try:
            with contextlib.nullcontext() if syncs else self._steps.models.sync.no_sync():
                return batch.train(content)
        finally:
            self.part = None
            if self.own_collectives:
                self.own_collectives.is_in_part = False

    def _parts(self, batch: Batch, size: int) -> list[tuple[range, Any]]:
        data, spans = self._data, self._limit.split(size)
        if len(spans) == 1:
            return [(spans[0], batch.content)]
        try:
            return [
                (span, splitting.cut(batch.content, size, span, is_stacked=data.is_stacked))
                for span in spans
            ]
        except splitting.CannotSplitError:
            read = data.read_again(batch.index or 0, spans)
            if read is not None:
                return list(zip(spans, map(batch.place, read), strict=True))
        self._obstacle = _NOT_SPLIT
        return [(range(size), batch.content)]

    def _take_back(self, *, is_reset: bool) -> None:
        steps = self._steps
        steps.models.ddp_sync.forget_forwards()
        if is_reset:
            steps.models.world.comm().barrier()  # behind DDP's own transfers, still in flight
            wait_for_cards()  # gloo copies their results back on streams of its own
            for reducer in self._reducers:
                reducer.reset_buckets()
        for optimizer in steps.grads.optimizers:
            steps.abort_step(optimizer)
        steps.grads.forget_passes()
        steps.models.stopwatch.reset()
        self.recoveries += 1

    def _give_up(self, failure: _Failure | None, *, is_agreed: bool) -> None:
        comm = self._steps.models.comm
        mine = failure and (
            f"Rank {comm.members[comm.rank]} has run out of memory"
            f"{failure.obstacle or _NOT_REPEATED} {_REMEDIES} torch said: {failure.error}"
        )
        obstacle, text = failure and failure.obstacle, mine or ""
        is_refused = obstacle == GATHERING
        if is_agreed:
            is_refused, _, text = max(comm.all_gather_object((is_refused, bool(obstacle), text)))
        if is_refused:
            raise oom_refusal(GATHERING)
        if is_agreed:
            raise OutOfMemoryError(text) from (failure and failure.error)
        error = torch.OutOfMemoryError(mine)
        self._steps.models.close(error)  # which tells the other ranks
        raise error from (failure and failure.error)

    def _say_what_changed(self) -> None:
        samples, comm = self._limit.samples, self._steps.models.comm
        if samples and (not self._smallest_said or samples < self._smallest_said):
            self._smallest_said = samples
            _log.warning(
                "lightning-rtx: rank %d ran out of memory on a micro-batch of %d samples, and the "
                "step was run again. That rank now takes at most %d at a time, and tries more "
                "after %d steps. The global batch is unchanged.",
                *(comm.members[comm.rank], self._largest, samples, self._limit.patience),
            )

    def _check_first_use(self) -> None:
        self._has_run, steps = True, self._steps
        layers = {type(layer) for model in steps.models for layer in model.modules()}
        if self._data.config.recover_oom:
            if nn.SyncBatchNorm in layers and steps.models.comm.size > 1:
                raise oom_refusal("SyncBatchNorm")
            if any(issubclass(kind, _BATCH_NORMS) for kind in layers):
                warnings.warn(_BATCH_NORM, stacklevel=1)
        steps.models.ddp_sync.share_buffers()
        self._collectives = activity.on_default_group()

    def _end_first_forward(self) -> None:
        self._collectives = None
        if self.own_collectives:
            self.own_collectives.end_forward()

    def skip_first_forward_check(self) -> None:
        """The tuner runs inside the first forward, and its collectives are not the model's."""
        self._end_first_forward()

    def check_first_forward(self) -> None:
        """After the run's first forward, see whether it has waited for the other ranks."""
        before = self._collectives
        self._end_first_forward()
        if before in (None, activity.on_default_group()) or self._steps.models.comm.size == 1:
            return
        if self._data.config.recover_oom:
            raise oom_refusal(GATHERING)
        sampler = self._data.sampler
        if isinstance(sampler, UnevenSampler):
            if len(set(sampler.initial.micro_batches)) > 1:
                raise ElasticityConfigError(_UNEQUAL_COUNTS.format(sampler.initial.micro_batches))
            sampler.limits = replace(sampler.limits, may_differ=False)


def merged(results: Sequence[Result]) -> Any:
    """What the front end would have got from the whole batch."""
    values, parts, weights = zip(*results, strict=True)
    return merging.merge(values, weights, [part.size for part in parts])


def _copies(batches: Sequence[Batch]) -> list[Batch]:
    return [replace(batch, content=copy.deepcopy(batch.content)) for batch in batches]


_ONE_SAMPLE = " on a micro-batch of one sample, which cannot be made smaller."
_NOT_SPLIT = (
    ", and its batch can neither be cut along the first dimension of each tensor, nor be read "
    "again in parts. Lower the loader's batch size."
)
_NOT_REPEATED = (
    ", and the step cannot be run again: the gradients also hold a backward pass that "
    "retry_on_oom did not run, or one that another optimizer has stepped on."
)
_BATCH_NORM = (
    "The model has BatchNorm, whose statistics depend on the size of a micro-batch. If "
    "elasticity.recover_oom makes that smaller, the gradients and the running statistics change."
)
_UNEQUAL_COUNTS = (
    "With these shares the ranks run {} micro-batches in a step, but the forward or the loss "
    "gathers from all ranks, so each must run as many. Give the ranks with large shares a larger "
    "batch size in their loaders."
)
