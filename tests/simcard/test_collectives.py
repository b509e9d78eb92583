"""The simulator's NCCL, and gloo with card tensors."""

import copy
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_rtx.testing import spawn
from tests.compare import noise
from tests.harness import Job, loops

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def full(value, length=2):
    return torch.full((length,), float(value), device="cuda")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["nccl", "gloo", "cpu:gloo,cuda:nccl"])
def test_each_collective_gives_its_result(kind, rank, nccl_device):
    group = dist.new_group(backend=kind)
    dist.all_reduce(summed := full(rank + 1), group=group)
    dist.all_reduce(mean := full(rank + 1), dist.ReduceOp.AVG, group)
    dist.broadcast(second := full(rank), 1, group)
    dist.all_gather(parts := [full(9, 1) for _ in range(3)], full(rank, 1), group)
    dist.all_gather_into_tensor(joined := full(9, 3), full(rank, 1), group)
    dist.reduce_scatter_tensor(mine := full(9, 1), joined, group=group)
    dist.all_to_all_single(swapped := full(9, 3), joined + 10 * rank, group=group)
    dist.all_gather_object(objects := [None] * 3, rank, group)
    dist.barrier(group)
    assert (summed.tolist(), mean.tolist(), second.tolist()) == ([6, 6], [2, 2], [1, 1])
    assert torch.cat(parts).tolist() == joined.tolist() == objects == [0, 1, 2]
    assert (mine.item(), swapped.tolist()) == (3 * rank, [rank, 10 + rank, 20 + rank])
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["nccl", "gloo"])
def test_a_result_is_ready_for_a_stream_only_after_its_wait(kind, nccl_device):
    group = dist.new_group(backend=kind)
    work = dist.all_reduce(values := full(1), group=group, async_op=True)
    with pytest.raises(RuntimeError, match=f"(?i)race: .* what {kind}'s all_reduce writes"):
        values.sum()
    work.wait()
    assert values.sum() == 4
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_each_backend_takes_and_refuses_what_the_real_one_does(rank, nccl_device):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(full(1, 4)[::2])
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(full(1).short())
    dist.all_reduce(counts := full(rank + 1).long(), dist.ReduceOp.AVG)
    assert counts.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="gloo's send takes a card's address"):
        dist.send(full(1), 1 - rank, group := dist.new_group(backend="gloo"))
    dist.barrier()
    dist.destroy_process_group(group)


OPERATIONS = {
    "all_reduce of 2 float32 by SUM": lambda group, _: dist.all_reduce(full(1), group=group),
    "all_reduce of 3 float32 by SUM": lambda group, _: dist.all_reduce(full(1, 3), group=group),
    "broadcast of 2 float32 with root 0": lambda group, _: dist.broadcast(full(1), 0, group),
    "barrier": lambda group, _: dist.barrier(group),
    "send of 8 bytes": lambda group, peer: dist.send(full(1), peer, group),
    "recv of 12 bytes": lambda group, peer: dist.recv(full(1, 3), peer, group),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pair", [(0, 1), (0, 2), (3, 0), (4, 0), (4, 4), (4, 5)])
def test_ranks_that_issue_different_operations_both_raise_and_name_both(pair, rank, nccl_device):
    mine, theirs = (list(OPERATIONS)[pair[each]] for each in (rank, 1 - rank))
    told = f"Rank {rank} has issued {mine}, but rank {1 - rank} has issued {theirs}"
    with pytest.raises(dist.DistBackendError, match=told):
        OPERATIONS[mine](group := dist.new_group(), 1 - rank)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_messages_meet_by_their_order_whatever_their_tags(rank, nccl_device):
    first, second, answer = full(rank + 1), full(rank + 2), full(rank + 3)
    if rank == 0:
        batch = [(dist.isend, first, 7), (dist.isend, second, 8), (dist.irecv, answer, 0)]
        (work,) = dist.batch_isend_irecv([dist.P2POp(op, x, 1, tag=tag) for op, x, tag in batch])
        work.wait()
    else:
        dist.recv(first, 0, tag=8)
        dist.send(answer, 0)
        dist.recv(second, 0, tag=7)
    assert [each[0].item() for each in (first, second, answer)] == [1, 2, 4]


def use_card_0(rank):
    dist.all_reduce(torch.ones(1, device="cuda:0"))


def test_two_ranks_cannot_use_one_card():
    with pytest.raises(RuntimeError, match="Duplicate GPU detected"):
        spawn(use_card_0, 2, backend="nccl")


def wait_for_a_rank_that_stays_away(rank, aborts):
    group = dist.new_group(timeout=timedelta(seconds=60 if aborts else 1))
    if rank == 0:
        if aborts:
            threading.Timer(0.5, group.abort).start()
        dist.all_reduce(values := full(1), group=group)
        with pytest.raises(dist.DistBackendError, match="was aborted"):
            dist.all_reduce(values, group=group)
    dist.barrier()


def test_an_abort_ends_a_transfer_without_an_error():
    spawn(wait_for_a_rank_that_stays_away, 2, True, backend="nccl", timeout=30)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_the_timeout_ends_the_process():
    with pytest.raises(RuntimeError, match=f"Rank 0 died with exit code -{signal.SIGABRT}"):
        spawn(wait_for_a_rank_that_stays_away, 2, False, backend="nccl", timeout=30)


@pytest.mark.ranks(2)
def test_sync_batch_norm_gives_the_statistics_of_the_whole_batch(rank, nccl_device):
    def run(layer, rows, device):
        values = noise(0, 8, 3, 5)[rows].to(device).requires_grad_()
        (output := layer.to(device)(values)).mul(
            noise(1, 8, 3, 5)[rows].to(device)
        ).sum().backward()
        return output.cpu(), values.grad.cpu()

    whole = nn.BatchNorm1d(3)
    nn.init.normal_(whole.weight)
    synced, rows = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)), slice(0, 3)
    rows = slice(3, 8) if rank else rows
    found, expected = run(synced, rows, nccl_device), run(whole, slice(8), "cpu")
    torch.testing.assert_close(found, [each[rows] for each in expected])
    for parameter in synced.parameters():
        dist.all_reduce(parameter.grad)
    for name, kept in whole.state_dict(keep_vars=True).items():
        theirs = getattr(synced, name)
        pair = (theirs.grad, kept.grad) if kept.requires_grad else (theirs, kept)
        torch.testing.assert_close(*pair, check_device=False)


def fit_with_stock_lightning(rank):
    import lightning as L

    from tests.harness import make_trainer

    module = loops.Module(Job())
    make_trainer("cuda", L.pytorch.strategies.DDPStrategy()).fit(module, loops.own_loader(Job()))


def test_stock_lightnings_race_with_its_own_broadcast_is_not_hidden():
    with pytest.raises(RuntimeError, match="simcard: race"):
        spawn(fit_with_stock_lightning, 2, backend="nccl")
