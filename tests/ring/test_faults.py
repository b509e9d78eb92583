import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._ring.gloo_link import GlooLink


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


@pytest.mark.ranks(2)
def test_a_link_that_delivers_zeros_fails_the_self_check_on_all_ranks(rank):
    wait = GlooLink.wait

    def zeroed(link, hop):
        received = wait(link, hop)
        return received.zero_() if rank == 1 and received is not None else received

    with (
        mock.patch.object(GlooLink, "wait", zeroed),
        pytest.raises(rtx.RingError, match=r"self-check failed.*NCCL_P2P_DISABLE"),
    ):
        reduce_once("cpu")


@pytest.mark.ranks(2)
def test_a_peer_that_never_comes_is_a_ring_error_in_backward(rank):
    model = DistributedDataParallel(nn.Linear(64, 64))
    with rtx.Ring(timeout=2) as ring:
        ring.attach(model)
        if rank == 0:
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
