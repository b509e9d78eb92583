"""The order of transfers in stages 2 and 3, on threads, with transfers that only note it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_rtx._params.comm_scheduler import CommScheduler

BUCKETS = 5


class Rank:
    """Each bucket has one parameter, of the same number."""

    def __init__(self, rank, ballots, barrier, lookahead):
        self.rank, self.ballots, self.barrier = rank, ballots, barrier
        self.pending, self.transfers, self.sent, self.votes, self.used = set(), [], [], [], []
        self.scheduler = CommScheduler(self, self.vote, lookahead)
        self.scheduler.buckets = self.scheduler.parameters = BUCKETS

    def vote(self, mine):
        self.votes[-1] += 1
        self.transfers.append("vote")
        self.ballots[self.rank] = mine
        self.barrier.wait()
        ballots = list(self.ballots)
        self.barrier.wait()
        return ballots

    def gather(self, bucket):
        self.transfers.append(bucket)
        return lambda: bucket

    def reduce(self, parameters):
        self.transfers.append(tuple(parameters))
        self.sent[-1] += self.pending.intersection(parameters)
        self.pending.difference_update(parameters)

    def run(self, passes):
        """A pass calls some buckets, and runs backward. None is an empty micro-batch."""
        for calls in passes:
            self.votes.append(0)
            self.sent.append([])
            for bucket in calls or ():
                assert self.scheduler.gather(bucket)() == bucket
            for bucket in reversed(calls or ()):
                assert self.scheduler.gather(bucket)() == bucket
                self.pending.add(bucket)
                self.scheduler.reduce([bucket])
            self.used.append(self.scheduler.end_pass(calls or (), is_empty=calls is None))


def run(passes_by_rank, lookahead=1):
    size = len(passes_by_rank)
    ballots, barrier = [None] * size, threading.Barrier(size, timeout=20)
    ranks = [Rank(rank, ballots, barrier, lookahead) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(Rank.run, ranks, passes_by_rank))
    return ranks


def test_ranks_that_run_the_same_layers_vote_once_in_a_pass_after_the_first():
    for rank in run([[[0, 1, 2]] * 4] * 2):
        assert rank.votes[1:] == [1, 1, 1]
        assert rank.transfers[-10:] == [0, 1, 2, 2, 1, (2,), 0, (1,), (0,), "vote"]


def test_two_kinds_of_pass_in_turn_are_learnt_too():
    for rank in run([[[0, 1], [2, 3, 4]] * 6] * 2):
        assert rank.votes[-4:] == [1] * 4


def test_an_empty_micro_batch_costs_the_other_ranks_no_vote():
    usual = [[0, 1, 2]] * 3
    for rank in run([[*usual, None, *usual], [*usual, usual[0], *usual]]):
        assert rank.votes[1:] == [1] * 6


@pytest.mark.parametrize("seed", range(20))
def test_any_calls_end_with_one_order_of_transfers_and_each_gradient_sent_once(seed):
    draw = random.Random(seed)
    kinds = [draw.choices(range(BUCKETS), k=draw.randint(0, 6)) or None for _ in range(3)]
    passes = [draw.choices(kinds, [6, 1, 1], k=12) for _ in range(3)]
    ranks = run(passes, lookahead=seed % 3)
    for rank, own in zip(ranks, passes, strict=True):
        assert rank.transfers == ranks[0].transfers
        assert list(map(sorted, rank.sent)) == [sorted(calls or ()) for calls in own]
        assert rank.used == [
            {bucket for calls in of_all for bucket in calls or ()}
            for of_all in zip(*passes, strict=True)
        ]
