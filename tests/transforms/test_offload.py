"""The optimizer's state and the masters in host memory."""

from functools import partial
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm import SingleRank
from lightning_rtx._health import Health
from lightning_rtx._params import ParameterStore, ShardingLayout
from tests.compare import noise
from tests.harness import Job, assert_close, core, exact, loops, matrix, one_process, sharded
from tests.harness.models import Net, plain_loss

OFFLOAD = {"offload": {"enable": True}}


def with_a_bad_batch(net, tokens, step, rank):
    return plain_loss(net, tokens, step, rank) * (torch.nan if (step, rank) == (3, 0) else 1)


def decaying(optimizer, steps):
    return torch.optim.lr_scheduler.StepLR(optimizer, steps, 0.5)


@pytest.mark.ranks(2)
@matrix("stage", [0, 1, 2, 3], each_front_end=[0, 2])
def test_clipping_accumulation_a_scheduler_and_a_skip_follow_one_process(device, run, stage):
    job = Job(loss=with_a_bad_batch, accumulation=2, clip=0.05, scheduler=decaying)
    found = run(job, sharded(stage) | OFFLOAD, device)
    assert found.scaler.skipped_steps == 1
    assert_close(found.weights, one_process(job, device), 1e-4)


@pytest.mark.ranks(2)
@matrix(("stage", "codec"), [(0, "none"), (2, "int8"), (3, "none")], each_front_end=[1])
def test_o2_gives_the_bits_of_a_run_without_offload_and_each_resumes_the_other(
    device, run, stage, codec
):
    plain = sharded(stage, param_compression=codec) | {"amp": {"enable": True, "level": "o2"}}
    plain["amp"]["init_loss_scaling"] = 256
    expected = run(Job(), plain, device).weights
    for before, after in [(plain | OFFLOAD, plain), (plain, plain | OFFLOAD)]:
        first = run(Job(steps=range(2)), before, device)
        second = run(Job(steps=range(2, 4), resume=first.checkpoint), after, device)
        assert_close(second.weights, expected, 0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("run", [loops.trainer, loops.fabric, loops.accelerate])
def test_it_works_on_one_card(device, run):
    job = Job(clip=0.05)
    assert_close(run(job, exact(**OFFLOAD), device).weights, one_process(job, device), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("is_half", [False, True])
def test_the_state_and_the_masters_are_on_the_host_and_the_weights_are_not(is_half):
    dtype, adam = torch.bfloat16 if is_half else torch.float32, partial(torch.optim.Adam, lr=0.1)
    expected, card = nn.Parameter(noise(0, 6, 5)), torch.device("cuda", 0)
    theirs = adam([expected])
    net = nn.ParameterList([nn.Parameter(noise(0, 6, 5).to(card, dtype))])
    (weight,), level = net, "o2" if is_half else "o1"
    store = ParameterStore(
        rtx.RTXConfig(**OFFLOAD),
        ShardingLayout(0, 1, 1),
        SingleRank(),
        Health(),
        level=level,
        steps_in_fp32=is_half,
    )
    store.add_model(net, {weight: noise(0, 6, 5).to(card)} if is_half else {})
    store.add_optimizer(ours := adam([weight]))
    store.distribute(net, SingleRank(), None, card, buckets_mb=[1], shares_buffers=False)
    for step in range(1, 5):
        expected.grad = noise(step, 6, 5, dtype=dtype).float()
        weight.grad = expected.grad.to(card, dtype)
        store.step(ours, ours.step, 1.0)
        theirs.step()
        if step == 2:  # at which torch moves the state to where the weights are
            ours.load_state_dict(store.optimizer_state_dict(ours, is_wanted=True, is_joint=True))
        on_host = [*ours.state[weight].values(), *[store.masters.values.get(weight)] * is_half]
        assert [(each.device.type, each.dtype) for each in on_host] == [("cpu", torch.float32)] * (
            3 + is_half
        )
        assert weight.device == weight.grad.device == card
        assert weight.cpu().equal(expected.to(dtype))


@pytest.mark.ranks(2)
def test_the_ranks_of_a_machine_are_checked_against_its_memory_together():
    state = 8 * sum(p.numel() for p in Net().parameters())
    with mock.patch.object(psutil, "virtual_memory", return_value=mock.Mock(available=1.5 * state)):
        with pytest.raises(rtx.ConfigError, match=r"host memory for the 2 rank\(s\)"):
            core(Job(), exact(**OFFLOAD))
        core(Job(steps=range(1)), sharded(2) | OFFLOAD)
