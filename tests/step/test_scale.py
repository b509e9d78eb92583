"""The loss scale, through the public scaler."""

import io
import math

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import cases, gathered


class Run:
    def __init__(self, **fields):
        self.weight = nn.Parameter(torch.ones(3))
        self.optimizer = torch.optim.SGD([self.weight], 1e-3)
        self.scaler = rtx.LossScaler(**fields)

    def step(self, *, overflow=False, loss=0.0, num_items=None):
        self.optimizer.zero_grad()
        self.scaler.scale(self.weight.sum() * (1 + loss), num_items).backward()
        if overflow:
            self.weight.grad[1] = math.inf
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.scaler.get_scale()


@pytest.mark.ranks(1, 2, 4)
def test_the_scale_follows_paddles_sequences(rank, world_size):
    """One rank takes all 5,666 steps. Several take turns to overflow in the first of each case."""
    ring, steps = rtx.Ring(), slice({1: None, 2: 40, 4: 15}[world_size])
    for case in cases("loss_scale"):
        run = Run(ring=ring, consecutive_overflows=True, **case["config"])
        found = [
            run.step(overflow=flag == "1" and step % world_size == rank)
            for step, flag in enumerate(case["overflow"][steps])
        ]
        assert found == pytest.approx(case["scale_after"][steps], rel=1e-5)
        assert run.scaler.skipped_steps == case["overflow"][steps].count("1")
        assert all(theirs == found for theirs in gathered(found))
    ring.close()


@pytest.mark.parametrize(
    ("fields", "flags", "expected"),
    [
        ({}, "1010101", [64, 64, 32, 32, 32, 32, 16]),
        ({}, "1111", [64, 32, 32, 16]),
        ({}, "1000101", [64, 64, 64, 128, 128, 128, 64]),
        ({"consecutive_overflows": True}, "1010110", [64, 64, 64, 64, 64, 32, 32]),
    ],
)
def test_overflows_count_until_the_scale_next_moves(fields, flags, expected):
    run = Run(init_loss_scaling=64, incr_every_n_steps=3, decr_ratio=0.5, **fields)
    assert [run.step(overflow=flag == "1") for flag in flags] == expected


@pytest.mark.parametrize(
    ("fp16", "flags", "deepspeeds"),
    [
        ({}, "1010101010", [16, 16, 15, 15, 14, 14, 13, 13, 12, 12]),
        ({}, "111111", [16, 15, 14, 13, 12, 11]),
        ({"hysteresis": 1}, "10101", [15, 15, 14, 14, 13]),
        ({"hysteresis": 3}, "1010101", [16, 16, 16, 16, 15, 15, 14]),
        ({"consecutive_hysteresis": True}, "10101101011", [16] * 5 + [15] * 5 + [14]),
    ],
)
def test_a_deepspeed_config_stays_within_one_halving_of_its_scale(fp16, flags, deepspeeds):
    """`deepspeeds` holds the powers of 2 that DeepSpeed's rule gives."""
    run = Run(**dict(rtx.RTXConfig.from_deepspeed({"fp16": {"enabled": True} | fp16}).amp))
    ours = [math.log2(run.step(overflow=flag == "1")) for flag in flags]
    assert {theirs - mine for theirs, mine in zip(deepspeeds, ours, strict=True)} <= {0, 1}
    assert ours.count(16) == deepspeeds.count(16)


def test_set_scale_lands_within_the_bounds():
    scaler = rtx.LossScaler()
    for given, landed in [(0, 1), (1e-8, 1), (1e8, 2**24), (math.inf, 2**24), (torch.tensor(8), 8)]:
        scaler.set_scale(given)
        assert scaler.get_scale() == landed
    for bad in (math.nan, "large", None):
        with pytest.raises(rtx.ConfigError, match="not allowed"):
            scaler.set_scale(bad)
    assert scaler.get_scale() == 8


def test_one_overflow_lowers_the_scale_if_so_set_and_growth_stops_at_the_bound():
    run = Run(decr_every_n_nan_or_inf=1, incr_every_n_steps=1, max_loss_scaling=40_000)
    assert [run.step(overflow=True), run.step(), run.step()] == [32768 * 0.8, 40_000, 40_000]


def test_a_bad_loss_or_no_weight_leaves_the_scale_and_its_counters():
    run = Run(incr_every_n_steps=2)
    run.step()
    assert [run.step(loss=math.nan), run.step(loss=math.inf), run.step(num_items=0)] == [32768] * 3
    assert run.scaler.last_step_skipped
    assert run.step() == 65536
    assert (run.scaler.skipped_steps, run.scaler.last_step_skipped) == (3, False)


