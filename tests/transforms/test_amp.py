import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.adam import adam
from torch.utils.checkpoint import checkpoint

import lightning_rtx as rtx
from lightning_rtx._transforms.casts import _without_dispatch
from tests.compare import error, noise
from tests.harness import (
    Job,
    assert_close,
    comparing_replicas,
    core,
    exact,
    loops,
    make_trainer,
    matrix,
    one_process,
    sharded,
    shared_folder,
)
from tests.harness.frameworks import as_loader
from tests.harness.matrix import FRONT_ENDS
from tests.harness.models import plain_loss

HALF, FULL = torch.float16, torch.float32


def amp(**fields):
    return {"amp": {"enable": True, "init_loss_scaling": 1024, **fields}}


class Ops(nn.Module):
    """Notes the dtype that each of its ops gave."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8))
        self.norm, self.attention = nn.BatchNorm1d(8), nn.MultiheadAttention(8, 2)
        self.matrix = nn.Parameter(torch.eye(8))
        self.seen = {}

    def forward(self, inputs):
        inputs = inputs.float()  # Fabric makes them half
        with rtx.amp_guard():
            guarded = self.first(inputs)
        self.outputs = {
            "first": guarded,
            "second": self.second(guarded),
            "matmul": inputs @ self.matrix,
            "tanh": inputs.tanh(),
            "norm": self.norm(inputs),
            "attention": self.attention(inputs, inputs, inputs)[0],
            "recomputed": checkpoint(lambda x: self.first(x).sin(), inputs, use_reentrant=False),
        }
        self.seen = {name: value.dtype for name, value in self.outputs.items()}
        return sum(value.float().square().mean() for value in vars(self).pop("outputs").values())


def ops_loss(net, tokens, step, rank):
    return net(noise(step, 4, 8).to(tokens.device))


@pytest.mark.ranks(2)
@matrix(
    ("fields", "changes"),
    [
        ({}, {}),
        ({"custom_white_list": ["tanh", "batch_norm"]}, {"tanh": HALF, "norm": HALF}),
        ({"custom_black_list": ["torch.matmul"]}, {"matmul": FULL}),
        (
            {"custom_black_list": ["linear"], "level": "O2"},
            dict.fromkeys(["first", "second", "attention", "recomputed"], FULL),
        ),
        (
            {"custom_black_varnames": ["*second", "*matrix"], "level": "o3"},
            {"second": FULL, "matmul": FULL},
        ),
        (
            {"use_fp16_guard": True},
            dict.fromkeys(["second", "matmul", "attention", "recomputed"], FULL),
        ),
        (
            {"use_fp16_guard": True, "level": "o2"},
            dict.fromkeys(["second", "matmul", "attention", "recomputed"], FULL),
        ),
    ],
    each_front_end=[1, 4, 6],
)
def test_lists_names_and_guards_decide_an_ops_dtype(device, run, fields, changes):
    found = run(Job(Ops, ops_loss, steps=range(2)), exact(**amp(**fields)), device)
    usual = dict.fromkeys(found.net.seen, HALF) | {"tanh": FULL, "norm": FULL}
    assert found.net.seen == usual | changes
    assert found.scaler.skipped_steps == 0
    assert found.net.norm.running_mean.any()
    is_wide = fields.get("level", "o1") == "o1" or "custom_black_varnames" in fields
    assert found.net.second[0].weight.dtype == (FULL if is_wide else HALF)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", FRONT_ENDS)
def test_the_guard_may_stand_around_the_call_of_the_model(device, run):
    guarded = rtx.amp_guard()(ops_loss)
    found = run(Job(Ops, guarded, steps=range(1)), amp(use_fp16_guard=True), device)
    assert found.net.seen["second"] == HALF


class Ones(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.ones(4, 3) + torch.rand(()) * 1e-4 for _ in "ab"])

    def forward(self, _):
        return sum(weight.float().sum() for weight in self.weights)


TINY = Job(Ones, lambda net, x, *_: net(x) * 1e-8, partial(torch.optim.SGD, lr=1e3), clip=1.0)


@pytest.mark.ranks(2)
@matrix("stage", [0, 1, 3], each_front_end=[0, 2])
def test_o2_keeps_updates_and_gradients_that_fp16_cannot_hold(device, run, stage):
    def watch(net, _):
        assert {(p.dtype, p.grad.dtype) for p in net.parameters()} == {(HALF, HALF)}

    config = sharded(stage) | amp(level="o2", init_loss_scaling=2**15)
    first = run(replace(TINY, steps=range(2), watch=watch), config, device)
    second = run(replace(TINY, steps=range(2, 4), resume=first.checkpoint), config, device)
    assert_close(second.weights, one_process(TINY, device), 2e-7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_stepping_in_pieces_changes_no_bit(device, stage):
    class Own(torch.optim.AdamW):
        """An optimizer that is not torch's own is stepped in one call."""

    def train(job):
        calls = []
        job = replace(job, watch=lambda *_: calls.append(update.call_count))
        with mock.patch("torch.optim.adam.adam", wraps=adam) as update:
            return core(job, sharded(stage) | amp(level="o2"), device).weights, calls[1] - calls[0]

    job = Job(
        lambda: nn.Sequential(*(nn.Linear(400, 400) for _ in range(4))),
        lambda net, rows, *_: net(rows).float().square().mean(),
        steps=range(2),
        micro_batch=lambda index, rank: noise(2 * index + rank, 2, 400),
        clip=0.05,
    )
    (pieced, many), (whole, few) = (
        train(job),
        train(replace(job, optimizer=partial(Own, lr=1e-2, eps=1e-4))),
    )
    assert many > few == 1
    assert_close(pieced, whole, 0)


