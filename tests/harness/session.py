"""A `Job` on a `Session` alone. It is also the shortest example of a front end."""

import os

import torch
import torch.distributed as dist

from lightning_rtx._config import resolve_config
from lightning_rtx._frontends.loss_scaler import scaler_of
from lightning_rtx._frontends.precision import Given, configure
from lightning_rtx._frontends.ring import ring_of
from lightning_rtx._session import MicroBatch, RunState, Session, Subject, World
from lightning_rtx._session.ddp import LazyDDP
from tests.harness.job import Result, shared_folder
from tests.harness.loops import own_loader


class _Loss(torch.nn.Module):
    """Puts the job's loss inside DDP's forward, where the Trainer has `training_step`."""

    def __init__(self, job, net):
        super().__init__()
        self.job, self.net = job, net

    def forward(self, batch):
        return self.job.weighed(self.net, batch, dist.get_rank())


def session(job, config, device="cpu"):
    config, state, size = resolve_config(config), RunState(), dist.get_world_size()
    place = torch.empty(0, device=device).device
    world = World(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), place)
    run = Session(config, configure(state, "32-true", config.amp, Given("the job")), world, state)
    path = (job.folder or shared_folder()) / "saved.pt"
    model = _Loss(job, net := job.build(dist.get_rank()))
    try:
        saved = _train(run, job, model, path.parent)
    except BaseException as error:
        run.close(error)
        raise
    if dist.get_rank() == 0:
        torch.save(saved, path)
    dist.barrier()
    run.release_models(orderly=True)
    run.close()
    saved, ring = torch.load(path, "cpu", weights_only=True), ring_of(run, None)
    return Result(net, saved["weights"], saved["optimizer"], path, config, ring, scaler_of(state))


def _train(run, job, model, folder):
    device = run.world.device
    wrapper = LazyDDP(model, device, job.ddp)
    run.convert_model(model)
    if run.sharding_stage < 2 or run.config.tuning.enable:
        model.to(device)
    run.prepare_model(model, job.ddp, wrapper.wrap)
    optimizer, scheduler = job.optimize(model)
    run.prepare_optimizer(optimizer)
    if job.resume:
        saved = torch.load(job.resume, "cpu", weights_only=True)
        model.load_state_dict({f"net.{name}": value for name, value in saved["weights"].items()})
        optimizer.load_state_dict(saved["optimizer"])
        if scheduler:
            scheduler.load_state_dict(saved["scheduler"])
        run.checkpointer.load_run_state(saved["ours"])
    batches, size, half = list(own_loader(job)) * job.epochs, job.accumulation, run.amp.dtype
    subject = Subject(model, lambda twin, batch: twin(batch)[0], (batches[:1], {}), size)
    run.tune(subject, folder)
    for first in range(0, len(batches), size):
        for index, batch in enumerate(window := batches[first : first + size], 1):
            wrapper.require_backward_grad_sync = is_last = index == len(window)
            run.snapshot_buffers()
            autocast = torch.autocast(device.type, half, half is not None)
            with run.autocast(autocast, device.type):
                loss, count = wrapper(batch)
            known = {"accumulation": size, "window": index, "closes_step": is_last}
            run.backward(loss, MicroBatch(**known).with_num_items(count), is_observed=False)
        if job.clip:
            run.clip([optimizer], job.clip, is_observed=False)
        run.step(optimizer)
        (decision,) = run.end_batch()
        job.watch(model.net, optimizer)
        optimizer.zero_grad()
        if scheduler and decision.is_clean:
            scheduler.step()
    with run.checkpointer.saving("all", writes=True):
        run_state = run.checkpointer.run_state()
    return {
        "weights": run.checkpointer.model_state(model.net),
        "optimizer": run.checkpointer.optimizer_state(optimizer),
        "scheduler": scheduler and scheduler.state_dict(),
        "ours": run_state,
    }
