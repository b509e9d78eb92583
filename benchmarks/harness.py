"""What all suites share: a rank's start, taking turns, and the table."""

import importlib
import logging
import os
import re
import statistics
import time
import warnings
from collections import defaultdict

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table, box

import lightning_rtx  # noqa: F401  (imports Lightning, which resets its loggers)


def run_rank(options):
    rank = options.as_rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning.*")
    dist.init_process_group(
        "gloo", os.environ["RTX_BENCHMARK_STORE"], rank=rank, world_size=options.ranks
    )
    if rank == 0:
        print(f"{options.ranks} ranks on CPU, link {options.rate}, torch {torch.__version__}")
    for suite in options.suites:
        importlib.import_module(f"benchmarks.{suite}").run(options)
    dist.barrier()
    dist.destroy_process_group()


def take_turns(contenders, options):
    """Each contender's median time. Turns alternate, so that a drift in speed hits all alike.

    A contender is a function that returns a list of times in seconds.
    """
    chosen = {n: f for n, f in contenders.items() if re.search(options.only or "", str(n))}
    times = defaultdict(list)
    for _ in range(options.rounds):
        for name, contender in chosen.items():
            times[name] += contender()
    return {name: statistics.median(found) for name, found in times.items()}


def clock(function, repeats=5):
    """The times of the slowest rank, after one call to warm up."""
    function()
    times = torch.zeros(repeats, dtype=torch.float64)
    for index in range(repeats):
        dist.barrier()
        started = time.perf_counter()
        function()
        times[index] = time.perf_counter() - started
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def show(title, columns, rows):
    if dist.get_rank() == 0:
        table = Table(*columns, box=box.MARKDOWN)
        for row in rows:
            table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row))
        Console(width=120).print(f"\n{title}", table, highlight=False)
