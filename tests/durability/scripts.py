"""One training script for each front end, which saves and resumes in that front end's usual way."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import noise
from tests.harness.frameworks import QUIET, training_arguments

WIDTH, LENGTH, BATCH, SAVE_EVERY = 48, 48, 12, 3
STEPS_PER_EPOCH = LENGTH // BATCH
DATA = [{"inputs": row} for row in noise(0, LENGTH, WIDTH)]


class Events:
    """What befalls a rank. The scripts call it as they go."""

    def step(self, step, net):
        """A micro-batch of that step begins."""

    def saving(self, step):
        return contextlib.nullcontext()


@dataclass
class Run:
    """The settings of one start of a script."""

    folder: Path
    config: dict = field(default_factory=dict)
    device: str = "cpu"
    epochs: int = 3
    workers: int = 0
    worker_context: str = "fork"
    layout: str = "one folder"
    """Under Accelerate: that, "by step" as in diffusers' scripts, or "automatic"."""
    reads_flag: bool = True
    reads_flag_at_start: bool = False
    """Otherwise a signal in a start's first step ends a loop of its own without a save."""
    has_own_disks: bool = False
    nan_steps: tuple = ()
    overflow_steps: tuple = ()
    events: Events = field(default_factory=Events)
    shortages: frozenset = frozenset()
    """Each is a step, a rank and a pass, forward or backward, in which only one sample fits."""

    @property
    def rtx(self):
        return {"elasticity": {"enabled": True, "global_batch_size": BATCH}} | self.config

    def enter(self):
        """Give the folder for checkpoints. A box's own has the same path as any other's."""
        home = self.folder / f"box{os.environ['RANK']}" if self.has_own_disks else self.folder
        home.mkdir(parents=True, exist_ok=True)
        os.chdir(home)
        if self.device == "cuda":
            os.environ.pop("ACCELERATE_USE_CPU", None)
        return Path("out")

    def loader(self):
        context = self.worker_context if self.workers else None
        return DataLoader(
            DATA, 3, shuffle=True, num_workers=self.workers, multiprocessing_context=context
        )


class Net(nn.Module):
    def __init__(self, run, step_of):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.run, self.step_of = run, step_of

    def forward(self, inputs):
        run, step, is_first = self.run, self.step_of(), os.environ["RANK"] == "0"
        run.events.step(step, self)
        hidden = self.layers[0](inputs)
        self.allocate(step, "forward", len(inputs))
        if run.shortages and hidden.requires_grad:
            hidden.register_hook(lambda _: self.allocate(step, "backward", len(inputs)))
        outputs = self.layers[2](self.layers[1](hidden)).float()
        if is_first and step in run.overflow_steps:
            outputs.register_hook(lambda gradient: gradient * torch.inf)
        loss = (outputs - inputs.flip(1)).square().mean()
        return {"loss": loss * torch.nan if is_first and step in run.nan_steps else loss}

    def allocate(self, step, place, samples):
        if samples > 1 and (step, int(os.environ["RANK"]), place) in self.run.shortages:
            (self.run.folder / f"out of memory {step}").touch()
            raise torch.OutOfMemoryError("CUDA out of memory.")


