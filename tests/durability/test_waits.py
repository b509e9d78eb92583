"""Waits and lost ranks: what each rank says."""

import contextlib
import multiprocessing.util
import os
import re
import signal
import time
from dataclasses import dataclass, replace
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm.activity import BARRIER, EXCHANGE, FORWARD
from lightning_rtx._health import arrivals, watchdog
from lightning_rtx._health.diagnosis import Status, rank_out_of_the_loop
from lightning_rtx._params import optimizer_state
from tests.durability import scripts
from tests.durability.faults import Fault
from tests.durability.launcher import launch, weights_of
from tests.durability.test_saves import FEEDBACK

DIAGNOSIS_SECONDS = 10
"""The manual allows so long for asking the other ranks, after the timeout."""
RING = {"ring": {"algorithm": "ring", "timeout": 30}}


@pytest.mark.parametrize("script", scripts.SCRIPTS)
@pytest.mark.parametrize(("kind", "victim"), [("SIGKILL", 2), ("exception", 0)])
def test_every_survivor_names_the_first_cause(script, kind, victim, tmp_path):
    endings = launch(4, script, scripts.Run(tmp_path, RING, events=Fault(kind, victim, 1)))
    for ending in endings[:victim] + endings[victim + 1 :]:
        assert f"lost contact with rank {victim} on" in ending.error, ending
        assert ("has died" if kind == "SIGKILL" else "Injected('from nowhere')") in ending.error


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "calls"), [(0, 300), (1, 300), (1, 0)])
def test_a_rank_that_freezes_in_a_save_is_named_soon_after_the_timeout(victim, calls, tmp_path):
    fault = Fault("SIGSTOP", victim, 1, calls, in_save=True, mark=tmp_path / "frozen")
    run = scripts.Run(tmp_path, {"ring": {"timeout": 2}}, events=fault)
    survivor = launch(2, scripts.transformers, run, limit=30)[1 - victim]
    assert (survivor.code, f"lost contact with rank {victim} " in survivor.error) == (1, True)
    assert 2 < survivor.time - fault.mark.stat().st_mtime < 2 + DIAGNOSIS_SECONDS


def test_ranks_in_a_frameworks_own_collective_name_it_too():
    for rank, ending in enumerate(launch(3, die_before_a_forward)):
        assert rank == 1 or "lost contact with rank 1 on" in ending.error, ending


def die_before_a_forward():
    accelerator = rtx.accelerate.RTXAccelerator(cpu=True)
    model = accelerator.prepare(nn.BatchNorm1d(2))
    if accelerator.process_index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(2, 2))
    accelerator.wait_for_everyone()


@dataclass
class Dawdling(scripts.Events):
    def step(self, step, net):
        watchdog.NOTICE_SECONDS = 1
        if (step, os.environ["RANK"]) == (2, "1"):
            time.sleep(5)


@pytest.mark.slow
def test_a_long_wait_is_reported_once_with_its_rank_and_the_run_goes_on(tmp_path):
    run = scripts.Run(tmp_path, epochs=1, events=Dawdling())
    weights_of(endings := launch(4, scripts.accelerate, replace(run, layout="by step")))
    said = [re.findall("lightning-rtx: rank . has waited.*", each.log) for each in endings]
    assert list(map(len, said)) == [1, 0, 1, 1]
    pattern = (
        r"in the exchange of gradients, for rank 1, which is in DDP's forward after 2 exchange"
    )
    assert all(re.search(pattern, line) for lines in said for line in lines), said


def unequal(front_end, has_buffers, config, ends_with):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2) if has_buffers else nn.Tanh())
    optimizer = torch.optim.SGD(net.parameters())
    config = config | {"ring": config.get("ring", {}) | {"timeout": 6}}
    if front_end == "fabric":
        front = L.Fabric(strategy=rtx.fabric.RTXStrategy(config), **scripts.shape())
        front.launch()
        (model, optimizer), barrier = front.setup(net, optimizer), front.barrier
    else:
        front = rtx.accelerate.RTXAccelerator(config, cpu=True)
        (model, optimizer), barrier = front.prepare(net, optimizer), front.wait_for_everyone
    for _ in range(3 + int(os.environ["RANK"])):
        front.backward(model(torch.randn(4, 2)).sum())
        optimizer.step()
    if ends_with == "a barrier":
        barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("fabric", False, {}, "a barrier"),
        ("accelerate", True, {}, "a barrier"),
        ("accelerate", False, {"ring": {"enable": False}}, "a barrier"),
        ("fabric", False, {"sharding": {"enable": True, "stage": 2}}, "a barrier"),
        ("accelerate", False, {}, "its exit"),
    ],
    ids=str,
)
def test_unequal_batch_counts_are_named_in_the_notice_and_in_the_timeouts_error(case):
    short, long = launch(2, unequal, *case, limit=30)
    assert case[-1] == "its exit" or re.search("has waited .* unequal numbers", short.log), short
    assert "unequal numbers of training batches" in long.error + long.log, long
    assert case[-1] == "its exit" or "unequal numbers of training batches" in short.error, short


