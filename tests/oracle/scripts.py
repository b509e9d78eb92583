"""A script for each front end, put together from parts. Each gives the models that it trained.

With `is_ours` it names this package's classes. Nothing else in it knows of the package.
"""

from pathlib import Path

import lightning as L
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.harness.frameworks import QUIET, training_arguments
from tests.oracle.parts import BATCH, Net, Probe

LIMIT = 0.2
HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"),
    *("on_validation_end", "on_save_checkpoint", "on_load_checkpoint", "on_train_end"),
]


def lightning_settings(start, is_ours):
    precision = "bf16-mixed" if start.script.is_bf16 else "32-true"
    strategy = "rtx" if is_ours else "ddp"
    return {
        "accelerator": "cpu",
        "devices": start.size,
        "strategy": strategy,
        "precision": precision,
    }


def trainer(start, is_ours):
    script, is_manual = start.script, start.script.front_end == "manual trainer"

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = Net(start), not is_manual
            self.register_buffer("temperature", torch.ones(()))

        def configure_optimizers(self):
            optimizer, scheduler = start.optimize(self.parameters())
            return [optimizer], [{"scheduler": scheduler, "interval": script.scheduler_interval}]

        def training_step(self, batch, index):
            start.begin_batch()
            loss = self.net(**batch)["loss"] * self.temperature
            if not is_manual:
                # Stock refuses None on several ranks, and cannot clip no gradients by value.
                leaves_out = script.bad_values == "no loss" and start.size == 1
                leaves_out &= script.clip != "value"
                return None if leaves_out and start.is_bad_batch else loss
            self.manual_backward(loss)
            start.mend(self.net)
            if (index + 1) % script.accumulation == 0 or self.trainer.is_last_batch:
                optimizer = self.optimizers()
                if script.clip:
                    self.clip_gradients(optimizer, LIMIT, script.clip)
                optimizer.step()
                optimizer.zero_grad()
            return None

        def validation_step(self, batch):
            start.dawdle()

        def on_train_epoch_start(self):
            self.temperature *= 0.9

        def on_train_epoch_end(self):
            if is_manual:
                self.lr_schedulers().step()

    class Noting(L.Callback):
        pass

    class Mending(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            start.mend(module.net)

    class Measuring(L.Callback):
        def on_after_backward(self, trainer, module):
            start.note("on_after_backward")

    for hook in HOOKS:
        setattr(Noting, hook, lambda _, it, *__, name=hook: start.note(name, _optimizer_of(it)))
    saver = ModelCheckpoint(
        "out",
        every_n_train_steps=script.save_every if script.layout == "by step" else None,
        save_top_k=1 if script.total_limit else -1,
        save_last="link" if script.save_hook == "link" else True,
        enable_version_counter=False,
    )
    callbacks = [Noting(), saver] + [Mending()] * (script.bad_values == "mended gradient")
    callbacks += [Measuring()] * (script.probe is not None and start.rank == 0)
    automatic = {
        "accumulate_grad_batches": script.accumulation,
        "gradient_clip_val": LIMIT if script.clip else None,
        "gradient_clip_algorithm": script.clip,
    }
    fitter = L.Trainer(
        max_epochs=start.epochs,
        **QUIET | {"enable_checkpointing": True, "callbacks": callbacks},
        **lightning_settings(start, is_ours) | ({} if is_manual else automatic),
    )
    loaders = DataLoader(start.data(), BATCH), DataLoader(start.data()[:6], BATCH)
    fitter.fit(module := Module(), *loaders, ckpt_path="last" if start.resumes else None)
    return [module]


def _optimizer_of(trainer):
    return trainer.optimizers[0] if trainer.optimizers else None


def latest(folder):
    return max(folder.glob("step-*"), key=lambda each: int(each.stem[5:]))


def fabric(start, is_ours):
    script, out = start.script, Path("out")
    (launched := L.Fabric(**lightning_settings(start, is_ours))).launch()
    optimizer, scheduler = start.optimize((net := Net(start)).parameters())
    model, optimizer = launched.setup(net, optimizer)
    probe = Probe(start, launched.setup_optimizers)
    loader = launched.setup_dataloaders(DataLoader(start.data(), BATCH))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "step": 0}
    if start.resumes:
        launched.load(out / "last.ckpt" if script.layout == "one place" else latest(out), state)
    for epoch in range(state["epoch"], start.epochs):
        for index, batch in enumerate(loader, 1):
            start.begin_batch()
            is_last = index % script.accumulation == 0 or index == len(loader)
            with launched.no_backward_sync(model, enabled=not is_last):
                launched.backward(model(**batch)["loss"] / script.accumulation)
            start.mend(net)
            probe.train(batch, launched.backward)
            if script.clip and (is_last or script.clips_partial_sums):
                limit = {"max_norm" if script.clip == "norm" else "clip_val": LIMIT}
                launched.clip_gradients(model, optimizer, **limit)
            if not is_last:
                continue
            optimizer.step()
            optimizer.zero_grad()
            if script.scheduler_interval == "step" or index == len(loader):
                scheduler.step()
            start.note("step", optimizer)
            state.update(epoch=epoch, step=state["step"] + 1)
            if state["step"] % script.save_every == 0:
                start.dawdle()
                name = "last" if script.layout == "one place" else f"step-{state['step']}"
                if script.saver == "all" or start.rank == 0:
                    launched.save(out / f"{name}.ckpt", state)
                else:
                    launched.barrier()
    launched.barrier()
    return [net, probe.layer]


