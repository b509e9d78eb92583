import os
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._comm import self_check
from lightning_rtx._comm.links import CollectiveLink, PointToPointLink
from lightning_rtx.testing import spawn


def reduce_once(device, tensors=None, **fields):
    with rtx.Ring(**fields) as ring:
        ring.all_reduce(torch.ones(300, device=device) if tensors is None else tensors)


@pytest.mark.ranks(3)
def test_ranks_that_disagree_are_all_told_on_what(rank, device):
    odd = rank == 1
    with pytest.raises(
        rtx.RingError, match=r"ring.compression: int8 on ranks 0, 2; none on rank 1"
    ):
        reduce_once(device, compression="none" if odd else "int8")
    with pytest.raises(rtx.RingError, match=r"tensor 0: .*\(6, 4\).*\(4, 6\)"):
        reduce_once(device, torch.ones((4, 6) if odd else (6, 4), device=device))
    with pytest.raises(rtx.RingError, match="number of tensors"):
        reduce_once(device, [torch.ones(3, device=device)] * odd)
    with (
        mock.patch.object(rtx, "__version__", "9.9" if odd else rtx.__version__),
        pytest.raises(rtx.RingError, match=r"version: .*9\.9 on rank 1"),
    ):
        reduce_once(device)


def link_for(world_size, algorithm="direct"):
    return CollectiveLink if world_size > 2 and algorithm == "direct" else PointToPointLink


@pytest.mark.ranks(2, 3)
def test_a_link_that_delivers_zeros_fails_the_self_check_on_all_ranks(rank, world_size):
    wait = link_for(world_size).wait

    def zeroed(link, hop):
        received = wait(link, hop)
        return received.zero_() if rank == 1 and received is not None else received

    with (
        mock.patch.object(link_for(world_size), "wait", zeroed),
        pytest.raises(rtx.RingError, match=r"self-check failed.*NCCL_P2P_DISABLE"),
    ):
        reduce_once("cpu")


def check_a_dead_link(rank):
    with (
        mock.patch.object(self_check, "HANG_SECONDS", 1),
        mock.patch.object(PointToPointLink, "wait", side_effect=lambda _: time.sleep(1000)),
        pytest.raises(rtx.RingError, match=r"link hangs.*NCCL_P2P_DISABLE=1.*use gloo"),
    ):
        reduce_once("cpu")


def test_a_link_that_hangs_ends_the_self_check_on_all_ranks():
    spawn(check_a_dead_link, 2, timeout=60)


@pytest.mark.ranks(2)
def test_a_rank_that_is_late_for_the_self_check_is_not_taken_for_a_hang(rank):
    comm = rtx._comm.Communicator.of()
    with mock.patch.object(self_check, "HANG_SECONDS", 1):
        time.sleep(2 * rank)
        ones = torch.ones(3)
        self_check.unless_hung(comm, ones.device, lambda: comm.all_reduce(ones))
    assert (ones == 2).all()


@pytest.mark.ranks(2, 3)
def test_a_peer_that_never_comes_is_a_ring_error_in_backward(rank):
    model = DistributedDataParallel(nn.Linear(64, 64))
    with rtx.Ring(timeout=2) as ring:
        ring.attach(model)
        if rank != 1:
            with pytest.raises(rtx.RingError, match="lost contact with rank 1"):
                model(torch.ones(64)).sum().backward()
        dist.barrier()


@pytest.mark.ranks(2)
def test_no_thread_or_group_outlives_close(device):
    def census():
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("rtx")]
        return len(threads), len(dist.distributed_c10d._world.pg_map)

    before = census()
    reduce_once(device)
    assert census() == before


def lose_rank_1(rank, how, algorithm, folder):
    """Rank 1 gets the signal in the middle of an exchange. The others file their errors."""
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    link = link_for(4, algorithm)
    wait, hops = link.wait, []

    def fatal(link, hop):
        hops.append(hop)
        if rank == 1 and len(hops) == 2:
            os.kill(os.getpid(), how)
        return wait(link, hop)

    model = DistributedDataParallel(nn.Linear(1024, 1024))
    with pytest.raises(rtx.RingError) as caught, rtx.Ring(timeout=2, algorithm=algorithm) as ring:  # noqa: PT012
        ring.attach(model)
        with mock.patch.object(link, "wait", fatal):
            for _ in range(2):  # a survivor may have had all that it needs for the first
                model(torch.ones(1024)).sum().backward()
    (folder / f"error{rank}").write_text(str(caught.value))
    if rank == 0 and how == signal.SIGSTOP:
        while len(list(folder.glob("error*"))) < 3:
            time.sleep(0.05)
        os.kill(int((folder / "pid1").read_text()), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
def test_a_killed_or_frozen_peer_is_a_ring_error_on_each_survivor(tmp_path, how, algorithm):
    with pytest.raises(RuntimeError, match="Rank 1 died"):
        spawn(lose_rank_1, 4, how, algorithm, tmp_path, timeout=60)
    errors = [(tmp_path / f"error{rank}").read_text() for rank in (0, 2, 3)]
    assert all(f" on {socket.gethostname()}." in error for error in errors)
    assert all("lost contact with rank 1 " in error for error in errors)


@pytest.mark.ranks(2, 3)
def test_an_exception_in_the_worker_reaches_the_caller_and_fails_the_peer(rank, world_size):
    link = link_for(world_size)
    with rtx.Ring() as ring:
        ring.all_reduce(torch.ones(300, 300))
        dist.barrier()
        post = mock.Mock(side_effect=MemoryError("in the worker")) if rank == 1 else link.post
        with (
            mock.patch.object(link, "post", post),
            pytest.raises(MemoryError if rank == 1 else rtx.RingError),
        ):
            ring.all_reduce(torch.ones(300, 300))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("where", ["backward", "agreement"])
def test_ctrl_c_ends_a_wait_for_a_peer_that_never_comes(rank, where):
    others = set(threading.enumerate())
    model, ring = DistributedDataParallel(nn.Linear(64, 64)), rtx.Ring()
    ring.attach(model)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt), ring:  # noqa: PT012
            if where == "backward":
                model(torch.ones(64)).sum().backward()
            rtx.LossScaler(ring=ring).step(torch.optim.SGD(model.parameters(), 0.1))
    dist.barrier()
    ring.close()
    assert not [t for t in set(threading.enumerate()) - others if t.name.startswith("rtx")]
