import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_rtx._comm import Communicator, SingleRank, StoreBarrier
from lightning_rtx._comm import barrier as module
from lightning_rtx._errors import RingError


@pytest.fixture
def quick():
    """Shorter waits, to enter on each rank."""
    return {"_ANSWER_SECONDS": 0.02, "_GONE_SECONDS": 0.5}


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "rtx-barrier"]


@contextlib.contextmanager
def opened(timeout=60, *, watch=True, **seconds):
    barrier, before = StoreBarrier(Communicator.of(timeout=timeout)), watchers()
    with mock.patch.multiple(module, **{"_POLL_SECONDS": 0.01} | seconds):
        if watch:
            barrier.watch()
        try:
            yield barrier
        finally:
            barrier.close()
    dist.barrier()
    assert watchers() == before


def test_a_single_rank_waits_for_nobody():
    barrier = StoreBarrier(SingleRank())
    barrier.watch()
    barrier.advance()
    with barrier.following_rank_zero():
        assert barrier.missing_ranks() == []
    barrier.close()


@pytest.mark.ranks(3)
def test_nobody_is_missing_if_all_come_however_late(rank, quick):
    with opened(**quick) as barrier:
        for late in (0, 2, None, None):
            time.sleep(1.0 * (rank == late))
            barrier.advance()
            assert barrier.missing_ranks() == barrier.missing_ranks() == []
            dist.barrier()


@pytest.mark.ranks(3)
def test_sends_of_the_users_own_do_not_part_ranks_that_come(rank):
    with opened() as barrier:
        for peer in (1, 2) if rank == 0 else (0,):
            (dist.send if rank else dist.recv)(torch.zeros(1), peer)
        assert barrier.missing_ranks() == []


@pytest.mark.ranks(3)
@pytest.mark.parametrize("callers", [[0], [0, 2]])
@pytest.mark.parametrize("where", ["backward", "raw barrier", "our own group"])
def test_ranks_that_have_gone_on_are_missing_and_a_joint_call_then_works(
    rank, quick, callers, where
):
    other = Communicator(group := dist.new_group(), 60)
    with opened(**quick) as barrier:
        if rank in callers:
            time.sleep(0.2 * rank)
            assert barrier.missing_ranks(30) == [r for r in range(3) if r not in callers]
        if where == "backward":
            barrier.advance()
            dist.barrier(group)
        elif where == "raw barrier":
            dist.barrier()
        else:
            other.require_same({})
        assert barrier.missing_ranks(30) == []
    dist.destroy_process_group(group)


@pytest.mark.ranks(3)
def test_a_rank_that_has_gone_on_is_found_without_waiting_for_a_slow_one(rank, quick):
    with opened(**quick) as barrier:
        time.sleep(2.0 * (rank == 2))
        started = time.monotonic()
        assert rank == 1 or barrier.missing_ranks(30) == [1]
        assert time.monotonic() - started < 20
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["closed", "silent"])
def test_a_rank_that_has_closed_or_is_silent_is_missing(rank, quick, how):
    group = dist.new_group()
    silence = 0.5 if how == "silent" else 100
    with opened(watch=how == "closed", _SILENT_SECONDS=silence, **quick) as barrier:
        if rank:
            barrier.close()
        else:
            started = time.monotonic()
            assert barrier.missing_ranks(30) == [1]
            assert time.monotonic() - started < 20
        dist.barrier(group)
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_rank_that_comes_after_the_patience_gets_the_same_answer(rank):
    group = dist.new_group()
    with opened() as barrier:
        answers = [barrier.missing_ranks(0.1)] if rank == 0 else []
        dist.barrier(group)
        assert (answers or [barrier.missing_ranks(0.1)]) == [[1]]
        assert barrier.missing_ranks() == []
    dist.destroy_process_group(group)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("between", ["backward", "barrier"])
def test_others_leave_after_rank_zero_whatever_it_did_alone_before(rank, tmp_path, between):
    with opened(watch=False) as barrier:
        for name in "ab":
            for _ in range(2 * (rank == 0)):
                with barrier.following_rank_zero():
                    pass
            barrier.advance() if between == "backward" else dist.barrier()
            time.sleep(0.2 * (rank == 0))
            for repeat in "12":
                with barrier.following_rank_zero():
                    if rank == 0:
                        time.sleep(0.1)
                        (tmp_path / (name + repeat)).touch()
                assert (tmp_path / (name + repeat)).exists()


@pytest.mark.ranks(2)
def test_a_rank_goes_on_if_rank_zero_stays_out_and_raises_if_it_stays_in(rank):
    group = dist.new_group()
    with opened(watch=False, _ENTRY_SECONDS=0.2) as barrier:
        if rank:
            with barrier.following_rank_zero():
                pass
        dist.barrier()
        barrier._comm.timeout = 0.5
        stays_in = pytest.raises(RingError, match="rank 0 to finish saving")
        with stays_in if rank else contextlib.nullcontext(), barrier.following_rank_zero():
            dist.barrier(group)
            if rank == 0:
                dist.barrier(group)
        if rank:
            dist.barrier(group)
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_barriers_do_not_mix_and_keys_do_not_pile_up(rank):
    def keys():
        dist.barrier()
        count = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return count

    with opened():  # a file store makes a key of its own when its first connection ends
        pass
    before, counts = keys(), []
    with opened(_ANSWER_SECONDS=100) as barrier:
        with opened() as other:
            assert rank or other.missing_ranks(0) == [1]
            dist.barrier()
        for _ in range(4):
            barrier.advance()
            with barrier.following_rank_zero():
                assert barrier.missing_ranks() == []
            counts.append(keys())
    assert counts == counts[:1] * 4
    assert keys() == before
