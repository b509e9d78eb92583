"""Code that was written for `GradScaler`, on a front end's scaler."""

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness import EXACT, accelerator_for

pytestmark = pytest.mark.ranks(1)
FP16 = EXACT | {"amp": {"enable": True, "init_loss_scaling": 256}}


def stepper(accelerator):
    model, optimizer = accelerator.prepare(
        net := nn.Linear(4, 1), torch.optim.SGD(net.parameters())
    )

    def step(factor=1.0):
        accelerator.backward(model(noise(0, 4).to(accelerator.device)).sum() * factor)
        optimizer.step()
        optimizer.zero_grad()
        return accelerator.scaler.get_scale()

    return step


@pytest.mark.parametrize(("config", "scale"), [(EXACT, 1), (FP16, 256)])
def test_it_can_be_read_in_every_precision(config, scale):
    plugin = rtx.RTXPrecision("16-mixed" if scale > 1 else "bf16-mixed", init_loss_scaling=256)
    with accelerator_for(config) as accelerator:
        for scaler in (accelerator.scaler, plugin.scaler):
            assert isinstance(scaler, torch.amp.GradScaler)
            assert scaler._scale.item() == scaler._get_scale_async().item() == scale
            assert (scaler._enabled, scaler._get_growth_tracker()) == (scale > 1, 0)
            assert (scaler.get_growth_factor(), scaler.get_growth_interval()) == (2, 1000)


def test_edits_of_its_scale_and_settings_act(device):
    with accelerator_for(FP16, device) as accelerator:
        scaler, step = accelerator.scaler, stepper(accelerator)
        scaler._unscale_grads_ = scaler._unscale_grads_
        (held := scaler._scale).fill_(64)
        assert step() == 64
        scaler.set_growth_interval(2)
        assert step() == held.item() == 128
        scaler._backoff_factor = 0.25
        assert step(1e9) == 32
        scaler._scale = torch.tensor(8.0)
        assert scaler.get_scale() == 8


def test_a_patched_update_is_called_at_each_step():
    with accelerator_for(FP16) as accelerator:
        scaler, step, seen = accelerator.scaler, stepper(accelerator), []
        stock = scaler.update

        def update():
            stock()
            seen.append(scaler.get_scale())
            scaler._scale.clamp_(min=200)

        scaler.update, scaler._backoff_factor = update, 0.5
        assert ([step(), step(1e9)], seen) == ([256, 200], [256, 128])


def test_a_stock_scaler_that_is_assigned_gives_its_settings():
    with accelerator_for(FP16) as accelerator:
        accelerator.scaler = torch.amp.GradScaler("cpu", 16, growth_interval=1)
        step = stepper(accelerator)
        assert [step(), step(1e9)] == [32, 16]
        assert accelerator.scaler.skipped_steps == 1


@pytest.mark.parametrize("config", [EXACT, FP16])
def test_a_loop_that_drives_the_scaler_itself_steps_once(config):
    with accelerator_for(config) as accelerator:
        net, scaler = nn.Linear(1, 1, bias=False), accelerator.scaler
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.5))
        before = net.weight.item()
        scaler.scale(model(torch.ones(1)).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert net.weight.item() == pytest.approx(before - 0.5)
