"""Real ranks that come to a call, or go past it."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator, activity
from lightning_rtx._health import Health, Meeting
from lightning_rtx._health import health as module
from lightning_rtx._health.heartbeat import Heartbeat


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("rtx")}


@contextlib.contextmanager
def started(timeout=60):
    before, health, comm = our_threads(), Health(), Communicator.of(timeout=timeout)
    health.start(comm, torch.device("cpu"))
    try:
        yield health
    finally:
        health.close()
    dist.barrier()
    assert our_threads() <= before


def absent(health, meeting=Meeting.SAVE):
    found = health.arrivals(meeting)
    assert found.have_all_come == (not found.absent)
    return found.absent


def test_before_its_start_it_waits_for_nobody():
    assert Health().arrivals(Meeting.SAVE) == (False, [])


@pytest.mark.ranks(3)
def test_nobody_is_missing_if_all_come_however_late(rank):
    with started() as health:
        for late in (0, 2, None, None):
            time.sleep(1.2 * (rank == late))
            assert absent(health) == absent(health) == []
            dist.barrier()


@pytest.mark.ranks(3)
def test_sends_of_the_users_own_do_not_part_ranks_that_come(rank):
    with started() as health:
        for peer in (1, 2) if rank == 0 else (0,):
            (dist.send if rank else dist.recv)(torch.zeros(1), peer)
        assert absent(health) == []


@pytest.mark.ranks(3)
@pytest.mark.parametrize("callers", [[0], [0, 2]])
@pytest.mark.parametrize("where", ["backward", "raw barrier", "our own group"])
def test_ranks_that_have_gone_on_are_missing_and_a_joint_call_then_works(rank, callers, where):
    other = Communicator(group := dist.new_group(), 60)
    with started() as health:
        if rank in callers:
            time.sleep(0.2 * rank)
            found = absent(health)
            # Once one caller has left, it too has gone on.
            assert found in ([[1], [2], [1, 2]] if rank == 0 else [[0], [1], [0, 1]])
            assert callers == [0] or rank == 2 or 1 in found
        if where == "backward":
            activity.count_exchange(other.members)
            dist.barrier(group)
        elif where == "raw barrier":
            dist.barrier()
        else:
            other.require_same({})
        assert absent(health) == []
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_rank_that_has_closed_is_missing(rank):
    group = dist.new_group()
    with started() as health:
        assert health.close() is None if rank else absent(health) == [1]
        dist.barrier(group)
    dist.destroy_process_group(group)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_rank_that_is_silent_for_the_timeout_is_named(rank):
    group = dist.new_group()
    mute = mock.patch.object(Heartbeat, "_write_status") if rank else contextlib.nullcontext()
    with mute, started(timeout=0.5) as health:
        if rank == 0:
            with pytest.raises(rtx.RingError, match=r"lost contact with rank 1 .* in a save"):
                absent(health)
        dist.barrier(group)
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_rank_that_comes_to_a_load_after_the_patience_loads_alone_too(rank):
    group = dist.new_group()
    with started() as health:
        if rank == 0:
            with mock.patch.object(module, "LOAD_PATIENCE_SECONDS", 0.1):
                assert absent(health, Meeting.LOAD) == [1]
        dist.barrier(group)
        with mock.patch.object(module, "LOAD_PATIENCE_SECONDS", 1000):
            assert rank == 0 or absent(health, Meeting.LOAD) == [0]
        dist.barrier()
        assert absent(health, Meeting.LOAD) == []
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_load_has_no_patience_to_lose_where_the_ranks_may_see_other_files(rank, tmp_path):
    (tmp_path / str(rank)).mkdir()
    with (
        mock.patch("os.curdir", str(tmp_path / str(rank))),
        mock.patch.object(module, "LOAD_PATIENCE_SECONDS", 0.1),
        started() as health,
    ):
        time.sleep(0.5 * rank)
        assert absent(health, Meeting.LOAD) == []


@pytest.mark.ranks(3)
def test_a_call_of_rank_zero_alone_does_not_pair_up_with_the_others_next(rank):
    with started() as health:
        if rank == 0:
            assert absent(health, Meeting.LOAD)
        assert absent(health, Meeting.SAVE) == []


@pytest.mark.ranks(2)
def test_runs_do_not_mix_and_keys_do_not_pile_up(rank):
    def keys():
        dist.barrier()
        count = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return count

    with started():  # a file store makes a key of its own when its first connection ends
        pass
    before, counts = keys(), []
    with started() as health:
        assert absent(health) == []
        with started() as other:
            assert rank or absent(other) == [1]
            dist.barrier()
        for _ in range(4):
            time.sleep(0.3 * rank)  # in which the other asks, and each gives its first answer
            assert absent(health) == []
            counts.append(keys())
    assert counts == counts[:1] * 4
    assert keys() == before
