"""The scalers, strategies and accelerators that releases pickled open, and can train."""

import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness.frameworks import QUIET
from tests.release import freeze, jobs

pytestmark = pytest.mark.parametrize(
    "release", [each for each in jobs.RELEASES if jobs.has(each, "0.3.0")], ids=lambda p: p.name
)


def unpickled(release, name):
    return pickle.loads((release / "pickles" / f"{name}.pkl").read_bytes())


def test_a_scaler_keeps_its_scale_and_its_rule(release):
    scaler, net = unpickled(release, "scaler"), freeze.small_net()
    optimizer = jobs.sgd(net)
    assert scaler.get_scale() == 512
    for _ in range(2):
        (outputs := net(noise(0, 5, 8))).register_hook(lambda gradient: gradient * torch.inf)
        scaler.scale(outputs.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.skipped_steps, scaler.get_scale()) == (2, 128)


def test_a_precision_plugin_keeps_its_scale(release):
    plugin = unpickled(release, "precision")
    assert (plugin.precision, plugin.scaler.get_scale()) == ("16-mixed", 512)


@pytest.mark.ranks(2)
def test_a_strategy_and_a_callback_train(release):
    strategy, callback = unpickled(release, "strategy"), unpickled(release, "callback")
    settings = QUIET | {"strategy": strategy, "callbacks": [callback]}
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, **settings)
    trainer.fit(freeze.Configured(None), DataLoader(noise(1, 36, 8), 3))
    assert strategy.config == rtx.RTXConfig(**jobs.FEEDBACK)
    assert (trainer.global_step, callback.plan.accumulation_steps) == (3, 2)


@pytest.mark.parametrize("name", ["fabric_strategy", "accelerator"])
def test_the_other_front_ends_keep_their_config(release, name):
    with jobs.fresh_accelerate():
        assert unpickled(release, name).config == rtx.RTXConfig(**jobs.FEEDBACK)
