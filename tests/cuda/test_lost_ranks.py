"""Over NCCL, no transfer fails when a peer is lost. The watchdog must notice, wherever we wait."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx._health import watchdog
from lightning_rtx.testing import spawn
from tests.compare import gathered
from tests.harness import Job, accelerator_for, loops, sharded
from tests.harness.models import Net, plain_loss, random_tokens


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("run", "config"), [(loops.accelerate, {}), (loops.fabric, sharded(2))])
def test_a_frozen_rank_is_reported_and_waited_for(run, config, device, rank):
    frozen, said = gathered(os.getpid())[1], []

    def loss(net, tokens, step, rank):
        if (step, rank) == (2, 1):
            os.kill(frozen, signal.SIGSTOP)
        return plain_loss(net, tokens, step, rank)

    def thaw(text, *arguments):
        said.append(text % arguments)
        os.kill(frozen, signal.SIGCONT)

    (failsafe := threading.Timer(20, os.kill, (frozen, signal.SIGCONT))).start()
    with (
        mock.patch.object(watchdog, "NOTICE_SECONDS", 1),
        mock.patch.object(watchdog._log, "warning", thaw),
    ):
        run(Job(loss=loss), config, device)
    failsafe.cancel()
    assert rank or "for rank 1, which does not answer" in said[0]


def outlive(rank, how, log):
    """Rank 1 is lost in its third step. The launcher here would end rank 0 if rank 1 ended."""
    handler = watchdog.logging.FileHandler(log.with_suffix(f".{rank}"))
    watchdog._log.addHandler(handler)
    net = torch.nn.Sequential(Net(), torch.nn.BatchNorm1d(5))
    with accelerator_for(
        {"ring": {"timeout": 600 if how == "fails" else 2}}, "cuda"
    ) as accelerator:
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
        for step in range(3):
            if (step, rank, how) == (2, 1, "freezes"):  # while the other waits in DDP's broadcast
                os.kill(os.getpid(), signal.SIGSTOP)
            loss = model(random_tokens(step, rank).cuda()).sum()
            if (step, rank) == (2, 1):
                accelerator._session._models.health.close(KeyError("a bad sample"))
                time.sleep(100)
            accelerator.backward(loss)
            optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("how", "told"), [("fails", "KeyError('a bad sample')"), ("freezes", "has died or frozen")]
)
def test_a_rank_that_waits_for_a_lost_one_ends_and_names_it(how, told, tmp_path):
    with pytest.raises(RuntimeError, match=r"Rank 0 died with exit code 1\."):
        spawn(outlive, 2, how, tmp_path / "log", backend="nccl", timeout=60)
    said = (tmp_path / "log.0").read_text()
    assert "Rank 0 lost contact with rank 1" in said
    assert told in said


@pytest.mark.ranks(2)
def test_a_rank_that_has_handled_its_error_is_waited_for_at_a_barrier(rank, nccl_device):
    with pytest.raises(KeyError), rtx.Ring() as ring:  # noqa: PT012
        ring.all_reduce(torch.ones(3, device=nccl_device))
        if rank == 0:
            dist.barrier()
        raise KeyError
    if rank == 1:
        time.sleep(5)
        dist.barrier()
