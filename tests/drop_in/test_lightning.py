"""What Lightning's own classes, and scripts written for `ddp`, ask of a strategy and its plugin."""

import copy
import pickle
import warnings

import lightning as L
import lightning_fabric
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.callbacks.throughput_monitor import _plugin_to_compute_dtype
from torch import nn

import lightning_rtx as rtx
from tests.drop_in.scripts import loader_of, network, sgd
from tests.drop_in.test_gradients import FP16, Automatic
from tests.harness import assert_close, exact, fabric_for, make_trainer
from tests.package.scripts import run_python

REGISTRIES = [
    L.pytorch.strategies.StrategyRegistry,
    pytorch_lightning.strategies.StrategyRegistry,
    L.fabric.strategies.STRATEGY_REGISTRY,
    lightning_fabric.strategies.STRATEGY_REGISTRY,
]


@pytest.mark.parametrize("registry", REGISTRIES)
def test_each_ddp_name_has_a_twin_with_the_same_arguments(registry):
    names = [name for name in registry if name.startswith("ddp")]
    assert {"ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"} <= set(names)
    for name in names:
        stock, twin = (
            {"start_method": "popen"} | registry[n]["init_params"] for n in (name, "rtx" + name[3:])
        )
        assert twin == stock


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
def test_the_plugin_passes_for_the_stock_one(precision):
    stock, ours = (
        L.Trainer(accelerator="cpu", devices=2, strategy=name, precision=precision).precision_plugin
        for name in ("ddp", "rtx")
    )
    for plugin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert isinstance(plugin, type(stock))
        assert isinstance(plugin, rtx.RTXPrecision)
        assert _plugin_to_compute_dtype(plugin) == _plugin_to_compute_dtype(stock)
        assert getattr(plugin, "device", None) == getattr(stock, "device", None)


def test_a_strategy_takes_its_precision_as_an_argument():
    for plugin in (
        L.pytorch.plugins.MixedPrecision("bf16-mixed", "cpu"),
        rtx.RTXPrecision("bf16-mixed"),
    ):
        strategy = rtx.RTXStrategy(precision_plugin=plugin)
        found = L.Trainer(accelerator="cpu", strategy=strategy).precision_plugin
        assert (type(found), found.precision) == (rtx.RTXPrecision, "bf16-mixed")
    strategy = rtx.fabric.RTXStrategy(
        precision=L.fabric.plugins.MixedPrecision("bf16-mixed", "cpu")
    )
    found = L.Fabric(accelerator="cpu", strategy=strategy).strategy.precision
    assert (type(found), found.precision) == (rtx.fabric.RTXPrecision, "bf16-mixed")


@pytest.mark.ranks(2)
def test_stochastic_weight_averaging_in_fp16_gives_stocks_model_and_no_warning():
    def fit(strategy):
        module = Automatic(counts=False)
        module.net = nn.Sequential(nn.BatchNorm1d(8), network())
        callbacks = [StochasticWeightAveraging(0.02, 2, 1, device="cpu")]
        make_trainer(strategy=strategy, max_epochs=3, callbacks=callbacks).fit(
            module, loader_of(None)
        )
        return module.net

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_rtx")
        found = fit(rtx.RTXStrategy(FP16))
    assert_close(found, fit("ddp"), 0.01)


@pytest.mark.ranks(2)
def test_static_graph_with_accumulation_is_refused_on_every_route():
    fitter = make_trainer(
        strategy=rtx.RTXStrategy(exact(), static_graph=True),
        callbacks=[GradientAccumulationScheduler({0: 2})],
    )
    with pytest.raises(rtx.ConfigError, match="static_graph"):
        fitter.fit(Automatic(counts=False), loader_of(None))
    with fabric_for(rtx.fabric.RTXStrategy(exact(), static_graph=True)) as fabric:
        model, _ = fabric.setup(net := network(), *sgd(net))
        with pytest.raises(rtx.ConfigError, match="static_graph"), fabric.no_backward_sync(model):
            model(torch.ones(8))


AFTER_FORK = """
import lightning as L, torch, lightning_rtx
from lightning.pytorch.demos.boring_classes import BoringModel
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="rtx_fork", max_steps=2, logger=False)
before = (model := BoringModel()).layer.weight.detach().clone()
trainer.fit(model)
trainer.save_checkpoint("after.ckpt")
saved = torch.load("after.ckpt", weights_only=True)["state_dict"]["layer.weight"]
print("trained and saved:", saved.equal(model.layer.weight), not saved.equal(before))
"""


@pytest.mark.slow
def test_the_main_process_can_save_after_forked_ranks_have_trained(tmp_path):
    assert "trained and saved: True True" in run_python("-c", AFTER_FORK, folder=tmp_path)
