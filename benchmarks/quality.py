"""Held-out loss in real training, with the time and the bytes of a step.

The loss does not depend on the link. So long runs go over loopback, and a short one with `--steps`
times the slow link. `plot_quality` joins the two.
"""

import gc
import json
import re
import statistics
import time
import warnings

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy

import lightning_rtx as rtx
from benchmarks import models
from benchmarks.harness import show
from lightning_rtx._cli.training import WithBf16Hook
from lightning_rtx.testing._cards import trainer_shape

LOOKS, UNTIMED = 5, 2
INT4, STAGE_2 = {"compression": "int4"}, {"enable": True, "stage": 2, "enable_overlap": True}
CONFIGS = {
    "DDP": None,
    "bf16 hook": None,
    "int8": {"ring": {"compression": "int8"}},
    "int4": {"ring": INT4},
    "int4 with error feedback": {"ring": INT4 | {"error_feedback": True}},
    "int2": {"ring": {"compression": "int2"}},
    "int2 without feedback": {"ring": {"compression": "int2", "error_feedback": False}},
    "int4 weight differences": {"sharding": STAGE_2 | {"param_compression": "int4"}},
    "local steps": {"ring": INT4, "local_steps": {"enable": True}},
}


def train(task, name, seed, steps, device):
    config, rank, size = CONFIGS[name], dist.get_rank(), dist.get_world_size()
    stock = (WithBf16Hook if name == "bf16 hook" else DDPStrategy)(
        bucket_cap_mb=8, gradient_as_bucket_view=True
    )
    strategy = stock if config is None else rtx.fabric.RTXStrategy(config)
    (fabric := L.Fabric(accelerator=device, strategy=strategy, **trainer_shape())).launch()
    data, batches, held_out = models.split(task, seed, steps)
    torch.manual_seed(seed)
    optimizer, schedule = models.optimize(
        (module := task()).parameters(), task.rate, max(steps, 60)
    )
    model, optimizer = fabric.setup(module, optimizer)
    torch.manual_seed(1000 * seed + rank)
    is_timing = steps < task.steps // 4

    def look():
        with torch.no_grad():
            loss = model.eval()(*fabric.to_device([part[rank::size] for part in held_out]))
        model.train()
        return fabric.all_reduce(loss).item()

    curve, seconds = [] if is_timing else [(0, look())], []
    for step, indices in enumerate(batches[:, rank::size], 1):
        started = time.perf_counter()
        fabric.backward(model(*fabric.to_device([part[indices] for part in data])))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        seconds.append(time.perf_counter() - started)
        if not is_timing and step % (steps // LOOKS) == 0:
            curve.append((step, look()))
    # DDP's bytes are those of a ring all-reduce in fp32.
    plain = sum(p.nbytes for p in module.parameters()) * 2 * (size - 1) / size * steps
    sent = plain / (1 + (name != "DDP")) if config is None else strategy.ring.stats.bytes_sent
    strategy.teardown()
    return {"curve": curve, "seconds": statistics.mean(seconds[UNTIMED:]), "saving": plain / sent}


def run(options):
    warnings.filterwarnings("ignore", "A run of .* is too short|Under local_steps, each validation")
    task, rows = getattr(models, options.task), []
    steps = options.steps or task.steps
    facts = {"task": options.task, "ranks": options.ranks, "rate": options.rate, "steps": steps}
    for name in filter(re.compile(options.only or "").search, CONFIGS):
        runs = []
        for seed in options.seeds:
            runs.append(train(task, name, seed, steps, options.device))
            gc.collect()
            if options.results and dist.get_rank() == 0:
                with open(options.results, "a") as file:
                    print(json.dumps(facts | {"name": name, "seed": seed} | runs[-1]), file=file)
        losses = ", ".join(f"{each['curve'][-1][1]:.4f}" for each in runs if each["curve"])
        milliseconds = 1e3 * statistics.mean(each["seconds"] for each in runs)
        rows.append((name, losses, milliseconds, runs[0]["saving"]))
    show(task.__doc__, ["", "held-out loss by seed", "ms a step", "times fewer bytes"], rows)
