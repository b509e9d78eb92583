"""One small language model, trained alike by each front end and by plain torch."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs
from safetensors.torch import load_file
from torch import nn

import lightning_rtx as rtx
from lightning_rtx.testing._cards import trainer_shape
from tests.compare import gathered
from tests.trainer.kit import as_loader, make_trainer

WORDS, WIDTH, TOKENS = 37, 36, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.tensor(0.5))
        self.up, self.down = nn.Linear(WIDTH, 67), nn.Linear(67, WIDTH)

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(self.norm(hidden)).tanh())


class Net(nn.Module):
    """With tied weights, scalars, a leading dimension of 1, and sizes that no degree divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.randn(1, TOKENS, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, skipped=None):
        hidden = self.embedding(tokens) + self.positions
        for index, block in enumerate(self.blocks):
            hidden = hidden if index == skipped else block(hidden)
        return self.head(hidden) / WIDTH


def plain_loss(net, tokens, step, rank):
    return nn.functional.cross_entropy(net(tokens).float().flatten(0, 1), tokens.flip(1).flatten())


@dataclass
class Job:
    make: object = Net
    loss: object = plain_loss
    """Gives a loss, None, or a loss and its `num_items`."""
    optimizer: object = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)
    steps: range = range(4)
    accumulation: int = 1
    clip: float | None = None
    watch: object = lambda net, optimizer: None
    """Called after each step."""
    resume: Path | None = None
    ddp: dict = field(default_factory=dict)

    def build(self, rank):
        torch.manual_seed(rank)  # the first rank's weights must win
        return self.make()

    def batches(self, rank):
        count = self.accumulation
        indices = range(self.steps.start * count, self.steps.stop * count)
        seeded = (torch.Generator().manual_seed(100 * index + rank) for index in indices)
        tokens = (torch.randint(WORDS, (3, TOKENS), generator=each) for each in seeded)
        return list(zip(tokens, indices, strict=True))

    def weighed(self, net, batch, rank):
        found = self.loss(net, batch[0].to(next(net.parameters()).device), batch[1], rank)
        return found if isinstance(found, tuple) else (found, None)


@dataclass
class Result:
    net: nn.Module
    weights: dict
    """As the checkpoint holds them."""
    optimizer_state: dict
    checkpoint: Path
    config: rtx.RTXConfig
    ring: rtx.Ring
    scaler: rtx.LossScaler


def shared_folder():
    if dist.get_rank() == 0:
        folder = tempfile.TemporaryDirectory()
        _folders.append(folder)
    return Path(gathered(_folders[-1].name if _folders else None)[0])


_folders = []


def one_process(job, device="cpu"):
    """The weights that plain torch gets from all ranks' batches."""
    net = job.build(0).to(device)
    optimizer = job.optimizer([p for p in net.parameters() if p.requires_grad])
    ranks = range(dist.get_world_size())
    for start in range(0, len(job.steps) * job.accumulation, job.accumulation):
        window = [(b, r) for r in ranks for b in job.batches(r)[start : start + job.accumulation]]
        pairs = [job.weighed(net, *each) for each in window]
        pairs = [(x, 1 if n is None else n) for x, n in pairs if x is not None and n != 0]
        optimizer.zero_grad()
        (sum(x * n for x, n in pairs) / sum(n for _, n in pairs)).backward()
        if nn.utils.clip_grad_norm_(net.parameters(), job.clip or 1e30).isfinite():
            optimizer.step()
    return {name: value.cpu() for name, value in net.state_dict().items()}


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.net = job, job.build(dist.get_rank())

    def training_step(self, batch):
        loss, count = self.job.weighed(self.net, batch, self.global_rank)
        return loss if count is None else {"loss": loss, "num_items": count}

    def on_train_batch_end(self, *_):
        self.job.watch(self.net, self.trainer.optimizers[0])

    def configure_optimizers(self):
        return self.job.optimizer([p for p in self.parameters() if p.requires_grad])


