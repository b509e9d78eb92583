"""A `Job` under each front end, written as its users would write it.

A loop takes a job, a config and a device. It trains, saves a checkpoint and gives a `Result`.
With a config of None it runs the front end's stock classes.

`test_loops.py` checks what the tests expect of a loop. The `core` loop must also take a config's
path, let tuning write beside the checkpoint, and give the tuned config in its result.
"""

import contextlib
import math

import lightning as L
import pytorch_lightning as older
import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lightning_rtx as rtx
from tests.harness.frameworks import (
    accelerator_for,
    as_loader,
    fabric_for,
    fresh_accelerate,
    make_trainer,
    stock_ddp,
    training_arguments,
)
from tests.harness.job import Result, own_rank, shared_folder
from tests.versions import WEIGHTS_ONLY


def own_loader(job):
    """This rank's batches, for a front end that is not left to deal them out."""
    if job.dataset is None:
        return as_loader(job.batches(own_rank()))
    sampler = DistributedSampler(job.dataset, shuffle=False)
    return DataLoader(job.dataset, job.batch_size, sampler=sampler)


def _read(path):
    return torch.load(path, "cpu", weights_only=True)


def _without(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items()}


class _RunsJob:
    def __init__(self, job):
        super().__init__()
        self.job, self.net = job, job.build(own_rank())

    def training_step(self, batch):
        loss, count = self.job.weighed(self.net, batch, self.global_rank)
        return loss if count is None else {"loss": loss, "num_items": count}

    def on_train_batch_end(self, outputs, batch, index):
        trainer = self.trainer
        if (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.job.watch(self.net, trainer.optimizers[0])

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimize(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


class Module(_RunsJob, L.LightningModule):
    """A job as a `LightningModule`."""


class OlderModule(_RunsJob, older.LightningModule):
    """A job as a `LightningModule` of `pytorch_lightning`."""


def trainer(job, config, device="cpu"):
    return _fit(L.pytorch, rtx.RTXStrategy, Module(job), config, device)


def older_trainer(job, config, device="cpu"):
    return _fit(older, rtx.pytorch_lightning.RTXStrategy, OlderModule(job), config, device)


def _fit(lightning, strategy_class, module, config, device):
    job, stock = module.job, lightning.strategies.DDPStrategy
    path = (job.folder or shared_folder()) / "saved.ckpt"
    strategy = stock_ddp(stock, **job.ddp) if config is None else strategy_class(config, **job.ddp)
    fitter = make_trainer(
        device,
        strategy,
        lightning=lightning,
        # Without a dataset, the steps that follow a checkpoint are an epoch of their own.
        max_epochs=job.epochs + bool(job.resume and job.dataset is None),
        max_steps=job.stop_after or -1,
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=job.clip,
        use_distributed_sampler=job.dataset is not None,
        default_root_dir=path.parent,
    )
    fitter.fit(module, own_loader(job), ckpt_path=job.resume)
    fitter.save_checkpoint(path)
    saved = _read(path)
    weights, state = _without("net.", saved["state_dict"]), saved["optimizer_states"][0]
    ours = (
        () if config is None else (strategy.config, strategy.ring, fitter.precision_plugin.scaler)
    )
    return Result(module.net, weights, state, path, *ours)


def fabric(job, config, device="cpu"):
    path, is_ours = (job.folder or shared_folder()) / "saved.ckpt", config is not None
    stock = L.fabric.strategies.DDPStrategy
    strategy = rtx.fabric.RTXStrategy(config, **job.ddp) if is_ours else stock_ddp(stock, **job.ddp)
    with fabric_for(strategy, device) as launched:
        optimizer, scheduler = job.optimize(net := job.build(own_rank()))
        model, optimizer = launched.setup(net, optimizer)
        if job.dataset is None:
            loader = own_loader(job)
        else:
            loader = launched.setup_dataloaders(DataLoader(job.dataset, job.batch_size))
        size = strategy.plan.accumulation_steps if is_ours and strategy.plan else job.accumulation
        state = {"model": model, "optimizer": optimizer, "epoch": 0, "step": 0}
        state |= {"scheduler": scheduler} if scheduler else {}
        if job.resume:
            launched.load(job.resume, state, **WEIGHTS_ONLY)
        epochs = range(state["epoch"], job.epochs)

        def train(batch):
            loss, count = job.weighed(model, batch, own_rank())
            if count is None:
                launched.backward(None if loss is None else loss / size)
            else:
                launched.backward(loss, num_items=count)

        for epoch, index, batch in ((e, *each) for e in epochs for each in enumerate(loader, 1)):
            accumulates = bool(index % size) and index != len(loader)
            if is_ours and strategy.config.elasticity.shares == "auto":
                accumulates = strategy.is_accumulating
            with launched.no_backward_sync(model, enabled=accumulates):
                strategy.retry_on_oom(train, batch) if is_ours else train(batch)
            if accumulates:
                continue
            if job.clip:
                launched.clip_gradients(model, optimizer, max_norm=job.clip)
            optimizer.step()
            job.watch(net, optimizer)
            optimizer.zero_grad()
            if scheduler and not (is_ours and strategy.precision.scaler.last_step_skipped):
                scheduler.step()
            state.update(epoch=epoch, step=state["step"] + 1)
            if state["step"] == job.stop_after:
                break
        launched.save(path, state)
    saved = _read(path)
    ours = (strategy.config, strategy.ring, strategy.precision.scaler) if is_ours else ()
    return Result(net, saved["model"], saved["optimizer"], path, *ours)


def accelerate(job, config, device="cpu", *, resumed=None, is_careless=False):
    """`resumed(accelerator, loader)` gives what the script iterates over in its first epoch."""
    folder = job.folder or shared_folder()
    arguments = {
        "project_dir": str(folder),
        "kwargs_handlers": [DistributedDataParallelKwargs(**job.ddp)],
    }
    if job.accumulation > 1:
        arguments["gradient_accumulation_steps"] = job.accumulation
    with accelerator_for(config, device, **arguments) as accelerator:
        net = job.build(own_rank())
        parameters = [p for p in net.parameters() if p.requires_grad]
        optimizer, scheduler = job.optimize(net, accelerator.num_processes)
        loader = None if job.dataset is None else DataLoader(job.dataset, job.batch_size)
        if is_careless:
            optimizer, model, *rest = accelerator.prepare(optimizer, net, loader, scheduler)
        else:
            model, optimizer, *rest = accelerator.prepare(net, optimizer, loader, scheduler)
        loader, scheduler = rest
        if job.resume:
            accelerator.load_state(job.resume)

        def batches():
            if loader is None:
                yield from job.batches(own_rank())
                return
            for epoch in range(first := loader.iteration, job.epochs):
                yield from resumed(accelerator, loader) if resumed and epoch == first else loader

        def train(batch):
            loss, count = job.weighed(model, batch, own_rank())
            accelerator.backward(loss, **{} if count is None else {"num_items": count})

        steps = 0
        for batch in (remaining := batches()):
            with accelerator.accumulate(model):
                train(batch) if config is None else accelerator.retry_on_oom(train, batch)
                if job.clip and is_careless:
                    limit = job.clip if accelerator.sync_gradients else math.inf
                    accelerator.clip_grad_norm_(parameters, limit)
                elif job.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), job.clip)
                optimizer.step()
                if scheduler:
                    scheduler.step()
                if accelerator.sync_gradients:
                    job.watch(net, optimizer)
                if not is_careless:
                    optimizer.zero_grad()
                elif accelerator.sync_gradients:
                    model.zero_grad()
            steps += accelerator.sync_gradients
            if steps == job.stop_after:
                break
        accelerator.save_state(folder)  # a script that stops early saves inside its loop
        remaining.close()
        accelerator.wait_for_everyone()
        ours = () if config is None else (accelerator.config, accelerator.ring, accelerator.scaler)
    weights = load_file(folder / "model.safetensors")
    if "embedding.weight" in weights:  # safetensors stores tied weights once
        weights.setdefault("head.weight", weights["embedding.weight"])
    return Result(net, weights, _read(folder / "optimizer.bin"), folder, *ours)


