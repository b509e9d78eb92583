"""What scripts do to their weights beside training them."""

import contextlib

import lightning as L
import pytest
from torch import nn
from torch.optim.swa_utils import get_swa_avg_fn

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    comparing_replicas,
    core,
    exact,
    loops,
    make_trainer,
    one_process,
    sharded,
)
from tests.harness.frameworks import as_loader
from tests.harness.models import Net, plain_loss

OVERLAPPED = {"enable_overlap": True, "param_comm_stream_num": 3}


def fit(device, module, config, rank, **kwargs):
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(config), **kwargs)
    loader = as_loader(module.job.batches(rank))
    trainer.fit(module, loader)
    return trainer


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "fields"), [(2, {}), (3, OVERLAPPED)])
def test_edits_within_a_step_and_to_one_ranks_rows_count(device, rank, stage, fields):
    class Editing(loops.Module):
        def training_step(self, batch):
            self.net.blocks[0].up.weight.data.mul_(0.9)
            self.net.blocks[1].gain.data.mul_(0.5)  # of which one rank holds nothing
            return super().training_step(batch)

    found, expected = (Editing(Job()) for _ in range(2))
    fit(device, found, sharded(stage, **fields), rank, accumulate_grad_batches=2)
    fit(device, expected, sharded(0), rank, accumulate_grad_batches=2)
    assert_close(found.state_dict(), expected.state_dict(), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_layer_that_is_thawed_during_the_run_is_averaged(device, rank, stage):
    class Thawing(loops.Module):
        def on_train_start(self):
            self.net.blocks[1].requires_grad_(True)
            self.optimizers().add_param_group({"params": self.net.blocks[1].parameters()})

    job = Job(loss=lambda *args: None if args[2:] == (1, 1) else plain_loss(*args))
    module = Thawing(comparing_replicas(job))
    module.net.blocks[1].requires_grad_(False)
    with pytest.warns(match="were frozen") if stage < 2 else contextlib.nullcontext():
        fit(device, module, sharded(stage), rank)
    assert_close(module.net.state_dict(), one_process(job), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_o2_saves_frozen_weights_unrounded_and_runs_parametrized_ones(device, stage):
    def make():
        net = Net()
        net.blocks[0].requires_grad_(False)
        nn.utils.parametrizations.spectral_norm(net.blocks[1].up)
        return net

    job, name = Job(make, steps=range(1)), "blocks.0.up.weight"
    found = core(job, sharded(stage) | {"amp": {"enable": True, "level": "o2"}}, device)
    assert found.weights[name].equal(job.build(0).state_dict()[name])


@pytest.mark.ranks(2)
def test_weight_averaging_works_with_qat_and_stage_2_and_is_refused_in_stage_3(device, rank):
    def make():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))

    job = Job(make, lambda net, *_: net(noise(0, 6, 4).to(device)).sin().mean())
    fit(
        device,
        module := loops.Module(job),
        exact(qat={"enable": True}),
        rank,
        # On a card, torch's default average fails on BatchNorm's count, which is an integer.
        callbacks=[L.pytorch.callbacks.WeightAveraging(avg_fn=get_swa_avg_fn())],
    )
    assert module.net[0].input_range == pytest.approx(noise(0, 6, 4).abs().max())
    with pytest.raises(rtx.ConfigError, match=r"WeightAveraging cannot .*stage 3"):
        fit(
            device,
            loops.Module(job),
            sharded(3),
            rank,
            callbacks=[L.pytorch.callbacks.WeightAveraging()],
        )
    unsharded, second = (loops.Module(Job()) for _ in range(2))
    fit(device, unsharded, sharded(0), rank, callbacks=[L.pytorch.callbacks.WeightAveraging()])
    fit(device, second, sharded(2), rank, callbacks=[L.pytorch.callbacks.WeightAveraging()])
    assert_close(second, unsharded, 1e-4)


@pytest.mark.ranks(2)
def test_a_tuned_model_can_be_prepared_again(device):
    with accelerator_for({"tuning": {"enable": True}}, device) as accelerator:
        accelerator.prepare(net := Net())
        accelerator.free_memory()
        assert isinstance(accelerator.prepare(net), nn.parallel.DistributedDataParallel)
