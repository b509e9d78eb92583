"""One small job, written for every front end as its users would write it."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path

import lightning as L
import pytorch_lightning as older
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lightning_rtx as rtx
from lightning_rtx.testing._cards import trainer_shape
from tests.compare import noise
from tests.trainer.kit import QUIET

TOKENS, WIDTH, CLASSES = 20, 40, 32


@dataclasses.dataclass
class Job:
    config: dict | None
    """None runs the stock counterpart."""
    length: int = 32
    batch: int = 4
    accumulation: int = 1
    epochs: int = 2
    counts_tokens: bool = False
    clip: float | None = None
    fused_adam: bool = False
    overflow_at: int | None = None
    """The backward in which a gradient overflows on rank 1."""
    folder: Path | None = None
    stop_after: int | None = None
    """Save in `folder` after so many steps. Without it, a job with a folder resumes from there."""
    device: str = "cpu"

    @property
    def resumes(self):
        return self.folder is not None and self.stop_after is None

    def dataset(self):
        def item(index):
            labels = torch.arange(index, index + TOKENS) % CLASSES
            if self.counts_tokens:
                labels[1 + index**2 % TOKENS :] = -100
            return {"x": noise(index, TOKENS, WIDTH), "labels": labels}

        return [item(index) for index in range(self.length)]

    def optimizer(self, model):
        if self.fused_adam:
            optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=0.1, fused=True)
        else:
            optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
        return optimizer

    def scheduler(self, optimizer, stretch=1):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20 * stretch)

    def num_items(self, batch):
        return {"num_items": (batch["labels"] != -100).sum()} if self.counts_tokens else {}


class Tagger(nn.Module):
    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))
        self.accepts_loss_kwargs = job.counts_tokens  # which transformers reads
        self.overflow_at, self.calls = job.overflow_at, 0

    def forward(self, x, labels, num_items_in_batch=None):
        logits = self.net(x).float()
        if self.calls == self.overflow_at and dist.get_rank() == 1:
            logits.register_hook(lambda gradient: gradient * math.inf)
        self.calls += 1
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / (num_items_in_batch or (labels != -100).sum())}


def one_process(job, global_batch, skipped=()):
    model = Tagger(dataclasses.replace(job, overflow_at=None))
    scheduler = job.scheduler(optimizer := job.optimizer(model))
    for step, batch in enumerate(list(DataLoader(job.dataset(), global_batch)) * job.epochs):
        if step not in skipped:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            if job.clip:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            optimizer.step()
            scheduler.step()
    return model


def _trainer(job, pl, strategy_class):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch) | job.num_items(batch)

        def configure_optimizers(self):
            scheduler = job.scheduler(optimizer := job.optimizer(self))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    logging.getLogger(pl.__name__).setLevel(logging.WARNING)
    module = Module()
    module.model = Tagger(job)
    trainer = pl.Trainer(
        strategy=pl.strategies.DDPStrategy() if job.config is None else strategy_class(job.config),
        accelerator=job.device,
        max_epochs=job.epochs,
        max_steps=job.stop_after or -1,
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=job.clip,
        **trainer_shape() | QUIET,
    )
    data = job.dataset()
    loader = DataLoader(data, job.batch, sampler=DistributedSampler(data, shuffle=False))
    trainer.fit(module, loader, ckpt_path=job.folder / "ckpt" if job.resumes else None)
    if job.stop_after:
        trainer.save_checkpoint(job.folder / "ckpt")
    return module.model


def trainer(job):
    return _trainer(job, L.pytorch, rtx.RTXStrategy)


def older_trainer(job):
    return _trainer(job, older, rtx.pytorch_lightning.RTXStrategy)


def fabric(job):
    is_ours = job.config is not None
    strategy = rtx.fabric.RTXStrategy(job.config) if is_ours else "ddp"
    fabric = L.Fabric(strategy=strategy, accelerator=job.device, **trainer_shape())
    fabric.launch()
    inner = Tagger(job)
    scheduler = job.scheduler(optimizer := job.optimizer(inner))
    model, optimizer = fabric.setup(inner, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(job.dataset(), job.batch))
    steps = strategy.plan.accumulation_steps if is_ours and strategy.plan else job.accumulation
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "step": 0}
    if job.resumes:
        fabric.load(job.folder / "ckpt", state, weights_only=True)
    for epoch in range(state["epoch"], job.epochs):
        for index, batch in enumerate(loader, 1):
            accumulates = index % steps and index != len(loader)
            with fabric.no_backward_sync(model, enabled=accumulates):
                loss = model(**batch)["loss"]
                fabric.backward(loss / (1 if job.counts_tokens else steps), **job.num_items(batch))
            if accumulates:
                continue
            if job.clip:
                fabric.clip_gradients(model, optimizer, max_norm=job.clip)
            optimizer.step()
            optimizer.zero_grad()
            if not (is_ours and fabric.strategy.precision.scaler.last_step_skipped):
                scheduler.step()
            state.update(epoch=epoch, step=state["step"] + 1)
            if state["step"] == job.stop_after:
                fabric.save(job.folder / "ckpt", state)
                return inner
    return inner


def plain_ddp(job):
    inner, config = Tagger(job).to(job.device), job.config or {}
    model = DistributedDataParallel(inner)
    scheduler = job.scheduler(optimizer := job.optimizer(inner))
    data, amp = job.dataset(), config.get("amp", {"enable": False})
    loader = DataLoader(data, job.batch, sampler=DistributedSampler(data, shuffle=False))
    with rtx.Ring(**config.get("ring", {"enable": False})) as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, **amp) if config else torch.amp.GradScaler(enabled=False)
        for index, batch in enumerate(list(loader) * job.epochs, 1):
            with model.no_sync() if index % job.accumulation else contextlib.nullcontext():
                with torch.autocast(job.device, torch.float16, enabled=amp["enable"]):
                    loss = model(**{name: x.to(job.device) for name, x in batch.items()})["loss"]
                loss = loss / (1 if job.counts_tokens else job.accumulation)
                scaler.scale(loss, **job.num_items(batch)).backward()
            if index % job.accumulation == 0:
                if job.clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), job.clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if not (config and scaler.last_step_skipped):
                    scheduler.step()
    return inner


def new_accelerator(config, **kwargs):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()
    return (
        Accelerator(**kwargs) if config is None else rtx.accelerate.RTXAccelerator(config, **kwargs)
    )


def accelerate(job, resume=lambda accelerator, loader: loader):
    accelerator = new_accelerator(job.config, gradient_accumulation_steps=job.accumulation)
    inner = Tagger(job)
    optimizer = job.optimizer(inner)
    model, optimizer, loader, scheduler = accelerator.prepare(
        inner,
        optimizer,
        DataLoader(job.dataset(), job.batch),
        job.scheduler(optimizer, accelerator.num_processes),
    )
    if job.resumes:
        accelerator.load_state(job.folder)
    steps, first = 0, loader.iteration
    for epoch in range(first, job.epochs):
        for batch in resume(accelerator, loader) if epoch == first else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"], **job.num_items(batch))
                if job.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), job.clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            steps += accelerator.sync_gradients
            if steps == job.stop_after:
                accelerator.save_state(job.folder)
                return inner
    return inner


def transformers(job):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == job.stop_after:
                control.should_save = control.should_training_stop = True

    new_accelerator(None)
    model = Tagger(job)
    optimizer = job.optimizer(model)
    ours = {} if job.config is None else {"rtx": job.config}
    trainer = (rtx.transformers.RTXTrainer if ours else transformers.Trainer)(
        model,
        training_arguments(
            job.folder,
            per_device_train_batch_size=job.batch,
            gradient_accumulation_steps=job.accumulation,
            num_train_epochs=job.epochs,
            max_grad_norm=job.clip or 0,
        ),
        train_dataset=job.dataset(),
        optimizers=(optimizer, job.scheduler(optimizer)),
        callbacks=[Stop()],
        **ours,
    )
    trainer.train(resume_from_checkpoint=job.resumes)
    return model


def training_arguments(folder, kind="TrainingArguments", **kwargs):
    import transformers

    defaults = {
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
    }
    return getattr(transformers, kind)(str(folder or "."), **defaults | kwargs)
