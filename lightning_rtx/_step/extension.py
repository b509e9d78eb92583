"""`StepExtension`: how a feature joins the agreement on each step, and has state of its own."""

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.decision import Report, StepDecision


class PendingStep(NamedTuple):
    """An optimizer's step on which the ranks are about to decide."""

    optimizer: Optimizer
    last: MicroBatch
    """The step's last micro-batch."""
    share: float
    """How many times an even share of the step's samples this rank has."""
    is_alone: bool
    """Whether this rank decides by itself, so that its own report is the only one."""


class StepExtension:
    """A feature whose numbers travel in the message that the ranks share at each step anyway.

    All ranks have the same extensions, in the same order. The defaults do nothing.
    """

    needs_one_decision = False
    """Whether the first decision on a step must stand, even if the script then edits gradients."""

    def report(self, step: PendingStep) -> Sequence[float]:
        """Return this rank's numbers. All ranks must return equally many."""
        return ()

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        """Take each rank's numbers from `rows`, and return the decision, which may be changed."""
        return decision

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Return the context in which the optimizer steps. A skipped step does not enter it."""
        return contextlib.nullcontext()

    def after_step(self, decisions: Sequence[StepDecision]) -> None:
        """Act once all optimizers of a batch have stepped or skipped."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold. An empty state is left out."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. An empty state stands for one that has none."""