def test_only_a_rank_that_has_left_the_loop_while_another_trains_is_suspected():
    ahead, behind = Status(exchanges=5, wait=EXCHANGE), Status(exchanges=4, wait=BARRIER)
    for mine, theirs, suspect in [
        ({}, {}, 1),
        ({"wait": FORWARD, "exchanges": 4}, {}, 1),
        ({}, {"wait": None, "is_closed": True}, 1),
        ({}, {"wait": None}, None),  # it works alone
        ({}, {"wait": FORWARD}, None),
        ({}, {"wait": None, "is_closed": True, "exchanges": 5}, None),
        ({"wait": None}, {}, None),  # the other has yet to come to the barrier
        ({"wait": BARRIER}, {}, None),
        ({"wait": None, "has_lost_contact": True}, {}, 1),  # its own wait has timed out first
    ]:
        statuses = {0: ahead._replace(**mine), 1: behind._replace(**theirs)}
        assert rank_out_of_the_loop(statuses) == suspect


def late_after_sends_of_its_own():
    accelerator = rtx.accelerate.RTXAccelerator(cpu=True)
    model, optimizer = accelerator.prepare(
        net := nn.Linear(2, 2), torch.optim.SGD(net.parameters())
    )
    rank, value = accelerator.process_index, torch.zeros(1)
    for peer in (0,) if rank else (1, 2):
        (dist.send if rank else dist.recv)(value, peer)
    for step in range(3):
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        time.sleep(5 * ((rank, step) == (2, 1)))
        dist.gather(value, None if rank else [value.clone() for _ in range(3)])
    accelerator.end_training()


@pytest.mark.slow
def test_a_wait_that_looks_like_a_deadlock_is_not_ended():
    assert [each.code for each in launch(3, late_after_sends_of_its_own)] == [0] * 3


class FreezesInAGather(scripts.Events):
    def saving(self, step):
        def freeze(*_, **__):
            os.kill(os.getpid(), signal.SIGSTOP)

        if os.environ["RANK"] != "0":
            return contextlib.nullcontext()
        return mock.patch.object(optimizer_state, "collect_states", freeze)


@pytest.mark.slow
def test_a_rank_that_freezes_while_a_save_gathers_shards_is_named(tmp_path):
    config = {"ring": {"timeout": 4}, "sharding": {"enable": True, "stage": 1}}
    run = scripts.Run(tmp_path, config, events=FreezesInAGather())
    frozen, *survivors = launch(3, scripts.accelerate, run)
    assert (frozen.code, frozen.error) == (-signal.SIGKILL, ""), frozen
    for each in survivors:
        assert re.search("lost contact with rank 0 .*has died or frozen", each.error), survivors


class RankZeroFailsBeforeItsSecondSave(scripts.Events):
    def saving(self, step):
        if os.environ["RANK"] == "0" and step > scripts.SAVE_EVERY:
            # Its store outlives its heartbeat, as when a loader's workers are slow to end.
            multiprocessing.util.Finalize(None, time.sleep, (3,), exitpriority=-1)
            raise OSError("on the way to a save")
        return mock.patch.object(arrivals, "_DOUBT_SECONDS", 5)


@pytest.mark.slow
def test_ranks_that_wait_to_save_name_rank_zero_after_it_has_cleared_the_store(tmp_path):
    run = scripts.Run(tmp_path, FEEDBACK, events=RankZeroFailsBeforeItsSecondSave())
    _, *survivors = launch(3, scripts.accelerate, run)
    for each in survivors:
        assert re.search("lost contact with rank 0 .*on the way to a save", each.error), survivors


def lose_rank_0_while_the_others_wait_for_its_shard(kind, call, path):
    config = {"ring": {"timeout": 3}, "sharding": {"enable": True, "stage": 3}}
    (fabric := L.Fabric(strategy=rtx.fabric.RTXStrategy(config), **scripts.shape())).launch()
    net = nn.Linear(64, 64)
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    fabric.backward(model(torch.ones(2, 64)).sum())
    optimizer.step()
    fabric.barrier()
    if fabric.global_rank == 0:
        time.sleep(0.5)
        os.kill(os.getpid(), getattr(signal, kind))
    if call == "save":
        fabric.save(path, {"optimizer": optimizer, "model": model})
    else:
        net.weight.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["save", "read"])
@pytest.mark.parametrize("kind", ["SIGKILL", "SIGSTOP"])
def test_ranks_that_wait_to_gather_shards_name_a_lost_rank_0(kind, call, tmp_path):
    script = lose_rank_0_while_the_others_wait_for_its_shard
    for ending in launch(3, script, kind, call, tmp_path / "last.ckpt", limit=30)[1:]:
        assert ending.code == 1, ending
        assert re.match("RingError: .*lost contact with rank 0 ", ending.error), ending


def freeze_while_ddp_looks_for_unused_parameters():
    dist.init_process_group("gloo")  # with its own timeout of half an hour
    config = {"ring": {"timeout": 2}, "local_steps": {"enable": True}}
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    accelerator = rtx.accelerate.RTXAccelerator(config, cpu=True, kwargs_handlers=handlers)
    net = nn.Linear(2, 2)
    net.unused = nn.Parameter(torch.ones(1))
    model = accelerator.prepare(net)
    if accelerator.process_index:
        os.kill(os.getpid(), signal.SIGSTOP)
    accelerator.backward(model(torch.ones(2)).sum())


@pytest.mark.slow
def test_a_wait_inside_backward_for_a_frozen_rank_ends_at_the_rings_timeout():
    survivor, _ = launch(2, freeze_while_ddp_looks_for_unused_parameters, limit=30)
    assert survivor.code == 1, survivor
    assert "lost contact with rank 1 " in survivor.error + survivor.log
