"""Whether to step. Every rank decides from the same reports, so all decide alike."""

import functools
import logging
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntFlag
from typing import NamedTuple

from lightning_rtx._errors import AgreedRingError, DivergenceError, plural
from lightning_rtx._step.counts import Counts, MicroBatch

_FP32_MAX = (2 - 2.0**-23) * 2.0**127
_CHECKSUM_TOLERANCE = 1e-3  # unlike cards may sum the same values in another order
_log = logging.getLogger("lightning_rtx")


class Outcome(Enum):
    """A step is taken only if it is clean."""

    CLEAN = "clean"
    OVERFLOW = "overflow"
    BAD_LOSS = "bad loss"
    EMPTY = "empty"


class Request(IntFlag):
    """What one rank may ask of all, in the agreement on a step."""

    STOP = 1
    REQUEUE = 2
    LOOK_AGAIN = 4
    """The user's code gets the gradients after this agreement, and may change them."""
    HAS_STEP_HOOKS = 8
    """The same, for hooks that run inside the optimizer's `step`."""
    OVERFLOW = 16
    """The gradients of an optimizer that the rank steps by itself have overflowed."""


class Report(NamedTuple):
    """What one rank tells the others before a step. The first four are measured on its card."""

    loss: float
    """The sum of its losses, each times its weight."""
    squares: float
    """The sum of squares of `.grad`."""
    worst: float
    """The index of the largest gradient, or of the first that is not finite."""
    checksum: float
    """The sum of the logarithms of the gradients' norms, in which a small parameter shows too."""
    multiplier: float
    """What turns `.grad` into the weighted sum of the passes' gradients."""
    overflowed: float
    requests: float
    scale: float
    normaliser: float
    counts: Counts

    @classmethod
    def from_row(cls, row: Sequence[float]) -> "Report":
        split = len(cls._fields) - 1
        return cls._make([*row[:split], Counts._make(row[split:])])


@dataclass(frozen=True)
class StepDecision:
    """What all ranks have concluded about one optimizer's gradients."""

    outcome: Outcome
    total: Counts
    factor: float
    """What turns the weighted sum of the passes' gradients into the true gradient."""
    norm: float
    """The norm of the true gradient."""
    loss: float
    """The loss of which that is the gradient."""
    non_finite_ranks: tuple[int, ...]
    """The ranks whose loss, or else whose gradient, is not finite."""
    worst: int
    requests: Request
    ranks_differ: bool
    """Ranks that should hold the same gradients do not."""

    @property
    def is_clean(self) -> bool:
        return self.outcome is Outcome.CLEAN


