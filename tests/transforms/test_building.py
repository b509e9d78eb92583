"""In stage 3, no rank holds the whole model: not while it is built, loaded or saved."""

import gc
from dataclasses import replace

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    loops,
    make_trainer,
    matrix,
    one_process,
    sharded,
    shared_folder,
)
from tests.harness.frameworks import as_loader
from tests.harness.memory import tensor_bytes
from tests.harness.models import Net
from tests.transforms.test_param_compression import sine_loss

LAYERS = 12
WHOLE = LAYERS * 256 * 257 * 4


def deep():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(LAYERS)))


def on_meta(make):
    def made():
        with torch.device("meta"):
            return make()

    return made


@pytest.mark.ranks(2)
@matrix("make", [deep], each_front_end=[0])
def test_a_model_on_the_meta_device_gets_what_its_initialisers_give(device, run, make):
    job = Job(make, sine_loss)
    found = run(replace(job, make=on_meta(make)), sharded(3), device)
    assert_close(found.weights, one_process(job), 1e-4)


@pytest.mark.ranks(2)
@matrix("stage", [3], each_front_end=[0])
def test_a_model_on_the_meta_device_is_filled_from_a_checkpoint(device, run, stage):
    first = run(Job(steps=range(2)), sharded(0), device)
    second = run(
        Job(on_meta(Net), steps=range(2, 4), resume=first.checkpoint), sharded(stage), device
    )
    assert_close(second.weights, one_process(Job()), 1e-4)


@pytest.mark.ranks(2)
def test_a_weight_that_nothing_fills_is_an_error():
    with accelerator_for(sharded(3)) as accelerator:
        model = accelerator.prepare(on_meta(Net)())
        with pytest.raises(rtx.ConfigError, match="'positions' was built on the meta device"):
            model(torch.zeros(1, 5).long())


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_configure_model_and_a_save_hold_the_whole_model_on_no_rank_but_the_first(device, rank):
    def deep_from_the_devices_generator():
        with torch.device(device):
            return deep()

    class Late(loops.Module):
        def configure_model(self):
            torch.manual_seed(rank)
            for _ in range(LAYERS):
                self.net.append(nn.Linear(256, 256))
                built.append(tensor_bytes() - before)

        def on_save_checkpoint(self, _):
            saving.append(tensor_bytes() - saving.pop())

    gc.collect()
    built, saving, before = [], [], tensor_bytes()
    job = Job(nn.Sequential, sine_loss, torch.optim.SGD, range(2))
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(sharded(3)))
    trainer.fit(Late(job), as_loader(job.batches(rank)))
    assert max(built) < 0.35 * WHOLE
    assert_same_on_all_ranks(trainer.lightning_module.parameters())
    expected = one_process(replace(job, make=deep_from_the_devices_generator))
    assert_close(trainer.lightning_module.net, expected)

    class Saving(Late):
        def on_train_end(self):
            saving.append(tensor_bytes())
            self.trainer.save_checkpoint(path)

    path = shared_folder() / "saved.ckpt"
    job = replace(job, optimizer=torch.optim.Adam)
    make_trainer(device, strategy=rtx.RTXStrategy(sharded(3))).fit(
        Saving(job), as_loader(job.batches(0))
    )
    assert saving[0] / WHOLE == pytest.approx(0 if rank else 3, abs=0.1)