@pytest.mark.parametrize(
    ("fields", "scale"),
    [
        ({"enable": False}, 1),
        ({"dtype": "bfloat16"}, 1),
        ({"use_dynamic_loss_scaling": False}, 32768),
    ],
)
def test_a_fixed_scale_still_skips(fields, scale):
    run = Run(incr_every_n_steps=1, **fields)
    assert [run.step(overflow=True), run.step(overflow=True), run.step()] == [scale] * 3
    assert run.weight.tolist() == pytest.approx([0.999] * 3)


@pytest.mark.ranks(2, 4)
def test_skips_that_no_scale_can_cure_end_the_run_on_every_rank(rank):
    run = Run(max_consecutive_skips=3)
    for bad in [True, True, False, True, True]:
        run.step(loss=math.nan if bad and rank == 1 else 0.0)
    with pytest.raises(rtx.DivergenceError, match=r"3 steps in a row.*not finite on rank 1\."):
        run.step(loss=math.nan if rank == 1 else 0.0)

    run = Run(max_consecutive_skips=2, init_loss_scaling=8, decr_ratio=0.5)
    for _ in range(7):  # six bring the scale down to 1
        run.step(overflow=rank == 0)
    with pytest.raises(rtx.DivergenceError, match=r"parameter 0, of shape \[3\]"):
        run.step(overflow=rank == 0)


@pytest.mark.ranks(2)
def test_ranks_with_other_scales_are_refused(rank):
    with pytest.raises(rtx.RingError, match=r"disagree on the loss scale: 8 .* 16 "):
        Run(init_loss_scaling=8 << rank).step()


def test_skips_are_logged_ever_more_rarely(caplog):
    run = Run()
    for _ in range(20):
        run.step(loss=math.nan)
    assert [record.args[-1] for record in caplog.records] == [1, 2, 4, 8, 16]


def test_steps_that_weigh_nothing_are_no_divergence():
    run = Run(max_consecutive_skips=2)
    assert [run.step(num_items=0) for _ in range(5)] == [32768] * 5


def test_a_loss_that_is_always_nan_does_not_hide_an_overflow_for_ever():
    run = Run(decr_ratio=0.5)
    for _ in range(20):
        run.optimizer.zero_grad()
        run.scaler.scale(run.weight.half().float().sum() * 4 + math.nan).backward()
        run.scaler.step(run.optimizer)
        run.scaler.update()
    assert (run.scaler.get_scale(), run.scaler.last_step_skipped) == (8192, False)


def test_a_stored_state_goes_on_where_it_stopped():
    flags = [False, False, True, False, True, True, False, False, False, True]
    whole = Run(incr_every_n_steps=3)
    expected = [whole.step(overflow=flag) for flag in flags]
    found, run = [], Run(incr_every_n_steps=3)
    for flag in flags:
        found.append(run.step(overflow=flag))
        torch.save(run.scaler.state_dict(), file := io.BytesIO())
        run = Run(incr_every_n_steps=3)
        run.scaler.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (found, run.scaler.skipped_steps) == (expected, 4)


def test_states_pass_to_and_from_grad_scaler():
    ours, stock = rtx.LossScaler(), torch.amp.GradScaler("cpu", init_scale=512)
    ours.load_state_dict(stock.state_dict())
    assert ours.get_scale() == 512
    ours.load_state_dict(rtx.LossScaler(enable=False).state_dict())
    assert ours.get_scale() == 512
    stock.load_state_dict(rtx.LossScaler(init_loss_scaling=64).state_dict())
    assert stock.get_scale() == 64
    fixed = rtx.LossScaler(init_loss_scaling=4, use_dynamic_loss_scaling=False)
    fixed.load_state_dict(ours.state_dict())
    assert fixed.get_scale() == 4
    with pytest.raises(rtx.RTXError, match="format 99"):
        ours.load_state_dict({"format": 99})
    with pytest.raises(rtx.ConfigError, match="not the state"):
        ours.load_state_dict({"lr": 1})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init_scale": 4}, "Did you mean 'amp.init_loss_scaling'"),
        ({"decr_ratio": 1}, "amp.decr_ratio=1"),
        ({"incr_ratio": 0.5}, "amp.incr_ratio=0.5"),
        ({"min_loss_scaling": 8, "max_loss_scaling": 4}, "amp.min_loss_scaling=8"),
        ({"init_loss_scaling": 0.5}, "amp.init_loss_scaling=0.5"),
        ({"ring": "int8"}, "give a Ring"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(rtx.ConfigError, match=message):
        rtx.LossScaler(**fields)


@pytest.mark.parametrize("num_items", [-1, math.nan, math.inf, "3", torch.ones(2)])
def test_a_bad_weight_is_refused(num_items):
    with pytest.raises(rtx.ConfigError, match="num_items"):
        Run().step(num_items=num_items)
