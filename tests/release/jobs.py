"""The runs whose checkpoints are stored, written with the public API alone.

The stored files belong to these runs, so add a job rather than change one.
"""

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

import lightning_rtx as rtx
from lightning_rtx.testing._cards import trainer_shape
from tests.compare import noise
from tests.versions import WEIGHTS_ONLY

DATA = Path(__file__).parents[1] / "data"
RELEASES = sorted(DATA.glob("release_*"))
LENGTH, BATCH, LOADER_BATCH, EPOCHS, SEED = 48, 12, 3, 3, 7
STEPS, SAVED_AFTER = 12, 6  # which is half way through the second epoch
SAMPLES = [{"x": noise(index, 40), "labels": noise(-index - 1, 4)} for index in range(LENGTH)]


class Net(nn.Module):
    def __init__(self, overflows=()):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 4))
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = noise(100 + seed, *parameter.shape) / 6
        self.overflows, self.step = overflows, 0

    def forward(self, x, labels):
        outputs = self.layers(x).float()
        if self.step in self.overflows and dist.get_rank() == 0:
            outputs.register_hook(lambda gradient: gradient * math.inf)
        return {"loss": nn.functional.mse_loss(outputs, labels.float())}


def sgd(net, momentum=0.5):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=momentum)


class Stream(IterableDataset):
    """Gives the samples in their order, and goes on from its state."""

    def __init__(self, samples):
        self.samples, self.next = samples, 0

    def __iter__(self):
        while self.next < len(self.samples):
            self.next += 1
            yield self.samples[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def stream_batches():
    """The samples of each step, which do not depend on how a `Stream` is dealt out."""
    for _, first in itertools.product(range(EPOCHS), range(0, LENGTH, BATCH)):
        yield SAMPLES[first : first + BATCH]


def global_batches():
    """The order that `DistributedSampler` gives on one rank."""
    for epoch in range(EPOCHS):
        order = torch.randperm(LENGTH, generator=torch.Generator().manual_seed(SEED + epoch))
        yield from ([SAMPLES[index] for index in batch] for batch in order.split(BATCH))


@dataclass
class Run:
    """One run to the last step: from the start with a save on the way, or from that save."""

    config: dict
    overflows: tuple
    folder: Path
    """Where the checkpoint is."""
    scratch: Path
    resumes: bool
    momentum: float
    is_stream: bool
    device: str
    scales: list = field(default_factory=list)
    """The loss scale after each step."""
    skipped_steps: int = 0
    metrics: dict = field(default_factory=dict)
    weights: torch.Tensor | None = None

    @property
    def seed(self):
        """A resumed run is given another seed, over which the checkpoint's must win."""
        return SEED + self.resumes

    def loader(self, *, is_dealt=False):
        """`is_dealt` says that the front end deals a stream's batches out to the ranks."""
        if self.is_stream:
            mine = SAMPLES if is_dealt else SAMPLES[dist.get_rank() :: dist.get_world_size()]
            return DataLoader(Stream(mine), LOADER_BATCH)
        generator = torch.Generator().manual_seed(self.seed)
        return DataLoader(SAMPLES, LOADER_BATCH, shuffle=True, generator=generator)

    def note(self, scaler):
        self.scales.append(scaler.get_scale())
        self.skipped_steps = scaler.skipped_steps


def flat(state_dict):
    return torch.cat([value.flatten().float().cpu() for _, value in sorted(state_dict.items())])


def make_trainer(config, device="cpu", **kwargs):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return L.Trainer(
        accelerator=device,
        strategy=rtx.RTXStrategy(config),
        **trainer_shape() | dict.fromkeys(quiet, False) | kwargs,
    )


def make_fabric(config, device="cpu"):
    strategy = rtx.fabric.RTXStrategy(config)
    fabric = L.Fabric(accelerator=device, strategy=strategy, **trainer_shape())
    fabric.launch()
    return fabric


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps its state in the process and its environment, which other tests share."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()


def trainer(run):
    path = run.folder / "saved.ckpt"

    class Module(L.LightningModule):
        def training_step(self, batch):
            self.net.step = self.step_before = self.global_step
            return self.net(**batch)

        def on_train_batch_end(self, *_):
            if self.global_step > self.step_before:
                run.note(self.trainer.precision_plugin.scaler)
                if self.global_step == SAVED_AFTER and not run.resumes:
                    self.trainer.save_checkpoint(path)

        def configure_optimizers(self):
            return sgd(self, run.momentum)

    module = Module()
    module.net = Net(run.overflows)
    fitter = make_trainer(run.config, run.device, max_epochs=EPOCHS)
    fitter.fit(module, run.loader(), ckpt_path=path if run.resumes else None, **WEIGHTS_ONLY)
    run.metrics = dict(fitter.callback_metrics)
    fitter.save_checkpoint(final := run.scratch / "final.ckpt")
    run.weights = flat(torch.load(final)["state_dict"])


def fabric(run):
    launched, net, path = (
        make_fabric(run.config, run.device),
        Net(run.overflows),
        run.folder / "saved.ckpt",
    )
    model, optimizer = launched.setup(net, sgd(net, run.momentum))
    loader = DataLoader(SAMPLES, LOADER_BATCH, sampler=DistributedSampler(SAMPLES, seed=run.seed))
    loader, strategy = launched.setup_dataloaders(loader), launched.strategy
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if run.resumes:
        launched.load(path, state, **WEIGHTS_ONLY)
    for _ in range(state["step"] * BATCH // LENGTH, EPOCHS):
        for batch in loader:
            net.step, accumulating = state["step"], strategy.is_accumulating
            with launched.no_backward_sync(model, enabled=accumulating):
                launched.backward(model(**batch)["loss"] / strategy.plan.accumulation_steps)
            if not accumulating:
                optimizer.step()
                optimizer.zero_grad()
                run.note(strategy.precision.scaler)
                state["step"] += 1
                if state["step"] == SAVED_AFTER and not run.resumes:
                    launched.save(path, state)
    run.metrics = strategy.metrics
    launched.save(final := run.scratch / "final.ckpt", {"model": model})
    run.weights = flat(torch.load(final)["model"])


@fresh_accelerate()
def accelerate(run):
    accelerator, net = (
        rtx.accelerate.RTXAccelerator(run.config, cpu=run.device == "cpu"),
        Net(run.overflows),
    )
    optimizer, loader = sgd(net, run.momentum), run.loader(is_dealt=True)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    if run.resumes:
        accelerator.load_state(str(run.folder))
        net.step = SAVED_AFTER
    for _ in range(loader.iteration, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.note(accelerator.scaler)
                net.step += 1
                if net.step == SAVED_AFTER and not run.resumes:
                    accelerator.save_state(str(run.folder))
    run.weights = flat(accelerator.get_state_dict(model))


@fresh_accelerate()
def transformers(run):
    from transformers import PrinterCallback, TrainerCallback, TrainingArguments

    class Follow(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            net.step = state.global_step

        def on_step_end(self, args, state, control, **_):
            run.note(fitter.accelerator.scaler)
            control.should_save = state.global_step == SAVED_AFTER and not run.resumes

    arguments = TrainingArguments(
        str(run.scratch if run.resumes else run.folder),
        per_device_train_batch_size=LOADER_BATCH,
        num_train_epochs=EPOCHS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        seed=run.seed,
        use_cpu=run.device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    net = Net(run.overflows)
    fitter = rtx.transformers.RTXTrainer(
        net,
        arguments,
        train_dataset=SAMPLES,
        optimizers=(sgd(net, run.momentum), None),
        callbacks=[Follow()],
        rtx=run.config,
    )
    fitter.remove_callback(PrinterCallback)
    fitter.train(str(run.folder / f"checkpoint-{SAVED_AFTER}") if run.resumes else None)
    run.weights = flat(fitter.accelerator.get_state_dict(net))


def ddp(run):
    """Each rank saves its own state, as error feedback requires."""
    rank, size = dist.get_rank(), dist.get_world_size()
    net, amp = Net(run.overflows).to(run.device), run.config.get("amp", {"enable": False})
    model, optimizer = nn.parallel.DistributedDataParallel(net), sgd(net, run.momentum)
    with rtx.Ring(local_steps=run.config.get("local_steps"), **run.config["ring"]) as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, **amp)
        parts, path = {"net": net, "sgd": optimizer, "scaler": scaler}, run.folder / f"{rank}.pt"
        if run.resumes:
            for name, state in torch.load(path, weights_only=True).items():
                parts[name].load_state_dict(state)
        for net.step, batch in list(enumerate(global_batches()))[SAVED_AFTER * run.resumes :]:
            with torch.autocast(run.device, torch.float16, enabled=amp["enable"]):
                loss = model(**move_data_to_device(default_collate(batch[rank::size]), run.device))[
                    "loss"
                ]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.note(scaler)
            if net.step + 1 == SAVED_AFTER and not run.resumes:
                ring.synchronize_workers()
                torch.save({name: part.state_dict() for name, part in parts.items()}, path)
    run.weights = flat(net.state_dict())


@dataclass(frozen=True)
class Job:
    front_end: Callable
    config: dict
    overflows: tuple = ()
    """The steps in which a gradient overflows on rank 0."""
    momentum: float = 0.5
    is_stream: bool = False
    since: str = "0.2.0"
    """The first release whose checkpoint of this job is stored."""

    def run(self, folder, scratch, device="cpu", *, resumes=True, **sections):
        config = self.config | sections
        run = Run(
            config, self.overflows, folder, scratch, resumes, self.momentum, self.is_stream, device
        )
        self.front_end(run)
        return run


ELASTIC = {"elasticity": {"enabled": True, "global_batch_size": BATCH}}
FP16 = {"enable": True, "init_loss_scaling": 1024, "incr_every_n_steps": 3, "decr_ratio": 0.25}
# At the save, the first has counted a clean step towards growth, and the second an overflow.
EARLY, AROUND_THE_SAVE = (0, 1), (0, 1, 5, 6)


def exact(level="o1", stage=None):
    sharding = {"sharding": {"enable": True, "stage": stage}} if stage else {}
    return ELASTIC | sharding | {"ring": {"compression": "none"}, "amp": FP16 | {"level": level}}


OFFLOAD = {"offload": {"enable": True}}
EXACT_JOBS = {
    "trainer_fp16": Job(trainer, exact(), EARLY),
    "trainer_o2_stage1": Job(trainer, exact("o2", 1), AROUND_THE_SAVE),
    "fabric_fp16_stage3": Job(fabric, exact("o1", 3), AROUND_THE_SAVE),
    "accelerate_o2_stage2": Job(accelerate, exact("o2", 2), EARLY),
    "transformers_o2": Job(transformers, exact("o2"), AROUND_THE_SAVE),
    "ddp_fp16": Job(ddp, {"ring": {"compression": "none"}, "amp": FP16}, AROUND_THE_SAVE),
    "fabric_offload": Job(fabric, exact("o2") | OFFLOAD, EARLY, since="0.3.0"),
    "accelerate_offload_stage2": Job(accelerate, exact("o2", 2) | OFFLOAD, EARLY, since="0.3.0"),
}
FEEDBACK = {"ring": {"compression": "int4", "error_feedback": True}}
QAT = {"qat": {"enable": True, "weight_bits": 6, "activation_bits": 4}}
LOSSY_JOBS = {
    f"{front_end.__name__}_feedback_qat": Job(front_end, ELASTIC | FEEDBACK | QAT)
    for front_end in (trainer, fabric, accelerate, transformers)
} | {"ddp_feedback": Job(ddp, FEEDBACK)}
SHARES = {"elasticity": ELASTIC["elasticity"] | {"shares": [2, 1]}}
TWO_RANK_JOBS = {
    "trainer_shares": Job(trainer, exact() | SHARES, EARLY, since="0.3.0"),
    "accelerate_shares": Job(accelerate, exact() | SHARES, EARLY, since="0.3.0"),
    "trainer_stream": Job(trainer, exact(), EARLY, is_stream=True, since="0.3.0"),
    "accelerate_stream": Job(accelerate, exact(), EARLY, is_stream=True, since="0.3.0"),
}
"""They are exact too, but their shares and their places in a stream are those of two ranks."""


def differences(stage):
    sharding = {"enable": True, "stage": stage, "param_compression": "int4"}
    return ELASTIC | {"ring": {"compression": "none"}, "sharding": sharding}


LOCAL = {"ring": {"compression": "none"}, "local_steps": {"enable": True, "every": 2}}
LOSSY_JOBS |= {
    "trainer_differences_stage2": Job(trainer, differences(2), since="0.3.0"),
    "transformers_differences_stage1": Job(transformers, differences(1), since="0.3.0"),
    "ddp_local_steps": Job(ddp, LOCAL, since="0.3.0"),
} | {
    # All workers resume from the first one's optimizer state, so an exact resume needs none.
    f"{each.__name__}_local_steps": Job(each, ELASTIC | LOCAL, momentum=0, since="0.3.0")
    for each in (trainer, fabric, accelerate, transformers)
}
INT2 = ELASTIC | {"ring": {"compression": "int2"}}
LOSSY_JOBS |= {
    "trainer_int2": Job(trainer, INT2, since="0.4.0"),
    "accelerate_int2_stage3": Job(
        accelerate, INT2 | {"sharding": {"enable": True, "stage": 3}}, since="0.4.0"
    ),
}
JOBS = EXACT_JOBS | TWO_RANK_JOBS | LOSSY_JOBS
HALF_COMMITTED = Job(accelerate, exact(), EARLY, since="0.3.0")
"""Its folder holds an earlier save, and the kill has come while the later one took its place."""


def stored(jobs):
    """Each release with the name of each of these jobs that it has, for `parametrize`."""
    return [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, job in jobs.items()
        if has(release, job.since)
    ]


def has(release, since):
    return Version(release.name.removeprefix("release_")) >= Version(since)
