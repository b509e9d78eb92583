import contextlib
import io
import json
import random
import time
from unittest import mock

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import gathered
from tests.harness import (
    Job,
    assert_close,
    core,
    loops,
    make_trainer,
    matrix,
    shared_folder,
)
from tests.harness.frameworks import as_loader
from tests.harness.models import Net, plain_loss


class Clock:
    """Made-up time. The trials at the places `favoured` are each the fastest so far."""

    def __init__(self, favoured):
        self.favoured, self.trial, self.seconds = favoured, -1, 0.0

    def __call__(self):
        return self.seconds

    def pass_forward(self, is_first):
        self.trial += is_first
        self.seconds += 1 / (2 + self.trial) if self.trial in self.favoured else 1


class Restless(Net):
    """It draws random numbers and counts its calls, so any trace of a trial changes its weights."""

    calls = 0

    def forward(self, tokens):
        self.calls += 1
        if isinstance(time.perf_counter, Clock):
            time.perf_counter.pass_forward(self.calls == 1)  # each trial has a new copy
        return nn.functional.dropout(super().forward(tokens)) * (self.calls + random.random())


def restless():
    random.seed(0)
    net = Restless()
    del net.blocks[2:]  # a run has ten trials
    return net


def tuning(**fields):
    sharding = {"enable": True, "enable_tuning": True}
    return {"sharding": sharding, "tuning": {"enable": True, **fields}}


def favouring(stage):
    """The trials run, but made-up times choose this stage, buckets of 4 MB and 4 streams.

    They come in this order: three stages, three bucket sizes, two buffer sizes, 1 and 4 streams.
    """
    return mock.patch.object(time, "perf_counter", Clock([stage - 1, 4, 9]))


@pytest.mark.ranks(2)
@pytest.mark.slow
@matrix("stage", [1, 2, 3], each_front_end=[0, 2])
def test_the_weights_are_those_of_a_run_that_began_with_the_winner(device, run, stage):
    job = Job(restless, accumulation=2, steps=range(2))
    extras = {"amp": {"enable": stage == 3, "dtype": "bf16", "level": "o2"}}
    with favouring(stage):
        tuned = run(job, tuning() | extras, device)
    ring, path = tuned.config.ring, shared_folder() / "winner.yaml"
    assert (tuned.config.sharding.stage, ring.bucket_mb, ring.streams) == (stage, 4, 4)
    assert ring.compression == "auto"
    tuned.config.save(path)
    assert_close(tuned.weights, run(job, path, device).weights, 0)


@pytest.mark.ranks(2)
def test_all_ranks_adopt_the_fastest_and_one_shows_the_table(device, rank):
    job = Job(optimizer=torch.optim.Adafactor, steps=range(1))
    config = tuning(debug=True, profile_start_step=2, profile_end_step=2)
    with contextlib.redirect_stderr(io.StringIO()) as output:
        found = core(job, config, device)
    assert (
        gathered(found.config)
        == [rtx.RTXConfig.load(found.checkpoint.parent / "rtx_tuned.yaml")] * 2
    )
    assert output.getvalue().count("winner") == (rank == 0)
    record = json.loads((found.checkpoint.parent / "rtx_tuning.json").read_text())
    assert [each["stage"] for each in record if "Adafactor" in each.get("refused", "")] == [3]
    fastest = min((r for r in record if "refused" not in r), key=lambda r: r["step_seconds"][1])
    assert all(
        getattr(found.config.ring, k) == fastest[k] for k in ("bucket_mb", "buffer_size", "streams")
    )


@pytest.mark.ranks(2)
def test_it_can_stop_after_tuning(device, rank):
    config, folder = {"tuning": {"enable": True, "run_after_tuning": False}}, shared_folder()
    module = loops.Module(Job(loss=lambda *args: None if rank else plain_loss(*args)))
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(config), default_root_dir=folder)
    trainer.fit(module, as_loader(Job().batches(rank)))
    assert trainer.global_step == 0
    assert_close(module.net.state_dict(), Job().build(0).state_dict(), 0)
    assert not rtx.RTXConfig.load(folder / "rtx_tuned.yaml").tuning.enable
    with pytest.raises(SystemExit, match="0"):
        loops.accelerate(Job(), config, device)


@pytest.mark.ranks(2)
def test_what_cannot_be_tuned_is_refused():
    with pytest.raises(rtx.ConfigError, match=r"at most tuning\.profile_end_step"):
        core(Job(), tuning(profile_start_step=3))
    net = Net()
    net.forward = lambda tokens: Net.forward(net, tokens)
    with pytest.raises(rtx.ConfigError, match="still calls the original"):
        loops.accelerate(Job(lambda: net), {"tuning": {"enable": True}})
    with pytest.raises(rtx.ConfigError, match="LBFGS cannot"):
        core(Job(optimizer=torch.optim.LBFGS), tuning())
