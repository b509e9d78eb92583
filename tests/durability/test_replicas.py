import os
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._session import replicas
from tests.durability import scripts
from tests.durability.launcher import launch
from tests.harness.frameworks import accelerator_for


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
def test_one_flipped_bit_ends_the_run_on_all_ranks(script, device, tmp_path):
    for ending in launch(2, script, scripts.Run(tmp_path, device=device, events=Flip())):
        assert "Ranks 0 and 1 differ in the weights of parameter" in ending.error, ending
        assert "layers.2.bias'" in ending.error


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
        ("the number of steps: 0 and 20", 0, count_more),
        ("learning rate of group 0", 0, lambda _, o, __: o.param_groups[0].update(lr=0.5)),
        (
            "'exp_avg_sq' for parameter '0.bias'",
            2,
            lambda n, o, _: flip(o.state[n[0].bias]["exp_avg_sq"]),
        ),
        ("frozen weights of parameter '1.weight'", 2, lambda net, *_: flip(net[1].weight)),
    ]:
        with pytest.raises(rtx.RingError, match=f"Ranks 0 and 1 differ in .*{name}"):
            train(edit if rank else lambda *_: None, at=at)


@pytest.mark.ranks(2)
def test_an_average_that_only_rank_zero_keeps_is_no_fault(rank):
    def average(net, *_):
        for mean, weight in zip(net[1].parameters(), net[0].parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1 * (rank == 0))
        updated.append(True)

    train(average, at=len(updated := [None]))
    assert updated == [None, True]


@pytest.mark.ranks(2)
def test_between_unlike_cards_rounding_only_warns(rank):
    with mock.patch.object(replicas, "_card", return_value=f"card {rank}"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(lambda net, *_: rank and flip(net[0].bias))
        assert any("come apart by rounding" in str(each.message) for each in caught)
        with pytest.raises(rtx.RingError, match="differ in the weights"):
            train(lambda net, *_: net[0].bias.data.add_(rank))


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