def decide(
    reports: Sequence[Report],
    ranks: Sequence[int],
    last: MicroBatch,
    shards: int = 1,
    groups: Sequence[range] = (),
    own: int = 0,
) -> StepDecision:
    """`last` is the step's last micro-batch. Each run of `shards` ranks holds one gradient.

    If gradients are averaged only within `groups`, the outcome is still the same for all. The
    factor, the norm and the loss are those of the group of the report `own`.
    """
    _check_one_scale(reports, ranks)
    total, size = Counts.total(report.counts for report in reports), len(reports)
    # Gradients from a backward that was not entered count as those of a usual micro-batch.
    unweighted = 1 / (reports[0].normaliser * last.accumulation)
    factors, peers = list[float](), list[range]()
    for group in groups or [range(size)]:
        counts = Counts.total(reports[i].counts for i in group)
        factors += [last.factor(counts, len(group)) if counts.weight else unweighted] * len(group)
        peers += [group] * len(group)
    factor, mine = factors[own], peers[own]
    squares = [r.squares * (r.multiplier * factors[i]) ** 2 for i, r in enumerate(reports)]
    copies = [sum(squares[i : i + shards]) for i in range(0, size, shards)]
    bad_losses = [i for i, r in enumerate(reports) if not math.isfinite(r.loss)]
    overflows = [
        i for i, r in enumerate(reports) if r.overflowed or not squares[i] <= _FP32_MAX
    ] or [i for i in range(size) if not copies[i // shards] <= _FP32_MAX]
    outcome = Outcome.CLEAN
    if total.passes and not total.weight:
        outcome = Outcome.EMPTY
    elif overflows:  # a loss that is not finite only names the cause, since it may have no gradient
        outcome = Outcome.BAD_LOSS if bad_losses else Outcome.OVERFLOW
    gaps = (
        abs(r.checksum - reports[peers[i].start + i % shards].checksum)
        for i, r in enumerate(reports)
    )
    return StepDecision(
        outcome,
        total,
        factor,
        norm=math.sqrt(max(copies[i // shards] for i in mine)),
        loss=sum(reports[i].loss for i in mine) * factor / len(mine),
        non_finite_ranks=tuple(ranks[i] for i in bad_losses or overflows),
        worst=int(reports[overflows[0] if overflows else 0].worst),
        requests=Request(functools.reduce(operator.or_, (int(r.requests) for r in reports))),
        ranks_differ=outcome is Outcome.CLEAN and max(gaps) > _CHECKSUM_TOLERANCE,
    )


def decide_again(
    decision: StepDecision, rows: Sequence[Sequence[float]], ranks: Sequence[int]
) -> StepDecision:
    """Decide by the gradients as the user's code has left them.

    Each row holds a rank's sum of squares, and the index of its largest gradient.
    """
    decision = replace(decision, requests=decision.requests & ~Request.LOOK_AGAIN)
    if decision.outcome is Outcome.EMPTY:
        return decision
    if not (bad := [i for i, (squares, _) in enumerate(rows) if not squares <= _FP32_MAX]):
        return replace(decision, outcome=Outcome.CLEAN)
    if not decision.is_clean:
        return decision
    culprits, worst = tuple(ranks[i] for i in bad), int(rows[bad[0]][1])
    return replace(decision, outcome=Outcome.OVERFLOW, non_finite_ranks=culprits, worst=worst)


def _check_one_scale(reports: Sequence[Report], ranks: Sequence[int]) -> None:
    first = reports[0]
    for rank, report in zip(ranks, reports, strict=True):
        if (report.scale, report.normaliser) != (first.scale, first.normaliser):
            raise AgreedRingError(
                f"The ranks disagree on the loss scale: {first.scale:g} at weight "
                f"{first.normaliser:g} on rank {ranks[0]}, {report.scale:g} at weight "
                f"{report.normaliser:g} on rank {rank}. Give the scaler the same settings on all, "
                "and call set_scale and load_state_dict on all."
            )


@dataclass
class Skips:
    """Counts skipped steps, tells the user of them, and gives up when they do not end."""

    total: int = 0
    last: bool = False
    at_min_scale: Counter[int] = field(default_factory=Counter)
    """By optimizer, since its last step: the skips that no lower scale can cure."""
    _seen: Counter[Outcome] = field(default_factory=Counter)

    def count_step(self, optimizer: int) -> None:
        self.last = False
        del self.at_min_scale[optimizer]

    def count_skip(
        self, optimizer: int, decision: StepDecision, *, can_shrink: bool, limit: int, worst: str
    ) -> str | None:
        """Give the reason to log, for the 1st, 2nd, 4th, 8th and so on of each kind.

        `worst` names the parameter whose gradient was largest.
        """
        can_shrink |= bool(decision.total.out_of_range)  # then the normaliser moves instead
        self.total, self.last = self.total + 1, True
        is_curable = can_shrink and decision.outcome is Outcome.OVERFLOW
        self.at_min_scale[optimizer] += not (is_curable or decision.outcome is Outcome.EMPTY)
        self._seen[decision.outcome] += 1
        ranks = decision.non_finite_ranks
        culprits = f"{plural('rank', len(ranks))} {', '.join(map(str, ranks))}"
        reason = {
            Outcome.BAD_LOSS: f"the loss was not finite on {culprits}",
            Outcome.EMPTY: "every micro-batch was None or had num_items=0",
            Outcome.OVERFLOW: f"the gradient of {worst} overflowed or was not finite",
        }[decision.outcome]
        if self.at_min_scale[optimizer] >= limit:
            raise DivergenceError(
                f"{self.at_min_scale.pop(optimizer)} steps in a row were skipped, and no lower "
                f"loss scale can cure that (amp.max_consecutive_skips={limit}). In the last, "
                f"{reason}. The weights are those of the last good step."
            )
        return reason if self._seen[decision.outcome].bit_count() == 1 else None

    def warn(self, reason: str) -> None:
        _log.warning(
            "lightning-rtx skipped a step on all ranks: %s. Skipped so far: %d.", reason, self.total
        )
