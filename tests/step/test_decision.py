"""The pure parts of a step, and the phases of `GradState`."""

import math

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import lightning_rtx as rtx
from lightning_rtx._step.accumulation import Accumulation, BackwardRecord, counts_of
from lightning_rtx._step.counts import Counts, MicroBatch
from lightning_rtx._step.decision import Outcome, Report, decide
from lightning_rtx._step.grad_state import GradState

ONE = MicroBatch().counts


def report(**fields):
    usual = Report(1.0, 4.0, 0, 0.0, 1.0, False, False, 1.0, 1.0, ONE)
    return usual._replace(**fields)


def decided(*reports, shards=1):
    return decide(reports, range(10, 10 + len(reports)), MicroBatch(), shards)


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"loss": math.nan, "squares": math.nan}, Outcome.BAD_LOSS),
        ({"loss": -math.inf, "squares": math.inf}, Outcome.BAD_LOSS),
        ({"squares": math.inf}, Outcome.OVERFLOW),
        ({"squares": math.nan}, Outcome.OVERFLOW),
        ({"squares": 1e30, "multiplier": 1e5}, Outcome.OVERFLOW),
        ({"overflowed": True}, Outcome.OVERFLOW),
    ],
)
def test_one_bad_rank_decides_for_all_and_is_named(fields, outcome):
    decision = decided(report(), report(**fields), report())
    assert (decision.outcome, decision.non_finite_ranks) == (outcome, (11,))


def test_a_loss_that_is_not_finite_is_a_step_if_the_gradient_is_finite():
    assert decided(report(), report(loss=math.nan)).is_clean


def test_a_step_is_empty_only_if_no_rank_has_weight():
    empty = report(loss=0.0, counts=MicroBatch(num_items=0).counts)
    assert decided(empty, empty).outcome is Outcome.EMPTY
    assert decided(empty, report()).is_clean


def test_the_norm_adds_up_shards_and_not_replicas():
    assert decided(*[report(squares=9.0), report(squares=16.0)] * 2, shards=2).norm == 5
    assert decided(*[report(squares=9.0)] * 4).norm == 3
    assert decided(*[report(squares=2e38)] * 2, shards=2).outcome is Outcome.OVERFLOW


def test_a_request_to_stop_a_drift_and_another_scale_are_noticed():
    assert decided(report(requests=4), report(requests=1)).requests == 5
    assert decided(report(), report(checksum=0.01)).ranks_differ
    assert not decided(report(), report(checksum=0.01), shards=2).ranks_differ
    with pytest.raises(rtx.RingError, match="disagree on the loss scale"):
        decided(report(), report(scale=2.0))


@seed(0)
@settings(deadline=None, database=None)
@given(st.data(), st.integers(1, 8), st.integers(1, 5))
def test_the_factor_gives_the_weighted_mean(data, ranks, window):
    size = ranks * window
    items = data.draw(st.lists(st.integers(0, 5000), min_size=size, max_size=size).filter(any))
    values = data.draw(st.lists(st.floats(1, 2), min_size=size, max_size=size))
    total = Counts.total(MicroBatch(num_items=count).counts for count in items)
    weighted = math.fsum(count * value for count, value in zip(items, values, strict=True))
    found = weighted / ranks * MicroBatch(window=window).factor(total, ranks)
    assert found == pytest.approx(weighted / sum(items))


def test_passes_count_for_an_optimizer_until_it_steps_or_they_are_zeroed():
    first, second, accumulation = torch.zeros(1), torch.zeros(1), Accumulation()
    for items, reached in [(3, {first}), (5, {first, second}), (7, {second})]:
        accumulation.add_pass(BackwardRecord(MicroBatch(num_items=items).counts, reached=reached))

    def weights():
        return [
            counts_of(accumulation.held_by(number, own.copy)).weight
            for number, own in enumerate([[first], [second]])
        ]

    assert weights() == [8, 12]
    accumulation.mark_stepped(0, [first])
    accumulation.merge()
    assert weights() == [0, 12]
    accumulation.discard({second}, is_all=False)
    assert weights() == [0, 0]


def test_the_gradient_times_the_multiplier_stays_and_a_wrong_transition_raises():
    parameter = torch.zeros(1, requires_grad=True)
    state = GradState(0, lambda: [parameter])
    for call in (state.unscale, lambda: state.clip(0.5), lambda: state.agree(decided(report()))):
        with pytest.raises(rtx.RTXError, match="are stepped, and this call needs them"):
            call()
    state.accumulate(1 / 64)
    parameter.grad = torch.tensor([192.0])
    state.accumulate(1 / 8)
    assert parameter.grad.item() == 24
    with pytest.raises(rtx.RTXError, match="are accumulating"):
        state.unscale()
    state.agree(decided(report()))
    state.clip(0.5)
    assert (state.unscale(), parameter.grad.item()) == (1, 1.5)
    with pytest.raises(rtx.RTXError, match="are unscaled"):
        state.clip(0.5)
