"""The one all-reduce of a step, from which every rank draws the same verdict."""

import array
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._errors import AgreedRingError, RingError
from lightning_rtx._step.counts import Counts, Reduction

_FP32_MAX = torch.finfo(torch.float32).max


class Outcome(Enum):
    CLEAN = "clean"
    OVERFLOW = "overflow"
    BAD_LOSS = "bad loss"
    EMPTY = "weightless"


class Report(NamedTuple):
    """What one rank brings. The first three come from its card."""

    loss: float
    squares: float
    worst: float
    """Where the largest of the gradients' sums of squares is, or the first that is not finite."""
    overflowed: float
    wants_stop: float
    scale: float
    normaliser: float
    counts: Counts


@dataclass(frozen=True)
class StepDecision:
    outcome: Outcome
    total: Counts
    factor: float
    """What the unscaled gradients must still be multiplied by."""
    norm: float
    """Of the final gradients."""
    loss: float
    """The loss of which they are the gradient."""
    non_finite_ranks: tuple[int, ...]
    """The ranks whose loss, or else whose gradient, is not finite."""
    worst: int
    stop: bool

    @property
    def is_clean(self) -> bool:
        return self.outcome is Outcome.CLEAN


def share(comm: Communicator | None, measured: Tensor, known: Sequence[float]) -> list[list[float]]:
    """Every rank's numbers. This is where the host waits for the card."""
    if comm is None:
        return [[*measured.tolist(), *known]]
    if comm.has_gloo and comm.timeout:
        # One round of messages, where gloo's own all-reduce takes two for each rank.
        row = array.array("d", [*measured.tolist(), *known]).tobytes()
        return [array.array("d", theirs).tolist() for theirs in comm.gather(row, measured.device)]
    device = comm.comm_device(measured.device)
    # A sum in which each rank fills only its own row: exact, and NaN stays with its sender.
    table = torch.zeros(comm.size, len(measured) + len(known), dtype=torch.float64, device="cpu")
    table[comm.rank, len(measured) :] = torch.tensor(known, dtype=torch.float64, device="cpu")
    if device.type == "cuda":
        table = table.pin_memory().to(device, non_blocking=True)
    table[comm.rank, : len(measured)] = measured
    try:
        dist.all_reduce(table, group=comm.group)
    except RuntimeError as error:
        raise RingError(
            f"Rank {comm.members[comm.rank]} could not agree on the step with the others: one "
            f"has failed, has fewer batches, or came too late. The transport said: {error}"
        ) from error
    rows: list[list[float]] = table.tolist()
    return rows


def read_report(row: Sequence[float]) -> Report:
    split = len(Report._fields) - 1
    return Report._make([*row[:split], Counts._make(row[split:])])


def decide(
    reports: Sequence[Report], ranks: Sequence[int], reduction: Reduction, shards: int = 1
) -> StepDecision:
    """Pure, so the same reports give the same verdict everywhere.

    Each run of `shards` ranks holds one copy of the gradients between them.
    """
    _require_one_scale(reports, ranks)
    total, size = Counts.total(report.counts for report in reports), len(reports)
    factor = reduction.factor(total, size, reports[0].normaliser)
    bad_losses = [i for i, r in enumerate(reports) if not math.isfinite(r.loss)]
    copies = [sum(r.squares for r in reports[i : i + shards]) for i in range(0, size, shards)]
    overflows = [
        i for i, r in enumerate(reports) if r.overflowed or not r.squares * factor**2 <= _FP32_MAX
    ] or [i for i in range(size) if not copies[i // shards] * factor**2 <= _FP32_MAX]
    outcome = Outcome.CLEAN
    if bad_losses:
        outcome = Outcome.BAD_LOSS
    elif total.passes and not total.weight:
        outcome = Outcome.EMPTY
    elif overflows:
        outcome = Outcome.OVERFLOW
    mean_loss = sum(report.loss for report in reports) * reduction.divisor / (total.weight or 1)
    return StepDecision(
        outcome,
        total,
        factor,
        norm=math.sqrt(max(copies)) * factor,
        loss=mean_loss * reduction.multiple(total, size),
        non_finite_ranks=tuple(ranks[i] for i in bad_losses or overflows),
        worst=int(reports[overflows[0] if overflows else 0].worst),
        stop=any(report.wants_stop for report in reports),
    )


def _require_one_scale(reports: Sequence[Report], ranks: Sequence[int]) -> None:
    first = reports[0]
    for rank, report in zip(ranks, reports, strict=True):
        if (report.scale, report.normaliser) != (first.scale, first.normaliser):
            raise AgreedRingError(
                f"The ranks disagree on the loss scale: {first.scale:g} at weight "
                f"{first.normaliser:g} on rank {ranks[0]}, {report.scale:g} at weight "
                f"{report.normaliser:g} on rank {rank}. Give the scaler the same settings on all, "
                "and call set_scale and load_state_dict on all."
            )