class Progress:
    def __init__(self):
        self.epoch = self.step = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def accelerate(start, is_ours):
    script, out, is_numbered = start.script, Path("out"), start.script.layout == "numbered"
    accelerator = (rtx.accelerate.RTXAccelerator if is_ours else Accelerator)(
        cpu=True,
        mixed_precision="bf16" if script.is_bf16 else "no",
        gradient_accumulation_steps=script.accumulation,
        project_config=ProjectConfiguration("out", None, is_numbered, script.total_limit),
    )
    net, loader = Net(start), DataLoader(start.data(), BATCH)
    model, optimizer, scheduler, loader = accelerator.prepare(
        net, *start.optimize(net.parameters()), loader
    )
    probe = Probe(start, lambda inner: inner)  # a prepared one would be part of each save
    accelerator.register_for_checkpointing(progress := Progress())
    if script.save_hook:
        accelerator.register_save_state_pre_hook(
            lambda *args: start.in_save(args[2], progress.step)
        )
    accelerator.register_load_state_pre_hook(lambda _, path: start.note(f"load from {path}"))
    if start.resumes:
        places = {
            "one place": lambda: out,
            "by step": lambda: latest(out),
            "numbered": lambda: None,
        }
        accelerator.load_state(places[script.layout]())
        accelerator.step = 0
        if is_numbered and script.total_limit != 1:
            accelerator.project_configuration.iteration = 100
    for progress.epoch in range(progress.epoch, start.epochs):  # noqa: B020
        for batch in loader:
            start.begin_batch()
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                start.mend(net)
                probe.train(batch, accelerator.backward, accelerator.clip_grad_norm_)
                if script.clip and (accelerator.sync_gradients or script.clips_partial_sums):
                    clip = getattr(accelerator, f"clip_grad_{script.clip}_")
                    clip(model.parameters(), LIMIT)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            start.note("step", optimizer)
            progress.step += 1
            if progress.step % script.save_every == 0 and (script.saver == "all" or not start.rank):
                start.dawdle()
                folder = out / f"step-{progress.step}" if script.layout == "by step" else out
                folder = accelerator.save_state(str(folder))
                if script.save_hook == "rewrite" and accelerator.is_main_process:
                    halves = {name: value.clone() for name, value in net.state_dict().items()}
                    halves["layers.3.bias"] *= 0.5
                    accelerator.save(halves, folder / "model.safetensors", safe_serialization=True)
    accelerator.wait_for_everyone()
    return [net, probe.layer]


def transformers(start, is_ours):
    import transformers

    script = start.script

    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            start.mend(net)

        def on_save(self, args, state, *_, **__):
            start.in_save(f"out/checkpoint-{state.global_step}", state.global_step)

    for hook in ("on_train_begin", "on_epoch_begin", "on_step_end", "on_epoch_end", "on_evaluate"):
        setattr(Noting, hook, lambda *_, name=hook, **it: start.note(name, it["optimizer"]))

    class Mine(rtx.transformers.RTXTrainer if is_ours else transformers.Trainer):
        def train(self, resume_from_checkpoint=start.resumes):
            return super().train(resume_from_checkpoint)

        def training_step(self, *args, **kwargs):
            start.begin_batch()
            return super().training_step(*args, **kwargs)

        def _save_checkpoint(self, *args):
            start.dawdle()
            super()._save_checkpoint(*args)
            self.accelerator.wait_for_everyone()  # or the first rank could rotate a folder in use

    arguments = training_arguments(
        "out",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=script.accumulation,
        num_train_epochs=start.epochs,
        max_grad_norm=LIMIT if script.clip else 0,
        bf16=script.is_bf16,
        save_strategy="epoch" if script.layout == "one place" else "steps",
        save_steps=script.save_every,
        # The stock Trainer rotates by the folders' times, which differ from run to run.
        save_total_limit=script.total_limit if script.save_hook is None else None,
        eval_strategy="epoch" if script.scheduler_interval == "epoch" else "no",
        logging_steps=2,
    )
    net, data = Net(start), start.data()
    optimizers = start.optimize(net.parameters())
    Mine(net, arguments, None, data, data[:6], callbacks=[Noting()], optimizers=optimizers).train()
    return [net]


SCRIPTS = {
    "trainer": trainer,
    "manual trainer": trainer,
    "fabric": fabric,
    "accelerate": accelerate,
    "transformers": transformers,
}


def weights_of(models):
    return nn.ModuleList(models).state_dict()
