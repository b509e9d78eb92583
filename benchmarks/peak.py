"""The peak memory of a Trainer run beside DDP's, each in a process of its own."""

import json
import os
import resource
import statistics
import subprocess
import sys
from argparse import Namespace
from functools import partial

import torch
import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import join_ranks, show
from benchmarks.step import Peer

LAYERS, STEPS, RUNS = 11, 6, 3
STRATEGIES = {"DDP": partial(Peer, 25), "rtx": partial(rtx.RTXStrategy, {})}


def train(name, options):
    """Give the peak in MiB after a model of almost nothing, and then after the real one."""
    peaks = []
    for layers, width in [(1, 24), (LAYERS, workload.WIDTH)]:
        model = partial(workload.Transformer, layers, width)
        training = workload.Training(STRATEGIES[name], options, model)
        for _ in range(STEPS):
            training()
        training.finish()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peaks.append(host if options.device == "cpu" else torch.cuda.max_memory_allocated())
    return [peak / 2**20 for peak in peaks]


def in_new_process(name, number, options):
    store = f"{os.environ['RTX_BENCHMARK_STORE']}-peak-{name}-{number}"
    command = [sys.executable, "-m", __name__, name, json.dumps(vars(options))]
    output = subprocess.check_output(command, env=os.environ | {"RTX_BENCHMARK_STORE": store})
    return json.loads(output.splitlines()[-1])


def run(options):
    peaks = {}
    for name in STRATEGIES:
        runs = [in_new_process(name, number, options) for number in range(RUNS)]
        fixed, whole = map(statistics.median, zip(*runs, strict=True))
        peaks[name] = whole, fixed, whole - fixed
    millions = sum(p.numel() for p in workload.Transformer(LAYERS).parameters()) / 1e6
    parts = "the whole process", "with a model of almost nothing", "the difference"
    show(
        f"Peak memory, {millions:.0f}M parameters",
        ["", "DDP MiB", "rtx MiB", "times DDP's"],
        [
            (part, f"{stock:.0f}", f"{ours:.0f}", ours / stock)
            for part, stock, ours in zip(parts, *peaks.values(), strict=True)
        ],
    )


if __name__ == "__main__":
    given = Namespace(**json.loads(sys.argv[2]))
    join_ranks(given)
    print(json.dumps(train(sys.argv[1], given)))
    dist.destroy_process_group()
