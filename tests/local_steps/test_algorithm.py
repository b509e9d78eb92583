"""Local steps compute what their description says, under every front end."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._local_steps.fragments import deal
from lightning_rtx._local_steps.workers import workers_of
from tests.compare import assert_same_on_all_ranks, bits, error, gathered
from tests.harness import Job, assert_close, loops, models, one_process
from tests.harness.frameworks import on_machines_of
from tests.local_steps.reference import FIELDS, local, simulated

pytestmark = pytest.mark.filterwarnings("ignore:A run of .* is too short")
LOOPS = [loops.trainer, loops.fabric, loops.accelerate, loops.plain_ddp]
JOB = Job(steps=range(8))
SGD = partial(torch.optim.SGD, lr=0.5)


def singles():
    return [[rank] for rank in range(dist.get_world_size())]


def counted(net, tokens, index, rank):
    return models.plain_loss(net, tokens, index, rank), (3 * rank + index) % 5


def poisoned(net, tokens, index, rank):
    return models.plain_loss(net, tokens, index, rank) * (
        math.nan if (index, rank) == (4, 1) else 1
    )


def frozen():
    net = models.Net()
    net.blocks[1].requires_grad_(False)
    return net


JOBS = {
    "plain": JOB,
    "clipped and accumulated": replace(JOB, clip=0.01, accumulation=2, optimizer=SGD),
    "weighted": replace(JOB, loss=counted, accumulation=2, optimizer=SGD),
    "a bad batch": replace(JOB, loss=poisoned),
    "frozen": replace(JOB, make=frozen),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("loop", LOOPS)
def test_each_rank_of_one_machine_is_a_worker(loop, name, device):
    result = loop(JOBS[name], local(), device)
    assert_close(result.weights, simulated(JOBS[name], singles()))
    assert_same_on_all_ranks(result.net.parameters())
    assert result.scaler.skipped_steps == (name == "a bad batch")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.usefixtures("movable_ranks")
def test_a_machine_is_a_worker_whose_ranks_stay_identical(device, loop):
    def watch(net, _):
        states.append(gathered(bits(net.parameters())))

    states, job = [], replace(JOBS["weighted"], watch=watch)
    with on_machines_of(2):
        result = loop(job, local(), device)
    assert_close(result.weights, simulated(job, [[0, 1], [2, 3]]))
    assert all(a == b != c == d for a, b, c, d in states)
    assert_same_on_all_ranks(result.net.parameters())


@pytest.mark.ranks(3)
def test_machines_may_have_unequal_numbers_of_cards():
    with on_machines_of(1 if dist.get_rank() == 2 else 2):
        result = loops.plain_ddp(JOB, local())
    assert_close(result.weights, simulated(JOB, [[0, 1], [2]]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "fields", [{"every": 1, "overlap_steps": 0}, {"every": 5, "overlap_steps": 4}]
)
def test_other_periods_and_delays(device, fields):
    assert_close(
        loops.fabric(JOB, local(**fields), device).weights, simulated(JOB, singles(), **fields)
    )


@pytest.mark.ranks(2)
def test_averaging_after_each_step_of_sgd_is_ddp(device):
    job = replace(JOBS["weighted"], watch=lambda net, _: assert_same_on_all_ranks(net.parameters()))
    config = local(every=1, overlap_steps=2, outer_lr=1, outer_momentum=0)
    assert_close(loops.accelerate(job, config, device).weights, one_process(job))


def untied():
    """transformers saves tied weights only for its own models."""
    net = models.Net()
    net.head.weight = nn.Parameter(net.head.weight.detach().clone())
    return net


def sample_loss(net, batch, *_):
    return nn.functional.cross_entropy(
        net(batch["inputs"]).flatten(0, 1), batch["labels"].flatten()
    )


def token_loss(net, batch, *_):
    return sample_loss(net, batch), batch["labels"].numel()


DATA = [
    {"inputs": row, "labels": row.flip(0)} for i in range(24) for row in models.random_tokens(i, 0)
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loss", [sample_loss, token_loss])
@pytest.mark.parametrize("loop", [loops.trainer, loops.accelerate, loops.transformers])
@pytest.mark.parametrize("shares", [None, [3, 1]])
def test_workers_weigh_as_their_shares_of_the_elastic_batch(device, loop, shares, loss):
    def recording(net, batch, *rest):
        if torch.is_grad_enabled() and len(batch["inputs"]) > 1:
            seen.append(batch)
        return loss(net, batch, *rest)

    seen, elasticity = [], {"enabled": True, "global_batch_size": 8, "shares": shares}
    job = Job(untied, recording, dataset=DATA, batch_size=6, optimizer=SGD)
    result = loop(job, local(sections={"elasticity": elasticity}), device)
    ranks = gathered(seen)
    assert [len(each[0]["inputs"]) for each in ranks] == ([6, 2] if shares else [4, 4])
    steps = [[[(batch, 0)] for batch in step] for step in zip(*ranks, strict=True)]
    assert len(steps) == 9
    assert_close(result.weights, simulated(replace(job, loss=token_loss), singles(), steps=steps))


def moved(weights):
    start = JOB.build(0).state_dict()
    return torch.cat([(weights[name] - start[name]).flatten() for name in start])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("ring", [{}, {"error_feedback": True}, {"algorithm": "ring"}], ids=str)
def test_a_compressed_run_is_close_and_repeats_bit_for_bit(ring, device):
    config = local(sections={"ring": {"compression": "int8", **ring}})
    first, again = (loops.fabric(JOB, config, device) for _ in range(2))
    assert 0 < error(moved(first.weights), moved(simulated(JOB, singles()).state_dict())) < 0.03
    assert bits(first.weights.values()) == bits(again.weights.values())
    assert_same_on_all_ranks(first.net.parameters())


@pytest.mark.ranks(2)
def test_error_feedback_sends_what_rounding_has_lost(device):
    def linear(net, *_):
        return (
            net.weight * torch.arange(4096.0).view(64, 64).sin().pow(9).to(net.weight.device)
        ).sum()

    job = Job(partial(nn.Linear, 64, 64, bias=False), linear, SGD, range(30))

    def lost(**ring):
        config = local(sections={"ring": {"compression": "int4", **ring}})
        return error(
            loops.trainer(job, config, device).weights["weight"], simulated(job, singles()).weight
        )

    assert lost(error_feedback=True) < lost() / 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("offload", [False, True])
def test_o2_exchanges_the_masters(device, offload):
    """The steps are far below the spacing of the half weights."""
    job = Job(
        partial(nn.Linear, 40, 40),
        lambda net, _, __, rank: (
            net(torch.full((40,), rank + 1.0).to(net.weight.device)).float().sum()
        ),
    )
    job = replace(job, optimizer=partial(torch.optim.SGD, lr=1e-5), steps=range(8))
    amp = {"enable": True, "dtype": "bf16", "level": "o2"}
    result = loops.fabric(job, local(sections={"amp": amp, "offload": {"enable": offload}}), device)
    assert_close(result.weights, simulated(job, singles()), 1e-7)


@pytest.mark.ranks(2)
def test_an_overflow_on_one_worker_skips_the_step_and_lowers_the_scale_on_all(device):
    def overflowing(net, tokens, index, rank):
        return models.plain_loss(net, tokens, index, rank) * (1e9 if (index, rank) == (4, 1) else 1)

    amp = {"enable": True, "init_loss_scaling": 64, "decr_every_n_nan_or_inf": 1}
    result = loops.trainer(
        replace(JOB, loss=overflowing, optimizer=SGD), local(sections={"amp": amp}), device
    )
    assert (result.scaler.skipped_steps, result.scaler.get_scale()) == (1, pytest.approx(64 * 0.8))
    assert_close(
        result.weights, simulated(replace(JOB, loss=poisoned, optimizer=SGD), singles()), 2e-3
    )


@pytest.mark.ranks(2)
def test_the_link_carries_a_turn_at_each_step_and_no_gradient():
    def watch(*_):
        sent.append(rings[0].stats.bytes_sent)

    def make():
        return nn.Sequential(nn.Linear(64, 1024, bias=False), nn.Linear(1024, 64, bias=False))

    sent, rings, model = [], [], nn.parallel.DistributedDataParallel(make())
    optimizer = SGD(model.parameters())
    with rtx.Ring(
        compression="none", local_steps=FIELDS | {"every": 2, "overlap_steps": 0}
    ) as ring:
        rings.append(ring)
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, enable=False)
        for _ in range(6):
            scaler.scale(model(torch.ones(64)).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            watch()
    assert sent == [4 * 64 * 1024 * step for step in range(1, 7)]


@given(st.lists(st.lists(st.integers(0, 700), max_size=3), max_size=8), st.integers(1, 40))
def test_every_row_takes_one_turn_and_the_turns_are_even(shapes, every):
    deal(turns := [[] for _ in range(every)], dict(enumerate(shapes)))
    pieces = sorted(piece for turn in turns for piece in turn)
    for number, shape in enumerate(shapes):
        rows = [r for p in pieces if p.number == number for r in range(p.start, p.stop)]
        assert rows == list(range((shape or [1])[0] if math.prod(shape) else 0))
    loads = [sum(piece.numel for piece in turn) for turn in turns]
    assert max(loads) - min(loads) <= max((piece.numel for piece in pieces), default=0)


@pytest.mark.parametrize(
    ("machines", "sizes"),
    [
        ([(3, "a")] * 3, [1, 1, 1]),
        ([(2, "a")] * 4, [2, 2]),
        ([(3, "a")] * 3 + [(2, "b")] * 2 + [(2, "c")] * 2, [3, 2, 2]),
        ([(None, "a"), (None, "a"), (None, "b")], [2, 1]),
    ],
)
def test_workers_follow_the_launcher_or_else_the_hosts(machines, sizes):
    assert list(map(len, workers_of(machines))) == sizes


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (local(sections={"sharding": {"enable": True}}), "local_steps.enable .* sharding.enable"),
        (local(sections={"tuning": {"enable": True}}), "local_steps.enable .* tuning.enable"),
        (local(sections={"ring": {"enable": False}}), "local_steps.enable .* ring.enable"),
        (local(overlap_steps=3), "overlap_steps=3 .* at most 2"),
    ],
)
def test_what_cannot_act_is_refused_by_name(config, message):
    with pytest.raises(rtx.ConfigError, match=message):
        loops.trainer(JOB, config)


@pytest.mark.ranks(2)
def test_lbfgs_is_refused():
    with pytest.raises(rtx.ConfigError, match="LBFGS cannot be used with local_steps"):
        loops.trainer(replace(JOB, optimizer=torch.optim.LBFGS), local())