def optimize(net):
    optimizer = torch.optim.Adam(net.parameters(), 0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def shape(device="cpu"):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    return {"accelerator": device, "devices": devices, "num_nodes": nodes}


def trainer(run):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(run, lambda: self.global_step)

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            optimizer, scheduler = optimize(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Saver(ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            with run.events.saving(trainer.global_step):
                super()._save_checkpoint(trainer, path)

        def _ModelCheckpoint__resolve_ckpt_dir(self, trainer):
            return folder  # Lightning would make it absolute

    folder = str(run.enter())
    saver = Saver(folder, every_n_train_steps=SAVE_EVERY, save_last=True)
    settings = QUIET | shape(run.device) | {"enable_checkpointing": True, "callbacks": [saver]}
    fitter = L.Trainer(strategy=rtx.RTXStrategy(run.rtx), max_epochs=run.epochs, **settings)
    fitter.fit(Module(), run.loader(), ckpt_path="last")
    return fitter.strategy.lightning_module_state_dict()


def fabric(run):
    path, strategy = run.enter() / "last.ckpt", rtx.fabric.RTXStrategy(run.rtx)
    (launched := L.Fabric(strategy=strategy, **shape(run.device))).launch()
    progress = Progress()
    optimizer, scheduler = optimize(net := Net(run, lambda: progress.step))
    model, optimizer = launched.setup(net, optimizer)
    loader = launched.setup_dataloaders(run.loader())
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}
    if launched.broadcast(path.exists()):
        launched.load(path, state)
    assert not (run.reads_flag_at_start and strategy.should_stop)

    def train(batch):
        launched.backward(model(**batch)["loss"] / strategy.plan.accumulation_steps)

    while progress.step < run.epochs * STEPS_PER_EPOCH:
        for batch in loader:
            with launched.no_backward_sync(model, enabled=strategy.is_accumulating):
                strategy.retry_on_oom(train, batch)
            if strategy.is_accumulating:
                continue
            optimizer.step()
            optimizer.zero_grad()
            if not strategy.precision.scaler.last_step_skipped:
                scheduler.step()
            progress.step += 1
            stops = run.reads_flag and strategy.should_stop
            if stops or progress.step % SAVE_EVERY == 0:
                with run.events.saving(progress.step):
                    launched.save(path, state)
            if stops:
                raise SystemExit
    weights = strategy.get_module_state_dict(net)
    strategy.teardown()
    return weights


def accelerate(run):
    folder, is_automatic = run.enter(), run.layout == "automatic"
    project = ProjectConfiguration(str(folder), None, is_automatic, total_limit=1)
    accelerator = rtx.accelerate.RTXAccelerator(
        run.rtx,
        cpu=run.device == "cpu",
        project_config=project,
        step_scheduler_with_optimizer=False,
    )
    accelerator.register_for_checkpointing(progress := Progress())
    net = Net(run, lambda: progress.step)
    model, optimizer, scheduler, loader = accelerator.prepare(net, *optimize(net), run.loader())
    found = list((folder / "checkpoints" if is_automatic else folder).glob("[!.]*"))
    if run.layout == "by step" and found:
        accelerator.load_state(max(found, key=lambda each: int(each.name.split("-")[1])))
    elif found or (run.layout == "one folder" and folder.exists() and os.listdir(folder)):
        accelerator.load_state(None if is_automatic else folder)
    assert not (run.reads_flag_at_start and accelerator.should_stop)
    for _ in range(loader.iteration, run.epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.retry_on_oom(lambda x: accelerator.backward(model(**x)["loss"]), batch)
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            if not accelerator.optimizer_step_was_skipped:
                scheduler.step()
            step = project.iteration = progress.step = progress.step + 1
            stops = run.reads_flag and accelerator.should_stop
            if stops or step % SAVE_EVERY == 0:
                with run.events.saving(step):
                    is_named = run.layout == "by step"
                    accelerator.save_state(folder / f"checkpoint-{step}" if is_named else folder)
            if stops:
                raise SystemExit
    weights = accelerator.get_state_dict(model)
    accelerator.end_training()
    return weights


def transformers(run):
    from transformers.trainer_utils import get_last_checkpoint

    class Trainer(rtx.transformers.RTXTrainer):
        def _save_checkpoint(self, *args):
            with run.events.saving(self.state.global_step):
                super()._save_checkpoint(*args)

    (folder := run.enter()).mkdir(exist_ok=True)
    latest = get_last_checkpoint(folder)
    arguments = training_arguments(
        folder,
        use_cpu=run.device == "cpu",
        per_device_train_batch_size=3,
        num_train_epochs=run.epochs,
        save_strategy="steps",
        save_steps=SAVE_EVERY,
        save_total_limit=1,
        max_grad_norm=0,
        dataloader_num_workers=run.workers,
        train_sampling_strategy="random",
    )
    net = Net(run, lambda: fitter.state.global_step)
    fitter = Trainer(net, arguments, train_dataset=DATA, optimizers=optimize(net), rtx=run.rtx)
    fitter.train(resume_from_checkpoint=latest)
    weights = fitter.accelerator.get_state_dict(net)
    fitter.accelerator.end_training()
    return weights


SCRIPTS = [trainer, fabric, accelerate, transformers]
