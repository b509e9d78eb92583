"""Unequal cards. A delay for each sample stands for a card's arithmetic."""

import time
from functools import partial

import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from benchmarks.step import Peer

SECONDS_PER_SAMPLE, SAMPLES_PER_RANK = 0.024, 28
"""The delay of a card of speed 1, and each rank's even share of a step."""
SETTLING_STEPS = 20


class Delayed(workload.Transformer):
    def __init__(self, speed):
        super().__init__(layers=1, width=24)
        self.speed = speed

    def training_step(self, batch):
        time.sleep(len(batch) * SECONDS_PER_SAMPLE / self.speed)
        return self.head(self.embedding(batch[:, :2]) + self.positions[:2]).square().mean()

    def configure_model(self):
        self.blocks.requires_grad_(False)


def compare(options, speeds):
    batch, module = SAMPLES_PER_RANK * options.ranks, partial(Delayed, speeds[dist.get_rank()])

    def ours(shares, batch_size, **fields):
        section = {"enabled": True, "global_batch_size": batch, "shares": shares, **fields}
        strategy = partial(rtx.RTXStrategy, {"elasticity": section})
        return workload.Training(strategy, options, module, batch_size)

    trainings = {
        "DDP": workload.Training(partial(Peer, 25), options, module, SAMPLES_PER_RANK),
        "rtx, even": ours(None, SAMPLES_PER_RANK),
        "rtx, auto": ours("auto", batch),
        "rtx, auto, recover_oom": ours("auto", batch, recover_oom=True),
    }
    for training in trainings.values():
        training.warm_up = SETTLING_STEPS
    ideal = batch * SECONDS_PER_SAMPLE / sum(speeds)
    show(
        f"Speeds {':'.join(map(str, speeds))}, {batch} samples a step",
        ["", "ms", "share of the summed speed"],
        [(n, t * 1e3, f"{ideal / t:.3f}") for n, t in workload.race(trainings, options).items()],
    )


def run(options):
    unequal = [3, 1] if options.ranks == 2 else [4, 2, *[1] * (options.ranks - 2)]
    for speeds in (unequal, [2] * options.ranks):
        compare(options, speeds)
