"""The vote of stages 2 and 3, on threads, with transfers that only note their order."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from lightning_rtx._config import ShardingConfig
from lightning_rtx._params.comm_scheduler import CommScheduler, UnshardedParameters

BUCKETS = 5


@dataclass(frozen=True)
class Parameter:
    name: str
    shape = torch.Size([2])


MEMBERS = [[Parameter(f"{bucket}{name}") for name in "ab"] for bucket in range(BUCKETS)]


class Rank(UnshardedParameters):
    """Stands for a rank's voters and its reducer, and gathers nothing."""

    def __init__(self, rank, votes, barrier, **fields):
        super().__init__(None, None, ShardingConfig(**fields))
        self.rank, self.votes, self.barrier = rank, votes, barrier
        self.pending, self.transfers, self.sent = {}, [], []
        self.scheduler = CommScheduler(mock.Mock(gather=self.vote), self, self)
        for members in MEMBERS:
            self.scheduler.add_bucket(members, no_reshard=False)

    def vote(self, mine, _):
        self.votes[self.rank] = mine
        self.barrier.wait()
        votes = list(self.votes)
        self.barrier.wait()
        return votes

    def _start(self, bucket):
        self.transfers.append(bucket)
        self._held[bucket] = {each: each.name for each in MEMBERS[bucket]}

    def is_outdated(self, *_):
        return False

    def reduce(self, chosen):
        self.transfers.append([each.name for each in chosen])
        self.sent += [self.pending.pop(each) for each in chosen if each in self.pending]

    def drain(self):
        pass

    def run(self, calls):
        """A forward that calls these buckets, and its backward. None is an empty micro-batch."""
        for bucket in calls or ():
            names = self.scheduler.fetch(MEMBERS[bucket], is_call=True)
            assert names == [each.name for each in MEMBERS[bucket]]
        self.scheduler.barrier()
        with self.scheduler.backward(is_empty=calls is None):
            for index, bucket in reversed(list(enumerate(calls or [0]))):
                self.scheduler.fetch(MEMBERS[bucket])
                self.scheduler.add_gradients(MEMBERS[bucket], [index, None])


def run(calls, least_reduced=1, **fields):
    votes, barrier = [None] * len(calls), threading.Barrier(len(calls), timeout=20)
    ranks = [Rank(rank, votes, barrier, **fields) for rank in range(len(calls))]
    for rank in ranks:
        rank.scheduler.least_reduced = least_reduced
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(Rank.run, ranks, calls))
    return ranks


def test_ranks_that_agree_gather_each_bucket_once_in_stage_2():
    for rank in run([[0, 1, 2]] * 2, stage=2):
        assert rank.transfers == [0, 1, 2, ["2a"], ["1a"], ["0a"]]


def test_a_rank_serves_what_only_another_asks_for():
    for rank in run([[1], [3]], stage=2):
        assert rank.transfers == [1, 3, ["1a", "3a"]]


@pytest.mark.parametrize("seed", range(12))
def test_any_calls_end_with_one_order_of_transfers_and_each_gradient_sent_once(seed):
    draw = random.Random(seed)
    calls = [draw.choices(range(BUCKETS), k=draw.randint(0, 6)) or None for _ in range(3)]
    fields = {"stage": 2 + seed % 2, "enable_overlap": bool(seed // 2 % 2)}
    ranks = run(calls, draw.choice([1, 5, 100]), **fields)
    for rank, own in zip(ranks, calls, strict=True):
        assert rank.transfers == ranks[0].transfers
        assert sorted(rank.sent) == list(range(len(own or ())))
        assert not rank.pending
