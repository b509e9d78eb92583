"""What all suites share: a rank's start, taking turns, and the table."""

import functools
import importlib
import logging
import os
import random
import re
import statistics
import time
import warnings
from collections import defaultdict
from unittest import mock

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table, box

from lightning_rtx.testing._cards import claim_card


def join_ranks(options):
    """Start the default group, and give the name of this rank's hardware."""
    rank = options.as_rank
    machine, place = divmod(rank, size := options.ranks // (options.machines or 1))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(place), WORLD_SIZE=str(options.ranks))
    os.environ.update(NODE_RANK=str(machine), LOCAL_WORLD_SIZE=str(size))
    for name in ("pytorch", "fabric", "pytorch.utilities.rank_zero"):
        logging.getLogger(f"lightning.{name}").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning.*")
    backend, hardware = "gloo", "CPU"
    if options.device == "cuda":
        card = claim_card(rank, options.ranks, apart=options.rate != "loopback")
        backend, hardware = "nccl", torch.cuda.get_device_name(card)
    dist.init_process_group(
        backend, os.environ["RTX_BENCHMARK_STORE"], rank=rank, world_size=options.ranks
    )
    return hardware


def run_rank(options):
    hardware = join_ranks(options)
    if options.as_rank == 0:
        print(
            f"{options.ranks} ranks on {hardware}, link {options.rate}, torch {torch.__version__}"
        )
    # The closing reports cost their time as usual. But their figures would count the others' turns.
    with mock.patch("lightning_rtx._report.report.print"):
        importlib.import_module(f"benchmarks.{options.suites[0]}").run(options)
    dist.barrier(_hosts())
    dist.destroy_process_group()


def take_turns(contenders, options, prepare=lambda: None):
    """Each contender's median time. Turns alternate, so that a drift in speed hits all alike.

    A contender is a function. Its first call warms it up. `prepare` runs, untimed, before each.
    """
    chosen = {n: f for n, f in contenders.items() if re.search(options.only or "", str(n))}
    for contender in chosen.values():
        prepare()
        contender()
    times = defaultdict(list)
    shuffler = random.Random(0)  # the same on all ranks
    for _ in range(options.rounds):
        for name in shuffler.sample(list(chosen), len(chosen)):
            prepare()
            times[name].append(clock(chosen[name]))
    return {name: statistics.median(times[name]) for name in chosen}


def clock(function):
    """The time of one call on the slowest rank."""
    finish = torch.cuda.synchronize if dist.get_backend() == "nccl" else lambda: None
    finish()
    dist.barrier(_hosts())
    started = time.perf_counter()
    function()
    finish()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX, _hosts())
    return seconds.item()


@functools.cache
def _hosts():
    """A rank that waited in NCCL would take half the time of a card that it shares."""
    return dist.new_group(backend="gloo")


def show(title, columns, rows):
    if dist.get_rank() == 0:
        table = Table(*columns, box=box.MARKDOWN)
        for row in rows:
            table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row))
        Console(width=120).print(f"\n{title}", table, highlight=False)
