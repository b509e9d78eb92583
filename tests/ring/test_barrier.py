import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_rtx._comm import Communicator, Monitor, StoreBarrier
from lightning_rtx._comm import barrier as module


@pytest.fixture
def quick():
    """Shorter waits, to enter on each rank."""
    return {"_GONE_SECONDS": 0.5}


def watchers():
    return {thread for thread in threading.enumerate() if thread.name in ("rtx-store", "rtx-watch")}


@contextlib.contextmanager
def opened(timeout=60, **seconds):
    before, monitor = watchers(), Monitor(Communicator.of(timeout=timeout), torch.device("cpu"))
    barrier = StoreBarrier(monitor)
    barrier.advance, barrier.close = monitor.advance, monitor.close
    barrier.missing_ranks = lambda patience=None: barrier.meet("", patience).missing
    with mock.patch.multiple(module, **{"POLL_SECONDS": 0.005} | seconds):
        try:
            yield barrier
        finally:
            monitor.close()
    dist.barrier()
    assert watchers() <= before


def test_a_single_rank_waits_for_nobody():
    barrier = StoreBarrier()
    assert (barrier.meet("").missing, barrier.meet("save").present) == ([], [0])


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
    mute = mock.patch.object(Monitor, "_publish") if how == "silent" else contextlib.nullcontext()
    with mute, opened(timeout=silence, **quick) as barrier:
        if rank and how == "closed":
            barrier.close()
        elif not rank:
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
def test_a_call_of_rank_zero_alone_does_not_pair_up_with_the_others_next(rank, quick):
    with opened(**quick) as barrier:
        if rank == 0:
            assert barrier.meet("best").present == [0]
        assert barrier.meet("last").present == [0, 1, 2]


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
    with opened() as barrier:
        with opened() as other:
            assert rank or other.missing_ranks(0) == [1]
            dist.barrier()
        for _ in range(4):
            barrier.advance()
            assert barrier.missing_ranks() == []
            time.sleep(0.3)  # in which each rank gives its first answer
            counts.append(keys())
    assert counts == counts[:1] * 4
    assert keys() == before
