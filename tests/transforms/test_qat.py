from collections import OrderedDict
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import lightning_rtx as rtx
from tests.compare import gathered, noise
from tests.harness import (
    Job,
    assert_close,
    core,
    exact,
    matrix,
    sharded,
)


def network():
    layers = {"conv": nn.Conv1d(3, 6, 3), "flat": nn.Flatten(), "linear": nn.Linear(48, 9)}
    return nn.Sequential(OrderedDict(layers, last_skip_quant=nn.Linear(9, 2)))


def inputs(step, rank):
    return noise(10 * step + rank, 5, 3, 10) * (1 + rank)


def loss(net, tokens, step, rank):
    return net(inputs(step, rank).to(tokens.device)).square().mean()


def qat(stage=0, **fields):
    return sharded(stage) | {"qat": {"enable": True, **fields}}


JOB = Job(network, loss)


@pytest.mark.ranks(2)
@matrix(("bits", "by_channel"), [(3, True), (12, False)], each_front_end=[0])
def test_the_export_alone_gives_the_models_outputs(device, run, bits, by_channel):
    def integer(function, layer, values):
        steps = (values / layer["input_scale"]).round().clamp(-31, 31)
        weight = layer["weight"] * layer["weight_scale"]
        return function(steps * layer["input_scale"], weight, layer["bias"])

    config = qat(weight_bits=bits, activation_bits=6, channel_wise_abs_max=by_channel)
    found = run(JOB, config, device)
    net, values = found.net.cpu().eval(), inputs(9, 0)
    layers = rtx.export_quantized(net)
    assert list(layers) == ["conv", "linear"]
    peaks = layers["linear"]["weight"].abs().amax(1)
    assert not peaks.is_floating_point()
    assert peaks.max() == 2 ** (bits - 1) - 1
    assert (peaks.min() == peaks.max()) == by_channel
    hidden = integer(functional.conv1d, layers["conv"], values).flatten(1)
    hidden = integer(functional.linear, layers["linear"], hidden)
    expected = functional.linear(hidden, net.last_skip_quant.weight, net.last_skip_quant.bias)
    torch.testing.assert_close(net(values), expected)
    network().load_state_dict(found.weights)


@pytest.mark.ranks(2)
def test_gradients_pass_straight_through(device):
    def watch(net, _):
        torch.testing.assert_close(net.weight.grad, torch.full((3, 4), 2.0, device=device))

    ones = torch.ones(2, 4, device=device)
    job = Job(partial(nn.Linear, 4, 3), lambda net, *_: net(ones).sum(), watch=watch)
    net = core(job, qat(weight_bits=2), device).net.cpu()
    effective = net(torch.eye(4)) - net.bias
    assert all(len(column.round(decimals=4).unique()) <= 3 for column in effective.T)
    assert len(net.weight.unique()) == 12


@pytest.mark.ranks(2)
@matrix("stage", [0, 3], each_front_end=[1])
def test_ranges_follow_all_ranks_good_steps_and_survive_a_resume(device, run, stage):
    def faulty(net, tokens, step, rank):
        if (step, rank) == (2, 1):
            return net(inputs(step, rank).to(device) * 100).sum(), 0
        return loss(net, tokens, step, rank) * (torch.nan if step == 1 else 1), 1

    job = replace(JOB, loss=faulty)
    whole, first = (run(replace(job, steps=range(n)), qat(stage), device) for n in (4, 3))
    second = run(replace(job, steps=range(3, 4), resume=first.checkpoint), qat(stage), device)
    assert_close(second.weights, whole.weights, 0)
    peaks = [max(inputs(step, r).abs().max() for r in range(2 - (step == 2))) for step in (0, 2, 3)]
    expected = 0.81 * peaks[0] + 0.09 * peaks[1] + 0.1 * peaks[2]
    found = gathered(second.net.conv.input_range.item())
    assert found[0] == found[1] == pytest.approx(expected.item())


@pytest.mark.ranks(2)
def test_attention_rounds_its_projections(device):
    def attend(net, *_):
        return net(noise(0, 2, 4, 8).to(device)).square().mean()

    make = partial(nn.TransformerEncoderLayer, 8, 2, 16, 0.0, batch_first=True)
    net = core(Job(make, attend), qat(weight_bits=3, not_quant_pattern=["linear"]), device).net
    layers, plain = rtx.export_quantized(net), make().to(device)
    assert list(layers) == ["self_attn.in_proj", "self_attn.out_proj"]
    keys = "self_attn.in_proj_weight", "self_attn.out_proj.weight"
    rounded = (each["weight"] * each["weight_scale"] for each in layers.values())
    plain.load_state_dict(net.state_dict() | dict(zip(keys, rounded, strict=True)))
    with torch.no_grad():
        torch.testing.assert_close(attend(net.eval()), attend(plain.eval()))


@pytest.mark.ranks(2)
def test_nothing_to_quantise_is_an_error():
    with pytest.raises(rtx.ConfigError, match="no linear or convolution layer"):
        core(JOB, qat(not_quant_pattern=["*"]))
    with pytest.raises(rtx.ConfigError, match="no quantised layer"):
        rtx.export_quantized(core(JOB, exact()).net)
