"""A `Job` on a bare `Session`. It is also the shortest example of a front end."""

import os
from functools import partial

import torch
import torch.distributed as dist

from lightning_rtx._config import resolve_config
from lightning_rtx._frontends.ddp import Faces
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._frontends.precision import Given, configure
from lightning_rtx._session import RunState, Session, World, tuning
from lightning_rtx._session.ddp import LazyDDP
from lightning_rtx._session.trial import Subject
from lightning_rtx._step.counts import MicroBatch, as_num_items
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
    run.models.release(orderly=True)
    run.close()
    saved, faces = torch.load(path, "cpu", weights_only=True), Faces(Loop(run))
    return Result(net, saved["weights"], saved["optimizer"], path, config, faces.ring, faces.scaler)


def _train(run, job, model, folder):
    models, device, wrapper = run.models, run.world.device, LazyDDP(model)
    models.convert(model)
    if models.layout.stage < 2 or run.config.tuning.enable:
        model.to(device)
    run.prepare_model(model, job.ddp, partial(wrapper.wrap, device))
    optimizer, scheduler = job.optimize(model)
    run.prepare_optimizer(optimizer)
    if job.resume:
        saved = torch.load(job.resume, "cpu", weights_only=True)
        model.load_state_dict({f"net.{name}": value for name, value in saved["weights"].items()})
        optimizer.load_state_dict(saved["optimizer"])
        if scheduler:
            scheduler.load_state_dict(saved["scheduler"])
        run.checkpoint.load_run_state(saved["ours"])
    batches, size, half = list(own_loader(job)) * job.epochs, job.accumulation, run.amp.dtype
    subject = Subject(model, lambda twin, batch: twin(batch)[0], (batches[:1], {}), size)
    tuning.tune(run, subject, folder)
    for first in range(0, len(batches), size):
        for index, batch in enumerate(window := batches[first : first + size], 1):
            wrapper.require_backward_grad_sync = is_last = index == len(window)
            models.buffers.remember()
            autocast = torch.autocast(device.type, half, half is not None)
            with models.transforms.autocast(autocast, device.type):
                loss, count = wrapper(batch)
            known = {"accumulation": size, "window": index, "closes_step": is_last}
            run.backward(loss, MicroBatch(num_items=as_num_items(count), **known))
        if job.clip:
            run.clip([optimizer], job.clip)
        run.step(optimizer)
        (decision,) = run.end_batch()
        job.watch(model.net, optimizer)
        optimizer.zero_grad()
        if scheduler and decision.is_clean:
            scheduler.step()
    return {
        "weights": run.checkpoint.model_state(model.net),
        "optimizer": run.checkpoint.optimizer_state(optimizer),
        "scheduler": scheduler and scheduler.state_dict(),
        "ours": run.checkpoint.run_state(),
    }
