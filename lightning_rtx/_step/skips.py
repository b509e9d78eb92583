"""Count skipped steps, tell the user, and give up when they do not end."""

import logging
from collections import Counter

from lightning_rtx._errors import DivergenceError
from lightning_rtx._step.agreement import Outcome, Verdict

_log = logging.getLogger("lightning_rtx")


class Skips:
    def __init__(self) -> None:
        self.total = 0
        self.last = False
        self.incurable: Counter[int] = Counter()
        """By optimizer, since its last step: the skips that no lower scale can cure."""
        self._seen: Counter[Outcome] = Counter()

    def count(self, optimizer: int, verdict: Verdict, *, curable: bool) -> None:
        self.last = not verdict.is_clean
        if verdict.is_clean:
            del self.incurable[optimizer]
            return
        self.total += 1
        self.incurable[optimizer] += not curable
        self._seen[verdict.outcome] += 1

    def is_worth_a_warning(self, verdict: Verdict) -> bool:
        """The 1st, 2nd, 4th, 8th and so on of each kind."""
        return self._seen[verdict.outcome].bit_count() == 1

    def report(self, optimizer: int, verdict: Verdict, culprit: str, limit: int, rank: int) -> None:
        if self.incurable[optimizer] >= limit:
            raise DivergenceError(
                f"{self.incurable.pop(optimizer)} steps in a row were skipped, and no lower loss "
                f"scale can cure that (amp.max_consecutive_skips={limit}). In the last, "
                f"{_reason(verdict, culprit)}. The weights are those of the last good step."
            )
        if rank == 0 and self.is_worth_a_warning(verdict):
            _log.warning(
                "lightning-rtx skipped a step on all ranks: %s. Skipped so far: %d.",
                _reason(verdict, culprit),
                self.total,
            )


def _reason(verdict: Verdict, culprit: str) -> str:
    ranks = f"rank{'s' * (len(verdict.culprits) > 1)} {', '.join(map(str, verdict.culprits))}"
    if verdict.outcome is Outcome.BAD_LOSS:
        return f"the loss was not finite on {ranks}"
    if verdict.outcome is Outcome.WEIGHTLESS:
        return "every micro-batch was None or had num_items=0"
    return f"the gradient of {culprit} overflowed or was not finite"
