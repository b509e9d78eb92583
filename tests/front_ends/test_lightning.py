"""What is special to the two imports of Lightning, and to Fabric."""

import inspect
import math
import pickle

import lightning as L
import lightning_fabric
import pytest
import pytorch_lightning as older
import torch
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.front_ends.tagging import tagging
from tests.harness import assert_close, fabric_for, loops, make_trainer, one_process
from tests.package.scripts import run_python


@pytest.mark.parametrize(
    "imports", ["lightning_rtx, lightning as used", "pytorch_lightning as used, lightning_rtx"]
)
@pytest.mark.slow
def test_one_import_registers_all_four_in_any_order(tmp_path, imports):
    code = f"""
import {imports}
from lightning_utilities.core import rank_zero
logger = rank_zero.log
used.Trainer(strategy="rtx")
print("keeps the logger:", rank_zero.log is logger)
import lightning as L, lightning_fabric, pytorch_lightning
for make in (L.Trainer, pytorch_lightning.Trainer, L.Fabric, lightning_fabric.Fabric):
    made = make(strategy="rtx", accelerator="cpu", precision="bf16-mixed")
    print("ours", made.strategy.config.ring.compression, made.strategy.ring)
"""
    output = run_python("-c", code, folder=tmp_path)
    assert output.count("ours auto None") == 4
    assert "keeps the logger: True" in output


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["rtx", "ddp"])
def test_the_public_plugin_and_callback_work_with_the_older_trainer(strategy):
    job = tagging(37, clip=0.05, overflow_at=2)
    make_trainer(
        strategy=strategy,
        lightning=older,
        plugins=rtx.RTXPrecision("32-true"),
        callbacks=rtx.ElasticityCallback(global_batch_size=12),
        max_epochs=2,
        gradient_clip_val=job.clip,
        use_distributed_sampler=True,
    ).fit(module := loops.OlderModule(job), DataLoader(job.dataset, 3))
    assert_close(module.net, one_process(job, global_batch=12, skipped=[1]), 1e-3)


def test_a_plugin_of_the_wrong_front_end_names_the_right_import():
    with pytest.raises(rtx.ConfigError, match=r"use lightning_rtx\.fabric\.RTXPrecision"):
        L.Fabric(strategy="rtx", accelerator="cpu", plugins=rtx.RTXPrecision())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "strategy"), [(L.Fabric, "ddp"), (lightning_fabric.Fabric, "rtx")]
)
def test_fabrics_plugin_guards_statistics_and_moves_the_scale_once_a_batch(rank, make, strategy):
    plugin = rtx.fabric.RTXPrecision(init_loss_scaling=4, incr_every_n_steps=1)
    with fabric_for(strategy, make=make, plugins=plugin) as fabric:
        inner = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        model, *optimizers = fabric.setup(
            inner, *(torch.optim.SGD(p.parameters(), 0.1) for p in inner)
        )
        scales = []
        for factor in (1, 1, math.nan if rank else 1, 1):
            fabric.backward(model(torch.randn(4, 8) * factor).square().mean())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scales.append(plugin.scaler.get_scale())
    assert [after / scales[0] for after in scales] == [1, 2, 2, 4]
    assert inner[1].num_batches_tracked == 3
    assert all(value.isfinite().all() for value in inner.state_dict().values())


@pytest.mark.skipif(
    "scheduler" not in inspect.signature(L.Fabric.setup).parameters,
    reason="this Fabric takes no scheduler",
)
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("every", "expected"), [(1, 4), (3, 2)])
def test_a_skip_holds_a_scheduler_that_fabric_has_set_up_unless_it_goes_by_epochs(every, expected):
    with fabric_for(rtx.fabric.RTXStrategy()) as fabric:
        optimizer = torch.optim.SGD((net := torch.nn.Linear(2, 1)).parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, _ = fabric.setup(net, optimizer, scheduler=scheduler)
        for step in range(1, 7):
            fabric.backward(model(torch.ones(2)).sum() * (torch.nan if step in (1, 3) else 1))
            optimizer.step()
            optimizer.zero_grad()
            if step % every == 0:
                scheduler.step()
    assert pickle.loads(pickle.dumps(scheduler)).last_epoch == expected
    assert not any(map(callable, scheduler.state_dict().values()))
