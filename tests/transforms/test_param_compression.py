"""Weights that travel compressed, and error feedback for sharded gradients."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import bits, error, noise
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    comparing_replicas,
    core,
    exact,
    matrix,
    one_process,
    sharded,
)
from tests.harness.models import Net, plain_loss

SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.9)
ROWS = [(1, "int8"), (1, "int4"), (2, "int8"), (2, "int4"), (3, "int8")]
NAME = "blocks.2.up.weight"


def wide():
    return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))


def linear_loss(net, _, step, rank):
    """Its gradient does not depend on the weights, so their rounding cannot change the masters."""
    return (
        sum((p * noise(step + 50 * rank, *p.shape).to(p.device)).sum() for p in net.parameters())
        / 100
    )


def sine_loss(net, tokens, step, rank):
    return net(noise(step + 50 * rank, 8, 256).to(tokens.device)).sin().mean()


@pytest.mark.ranks(3)
@matrix(("stage", "codec"), ROWS, each_front_end=[3])
def test_replicas_are_identical_and_the_run_stays_near_the_exact_one(device, run, stage, codec):
    job = comparing_replicas(Job(optimizer=SGD, clip=0.5))
    found = run(job, sharded(stage, param_compression=codec), device).weights[NAME]
    start, expected = (net.get_parameter(NAME).cpu() for net in (job.build(0), one_process(job)))
    assert 0 < error(found - start, expected - start) < 0.03


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "codec"), ROWS[:4])
def test_a_checkpoint_has_the_exact_weights_and_the_replicas_error_does_not_grow(
    device, stage, codec
):
    def watch(net, _):
        steps.append(net[1].weight.detach().to("cpu", copy=True))

    steps, job = [], Job(wide, linear_loss, partial(torch.optim.SGD, lr=1), range(30))
    found = core(replace(job, watch=watch), sharded(stage, param_compression=codec), device)
    assert_close(found.weights, one_process(job))
    early = steps[1] - one_process(replace(job, steps=range(2)))[1].weight
    assert 0 < (steps[-1] - found.weights["1.weight"]).norm() < 1.2 * early.norm()


@pytest.mark.ranks(2)
@matrix(
    ("stage", "codec", "level"),
    [(1, "int4", None), (2, "int4", None), (2, "int8", "o2"), (3, "int8", None)],
    each_front_end=[1],
)
def test_a_resume_is_exact(device, run, stage, codec, level):
    config = sharded(stage, param_compression=codec, enable_overlap=True)
    config["amp"] = {"enable": True, "dtype": "bf16", "level": level} if level else {}
    config["ring"] |= {"compression": "int4", "error_feedback": True}
    first = run(Job(steps=range(2)), config, device)
    second = run(Job(steps=range(2, 4), resume=first.checkpoint), config, device)
    assert_close(second.weights, run(Job(), config, device).weights, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_an_edit_between_steps_reaches_the_masters(device, stage):
    def watch(net, _):
        net[0].weight.data[100:200].zero_()

    job = Job(wide, linear_loss, partial(torch.optim.SGD, lr=1), watch=watch)
    found = core(job, sharded(stage, param_compression="int4"), device)
    assert_close(found.weights, core(job, sharded(0), device).weights)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "codec"), [(1, "none"), (2, "int8"), (3, "int8")])
def test_overlap_changes_no_bit(device, stage, codec):
    def watch(net, _):  # which reads weights that are still on their way
        seen.append(bits([net.blocks[3].down.weight, net.positions.data]))

    seen, job = [], Job(watch=watch)
    expected = core(job, sharded(stage, param_compression=codec), device)
    fields = {"enable_overlap": True, "param_bucket_size_numel": 2}
    found = core(job, sharded(stage, param_compression=codec, **fields), device)
    assert_close(found.weights, expected.weights, 0)
    assert seen[:4] == seen[4:]


def bytes_in_a_step(device, config, make=wide):
    """For each parameter of the model, frozen or not."""
    with accelerator_for(config, device) as accelerator:
        net, sent = make(), []
        optimizer = torch.optim.SGD(net.parameters())
        model, optimizer = accelerator.prepare(net, optimizer)
        for step in range(3):
            accelerator.backward(sine_loss(model, torch.empty(0, device=device), step, 0))
            optimizer.step()
            optimizer.zero_grad()
            sent.append(accelerator.ring.stats.bytes_sent)
    return (sent[-1] - sent[-2]) / sum(p.numel() for p in net.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "codec", "expected"),
    [(1, "int8", 1.5), (2, "none", 2.5), (2, "int8", 1), (2, "int4", 0.75)],
)
def test_the_weights_count_in_the_rings_bytes(device, stage, codec, expected):
    sharding = {"enable": True, "stage": stage, "param_compression": codec}
    assert bytes_in_a_step(device, {"sharding": sharding}) == pytest.approx(expected, abs=0.07)


@pytest.mark.ranks(2)
def test_frozen_weights_are_not_sent_in_stage_2(device):
    def make():
        return nn.Sequential(wide().requires_grad_(False), nn.Linear(256, 2))

    assert 0 < bytes_in_a_step(device, sharded(2), make) < 0.03


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
@pytest.mark.parametrize("stage", [2, 3])
def test_error_feedback_keeps_the_sum_of_sharded_gradients_close(device, stage, algorithm):
    def missed(feeds_back):
        ring = {"compression": "int4", "error_feedback": feeds_back, "algorithm": algorithm}
        found = core(job, exact(ring=ring, sharding={"enable": True, "stage": stage}), device)
        return (found.weights["1.weight"] - expected).norm()

    job = Job(wide, linear_loss, partial(torch.optim.SGD, lr=1), range(16))
    expected = one_process(job)[1].weight
    assert missed(True) < 0.4 * missed(False)  # one step's error, and not that of 16


@pytest.mark.ranks(2)
def test_a_skipped_step_moves_no_replica(device):
    def loss(net, tokens, step, rank):
        return plain_loss(net, tokens, step, rank) * (torch.nan if (step, rank) == (2, 1) else 1)

    seen = []
    job = Job(Net, loss, watch=lambda net, _: seen.append(bits(net.parameters())))
    core(job, sharded(2, param_compression="int4"), device)
    assert seen[0] != seen[1] == seen[2] != seen[3]


@pytest.mark.ranks(2)
def test_int4_is_refused_in_stage_3():
    with pytest.raises(rtx.ConfigError, match=r"'int4' cannot be used with sharding\.stage=3"):
        core(Job(), sharded(3, param_compression="int4"))
