"""Held-out loss after real training, three seeds each, and against the wall clock."""

import contextlib
import re
import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from lightning_rtx._session.ddp import ddp_arguments

SEEDS, STEPS, LOOKS = (0, 1, 2), 300, 10
RINGS = {
    "rtx, int8": {},
    "rtx, int4": {"compression": "int4"},
    "rtx, int4 with feedback": {"compression": "int4", "error_feedback": True},
}
PEERS = ["DDP", "DDP, fp16 hook", "DDP, PowerSGD rank 4"]


class Text(workload.Transformer):
    """A byte-level language model on Python's reference text."""

    batch = 1

    def __init__(self):
        super().__init__(layers=4, width=192)

    def forward(self, rows):
        return self.loss(rows)

    @staticmethod
    def data():
        return (workload.loader().dataset,)


class Images(nn.Sequential):
    """A convolutional network on scikit-learn's digits."""

    batch = 16

    def __init__(self):
        convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1)
        head = nn.Linear(64 * 4 * 4, 256), nn.ReLU(), nn.Linear(256, 10)
        super().__init__(*convolutions, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), *head)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(super().forward(images), labels, label_smoothing=0.1)

    @staticmethod
    def data():
        digits = load_digits()
        return torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)


def train(task, name, seed, device):
    """The held-out loss, and the seconds of training so far, at even intervals."""
    data, rank, size = (
        [part.to(device) for part in task.data()],
        dist.get_rank(),
        dist.get_world_size(),
    )
    order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(0))
    held_out, rest = order[: 24 * task.batch], order[24 * task.batch :]
    torch.manual_seed(seed)
    module = task().to(device)
    batches = rest[torch.randint(len(rest), (STEPS, size, task.batch))][:, rank]
    peers_bucket = {} if name in RINGS else {"bucket_cap_mb": 100 if "PowerSGD" in name else 2}
    model = DistributedDataParallel(
        module,
        **ddp_arguments(
            rtx.RTXConfig(),
            peers_bucket,
            module,
            next(module.parameters()).device,
            dist.get_world_size(),
        ),
    )
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
    scaler, curve, seconds = torch.amp.GradScaler(enabled=False), [], 0.0
    with contextlib.ExitStack() as stack:
        if name in RINGS:
            ring = stack.enter_context(rtx.Ring(**RINGS[name]))
            ring.attach(model)
            scaler = rtx.LossScaler(ring=ring, enable=False)
        elif "fp16" in name:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif "PowerSGD" in name:
            state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for stretch in batches.chunk(LOOKS):
            dist.barrier()
            started = time.perf_counter()
            for indices in stretch:
                optimizer.zero_grad()
                scaler.scale(model(*(part[indices] for part in data))).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
            dist.barrier()
            seconds += time.perf_counter() - started
            with torch.no_grad():
                curve.append((seconds, module(*(part[held_out] for part in data)).item()))
    return curve


def plot(curves, options):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(curves), figsize=(10, 3.8), layout="constrained")
    for panel, (task, by_name) in zip(panels, curves.items(), strict=True):
        for name, runs in by_name.items():
            mean = torch.tensor(runs).mean(0)
            panel.plot(*mean.T, "-" if name in RINGS else "--", marker=".", label=name)
        panel.set(title=task.__doc__.rstrip("."), xlabel="seconds", ylabel="held-out loss")
        panel.title.set_fontsize(10)
    panels[0].legend(frameon=False)
    figure.suptitle(
        f"{STEPS} steps on {options.ranks} {options.device.upper()} ranks, link {options.rate}"
    )
    figure.savefig(options.plot, dpi=110)


def run(options):
    curves = {task: defaultdict(list) for task in (Text, Images)}
    names = [name for name in [*PEERS, *RINGS] if re.search(options.only or "", name)]
    for task, by_name in curves.items():
        for seed in SEEDS:
            for name in names:
                by_name[name].append(train(task, name, seed, options.device))
        ends = {name: [curve[-1] for curve in runs] for name, runs in by_name.items()}
        show(
            task.__doc__,
            ["", "seconds", "mean held-out loss", "by seed"],
            [
                (
                    name,
                    statistics.mean(seconds for seconds, _ in found),
                    f"{statistics.mean(loss for _, loss in found):.4f}",
                    ", ".join(f"{loss:.4f}" for _, loss in found),
                )
                for name, found in ends.items()
            ],
        )
    if options.plot and dist.get_rank() == 0:
        plot(curves, options)