def trainer(job, config, device="cpu", **kwargs):
    module, path = Module(job), shared_folder() / "saved.ckpt"
    strategy = rtx.RTXStrategy(config, **job.ddp)
    fitter = make_trainer(
        device,
        strategy,
        max_epochs=1 + bool(job.resume),
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=job.clip,
        default_root_dir=path.parent,
        **kwargs,
    )
    fitter.fit(module, as_loader(job.batches(dist.get_rank())), ckpt_path=job.resume)
    fitter.save_checkpoint(path)
    saved = torch.load(path, "cpu", weights_only=True)
    weights = {name.removeprefix("net."): value for name, value in saved["state_dict"].items()}
    parts = strategy.config, strategy.ring, fitter.precision_plugin.scaler
    return Result(module.net, weights, saved["optimizer_states"][0], path, *parts)


def fabric(job, config, device="cpu"):
    strategy = rtx.fabric.RTXStrategy(config, **job.ddp)
    launched = L.Fabric(accelerator=device, strategy=strategy, **trainer_shape())
    launched.launch()
    net, path = job.build(launched.global_rank), shared_folder() / "saved.ckpt"
    model, optimizer = launched.setup(
        net, job.optimizer([p for p in net.parameters() if p.requires_grad])
    )
    state = {"model": model, "optimizer": optimizer}
    if job.resume:
        launched.load(job.resume, state)
    for batch in job.batches(launched.global_rank):
        steps = (batch[1] + 1) % job.accumulation == 0
        with launched.no_backward_sync(model, enabled=not steps):
            loss, count = job.weighed(model, batch, launched.global_rank)
            is_divided = loss is not None and count is None
            launched.backward(loss / job.accumulation if is_divided else loss, num_items=count)
        if steps:
            if job.clip:
                launched.clip_gradients(model, optimizer, max_norm=job.clip)
            optimizer.step()
            job.watch(net, optimizer)
            optimizer.zero_grad()
    launched.save(path, state)
    saved = torch.load(path, "cpu", weights_only=True)
    strategy._driver.close()
    parts = strategy.config, strategy.ring, strategy.precision.scaler
    return Result(net, saved["model"], saved["optimizer"], path, *parts)


@contextlib.contextmanager
def accelerator_for(config, device, **kwargs):
    with mock.patch.dict(os.environ):
        try:
            accelerator = rtx.accelerate.RTXAccelerator(config, cpu=device == "cpu", **kwargs)
            yield accelerator
            accelerator._driver.close()
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()


def accelerate(job, config, device="cpu"):
    folder, rank = shared_folder(), dist.get_rank()
    handlers = [DistributedDataParallelKwargs(**job.ddp)]
    arguments = {"gradient_accumulation_steps": job.accumulation, "kwargs_handlers": handlers}
    with accelerator_for(config, device, project_dir=str(folder), **arguments) as accelerator:
        net = job.build(rank)
        parameters = [p for p in net.parameters() if p.requires_grad]
        optimizer, model = accelerator.prepare(job.optimizer(parameters), net)
        if job.resume:
            accelerator.load_state(job.resume)
        for batch in job.batches(rank):
            with accelerator.accumulate(model):
                accelerator.backward(*job.weighed(model, batch, rank))
                if job.clip:
                    accelerator.clip_grad_norm_(parameters, job.clip)
                optimizer.step()
                job.watch(net, optimizer)
                if accelerator.sync_gradients:
                    model.zero_grad()
        accelerator.save_state(folder)
        parts = accelerator.config, accelerator.ring, accelerator.scaler
    weights = load_file(folder / "model.safetensors")
    if "embedding.weight" in weights:  # safetensors stores tied weights once
        weights["head.weight"] = weights["embedding.weight"]
    state = torch.load(folder / "optimizer.bin", "cpu", weights_only=True)
    return Result(net, weights, state, folder, *parts)


FRONT_ENDS = [trainer, accelerate, pytest.param(fabric, marks=pytest.mark.slow)]


def exact(**sections):
    return sections | {"ring": {"compression": "none", "timeout": 30} | sections.get("ring", {})}


def sharded(stage, **fields):
    return exact(sharding={"enable": bool(stage), "stage": stage or 1, **fields})


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(dict(found), dict(expected), atol=tolerance, rtol=0)