def careless_accelerate(job, config, device="cpu"):
    """Prepares the optimizer first, measures at every micro-batch and zeroes through the model."""
    return accelerate(job, config, device, is_careless=True)


class _ForTransformers(nn.Module):
    """Gives the loss of a job as the models of transformers do."""

    def __init__(self, job):
        super().__init__()
        self.job, self.net = job, job.build(own_rank())
        # transformers then counts the step's labels, and leaves the division to the model.
        first = next(iter(DataLoader(job.dataset)))
        self.accepts_loss_kwargs = job.weighed(job.build(0), first, 0)[1] is not None

    def forward(self, inputs, labels, num_items_in_batch=None):
        loss, count = self.job.weighed(self.net, {"inputs": inputs, "labels": labels}, own_rank())
        return {"loss": loss * count / num_items_in_batch if num_items_in_batch else loss}


def transformers(job, config, device="cpu"):
    """For a job with a dataset, whose samples hold `inputs` and `labels`."""
    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            job.watch(model.net, optimizer)

        def on_step_end(self, args, state, control, **_):
            if state.global_step in (job.stop_after, state.max_steps):
                control.should_save = control.should_training_stop = True

    folder, model = job.folder or shared_folder(), _ForTransformers(job)
    optimizer, scheduler = job.optimize(model)
    kind, ours = (transformers.Trainer, {})
    if config is not None:
        kind, ours = rtx.transformers.RTXTrainer, {"rtx": config}
    with fresh_accelerate(device):
        arguments = training_arguments(
            folder,
            use_cpu=device == "cpu",
            per_device_train_batch_size=job.batch_size,
            gradient_accumulation_steps=job.accumulation,
            num_train_epochs=job.epochs,
            max_grad_norm=job.clip or 0,
            lr_scheduler_type="constant",  # for a job without a scheduler
        )
        fitter = kind(
            model,
            arguments,
            train_dataset=job.dataset,
            optimizers=(optimizer, scheduler),
            callbacks=[Watcher()],
            **ours,
        )
        fitter.train(resume_from_checkpoint=job.resume and str(job.resume))
        accelerator = fitter.accelerator
        accelerator.wait_for_everyone()
        parts = (accelerator.config, accelerator.ring, accelerator.scaler) if ours else ()
        if ours and accelerator.ring:
            accelerator.ring.close()
    path = folder / f"checkpoint-{fitter.state.global_step}"
    weights = _without("net.", load_file(path / "model.safetensors"))
    return Result(model.net, weights, _read(path / "optimizer.pt"), path, *parts)


