import os
import re
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.local_sgd import LocalSGD
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._session import replicas
from tests.compare import noise
from tests.durability import scripts
from tests.durability.launcher import launch, weights_of
from tests.harness import EXACT, accelerator_for, assert_close


def flip(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor).data
    tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).view(-1)[3] ^= 1 << 9


class Flip(scripts.Events):
    has_flipped = False

    def step(self, step, net):
        replicas.EVERY_STEPS = 5
        if (step, os.environ["RANK"], self.has_flipped) == (1, "1", False):
            self.has_flipped = flip(net.layers[2].bias) or True


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_one_flipped_bit_is_reported_once_and_the_run_goes_on(script, device, tmp_path):
    weights_of(endings := launch(2, script, scripts.Run(tmp_path, device=device, events=Flip())))
    for ending in endings:
        (said,) = re.findall("Ranks 0 and 1 differ in .*", ending.log)
        assert re.search("the weights of parameter .*layers.2.bias'", said)


def train(edit, config=None, at=1):
    """`edit` gets the model, the optimizer and the accelerator, before that step."""
    with (
        accelerator_for(config or {}) as accelerator,
        mock.patch.object(replicas, "EVERY_STEPS", 2),
    ):
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
        model, optimizer = accelerator.prepare(net, torch.optim.Adam(net[0].parameters()))
        for step in range(5):
            if step == at:
                edit(net, optimizer, accelerator)
            accelerator.backward(model(torch.ones(8)).float().mean())
            optimizer.step()
            optimizer.zero_grad()


def count_more(_net, _optimizer, accelerator):
    accelerator._session.state.steps += 20


@pytest.mark.ranks(2)
def test_each_kind_of_difference_is_named(rank):
    for name, at, edit in [
        ("learning rate of group 0", 0, lambda _, o, __: o.param_groups[0].update(lr=0.5)),
        (
            "'exp_avg_sq' for parameter '0.bias'",
            2,
            lambda n, o, _: flip(o.state[n[0].bias]["exp_avg_sq"]),
        ),
        ("frozen weights of parameter '1.weight'", 2, lambda net, *_: flip(net[1].weight)),
    ]:
        with pytest.warns(UserWarning, match=f"Ranks 0 and 1 differ in .*{name}"):
            train(edit if rank else lambda *_: None, at=at)


@pytest.mark.ranks(2)
def test_ranks_that_start_with_other_steps_or_weights_raise(rank):
    for name, edit in [
        ("the number of steps: 0 and 20", count_more),
        ("the weights of parameter '0.bias'", lambda net, *_: flip(net[0].bias)),
    ]:
        with pytest.raises(rtx.RingError, match=f"Ranks 0 and 1 differ in {name}"):
            train(edit if rank else lambda *_: None, at=0)


@pytest.mark.ranks(2)
def test_an_average_that_only_rank_zero_keeps_is_no_fault(rank):
    def average(net, *_):
        for mean, weight in zip(net[1].parameters(), net[0].parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1 * (rank == 0))
        updated.append(True)

    train(average, at=len(updated := [None]))
    assert updated == [None, True]


class Dealt(torch.optim.Optimizer):
    """As distributed Muon, it keeps each momentum on one rank, which broadcasts the weights."""

    @torch.no_grad()
    def step(self, closure=None):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            if (owner := index % dist.get_world_size()) == dist.get_rank():
                parameter -= 0.01 * momentum.lerp_(parameter.grad, 0.5)
            dist.broadcast(parameter, owner)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["dealt", "LocalSGD", "LocalSGD that can stop"])
def test_state_that_is_meant_to_differ_gives_stocks_weights_and_no_warning(rank, kind):
    def run(config):
        with accelerator_for(config) as accelerator:
            torch.manual_seed(0)
            make = partial(Dealt, defaults={}) if kind == "dealt" else torch.optim.Adam
            model, optimizer = accelerator.prepare(net := nn.Linear(8, 8), make(net.parameters()))
            for is_local in (kind != "dealt", False):
                with LocalSGD(accelerator, model, 2, is_local) as local:
                    for step in range(5):
                        assert not (config and "stop" in kind and accelerator.should_stop)
                        accelerator.backward(model(noise(2 * step + rank, 8)).square().mean())
                        optimizer.step()
                        optimizer.zero_grad()
                        local.step()
            if config:
                accelerator._session.release_signals()
        return net

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(replicas, "EVERY_STEPS", 2),
    ):
        warnings.simplefilter("always")
        assert_close(run(EXACT), run(None), 1e-6)
    assert not [each for each in caught if "differ" in str(each.message)]


@pytest.mark.ranks(2)
def test_the_first_step_after_a_load_is_checked(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        net = nn.Linear(8, 8)
        model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))

        def step():
            accelerator.backward(model(torch.ones(8)).mean())
            optimizer.step()
            optimizer.zero_grad()

        step()  # the next regular check is now far away
        accelerator.save_state(tmp_path / "saved")
        accelerator.load_state(tmp_path / "saved")
        if rank:
            flip(net.bias)
        with pytest.raises(rtx.RingError, match="differ in the weights of parameter 'bias'"):
            step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bypasses_ddp", [False, True])
def test_gradients_that_were_not_averaged_get_a_warning(bypasses_ddp, rank):
    with accelerator_for({}) as accelerator, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net = nn.Linear(8, 8)
        model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
        called = net if bypasses_ddp else model
        accelerator.backward(called(torch.full((8,), rank + 1.0)).mean())
        optimizer.step()
    assert sum("gradients differ" in str(each.message) for each in caught) == bypasses_ddp
