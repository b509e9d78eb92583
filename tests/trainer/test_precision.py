"""Which plugin runs, with which settings, and what it stores."""

import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy

import lightning_rtx as rtx
from tests.compare import gathered
from tests.harness.frameworks import stock_ddp
from tests.trainer.kit import QUIET, Regressor, as_loader, batches, fit, make_trainer
from tests.versions import WEIGHTS_ONLY


def plugin_of(**kwargs):
    return L.Trainer(accelerator="cpu", **QUIET, **kwargs).precision_plugin


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "32-true", "64-true"])
@pytest.mark.parametrize("by_name", [True, False])
def test_the_strategy_installs_the_plugin_for_the_trainers_flag(precision, by_name):
    plugin = plugin_of(strategy="rtx" if by_name else rtx.RTXStrategy(), precision=precision)
    assert (type(plugin), plugin.precision) == (rtx.RTXPrecision, precision)
    plugin.scaler.set_scale(1024)
    assert pickle.loads(pickle.dumps(plugin)).scaler.get_scale() == 1


def test_a_stock_plugin_hands_over_its_scalers_settings():
    scaler = torch.amp.GradScaler("cpu", init_scale=128, growth_interval=7)
    plugin = plugin_of(strategy="rtx", plugins=MixedPrecision("16-mixed", "cpu", scaler))
    state = plugin.scaler.state_dict()
    assert (state["scale"], state["growth_interval"], state["backoff_factor"]) == (128, 7, 0.5)


def test_other_precisions_are_refused_by_name():
    class Homemade(Precision):
        pass

    with pytest.raises(rtx.ConfigError, match="'16-true'"):
        plugin_of(strategy="rtx", precision="16-true")
    with pytest.raises(rtx.ConfigError, match="Homemade"):
        plugin_of(strategy="rtx", plugins=Homemade())
    with pytest.raises(rtx.ConfigError, match="'fp8'"):
        rtx.RTXPrecision("fp8")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_enable_casts_even_if_set_after_the_trainer_is_made(rank, device, dtype):
    module, trainer, seen = Regressor(), make_trainer(device), set()
    module.net.register_forward_hook(lambda *io: seen.add(io[2].dtype))
    amp = trainer.strategy.config.amp
    amp.init_loss_scaling, amp.max_loss_scaling = 2**25, 2**26
    amp.dtype, amp.enable = dtype, True
    trainer.validate(module, as_loader(batches(rank)), verbose=False)
    trainer.fit(module, as_loader(batches(rank, 1)))
    assert seen == {getattr(torch, dtype)}
    assert trainer.scaler.get_scale() == (2**25 if dtype == "float16" else 1)


@pytest.mark.ranks(2)
def test_two_settings_that_conflict_are_refused():
    with pytest.raises(rtx.ConfigError, match=r"amp\.dtype='float16' conflicts.*bf16-mixed"):
        fit(
            Regressor(),
            [],
            "cpu",
            rtx.RTXStrategy({"amp": {"enable": True}}),
            precision="bf16-mixed",
        )
    strategy = rtx.RTXStrategy({"amp": {"incr_ratio": 3}})
    with pytest.raises(rtx.ConfigError, match=r"amp\.incr_ratio is 3.0 in the config and 4"):
        fit(Regressor(), [], "cpu", strategy, plugins=rtx.RTXPrecision(incr_ratio=4))


@pytest.mark.ranks(2)
def test_the_scale_passes_through_checkpoints_to_and_from_stock(rank, device, tmp_path):
    def stock(scale):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        plugin = MixedPrecision("16-mixed", device, scaler)
        return {"strategy": stock_ddp(DDPStrategy), "plugins": plugin}

    def ours():
        return {"plugins": rtx.RTXPrecision(incr_every_n_steps=6)}

    scales, path = [], None
    for epochs, settings in enumerate([stock(512), ours(), ours(), stock(1)], 1):
        trainer = make_trainer(device, max_epochs=epochs, **settings)
        trainer.fit(Regressor(), as_loader(batches(rank)), ckpt_path=path, **WEIGHTS_ONLY)
        trainer.save_checkpoint(path := tmp_path / f"{epochs}.ckpt")
        scales.append(trainer.scaler.get_scale())
    assert gathered(scales) == [[512, 1024, 2048, 2048]] * 2


@pytest.mark.ranks(2)
def test_on_one_device_the_plugin_waits_for_no_other_rank(rank):
    if rank == 0:
        plugin = rtx.RTXPrecision("32-true")
        trainer = L.Trainer(accelerator="cpu", devices=1, plugins=plugin, max_epochs=1, **QUIET)
        trainer.fit(Regressor(), as_loader([*batches(0), batches(0)[0] * torch.nan]))
        assert plugin.scaler.skipped_steps == 1
