import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx.testing import _spawn, spawn
from lightning_rtx.testing._spawn import RankPool, pack
from tests.package.scripts import START_METHOD


def add_up(rank, start):
    start += rank
    dist.all_reduce(start)
    return rank, start


def fail_on_rank_1(rank):
    if rank == 1:
        raise KeyError("the real cause")
    dist.barrier()


def die(rank):
    os._exit(3)


def sleep_for(rank, seconds):
    time.sleep(seconds)


@pytest.mark.parametrize("method", [START_METHOD, pytest.param("spawn", marks=pytest.mark.slow)])
def test_results_come_back_in_rank_order(monkeypatch, method):
    monkeypatch.setattr(_spawn, "_START_METHOD", method)  # outside these tests it is "spawn"
    start = torch.tensor(10)
    assert spawn(add_up, 2, start) == [(0, 21), (1, 21)]
    assert start == 10


def test_a_failure_brings_its_traceback_and_leaves_no_process():
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed.*fail_on_rank_1.*the real cause"):
        spawn(fail_on_rank_1, 2)
    assert set(multiprocessing.active_children()) <= before


def test_a_death_brings_its_exit_code():
    with pytest.raises(RuntimeError, match="Rank 0 died with exit code 3"):
        spawn(die, 1)


def test_a_hang_is_a_timeout_that_shows_where():
    with RankPool(1) as pool:
        pool.run(pack(sleep_for, (0,)), timeout=100)
        with pytest.raises(TimeoutError, match=r"(?s)rank 0 did not finish.*in sleep_for"):
            pool.run(pack(sleep_for, (1000,)), timeout=1)


def test_bad_arguments_are_refused_before_any_process_starts():
    with pytest.raises(rtx.ConfigError, match="picklable"):
        spawn(lambda rank: rank, 2)
    with pytest.raises(rtx.ConfigError, match="world_size=0"):
        spawn(die, 0)
