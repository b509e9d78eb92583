"""Tell the other ranks this one's speed with each step's agreement, and move the shares by it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_rtx._data.balance import NOTABLE_GAIN, Balancer, Speeds, gain_of_shares
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._data.sampler import ElasticSampler, UnevenSampler
from lightning_rtx._data.shares import Shares
from lightning_rtx._errors import AgreedRingError, WarnOnce
from lightning_rtx._session.models import Models
from lightning_rtx._step.decision import Report, StepDecision
from lightning_rtx._step.extension import PendingStep, StepExtension

_STEADY_STEPS, _CHECK_EVERY = 12, 4
_NOTABLE_SECONDS = 0.005
_NOT_ELASTIC = (
    "elasticity.shares and elasticity.recover_oom do not act, since elasticity is off. Set "
    "elasticity.enabled, and give elasticity.global_batch_size."
)
_LET_US_DECIDE = " Or let `accumulate` or `is_accumulating` decide when your loop steps."
_log = logging.getLogger("lightning_rtx")


class Row(NamedTuple):
    """What one rank adds to its report."""

    speed: float = 0
    """The items, or without elasticity the steps, that it computes in a second. 0 is unknown."""
    first_free_step: float = 0
    """Its loader has not yet asked for this step of the epoch, nor for any later one."""
    can_grow: float = 0
    may_differ: float = 0
    checksum: float = 0
    """Of the shares by which it has run this step."""


class Pace(StepExtension):
    """Every rank gets the same rows, and so comes to the same shares, from the same step on."""

    def __init__(self, models: Models, data: ElasticData | None) -> None:
        self._models, self._data, self._warn = models, data, WarnOnce()
        self._speeds = Speeds()
        self._balancer: tuple[UnevenSampler, Balancer] | None = None
        self._work = 1
        self._has_spoken = False

    def report(self, step: PendingStep) -> Row:
        sampler = self._data.sampler if self._data else None
        if step.is_alone:
            return Row()
        if sampler is None or step.last.index is None:
            return Row(self._models.stopwatch.read_speed(1))
        return self._row_of(sampler, sampler.step_of(step.last.index))

    def _row_of(self, sampler: ElasticSampler, step: int) -> Row:
        items = sum(len(sampler.span(each)) for each in sampler.window(step))
        speed = self._models.stopwatch.read_speed(items if sampler.is_full(step) else 0)
        self._work = sampler.global_batch // sampler.world_size
        if not isinstance(sampler, UnevenSampler):
            return Row(speed)
        checksum = hash(sampler.shares(step).items) % 2**52
        limits = sampler.limits
        return Row(speed, sampler.first_free(step), limits.can_grow, limits.may_differ, checksum)

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        config = self._models.config.elasticity
        if not self._data and (config.shares or config.recover_oom):
            self._warn(_NOT_ELASTIC)
        self._compare_speeds(self._data, [Row._make(row) for row in rows])
        return decision

    def _compare_speeds(self, data: ElasticData | None, rows: Sequence[Row]) -> None:
        if len({row.checksum for row in rows}) > 1:
            raise AgreedRingError(
                "The ranks have divided a step's samples by different shares. All must be in the "
                "same epoch, and at the same step of it."
            )
        if len(rows) == 1 or not all(row.speed for row in rows):
            return
        sampler = data and data.sampler
        if data and isinstance(sampler, UnevenSampler) and data.config.shares == "auto":
            self._balance(sampler, rows)
        elif not isinstance(sampler, UnevenSampler):
            self._suggest_shares(rows, has_elasticity=data is not None)

    def _balance(self, sampler: UnevenSampler, rows: Sequence[Row]) -> None:
        if self._balancer is None or self._balancer[0] is not sampler:
            self._balancer = sampler, Balancer(sampler.initial)
        balancer, now = self._balancer[1], sampler.latest
        limits = replace(
            sampler.limits,
            can_grow=all(row.can_grow for row in rows),
            may_differ=all(row.may_differ for row in rows),
        )
        balancer.speeds.add_step([row.speed for row in rows])
        new = balancer.better(now, lambda speeds: limits.fastest(now, speeds, sampler.fewest))
        if new:
            sampler.change_shares(int(max(row.first_free_step for row in rows)), new)
            if sampler.rank == 0:
                _log.info("lightning-rtx: the ranks' shares are now %s.", _percentages(new))
            return
        speeds = None if self._has_spoken else _steady(balancer.speeds, now.items)
        if speeds:
            best = limits.fastest(now, speeds, sampler.fewest)
            gain = best.seconds(speeds) * sum(speeds) / sum(now.items)
            if gain > NOTABLE_GAIN:
                advice = (
                    f"the shares stop at {_percentages(best)}, and others would make forward and "
                    f"backward {gain:.2f} times as fast. Each rank needs a sample for each "
                    "micro-batch, so give the fast ranks a larger batch size in their loaders."
                )
                if not limits.can_grow:
                    advice += _LET_US_DECIDE
                self._say(advice)

    def _suggest_shares(self, rows: Sequence[Row], *, has_elasticity: bool) -> None:
        """With even shares, say once what `auto` would gain."""
        self._speeds.add_step([row.speed for row in rows])
        speeds = None if self._has_spoken else _steady(self._speeds, [self._work] * len(rows))
        if not speeds:
            return
        slowest = speeds.index(min(speeds))
        self._models.stopwatch.is_on = False
        self._say(
            f"rank {self._models.comm.members[slowest]} is steadily slower, at "
            f"{min(speeds) / max(speeds):.0%} of the fastest rank's speed, and the others wait for "
            f"it. {'' if has_elasticity else 'Elasticity with '}elasticity.shares='auto' would "
            f"make forward and backward {gain_of_shares(speeds):.2f} times as "
            "fast, with the same gradient."
        )

    def _say(self, message: str) -> None:
        self._has_spoken = True
        if self._models.comm.rank == 0:
            _log.warning("lightning-rtx: %s", message)


def _steady(history: Speeds, items: Sequence[int]) -> list[float] | None:
    """The speeds, if a rank has clearly held the others up. The check grows rarer with time."""
    steps = history.steps
    if steps < _STEADY_STEPS or steps % (_CHECK_EVERY if steps < 64 else 64):
        return None
    speeds, margin = history.over(min(steps, 64))
    taken = max(count / speed for count, speed in zip(items, speeds, strict=True))
    ideal = sum(items) / sum(speeds)
    is_clear = taken / ideal > max(NOTABLE_GAIN, 1 + margin)
    return speeds if is_clear and taken - ideal > _NOTABLE_SECONDS else None


def _percentages(shares: Shares) -> str:
    return ", ".join(f"{fraction:.0%}" for fraction in shares.fractions)
