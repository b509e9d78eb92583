"""`Steps.abort_step`, which gives up a step that is under way."""

import os
from functools import partial

import pytest
import torch
from torch import nn

from lightning_rtx._config import resolve_config
from lightning_rtx._frontends.precision import Given, configure
from lightning_rtx._session import RunState, Session, World
from lightning_rtx._session.ddp import LazyDDP
from lightning_rtx._step.counts import MicroBatch
from tests.compare import bits, noise
from tests.harness import sharded

CONFIGS = {
    "error feedback": {"ring": {"compression": "int4", "error_feedback": True}},
    "fp16": {"amp": {"enable": True, "init_loss_scaling": 64, "incr_every_n_steps": 2}},
    "stage 2": sharded(2),
}


def train(config, rank, world_size, device, *, aborts):
    """Three steps of two micro-batches. With `aborts`, another step is given up before each."""
    config, state, device = resolve_config(config), RunState(), torch.empty(0, device=device).device
    world = World(world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), device)
    run = Session(config, configure(state, "32-true", config.amp, Given("the job")), world, state)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.Linear(96, 96))
    run.convert_model(net)
    net.to(device)
    run.prepare_model(net, {}, (wrapper := LazyDDP(net, device, {})).wrap)
    run.prepare_optimizer(optimizer := torch.optim.Adam(net.parameters(), 0.01))

    def accumulate(seed, passes):
        for index in range(1, passes + 1):
            wrapper.require_backward_grad_sync = is_last = index == 2
            run.snapshot_buffers()
            loss = (
                wrapper(noise(seed + 10 * index + rank, 8, 96).to(device)).float().square().mean()
            )
            run.backward(loss, MicroBatch(accumulation=2, window=index, closes_step=is_last))

    for step, (passes, agrees) in enumerate([(1, False), (2, False), (2, True)]):
        if aborts:
            accumulate(1000, passes)
            if agrees:
                run.clip([optimizer], 0.01)
            run._steps.abort_step(optimizer)
            assert run.end_batch() == []
        accumulate(100 * step, 2)
        run.step(optimizer)
        run.end_batch()
        optimizer.zero_grad()
    tensors = [*run.checkpointer.model_state(net).values(), *state.residuals.on_host().values()]
    run.release_models(orderly=True)
    run.close()
    return bits(tensors), state.scale, state.steps, state.skips.total


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CONFIGS)
def test_an_aborted_step_leaves_no_trace(name, rank, world_size, device):
    run = partial(train, CONFIGS[name], rank, world_size, device)
    assert run(aborts=True) == run(aborts=False)
