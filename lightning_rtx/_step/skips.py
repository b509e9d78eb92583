"""Count skipped steps, tell the user, and give up when they do not end."""

import logging
from collections import Counter

from lightning_rtx._errors import DivergenceError
from lightning_rtx._step.agreement import Outcome, StepDecision

_log = logging.getLogger("lightning_rtx")


class Skips:
    def __init__(self) -> None:
        self.total = 0
        self.last = False
        self.at_min_scale: Counter[int] = Counter()
        """By optimizer, since its last step: the skips that no lower scale can cure."""
        self._seen: Counter[Outcome] = Counter()

    def count(self, optimizer: int, decision: StepDecision, *, curable: bool) -> None:
        self.last = not decision.is_clean
        if decision.is_clean:
            del self.at_min_scale[optimizer]
            return
        self.total += 1
        self.at_min_scale[optimizer] += not curable
        self._seen[decision.outcome] += 1

    def is_worth_a_warning(self, decision: StepDecision) -> bool:
        """The 1st, 2nd, 4th, 8th and so on of each kind."""
        return self._seen[decision.outcome].bit_count() == 1

    def report(
        self, optimizer: int, decision: StepDecision, culprit: str, limit: int, rank: int
    ) -> None:
        if self.at_min_scale[optimizer] >= limit:
            raise DivergenceError(
                f"{self.at_min_scale.pop(optimizer)} steps in a row were skipped, and no lower "
                f"loss scale can cure that (amp.max_consecutive_skips={limit}). In the last, "
                f"{_reason(decision, culprit)}. The weights are those of the last good step."
            )
        if rank == 0 and self.is_worth_a_warning(decision):
            _log.warning(
                "lightning-rtx skipped a step on all ranks: %s. Skipped so far: %d.",
                _reason(decision, culprit),
                self.total,
            )


def _reason(decision: StepDecision, culprit: str) -> str:
    found = decision.non_finite_ranks
    ranks = f"rank{'s' * (len(found) > 1)} {', '.join(map(str, found))}"
    if decision.outcome is Outcome.BAD_LOSS:
        return f"the loss was not finite on {ranks}"
    if decision.outcome is Outcome.EMPTY:
        return "every micro-batch was None or had num_items=0"
    return f"the gradient of {culprit} overflowed or was not finite"