def plain_ddp(job, config, device="cpu"):
    """With `Ring` and `LossScaler`, which take the sections `ring`, `amp` and `local_steps`."""
    path, is_ours = (job.folder or shared_folder()) / "saved.pt", config is not None
    sections = config if is_ours else {"ring": {"enable": False}}
    amp = sections.get("amp", {"enable": False})
    model = DistributedDataParallel(net := job.build(own_rank()).to(device), **job.ddp)
    optimizer, scheduler = job.optimize(net)
    with rtx.Ring(local_steps=sections.get("local_steps"), **sections.get("ring", {})) as ring:
        ring.attach(model)
        scaler = (
            rtx.LossScaler(ring=ring, **amp) if is_ours else torch.amp.GradScaler(enabled=False)
        )
        for index, batch in enumerate(list(own_loader(job)) * job.epochs, 1):
            with model.no_sync() if index % job.accumulation else contextlib.nullcontext():
                with torch.autocast(device, torch.float16, enabled=amp["enable"]):
                    loss, count = job.weighed(model, batch, own_rank())
                if count is None:
                    scaler.scale(loss / job.accumulation).backward()
                else:
                    scaler.scale(loss, num_items=count).backward()
            if index % job.accumulation:
                continue
            if job.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            scaler.step(optimizer)
            scaler.update()
            job.watch(net, optimizer)
            optimizer.zero_grad()
            if scheduler and not (is_ours and scaler.last_step_skipped):
                scheduler.step()
    if own_rank() == 0:
        torch.save([net.state_dict(), optimizer.state_dict()], path)
    dist.barrier()
    return Result(net, *_read(path), path, *(None, ring, scaler) if is_ours else ())
