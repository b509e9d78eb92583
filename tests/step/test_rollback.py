"""A skipped step restores buffers and frozen weights, whatever the script has made of them."""

import warnings
import weakref

import pytest
import torch
from torch import nn

from lightning_rtx._step.rollback import BufferSnapshot
from tests.compare import bits, noise


def layers():
    norms = (nn.BatchNorm1d(4) for _ in range(3))
    return nn.Sequential(*norms, nn.Linear(4, 4).requires_grad_(False))


def step(snapshot, model, keep):
    snapshot.remember()
    for tensor in model.state_dict().values():
        tensor.data.add_(1)
    snapshot.end_micro_batch(keep=True)
    snapshot.end_step([], [], keep=keep, nan_loss=False)


def untrained(model):
    return bits(t for t in model.state_dict(keep_vars=True).values() if not t.requires_grad)


CHANGES = {
    "none": lambda model: None,
    "a new buffer": lambda model: setattr(model[1], "running_mean", noise(0, 4)),
    "a longer one": lambda model: setattr(model[1], "running_mean", noise(0, 9)),
    "a matrix": lambda model: setattr(model[1], "running_mean", noise(0, 2, 2)),
    "None": lambda model: setattr(model[1], "running_mean", None),
    "another dtype": lambda model: model[1].double(),
    "unfrozen": lambda model: model[3].bias.requires_grad_(),
    "a layer gone": lambda model: model.pop(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_followed(change):
    (snapshot := BufferSnapshot()).add_module(model := layers())
    for _ in range(2):
        step(snapshot, model, keep=True)
    CHANGES[change](model)
    before, bias = untrained(model), model[-1].bias.detach().clone()
    step(snapshot, model, keep=False)
    assert untrained(model) == before
    assert model[-1].bias.equal(bias + (change == "unfrozen"))


def test_a_scripted_model_is_restored():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        model = torch.jit.script(layers())
    (snapshot := BufferSnapshot()).add_module(model)
    step(snapshot, model, keep=True)
    before = untrained(model)
    step(snapshot, model, keep=False)
    assert untrained(model) == before


def test_a_large_weight_is_copied_once_its_version_has_moved():
    (snapshot := BufferSnapshot()).add_module(model := nn.Linear(300, 300).requires_grad_(False))
    for number, keep in enumerate([True, True, True, False]):
        before = untrained(model)
        snapshot.remember()
        if number > 1:
            model.weight.add_(1)
        snapshot.end_step([], [], keep=keep, nan_loss=False)
    assert untrained(model) == before


def test_buffers_that_trade_their_lengths_are_restored():
    (snapshot := BufferSnapshot()).add_module(model := layers())
    step(snapshot, model, keep=True)
    model[1].running_mean, model[2].running_mean = noise(0, 6), noise(1, 2)
    before = untrained(model)
    step(snapshot, model, keep=False)
    assert untrained(model) == before


def test_an_activation_that_a_module_keeps_is_freed_when_it_is_replaced():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask, self.weights = nn.Buffer(torch.ones(3)), torch.ones(3)

    (snapshot := BufferSnapshot()).add_module(model := Attention())
    earlier = weakref.ref(model.weights)
    snapshot.remember()
    model.weights = torch.zeros(3)
    assert earlier() is None
