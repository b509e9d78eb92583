"""Who counts as absent from a call. The clock is the test's own, and there are no processes."""

import pytest
import torch.distributed as dist

from lightning_rtx._comm import store
from lightning_rtx._health.arrivals import Meeting, wait_for_ranks
from lightning_rtx._health.diagnosis import Status

MINE = Status(collectives=5, torch_collectives=2, meeting=Meeting.SAVE)
BUSY, TIMEOUT = MINE._replace(meeting=0), 1800


class Others:
    """Ranks 1 and 2, which come at the given times, and have the given statuses until then."""

    def __init__(self, *ranks):
        self.ranks, self.now, self.has_left = dict(enumerate(ranks, 1)), 0.0, False

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-3, self.now / 50)

    @property
    def absent(self):
        return [rank for rank, (_, comes_at) in self.ranks.items() if self.now < comes_at]

    def have_all_come(self):
        return not self.absent

    def withdraw(self):
        self.has_left = True

    def wait(self, mine=MINE, limit=TIMEOUT, **how):
        statuses = {rank: status for rank, (status, _) in self.ranks.items() if status}
        return wait_for_ranks(self, mine, lambda: statuses, limit=limit, clock=self, **how)


@pytest.mark.parametrize("late", [0, 0.5, 9, 11, 1700])
@pytest.mark.parametrize(
    "status",
    [
        BUSY,
        None,  # it holds the GIL
        BUSY._replace(collectives=4, torch_collectives=9),
        MINE._replace(collectives=4, meeting=Meeting.GATHER),  # it has yet to see that all came
        MINE._replace(meeting=Meeting.LOAD),  # it will load by itself, and then come
    ],
)
def test_a_rank_that_has_not_gone_past_is_waited_for_however_late(status, late):
    others = Others((BUSY, 0), (status, late))
    assert (others.wait(), others.has_left) == ([], False)


@pytest.mark.parametrize(
    ("status", "within"),
    [
        (BUSY._replace(collectives=6, torch_collectives=0), 0.2),
        (BUSY._replace(is_closed=True), 0.2),
        (MINE._replace(meeting=Meeting.GATHER), 0.2),
        (BUSY._replace(torch_collectives=3), 1.3),
    ],
)
def test_a_rank_that_has_gone_on_is_found_without_waiting_for_a_slow_one(status, within):
    others = Others((status, TIMEOUT), (BUSY, 2))
    assert (others.wait(), others.has_left) == ([1], True)
    assert others.now < within


def test_a_rank_that_will_read_the_others_state_waits_until_each_has_come_or_gone_on():
    others = Others((BUSY._replace(collectives=6), TIMEOUT), (BUSY, 2))
    assert others.wait(MINE._replace(meeting=Meeting.GATHER)) == [1]
    assert 2 <= others.now < 2.2


def test_a_rank_whose_own_sends_have_raised_its_count_may_still_come():
    assert Others((BUSY._replace(torch_collectives=3), 0.9)).wait() == []


def test_a_joint_call_waits_even_for_a_rank_that_seems_to_have_gone_on():
    assert Others((BUSY._replace(torch_collectives=3), 100)).wait(is_joint=True) == []


def test_at_the_limit_all_that_have_not_come_are_absent():
    others = Others((BUSY, 60), (None, 60))
    assert others.wait(limit=10) == [1, 2]
    assert 10 < others.now < 11


@pytest.mark.parametrize(("meeting", "absent"), [(Meeting.LOAD, [1]), (Meeting.SAVE, [])])
def test_a_rank_that_has_loaded_without_the_others_is_not_waited_for_at_that_load(meeting, absent):
    others = Others((BUSY._replace(left_meeting=Meeting.LOAD), 5))
    assert others.wait(MINE._replace(meeting=meeting)) == absent


@pytest.fixture
def arrive():
    client = store.StoreClient(dist.HashStore(), "test")
    yield lambda rank: store.Arrival(client, "call", rank, [0, 1, 2], 60)
    client.helper.close()


def test_the_ranks_learn_together_that_all_have_come_and_the_next_call_starts_anew(arrive):
    for _ in range(3):
        first, second = arrive(2), arrive(0)
        assert (first.have_all_come(), first.absent) == (False, [1])
        assert [each.have_all_come() for each in (arrive(1), first, second)] == [True] * 3


def test_a_rank_that_has_left_does_not_count_and_none_can_leave_once_all_have_come(arrive):
    early, patient = arrive(0), arrive(1)
    early.withdraw()
    late = arrive(2)
    assert (early.absent, late.have_all_come(), late.absent) == ([2], False, [0])
    arrive(0)
    patient.withdraw()
    assert (patient.absent, late.have_all_come()) == ([], True)