@pytest.mark.ranks(2)
def test_o3_has_no_masters(device):
    found = core(TINY, exact(**amp(level="o3")), device).weights
    assert_close(found, dict.fromkeys(found, torch.ones(4, 3, dtype=HALF)), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("level", "dtype", "stage", "tolerance"),
    [
        ("o2", "fp16", 0, 0.02),
        ("o2", "fp16", 2, 0.02),
        ("o2", "bf16", 1, 0.1),
        ("o3", "fp16", 0, 0.1),
        ("o3", "bf16", 3, 0.3),
    ],
)
def test_half_weights_follow_fp32_with_many_tokens_and_a_resume(
    device, level, dtype, stage, tolerance
):
    def loss(net, tokens, step, rank):
        return plain_loss(net, tokens, step, rank), 3000 + 1000 * rank

    config = sharded(stage) | amp(level=level, dtype=dtype)
    whole = core(comparing_replicas(Job(loss=loss)), config, device)
    assert whole.scaler.skipped_steps == 0
    name, start = "blocks.0.up.weight", Job().build(0).state_dict()
    expected = one_process(Job(loss=loss), device).get_parameter(name).cpu() - start[name]
    assert error(whole.weights[name] - start[name], expected) < tolerance
    first = core(Job(loss=loss, steps=range(2)), config, device)
    second = core(Job(loss=loss, steps=range(2, 4), resume=first.checkpoint), config, device)
    assert_close(second.weights, whole.weights, 0)


@pytest.mark.ranks(2)
def test_o2_takes_an_edit_of_the_half_weights(device):
    def watch(net, _):
        net.weights[0].data[0] = 5

    found = core(replace(TINY, watch=watch), exact(**amp(level="o2")), device).weights
    assert found["weights.0"][0].tolist() == pytest.approx([5 - 3e-5] * 3, abs=1e-6)
    assert_close({"rest": found["weights.0"][1:]}, {"rest": one_process(TINY).weights[0][1:]}, 2e-6)


@pytest.mark.ranks(2)
def test_the_plugin_keeps_masters_under_stock_ddp_and_for_a_second_fit(device, rank):
    plugin, module = rtx.RTXPrecision(level="o2"), loops.Module(TINY)
    trainer = make_trainer(device, strategy="ddp", plugins=[plugin])
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, as_loader(TINY.batches(rank)[:2]))
    trainer.save_checkpoint(path := shared_folder() / "saved.ckpt")
    found = torch.load(path, weights_only=True)["state_dict"]["net.weights.0"]
    torch.testing.assert_close(found, one_process(TINY).weights[0], atol=2e-7, rtol=0)
    assert copy.deepcopy(module.net)(None) == 24


@pytest.mark.ranks(2)
@matrix(
    ("fields", "message"),
    [
        ({"custom_white_list": ["softmx"]}, "'softmx', which is no op.* softmax"),
        ({"custom_black_list": ["view"]}, "'view', which is no op"),
        (
            {"custom_white_list": ["matmul"], "custom_black_list": ["matmul_v2"]},
            "'matmul' is in both",
        ),
        ({"custom_black_varnames": ["blocks.0.upp"]}, r"matches nothing.* (net\.)?blocks\.0\.up"),
        ({"use_bf16_guard": True}, "use_bf16_guard cannot .* amp.use_fp16_guard"),
    ],
    each_front_end=[3],
)
def test_what_cannot_act_is_refused(run, fields, message):
    with pytest.raises(rtx.ConfigError, match=message):
        run(Job(), amp(**fields))


def test_only_what_casts_takes_a_level():
    with pytest.raises(rtx.ConfigError, match="LossScaler, which casts nothing"):
        rtx.LossScaler(level="o2")
    with pytest.raises(rtx.ConfigError, match="'bf16-true', which casts no op"):
        rtx.RTXPrecision("bf16-true", level="o2")
    with rtx.amp_guard():
        assert (torch.eye(2) @ torch.eye(2)).dtype == FULL


def test_the_copy_of_a_composite_function_keeps_its_defaults_and_its_closure():
    """In torch 2.16, `Tensor.backward` has a keyword-only argument."""
    enclosed = 1

    def composite(positional=2, *, keyword=3):
        return enclosed, positional, keyword

    assert _without_dispatch(composite)() == (1, 2, 3)
