"""Follow a loop of the user's own. Neither Fabric nor Accelerate says when its batch is over."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._errors import ElasticityConfigError
from lightning_rtx._session.steps import Steps
from lightning_rtx._session.zeroing import ZeroingWatch
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.gradients import parameters_of


class OwnLoop(ZeroingWatch):
    """Knows the loop's place in the elastic data, and which optimizers a batch has yet to step.

    Args:
        end_batch: A weak reference to a method that takes the optimizer which has begun the next
            batch, if any. It is called once every optimizer has stepped.
        infer_batch_end: Whether a batch also ends when the script leaves its step out.
    """

    def __init__(
        self,
        steps: Steps,
        end_batch: Callable[[], Callable[[Optimizer | None], object] | None],
        *,
        infer_batch_end: bool,
    ) -> None:
        super().__init__(steps)
        self._end_batch, self._infer_batch_end = end_batch, infer_batch_end
        self.seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """One that has all the parameters of an earlier one is taken to replace it."""
        mine = set(parameters_of(optimizer))
        for earlier in list(self._expected):
            if mine.issuperset(parameters_of(earlier)):
                self._expected.remove(earlier)
        self._expected.add(optimizer)
        self.seen.add(optimizer)

    def micro_batch(self, **known: Any) -> MicroBatch:
        """Add its place in the elastic data to what the front end knows of the batch in hand."""
        data = self._steps.data
        if data and (not data.has_loader or (data.cursor and data.cursor.index is None)):
            raise ElasticityConfigError(
                "With elasticity, a backward must be on a batch of the training loader, so that "
                "the global batch is held. Prepare that loader before any other, and iterate over "
                "what you get back."
            )
        if data and data.cursor:
            cursor = data.cursor
            samples = data.samples_in(cursor.index or 0)
            known |= {"index": cursor.index, "samples": samples, "closes_step": cursor.closes_step}
            cursor.uses += 1
        return MicroBatch(**known)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        """A batch is over once the last batch's optimizers have all stepped, or one steps again."""
        steps, data = self._steps, self._steps.data
        cursor = data.cursor if data and data.cursor and data.cursor.index is not None else None
        if data and cursor and not cursor.closes_step:
            raise ElasticityConfigError(
                f"The optimizer was stepped in the middle of a step. The run needs {data.plan}."
            )
        if optimizer in self._stepped:
            self._expected = self._stepped.copy()
            self._close_batch(keeps=optimizer)
        if closure is None:
            self.agree(optimizer)
        result = steps.step(optimizer, closure, partial(optimizer.step, **kwargs))
        if data and (cursor or not self._stepped):  # a stream counts a batch once
            data.end_step()
        # One that nobody had named belongs to the batch that was taken to be over.
        is_new = optimizer not in self.seen
        for known in (self.seen, self._expected, self._stepped):
            known.add(optimizer)
        if is_new or all(map(steps.solo.is_aside, self._expected - self._stepped)):
            self._close_batch()
        return result

    def _discard(self, zeroed: set[Tensor], *, is_all: bool, is_seen: bool = False) -> None:
        super()._discard(zeroed, is_all=is_all, is_seen=is_seen)
        if self._infer_batch_end and self._steps.decisions and not self._stepped:
            self._close_batch()

    def _close_batch(self, keeps: Optimizer | None = None) -> None:
        self._stepped.clear()
        if end_batch := self._end_batch():
            end_batch(keeps)
